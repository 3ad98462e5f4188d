"""What changed between two reports.

Graphs are paired by function and code, and then by function and order. The inputs of exports are
paired by position, unless both were recorded.
"""

import difflib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from jitlab.core.report.base import Data, Location, Shown
from jitlab.core.report.exports import Export
from jitlab.core.report.graphs import Graph, Saved, Stage
from jitlab.core.report.kernels import Kernel
from jitlab.core.report.report import Report

T = TypeVar("T")

_NOISE = re.compile(
    r"^\s*(#.*|class \S+\(torch\.nn\.Module\):)?$\n?|;  (\w+ = )+None$", re.MULTILINE
)


class Change(Data):
    kind: Literal["added", "removed", "changed"]
    subject: str
    before: str = ""
    after: str = ""
    location: Location | None = None
    patch: str = ""
    """A unified diff of its code."""


class Figure(Data):
    """A quantity in both reports. None where one of them lacks it."""

    name: str
    before: float | None
    after: float | None


class Diff(Shown):
    """What changed between two reports. Code that only moved has not changed."""

    counts: list[Figure] = []
    graphs: list[Change] = []
    breaks: list[Change] = []
    recompiles: list[Change] = []
    guards: list[Change] = []
    """Of the graphs that both reports have, as is `saved`."""
    kernels: list[Change] = []
    saved: list[Change] = []
    hooks: list[Change] = []
    config: list[Change] = []
    saved_nbytes: tuple[int, int] = (0, 0)
    """The memory kept for backward, inputs aside."""
    timings: list[Figure] = []
    """In seconds."""
    notes: list[str] = []
    """What was not compared, though a reader might expect it."""

    @property
    def changes(self) -> dict[str, list[Change]]:
        """The sections that are not empty. Timings never repeat, so they are not among them."""
        names = ("graphs", "breaks", "recompiles", "guards", "kernels", "saved", "hooks", "config")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def compare(old: Report, new: Report) -> Diff:
    result = Diff(
        counts=_figures(_counts(old), _counts(new)),
        breaks=_listed(_breaks(old), _breaks(new)),
        recompiles=_listed(_recompiles(old), _recompiles(new)),
        hooks=_listed(_hooks(old), _hooks(new)),
        config=_listed(_config(old, new), _config(new, old)),
        saved_nbytes=(_saved_nbytes(old), _saved_nbytes(new)),
        timings=_figures(dict(_timings(old)), dict(_timings(new))),
    )
    for before, after in _paired_graphs(old.graphs, new.graphs):
        result.kernels += _kernel_changes(
            before.kernels if before else [], after.kernels if after else []
        )
        if before and after:
            result.graphs += _graph_changes(before, after)
            result.guards += _listed(_guards(before, after), _guards(after, after))
            result.guards += _contract_changes(before.export, after.export)
            result.saved += _listed(_saved(before, after), _saved(after, after))
        elif after:
            result.graphs.append(Change("added", _title(after), "", _size(after), after.location))
        elif before:
            result.graphs.append(
                Change("removed", _title(before), _size(before), "", before.location)
            )
    if old.previews and new.previews:
        result.kernels += _kernel_changes(old.previews, new.previews)
    if _ships_weights(old) and _ships_weights(new):
        result.notes.append(
            "The values of the weights were not compared. `check` with `against` compares results."
        )
    return result


def _paired(
    old: Sequence[T], new: Sequence[T], *keys: Callable[[T], Hashable]
) -> list[tuple[T | None, T | None]]:
    """Pair the items in order, by the first key on which they agree."""
    left = dict(enumerate(old))
    partners: dict[int, T] = {}
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in left.items():
            waiting[key(item)].append(index)
        for index, item in enumerate(new):
            if index not in partners and (found := waiting.get(key(item))):
                partners[index] = left.pop(found.popleft())
    gone: list[tuple[T | None, T | None]] = [(item, None) for item in left.values()]
    return gone + [(partners.get(index), item) for index, item in enumerate(new)]


Item = tuple[str, str, Location | None]
"""A subject, what is so of it, and where."""


def _listed(old: Sequence[Item], new: Sequence[Item]) -> list[Change]:
    changes = []
    for before, after in _paired(old, new, lambda item: item[:2], lambda item: item[0]):
        if before and after and before[1] != after[1]:
            changes.append(Change("changed", after[0], before[1], after[1], after[2]))
        elif after and not before:
            changes.append(Change("added", after[0], "", after[1], after[2]))
        elif before and not after:
            changes.append(Change("removed", before[0], before[1], "", before[2]))
    return changes


