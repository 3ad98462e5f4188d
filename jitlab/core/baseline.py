"""A baseline: what a run is known to compile, break on and recompile. Only news fails against it.

Its entries have no line numbers and no folders, so they outlast edits elsewhere and new checkouts.
"""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import msgspec
from msgspec.structs import replace

from jitlab.core.report import Finding, Graph, Location, Recompile, Report
from jitlab.core.report.disk import FileError, reading, write_whole

FORMAT = "jitlab-baseline"
VERSION = 1
COMPILED, RECOMPILE, BREAK, LIMIT = "compiled", "recompile", "graph-break", "recompile-limit"
_ALSO_GATED = ("hook-frozen", "stale-code", "rank-divergence")
"""These count like errors, though they are warnings. Timings never count, as they are noisy."""
_MOST_REASONS = 4

Entries = dict[str, dict[str, int]]
"""For "compiled" and for each finding code, how many there are of each thing."""


class Baseline(msgspec.Struct, forbid_unknown_fields=True):
    format: str = FORMAT
    version: int = VERSION
    run: Entries | None = None
    """That of `jitlab show`."""
    tests: dict[str, Entries] | None = None
    """Those of the pytest plugin, by the test's id."""

    def save(self, path: Path) -> None:
        fields = {k: v for k, v in msgspec.to_builtins(self).items() if v is not None}
        text = json.dumps(fields, indent=2, sort_keys=True, ensure_ascii=False)
        write_whole(path, f"{text}\n".encode(errors="backslashreplace"))


def read(path: Path) -> Baseline:
    """A file that does not exist gives a baseline with neither `run` nor `tests`."""
    if not path.exists():
        return Baseline()
    with reading(path) as stream:
        text = stream.read()
    if not text.strip():
        return Baseline()
    if f'"{FORMAT}"' not in text:
        raise FileError(f'{path} is not a baseline: it has no "format": "{FORMAT}".')
    try:
        found = msgspec.json.decode(text, type=Baseline)
    except msgspec.DecodeError as error:
        raise FileError(f"{path} is a damaged baseline: {error}. Mend it, or delete it.") from None
    if found.version != VERSION:
        raise FileError(f"{path} has version {found.version}, and this jitlab reads {VERSION}.")
    return found


def entries_of(reports: Iterable[Report]) -> Entries:
    """Of several processes, each count is the highest that one of them has."""
    entries: Entries = {}
    for report in reports:
        counts = {(COMPILED, name): count for name, count in _compiled(report).items()}
        counts |= {(RECOMPILE, name): len(each) for name, each in _recompiles(report).items()}
        counts |= {key: len(alike) for key, alike in _problems(report).items()}
        for (code, name), count in counts.items():
            section = entries.setdefault(code, {})
            section[name] = max(count, section.get(name, 0))
    return entries


def doubts(reports: Iterable[Report]) -> list[Finding]:
    """What a report lacks may be the very thing that is new, so it can be held to no baseline."""
    found = (each for report in reports for each in report.findings)
    return _distinct(each for each in found if each.code == "capture-incomplete")


def news(known: Entries, reports: Sequence[Report]) -> list[Finding]:
    """A finding for each way in which `reports` are worse than what is `known`."""
    found = doubts(reports)
    for report in reports:
        for (code, name), alike in _problems(report).items():
            allowed = known.get(code, {}).get(name, 0)
            note = f" There are {len(alike)} like it, and the baseline has {allowed}."
            if len(alike) > allowed:
                found += [replace(f, message=f.message + note * bool(allowed)) for f in alike]
        for name, recompiles in _recompiles(report).items():
            if len(recompiles) > (allowed := known.get(RECOMPILE, {}).get(name, 0)):
                found.append(_too_many(name, recompiles, allowed, report))
    return _distinct([*found, *_no_longer_compiled(known.get(COMPILED, {}), reports)])


def gone(known: Entries, now: Entries) -> int:
    """How many of the known problems have not come again."""
    return sum(
        max(count - now.get(code, {}).get(name, 0), 0)
        for code, section in known.items()
        if code != COMPILED
        for name, count in section.items()
    )


def _entered(graph: Graph) -> str:
    return graph.entered or graph.function


