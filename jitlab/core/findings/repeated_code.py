"""`unrolled-loop` and `repeated-graph`: compile time that goes to the same code again and again."""

import collections
import re
from collections.abc import Iterator

from jitlab.core.findings._costs import cost_of_compiles
from jitlab.core.findings._remedies import UNROLLED_LOOP
from jitlab.core.findings._words import in_library, listed, quoted
from jitlab.core.report import Evidence, Finding, Graph, Location, Node, Report

_MANY_STEPS = 48
_MANY_NODES = 150
_MANY_GRAPHS = 3


def rule(report: Report) -> Iterator[Finding]:
    graphs = [graph for graph in report.graphs if "dynamo" in graph.stages and not graph.export]
    loops = (finding for graph in graphs for finding in _unrolled(graph, report))
    yield from {finding.culprit: finding for finding in loops}.values()
    recompiled = {recompile.graph for recompile in report.recompiles}
    alike: dict[object, list[Graph]] = {}
    for graph in graphs:
        key = (graph.backend, *re.sub(r"#.*", "", graph.stages["dynamo"].code).split())
        # Versions of one target's frame are recompiles, which have findings of their own.
        if graph.target and graph.id not in recompiled and not graph.follows:
            alike.setdefault((graph.location, key), []).append(graph)
    yield from (_repeated(each, report) for each in alike.values() if len(each) >= _MANY_GRAPHS)


def _unrolled(graph: Graph, report: Report) -> Iterator[Finding]:
    """A loop shows as one operation of one module, with the same stack, many times over."""
    nodes = [
        node for node in graph.stages["dynamo"].nodes if node.op.startswith("call") and node.stack
    ]
    counts = collections.Counter(map(_step, nodes))
    repeated = [node for node in nodes if counts[_step(node)] >= _MANY_STEPS]
    if len(repeated) < _MANY_NODES or graph.kind == "compiled-autograd":
        return
    line, loop = _loop_around(repeated[0], report)
    if loop is None:
        return
    steps = min(counts[_step(node)] for node in repeated)
    message = (
        f"{quoted(report.source_line(loop).rstrip(':'), 'This loop')} is unrolled: its {steps} "
        "steps "
        f"make {len(repeated):,} of the graph's {len(nodes):,} operations, and each is compiled "
        "on its own."
    )
    is_library = in_library(loop, report)
    finding = Finding(
        "unrolled-loop", "info" if is_library else "warning", message, line if is_library else loop
    )
    finding.fix, finding.culprit = "" if is_library else UNROLLED_LOOP, loop
    finding.evidence, finding.cost = (
        Evidence("pipeline", graph.id),
        cost_of_compiles([graph.id], report),
    )
    yield finding


def _step(node: Node) -> tuple[object, ...]:
    return node.target, node.module, *node.stack


def _loop_around(node: Node, report: Report) -> tuple[Location | None, Location | None]:
    """The user's line for `node`, and the innermost loop on its stack."""
    for frame in reversed(node.stack):
        lines = report.sources[frame.file].lines if frame.file in report.sources else {}
        depth = None
        for number in range(frame.line, 0, -1):
            text = lines.get(number, "def ")
            indent = len(text) - len(text.lstrip())
            if text.strip() and (depth is None or indent < depth):
                depth = indent
                if re.search(r"\bfor .+ in |^\s*while ", text):
                    return node.location, Location(frame.file, number, frame.cell, frame.function)
                if text.lstrip().startswith("def "):
                    break
    return node.location, None


def _repeated(graphs: list[Graph], report: Report) -> Finding:
    names = listed([f"`{name}`" for name in dict.fromkeys(str(graph.target) for graph in graphs)])
    message = f"{len(graphs)} targets have each compiled the same graph: {names}."
    fix = (
        "Put the modules in an `nn.ModuleList` and make that the target. Its blocks then share "
        "their compiled code."
    )
    finding = Finding(
        "repeated-graph",
        "info",
        message,
        graphs[0].location,
        fix,
        Evidence("pipeline", graphs[0].id),
    )
    finding.cost = cost_of_compiles({graph.id for graph in graphs[1:]}, report)
    return finding
