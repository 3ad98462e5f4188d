"""The words at the top of every form of a report."""

import collections

from jitlab.core.report import Graph, Report
from jitlab.widgets.units import count, seconds


def title(report: Report) -> str:
    return report.title or ", ".join(target.name for target in report.targets) or "Report"


def facts(report: Report) -> list[str]:
    """The summary line after the title, such as "inductor, cpu", "2 graphs" and "1 break"."""
    backends = [target.backend for target in report.targets]
    backends += [graph.backend for graph in report.graphs]
    devices = [graph.device for graph in report.graphs]
    setting = ", ".join(dict.fromkeys(filter(None, backends + devices)))
    parts = [setting] if setting else []
    waiting = any(target.status == "waiting" for target in report.targets)
    if waiting and not (report.graphs or report.breaks or report.failures):
        return [*parts, "waiting for a call"]
    parts.append(count(len(report.graphs), "graph"))
    counted = {
        "break": len(report.breaks),
        "recompile": len(report.recompiles),
        "kernel": len(report.kernels),
    }
    parts += [count(number, noun) for noun, number in counted.items() if number]
    if total := sum(graph.compile_s for graph in report.graphs):
        parts.append(f"compiled in {seconds(total)}")
    parts += _sources(report.graphs)
    if report.environment.has_hidden_numbers:
        parts.append("tensor values hidden")
    return parts


def source_of(graph: Graph) -> str:
    """Where a graph's code came from, unless it was simply compiled."""
    if graph.precompiled:
        return "precompiled" if graph.precompiled == "made" else "loaded"
    state = graph.cache.state if graph.cache else "hit" if graph.cached else ""
    return {"hit": "cached", "partial": "partly cached"}.get(state, "")


def _sources(graphs: list[Graph]) -> list[str]:
    counts = collections.Counter(filter(None, map(source_of, graphs)))
    return [f"{number} {source}" for source, number in counts.items()]