def _compiled(report: Report) -> dict[str, int]:
    """How many functions of each name the program has called and got a graph from."""
    frames = collections.defaultdict[str, set[str]](set)
    for graph in report.graphs:
        if not graph.failed:
            frames[_entered(graph)] |= set() if graph.entered else {graph.frame}
    return {name: max(len(each), 1) for name, each in frames.items()}


def _recompiles(report: Report) -> dict[str, list[Recompile]]:
    """They go by the function that was called, so that removing a break does not move them."""
    names = {graph.id: _entered(graph) for graph in report.graphs}
    found = collections.defaultdict(list)
    for recompile in report.recompiles:
        found[names.get(recompile.graph, recompile.function)].append(recompile)
    return found


def _problems(report: Report) -> dict[tuple[str, str], list[Finding]]:
    """The findings that count, by their code and their entry."""
    found = collections.defaultdict(list)
    limited = {hit.location: hit.function for hit in report.limits}
    for finding in [*report.findings, *_further_splits(report)]:
        place = finding.culprit or finding.location
        is_skipped = finding.code == "not-compiled" and finding.severity != "info"
        if finding.code == BREAK:
            code = (finding.cause and finding.cause.expression) or finding.culprit_source
            found[BREAK, _entry(place, code)].append(finding)
        elif finding.code == LIMIT and finding.location in limited:
            found[LIMIT, limited[finding.location]] = [finding]
        elif (
            finding.severity == "error"
            or finding.code in _ALSO_GATED
            or (is_skipped and not finding.caused_by)
        ):
            # How many findings one such line gets depends on the calls that were looked at.
            found[finding.code, _entry(place, finding.culprit_source)] = [finding]
    return found


def _further_splits(report: Report) -> Iterator[Finding]:
    """A break is reported once, though it also splits the graph at each line that leads to it."""
    breaks = {found.site: found for found in report.breaks}
    told = {(at.file, at.line) for found in report.breaks if (at := found.culprit)}
    for graph in report.graphs:
        at, found = graph.location, breaks.get(graph.follows)
        if graph.kind == "resume" and at and found and (at.file, at.line) not in told:
            told.add((at.file, at.line))
            message = f"This line leads to the break at {found.culprit}, so the graph ends here."
            line = report.source_line(at)
            yield Finding(BREAK, "warning", message, at, culprit=at, culprit_source=line)


def _entry(place: Location | None, code: str) -> str:
    if place is None:
        return "anywhere"
    file = PurePath(place.file).name if place.cell is None else ""
    words = re.sub(r"\s+#.*", "", code).split()
    return ": ".join(filter(None, [file, place.function, " ".join(words)]))


def _too_many(name: str, recompiles: list[Recompile], allowed: int, report: Report) -> Finding:
    last = recompiles[-1]
    reasons = list(dict.fromkeys(each.failures[0].text for each in recompiles))[-_MOST_REASONS:]
    times = "once" if len(recompiles) == 1 else f"{len(recompiles)} times"
    message = (
        f"`{name}` was compiled again {times}, and the baseline has {allowed}: "
        f"{'; '.join(reasons)}."
    )
    told = (f for f in report.findings if f.code == RECOMPILE and f.location == last.location)
    finding = next(told, Finding(RECOMPILE, "warning", "", last.location))
    place = last.call or last.location
    return replace(finding, severity="warning", message=message, location=place, cost=None)


def _no_longer_compiled(known: dict[str, int], reports: Sequence[Report]) -> Iterator[Finding]:
    now = entries_of(reports).get(COMPILED, {})
    # A function that has become a part of a new and larger one is still compiled.
    added = (g for report in reports for g in report.graphs if _entered(g) not in known)
    nodes = (n for g in added if "dynamo" in g.stages for n in g.stages["dynamo"].all_nodes())
    inlined = {frame.function for node in nodes for frame in node.stack[1:]}
    for name, count in known.items():
        if now.get(name, 0) < count and name.rpartition(".")[2] not in inlined:
            message = f"`{name}` is in the baseline, and is no longer compiled."
            if name in now:
                message = (
                    f"The baseline has {count} compiled functions called `{name}`, and this run "
                    f"has {now[name]}."
                )
            yield Finding("not-compiled", "warning", message)


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    return list({(f.code, f.location, f.message): f for f in findings}.values())
