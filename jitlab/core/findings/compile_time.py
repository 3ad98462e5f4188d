"""`slow-compile`: where the time of a long compile went, and what would cut it."""

import collections
import os
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jitlab.core.findings import recompiles
from jitlab.core.findings._costs import cost_of_misses, in_seconds
from jitlab.core.findings._remedies import KEEP_THE_CACHE, UNROLLED_LOOP
from jitlab.core.findings._words import listed, quoted
from jitlab.core.report import Evidence, Finding, Graph, Remedy, Report
from jitlab.core.report.startup import MOST_TRACING_S, TimeShare

_LONG_S = 10.0
_WORTH_CUTTING, _WORTH_TELLING = 0.2, 0.05
"""These are parts of the whole time."""
_MANY_BLOCKS = 3
_MOST_TOLD = 3

Cut = tuple[float, Remedy]
"""A remedy, after the seconds that it applies to."""


def rule(report: Report) -> Iterator[Finding]:
    graphs = [graph for graph in report.graphs if not graph.export and not graph.failed]
    total, long_s = sum(graph.compile_s for graph in graphs), _long_s()
    if not total or total < long_s / 2:
        return
    phases = collections.Counter[str]()
    for graph in graphs:
        phases.update(graph.phases)
    modules = _joined(share for graph in graphs for share in graph.time_by_module)
    lines = _joined(share for graph in graphs for share in graph.time_by_line)
    cuts = [*_blocks(modules, graphs), *_loops(lines, report), *_recompiles(report)]
    cuts += [*_autotuning(phases["autotuning"]), *_plain_python(graphs)]
    cuts = sorted((cut for cut in cuts if cut[0] >= _WORTH_CUTTING * total), key=lambda c: -c[0])
    if total < long_s and not cuts:
        return
    least = _WORTH_TELLING * total
    spent = [f"{name} {in_seconds(s)}" for name, s in phases.most_common() if s >= least]
    message = f"Compiling took {in_seconds(total)}: {listed(spent, most=6)}."
    message += _estimates("module", [(_module(each), each) for each in modules], least)
    message += _estimates("line", [(each.name, each) for each in lines], least)
    longest = max(graphs, key=lambda graph: graph.compile_s)
    # A time depends on the machine's load, so it is never more than info, and fails no gate.
    finding = Finding("slow-compile", "info", message, longest.location)
    finding.evidence = Evidence("timing", longest.id)
    finding.remedies = [*(remedy for _, remedy in cuts), *_next_start(graphs, total)]
    yield finding


def _long_s() -> float:
    text = os.environ.get("JITLAB_SLOW_COMPILE") or _LONG_S
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"JITLAB_SLOW_COMPILE must be a number of seconds, not {text!r}") from None


def _joined(shares: Iterable[TimeShare]) -> list[TimeShare]:
    """The shares of all the graphs, the costliest first."""
    joined: dict[object, TimeShare] = {}
    for share in shares:
        whole = joined.setdefault((share.name, share.repeats), replace(share, seconds=0.0))
        whole.seconds += share.seconds
    return sorted(joined.values(), key=lambda share: -share.seconds)


def _module(share: TimeShare) -> str:
    name = f"`{share.name}`"
    return f"{share.repeats} repeated blocks of {name}" if share.repeats > 1 else name


def _estimates(kind: str, shares: list[tuple[str, TimeShare]], least: float) -> str:
    told = [
        f"{in_seconds(each.seconds)} for {name}" for name, each in shares if each.seconds >= least
    ]
    return f" Estimated by {kind}: {listed(told[:_MOST_TOLD])}." if told else ""


def _most_values(blocks: str, graphs: list[Graph]) -> int:
    """The most values that one guarded attribute has among the blocks, as a layer's index does."""
    attribute = re.compile(rf"{re.escape(blocks)}\[\d+\](.+)")
    values = collections.defaultdict(set)
    for guard in (guard for graph in graphs for guard in graph.guards):
        if guard.kind == "EQUALS_MATCH" and (found := attribute.fullmatch(guard.source)):
            values[found[1]].add(guard.code.rpartition(" == ")[2])
    return max(map(len, values.values()), default=1)