def _figures(old: dict[str, float], new: dict[str, float]) -> list[Figure]:
    return [Figure(name, old.get(name), new.get(name)) for name in old | new]


def _counts(report: Report) -> dict[str, float]:
    return {
        "graphs": len(report.graphs),
        "breaks": len(report.breaks),
        "recompiles": len(report.recompiles),
        "guards": sum(len(graph.guards) for graph in report.graphs),
        "kernels": len(report.kernels),
        "errors": sum(finding.severity == "error" for finding in report.findings),
    }


def _timings(report: Report) -> Iterator[tuple[str, float]]:
    if report.graphs:
        yield "compile time", sum(graph.compile_s for graph in report.graphs)
    phases: Counter[str] = Counter()
    for graph in report.graphs:
        phases.update(graph.phases)
    yield from ((f"compile time: {phase}", seconds) for phase, seconds in phases.items())
    if checks := [graph.guard_s for graph in report.graphs if graph.guard_s is not None]:
        yield "guard checks", sum(checks)
    for bench in report.benches:
        for timing in (bench.baseline, *bench.timings.values()):
            if timing.median_s:
                work = " with backward" if bench.backward else ""
                yield f"`{bench.target}`{work}, {timing.name}", timing.median_s
    for profile in report.profiles:
        yield f"`{profile.target}`, profiled", profile.total_s


def _breaks(report: Report) -> list[Item]:
    return [
        (
            found.reason,
            f"`{line}`" if (line := report.source_line(found.location)) else "",
            found.location,
        )
        for found in report.breaks
    ]


def _recompiles(report: Report) -> list[Item]:
    limits = [(f"`{hit.function}`", "reached its limit", hit.location) for hit in report.limits]
    return [(f"`{r.function}`", r.reason, r.location) for r in report.recompiles] + limits


def _ships_weights(report: Report) -> bool:
    ports = (port for graph in report.graphs if graph.export for port in graph.export.signature)
    return any(port.kind in ("parameter", "buffer", "constant") for port in ports)


def _contract_changes(old: Export | None, new: Export | None) -> list[Change]:
    """A package whose build was not seen lacks its inputs' names, and has 2 for no minimum."""
    old, new = old or Export(), new or Export()
    is_exact = old.was_watched and new.was_watched
    before, after = _contract(old, is_exact), _contract(new, is_exact)
    if not is_exact and len(before) == len(after):
        before = [(item[0], *own[1:]) for own, item in zip(before, after, strict=True)]
    return _listed(before, after)


def _contract(export: Export, is_exact: bool) -> list[Item]:
    """What an export has in the place of guards."""
    # A package lists no argument that was fixed to a Python value.
    inputs = (p for p in export.signature if p.kind == "input" and (is_exact or p.dtype))
    items: list[Item] = [(f"`{p.name}`", p.dtype or p.value, p.location) for p in inputs]
    for each in export.dimensions:
        low = each.low if each.low and (is_exact or each.low > 2) else None
        sizes = str(each.size) if each.is_fixed else _span(low, each.high)
        items.append((f"`{each.name}`", sizes, each.location))
    return items


def _span(low: int | None, high: int | None) -> str:
    if low is None:
        return "any size" if high is None else f"up to {high}"
    return f"{low} or more" if high is None else f"{low} to {high}"


def _hooks(report: Report) -> list[Item]:
    return [(f"`{h.name}` on `{h.owner}`", h.placement, h.location) for h in report.hooks]


def _config(report: Report, other: Report) -> list[Item]:
    """The settings of `report` that `other` could have too: only a log has all of them."""
    settings = dict(report.environment.versions) if other.environment.versions else {}
    if report.logs and other.logs:
        settings |= report.logs[0].config
    elif report.logs or other.logs:
        return [(f"`{name}`", settings.get(name, ""), None) for name in ("python", "torch")]
    settings |= report.environment.config
    backends = [target.backend for target in report.targets] + [g.backend for g in report.graphs]
    settings["backend"] = ", ".join(sorted(set(filter(None, backends))))
    if other.graphs and report.graphs:
        settings["device"] = ", ".join(sorted({graph.device for graph in report.graphs} - {""}))
    for target in report.targets:
        prefix = f"{target.name}: " if len(report.targets) > 1 else ""
        settings |= {prefix + name: v for name, v in target.options.items() if name != "backend"}
    return [(f"`{name}`", value, None) for name, value in settings.items() if value]


