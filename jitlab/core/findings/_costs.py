"""What a cause costs: the part of a call that it leaves eager, and the compiles that it adds."""

from collections.abc import Collection, Sequence

from jitlab.core.report import Break, Cost, Graph, Report

_NEGLIGIBLE = 0.005
_NEVER_CACHED = ("tracing", "guards", "other")


def cost_of_break(family: Sequence[Break], report: Report) -> Cost | None:
    """The cost of a break, which is the first of `family`, and of those that follow from it."""
    sites = {found.site for found in family}
    graphs = [graph for graph in report.graphs if graph.follows in sites]
    graphs = [graph for graph in graphs if graph.frame != _first_frame(graph, report)]
    counted = [found.eager_share for found in family if found.eager_share is not None]
    # The operations after a break would be compiled without it too, but only once.
    again = {each.graph for each in report.recompiles}
    repeated_s = sum(graph.compile_s for graph in graphs if graph.id in again)
    cost = Cost("", sum(counted) if counted else None, compile_s=repeated_s)
    parts = []
    if (measured := _measured_share(cost.eager_share, family[0].target, report)) is not None:
        cost.eager_share, cost.measured = measured, True
        parts.append(f"{_percent(measured)} of the profiled call's time is spent outside graphs")
    elif cost.eager_share is not None and cost.eager_share > 1 - _NEGLIGIBLE:
        parts.append("all of the call's tensor work runs eagerly")
    elif cost.eager_share is not None and cost.eager_share >= _NEGLIGIBLE:
        parts.append(f"about {_percent(cost.eager_share)} of the call's tensor work runs eagerly")
    elif cost.eager_share is not None:
        parts.append("next to no tensor work runs eagerly")
    if graphs:
        noun = "graph" if len(graphs) == 1 else "graphs"
        repeats = f", with {in_seconds(repeated_s)} of recompiling" if repeated_s else ""
        parts.append(f"{len(graphs)} more {noun}{repeats}")
    cost.text = "; ".join(parts)
    return cost if parts else None


def _first_frame(graph: Graph, report: Report) -> str:
    """The frame of a call's first graph. The call would have that graph without any break too."""
    call = graph.target, graph.entered
    own = (each for each in report.graphs if (each.target, each.entered or each.function) == call)
    return next(own, graph).frame


def _measured_share(share: float | None, target: str | None, report: Report) -> float | None:
    """The time outside graphs in the latest profile, divided among the breaks by their work."""
    profiles = (p for p in reversed(report.profiles) if p.target == target and not p.private)
    if (profile := next(profiles, None)) is None:
        return None
    outside = profile.split.eager_s / profile.split.total_s if profile.split else None
    if not any(graph.target == target for graph in report.graphs):
        outside = 1.0
    shares = [found.eager_share or 0 for found in report.breaks if found.target == target]
    if outside is None:
        return None
    return outside * ((share or 0) / sum(shares) if any(shares) else 1 / len(shares))


def cost_of_compiles(graphs: Collection[str], report: Report) -> Cost:
    seconds = sum(graph.compile_s for graph in report.graphs if graph.id in graphs)
    return Cost(f"{in_seconds(seconds)} of compiling", compile_s=seconds)


def cost_of_misses(graphs: Sequence[Graph], only: str = "") -> Cost:
    """The time of the phases, or of the `only` one, that a hit in the disk caches would shorten."""
    phases = (each for graph in graphs for each in graph.phases.items() if only in ("", each[0]))
    seconds = sum(spent for name, spent in phases if name not in _NEVER_CACHED)
    return Cost(f"up to {in_seconds(seconds)} of compiling", compile_s=seconds)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= _NEGLIGIBLE else "under 1%"


def in_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
