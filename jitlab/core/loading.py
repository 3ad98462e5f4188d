"""`load` and `diff`: reports from a saved file, a `TORCH_TRACE` log, or a folder of ranks."""

import io
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jitlab.core.capture.assemble.merge import merge
from jitlab.core.capture.trace_files.lines import is_record
from jitlab.core.capture.trace_files.reader import read_log
from jitlab.core.findings import by_severity
from jitlab.core.findings import logs as log_findings
from jitlab.core.findings import ranks as rank_findings
from jitlab.core.imports import uninterrupted
from jitlab.core.report import Finding, Report
from jitlab.core.report.diff import Diff, compare
from jitlab.core.report.disk import FileError, is_pt2, reading
from jitlab.core.report.files import NotAReport, parse
from jitlab.core.report.growing_file import parts_with_tail
from jitlab.core.report.logs_and_ranks import Divergence, Rank
from jitlab.core.report.ranks import compiles_of, first_divergence
from jitlab.core.report.redaction import without_elements
from jitlab.core.report.report import families

_HEAD = 64_000
"""How many characters of a file decide its kind."""
_KINDS = {
    "<": "an HTML or XML page. A browser opens a saved inspector; jitlab loads the JSON form",
    "PK\x03\x04": "a zip archive, such as a checkpoint from `torch.save`",
}
_SUFFIXES = (".json", ".log", ".json.gz", ".log.gz")


def load(path: str | os.PathLike[str]) -> Report:
    """Open a saved report, a `TORCH_TRACE` log, or a folder of either. It runs no code.

    A folder that holds several ranks gives the report of the first one to diverge from the others,
    with the comparison in `ranks`, `divergence` and the findings.
    """
    source = Path(path).expanduser()
    if is_pt2(source):
        raise NotAReport(
            f"{source} is an exported program or a package. Opening one can run its code, so "
            "`load` does not. Give it to `jitlab.inspect`, `report` or `diff`."
        )
    return _load_folder(source) if source.is_dir() else _load_file(source)


def load_processes(report: Report, path: Path) -> list[Report]:
    """`report`, which was loaded from `path`, and those of its job's other processes."""
    if path.is_dir():
        files = [Path(rank.path) for rank in report.ranks]
        files += sorted(path.glob("*.workers/process_*.json"))
    else:
        files = sorted(workers_folder(path).glob("process_*.json"))
    return [report, *map(_load_file, files)]


def workers_folder(output: Path) -> Path:
    """Where the processes that a script has started leave their reports."""
    return output.with_name(f"{output.name}.workers")


def diff(a: object, b: object, *, trust: bool = False) -> Diff:
    """What changed from `a` to `b`. Each is a path for `load`, or whatever `report` takes."""
    reports = [report_of(a, trust), report_of(b, trust)]
    if any(each.environment.has_hidden_numbers for each in reports):
        # A number that only one side has hidden is no difference.
        reports = [without_elements(each) for each in reports]
    return compare(*reports)


def report_of(subject: object, trust: bool) -> Report:
    """The report of a path for `load`, or of whatever `report` takes."""
    if isinstance(subject, Report):
        return subject
    if isinstance(subject, str | os.PathLike) and not is_pt2(subject):
        return load(subject)
    with uninterrupted():
        from jitlab.core import api
    return api.report(subject, trust=trust)


def _load_file(path: Path, last_start: Iterable[str] = ()) -> Report:
    with reading(path) as stream:
        head = stream.read(_HEAD)
        if head.lstrip().startswith("{"):
            return _with_tail(parse(head + stream.read(), path), path)
        if any(map(is_record, head.split("\n"))):
            lines = itertools.chain(io.StringIO(head + stream.readline()), stream)
            return read_log(lines, path, last_start)
    if not head.strip():
        raise NotAReport(f"{path} is empty.")
    kind = next((kind for start, kind in _KINDS.items() if head.lstrip().startswith(start)), None)
    if kind is None and head[257:262] == "ustar":
        kind = "a tar archive. Unpack it, and load the folder"
    raise NotAReport(f"{path} is {kind or 'neither a jitlab report nor a TORCH_TRACE log'}.")


def _with_tail(report: Report, path: Path) -> Report:
    parts = parts_with_tail(report, path)
    if parts[0] is report:
        return report
    whole = merge(parts, live=False)
    whole.environment.world_size = report.environment.world_size
    return whole


class _Member(NamedTuple):
    """What a comparison needs of one file. A large job's reports would not fit in memory."""

    rank: Rank
    is_ranked: bool
    world_size: int | None
    findings: list[Finding]
    is_log: bool

    @property
    def name(self) -> str:
        if self.is_ranked:
            return f"rank {self.rank.number}"
        return Path(self.rank.path).stem.replace("_", " ") or "the script's own process"


def _member(report: Report, path: str) -> _Member:
    environment = report.environment
    rank = Rank(environment.rank or 0, path, list(compiles_of(report)))
    is_ranked, is_log = environment.rank is not None, bool(report.logs)
    return _Member(rank, is_ranked, environment.world_size, report.findings, is_log)