def _paired_graphs(
    old: Sequence[Graph], new: Sequence[Graph]
) -> list[tuple[Graph | None, Graph | None]]:
    """The graphs in pairs. Functions with no namesake count as versions of one another."""
    shared = {graph.function for graph in old} & {graph.function for graph in new}

    def function(graph: Graph) -> str:
        return graph.function if graph.function in shared else ""

    def first_code(graph: Graph) -> str:
        return next((_code(stage) for stage in graph.stages.values()), "")

    return _paired(
        old, new, lambda g: (function(g), first_code(g)), lambda g: (function(g), g.kind)
    )


def _title(graph: Graph) -> str:
    resumed = ", resumed" if graph.kind == "resume" else ""
    return f"`{graph.function}`{resumed} (graph {graph.id})"


def _code(stage: Stage) -> str:
    """A stage's code without the comments, which name files and lines."""
    return _NOISE.sub("", stage.code)


def _operations(stage: Stage) -> Counter[str]:
    own = Counter(node.target for node in stage.nodes if node.op.startswith("call_"))
    return sum(map(_operations, stage.subgraphs.values()), own)


def _size(graph: Graph) -> str:
    return _count(_operations(next(iter(graph.stages.values()), Stage(""))))


def _patch(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2)
    return "\n".join(list(lines)[2:])


def _graph_changes(old: Graph, new: Graph) -> Iterator[Change]:
    """One change for the graph, in the words of the first stage that differs."""
    patches = {
        name: patch
        for name, stage in new.stages.items()
        if name in old.stages and (patch := _patch(_code(old.stages[name]), _code(stage)))
    }
    # A backend's own stages come and go with it, and with whether backward has run.
    was, now = ("with" if "backward" in graph.stages else "without" for graph in (old, new))
    if patches:
        name = next(iter(patches))
        before, after = _operations(old.stages[name]), _operations(new.stages[name])
        was = f"{name}: {_count(before)}{_among(before - after)}"
        now = f"{_count(after)}{_among(after - before)}"
        if before == after:
            was, now = "", f"{name}: the same ops, with other shapes, constants or order"
    elif was != now:
        was, now = f"{was} backward", f"{now} backward"
    else:
        return
    patch = "\n".join(f"=== {name}\n{text}" for name, text in patches.items())
    yield Change("changed", _title(new), was, now, new.location, patch)


def _count(operations: Counter[str]) -> str:
    return "1 op" if operations.total() == 1 else f"{operations.total()} ops"


def _among(operations: Counter[str]) -> str:
    named = [f"{n} `{op}`" if n > 1 else f"`{op}`" for op, n in operations.most_common(4)]
    rest = f" and {len(operations) - 4} more" if len(operations) > 4 else ""
    return f" (with {', '.join(named)}{rest})" if named else ""


def _guards(graph: Graph, named: Graph) -> list[Item]:
    return [(f"`{g.source}` in graph {named.id}", g.text, g.location) for g in graph.guards]


def _saved(graph: Graph, named: Graph) -> list[Item]:
    labels = {node.name: node.label for node in graph.stages.get("forward", Stage("")).nodes}

    def item(saved: Saved) -> Item:
        name = saved.label or labels.get(saved.name) or saved.name
        shape = ", ".join(map(str, saved.shape))
        return f"`{name}` in graph {named.id}", f"{saved.dtype}[{shape}]", saved.location

    return list(map(item, graph.saved))


def _saved_nbytes(report: Report) -> int:
    return sum(
        saved.nbytes for graph in report.graphs for saved in graph.saved if not saved.is_input
    )


def _kernel_changes(old: Sequence[Kernel], new: Sequence[Kernel]) -> Iterator[Change]:
    def family(kernel: Kernel) -> Hashable:
        return kernel.phase, re.sub(r"_\d+$", "", kernel.name)

    def body(kernel: Kernel) -> str:
        """A kernel's code without the numbers that shift with its neighbours."""
        code = kernel.code.replace(kernel.name, "kernel")
        return (
            re.sub(r"\b(buf|arg|primals_)\d+", r"\1", code)
            if kernel.language == "library"
            else code
        )

    def change(kind: Any, kernel: Kernel, patch: str = "") -> Change:
        subject = f"`{kernel.name}` ({kernel.phase}, graph {kernel.graph})"
        return Change(kind, subject, location=next(iter(kernel.locations), None), patch=patch)

    for before, after in _paired(old, new, lambda kernel: (family(kernel), body(kernel)), family):
        if before and after:
            if body(before) != body(after):
                yield change("changed", after, _patch(before.code, after.code))
        elif kernel := after or before:
            yield change("added" if after else "removed", kernel)