def _blocks(modules: list[TimeShare], graphs: list[Graph]) -> Iterator[Cut]:
    # Compiled on its own, a block would get a graph for each value.
    alike = (share for share in modules if share.repeats >= _MANY_BLOCKS)
    blocks = [share for share in alike if _most_values(share.name, graphs) <= share.repeats / 2]
    if not blocks:
        return
    saved_s = sum(share.seconds * (1 - 1 / share.repeats) for share in blocks)
    names = list(dict.fromkeys(share.name for share in blocks))
    each = names[0] if len(names) == 1 else f"({', '.join(f'*{name}' for name in names)})"
    # `block.compile()` would compile nothing of a stock layer.
    text = (
        "Compile the repeated blocks and not the whole, so that they share one graph: "
        f"`for block in {each}: block.forward = torch.compile(block.forward)`. "
        f"The repeats take about {in_seconds(saved_s)}."
    )
    yield saved_s, Remedy(text, alters="What lies outside the blocks then runs eagerly.")


def _loops(lines: list[TimeShare], report: Report) -> Iterator[Cut]:
    if repeated := [share for share in lines if share.repeats > 1]:
        first, seconds = repeated[0], sum(share.seconds for share in repeated)
        line = quoted(report.source_line(first.location), "The line")
        text = (
            f"{line} at {first.name} is traced {first.repeats} times, as in an unrolled loop, and "
            f"such lines take about {in_seconds(seconds)}. {UNROLLED_LOOP}"
        )
        yield seconds, Remedy(text)


def _recompiles(report: Report) -> Iterator[Cut]:
    again = {each.graph for each in report.recompiles}
    if seconds := sum(graph.compile_s for graph in report.graphs if graph.id in again):
        told = (finding for finding in recompiles.rule(report) if finding.remedies)
        costliest = max(told, key=lambda f: f.cost.compile_s if f.cost else 0, default=None)
        remedy = costliest.remedies[0] if costliest else Remedy("See the `recompile` findings.")
        yield seconds, replace(remedy, text=f"Recompiles take {in_seconds(seconds)}. {remedy.text}")


def _autotuning(seconds: float) -> Iterator[Cut]:
    text = (
        f"Autotuning takes {in_seconds(seconds)}. While you develop, leave out the mode "
        '"max-autotune" and the options `max_autotune` and `max_autotune_gemm`.'
    )
    yield seconds, Remedy(text, alters="Calls may then be slower.", options={"mode": "None"})


def _plain_python(graphs: list[Graph]) -> Iterator[Cut]:
    traced = [graph for graph in graphs if "dynamo" in graph.stages]
    nodes = (node for graph in traced for node in graph.stages["dynamo"].all_nodes())
    operations = sum(node.op.startswith("call") for node in nodes)
    seconds = sum(graph.phases.get("tracing", 0) for graph in traced)
    text = (
        f"Tracing takes {in_seconds(seconds)} and finds few operations ({operations}). Dynamo "
        "interprets plain Python slowly, so do what needs no tensor outside the compiled code."
    )
    yield seconds - MOST_TRACING_S * operations, Remedy(text)


def _next_start(graphs: list[Graph], total: float) -> Iterator[Remedy]:
    states = [(graph, graph.cache.state) for graph in graphs if graph.cache]
    spared_s = cost_of_misses([graph for graph, state in states if state == "miss"]).compile_s
    served_s = sum(g.compile_s for g, state in states if state == "hit" and not g.precompiled)
    if spared_s >= _WORTH_CUTTING * total:
        text = f"The disk caches can spare the next start up to {in_seconds(spared_s)}."
        yield Remedy(f"{text} {KEEP_THE_CACHE.text}")
    if served_s >= _WORTH_CUTTING * total:
        yield Remedy(
            "The disk caches served the graphs, but Dynamo traces at every start. To skip that, "
            "save `torch.compile(f, fullgraph=True).aot_compile((args, kwargs))`, and open it with "
            "`torch.compiler.load_compiled_function`."
        )