def with_workers(own: Report, folder: Path) -> Report:
    """A script's report, with the findings of the processes that it started and that compiled.

    It has the graphs of the first rank to diverge, or else its own, or else its first worker's.
    """
    if not any(folder.glob("process_*.json")):
        return own
    members, unread, _ = _survey(folder)
    members.sort(key=lambda member: member.rank.number)
    script = _member(own, "")
    if script.rank.compiles:
        members.insert(0, script)
    # Several with one rank are of several jobs, or are a rank's own workers.
    ranked = {member.rank.number: member for member in members if member.is_ranked}
    is_job = len(ranked) == sum(member.is_ranked for member in members) > 1
    ranks = [ranked[number].rank for number in sorted(ranked)] if is_job else []
    divergence = first_divergence(ranks)
    shown = ranked[min(_compiling(ranks, divergence))] if divergence else members[0]
    report = own if shown is script else _load_file(Path(shown.rank.path))
    if shown is not script:
        report.title = f"{own.title}, {shown.name}"
    report.gaps += [gap for gap in own.gaps if gap not in report.gaps]
    job = Report(unread=unread, ranks=ranks, divergence=divergence, environment=report.environment)
    return _of_job(report, job, [each for each in (*members, script) if each is not shown])


def _load_folder(folder: Path) -> Report:
    members, unread, first = _survey(folder)
    # Other processes of a job, and its earlier runs, leave files in the same folder.
    newest = next((m for m in members if m.rank.compiles), members[0])
    chosen: dict[int, _Member] = {}
    left_out = []
    for member in sorted(members, key=lambda m: not m.rank.compiles):
        same_job = (member.is_ranked, member.world_size) == (newest.is_ranked, newest.world_size)
        if same_job and member.rank.number not in chosen:
            chosen[member.rank.number] = member
        elif member.rank.compiles:
            left_out.append(Path(member.rank.path).name)

    ranks = [chosen[number].rank for number in sorted(chosen)]
    divergence = first_divergence(ranks)
    shown = chosen[min(_compiling(ranks, divergence))] if divergence else chosen[ranks[0].number]
    report = first if shown is members[0] else _load_file(Path(shown.rank.path))
    report = _against_last_start(report, shown, members[members.index(shown) + 1 :])
    job = Report(unread=unread, superseded=left_out, environment=report.environment)
    if newest.is_ranked:
        job.ranks, job.divergence = ranks, divergence
        report.title = f"{folder.resolve().name}, rank {shown.rank.number}"
    return _of_job(report, job, [member for member in chosen.values() if member is not shown])


def _against_last_start(report: Report, shown: _Member, older: list[_Member]) -> Report:
    """A log's report again, with its cache misses told against the run before it."""
    caches = filter(None, (graph.cache for graph in report.graphs))
    has_miss = any(each.state == "miss" for cache in caches for each in cache.lookups)
    runs = (m.rank for m in older if m.is_log and m.rank.number == shown.rank.number)
    last = next((rank for rank in runs if rank.compiles), None)
    if not (shown.is_log and has_miss and last):
        return report
    with reading(Path(last.path)) as lines:
        return _load_file(Path(shown.rank.path), lines)


def _of_job(report: Report, job: Report, members: list[_Member]) -> Report:
    """One member's `report`, with what is known of its `job`, and the other members' findings."""
    report.ranks, report.divergence = job.ranks, job.divergence
    report.unread, report.superseded = job.unread, job.superseded
    own, others = report.findings, _unlike(report.findings, members)
    about_job = [*rank_findings.rule(job), *log_findings.rule(job)]
    ordered = sorted(families([*about_job, *own, *others]), key=by_severity)
    report.findings = [finding for family in ordered for finding in family]
    return report


def _compiling(ranks: list[Rank], divergence: Divergence) -> list[int]:
    """The oddest ranks that have a compile to show at the point of divergence."""
    lengths = {rank.number: len(rank.compiles) for rank in ranks}
    return next(group for group in divergence.groups if lengths[group[0]] > divergence.index)


def _survey(folder: Path) -> tuple[list[_Member], list[str], Report]:
    """The folder's files, newest first; why any could not be read; and the newest one's report."""
    try:
        files = [f for f in folder.iterdir() if f.name.lower().endswith(_SUFFIXES) and f.is_file()]
    except OSError as error:
        raise FileError(f"Cannot read {folder}: {error.strerror}.") from None
    members, unread, first = [], [], None
    for file in sorted(files, key=lambda file: (-file.stat().st_mtime, file.name)):
        try:
            report = _load_file(file)
        except NotAReport:
            continue
        except FileError as error:
            unread.append(str(error))
            continue
        if not report.ranks:  # A saved comparison is not one of the ranks that it compares.
            first = first or report
            members.append(_member(report, str(file)))
    if first is None:
        raise FileError(
            " ".join(unread)
            or f"{folder} holds no jitlab report (.json) or TORCH_TRACE log (.log)."
        )
    return members, unread, first


def _unlike(own: list[Finding], others: list[_Member]) -> list[Finding]:
    """The findings that only other ranks have, once each. Their evidence is in another file."""

    def kind(finding: Finding) -> object:
        return finding.code, finding.severity, str(finding.location)

    seen, unlike = set(map(kind, own)), []
    for member in sorted(others, key=lambda member: member.rank.number):
        for finding in member.findings:
            if kind(finding) not in seen:
                seen.add(kind(finding))
                message = f"On {member.name}: {finding.message}"
                unlike.append(replace(finding, message=message, evidence=None))
    return unlike
