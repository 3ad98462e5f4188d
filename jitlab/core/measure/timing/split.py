"""Divides a call's time among its graphs, eager code and the compiler."""

import collections
import statistics
import time
from typing import Literal, NamedTuple

from jitlab.core.garbage import no_collections
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.rounds import VariantTimer
from jitlab.core.report import Graph
from jitlab.core.report.measurements import GraphTime, Split
from jitlab.core.source import locations
from jitlab.core.torch_api import compiled_calls
from jitlab.core.torch_api.graph_runs import GraphRecorder, LiveGraph

_MOST_CALLS, _INPUTS, _LAST_STEPS = 200, 2, 3


class _Run(NamedTuple):
    graph: LiveGraph
    backward: bool
    time_s: float


class _Call(NamedTuple):
    time_s: float
    compiling_s: float
    runs: list[_Run]


def split_call(timer: VariantTimer, budget_s: float, total_s: float) -> Split:
    """The split of a warm call, as shares of `total_s`, which is its time with no instruments."""
    calls, recorder = _record(timer, budget_s)
    # One late compile does not mean that compiling goes on.
    continues = all(call.compiling_s for call in calls[-2:])
    alike = [call for call in calls if bool(call.compiling_s) == continues]
    typical = stats.middle_half(alike, key=lambda call: call.time_s)
    mean_s = statistics.mean(call.time_s for call in typical)
    scale = 1.0 if continues or not total_s else total_s / mean_s
    known, graphs = timer.variant.graphs_by_torch_id(), []
    by_graph: dict[LiveGraph, list[_Run]] = collections.defaultdict(list)
    for run in (run for call in typical for run in call.runs):
        by_graph[run.graph].append(run)
    for live, runs in by_graph.items():
        graph, forward = known.get(live.compile_id), [run for run in runs if not run.backward]
        backward_s = sum(run.time_s for run in runs if run.backward)
        graphs.append(
            GraphTime(
                graph=graph.id if graph else live.compile_id,
                function=_function(live, graph),
                inputs=_inputs(recorder.inputs.get(live, []), graph),
                runs=len(forward) / len(typical),
                forward_s=sum(run.time_s for run in forward) * scale / len(typical),
                backward_s=backward_s * scale / len(typical),
                compile_s=graph.compile_s if graph else None,
            )
        )
    split = Split(graphs, 0.0, statistics.mean(call.compiling_s for call in typical))
    split.eager_s = max(mean_s * scale - split.total_s, 0.0)
    split.warm_up_compiles, split.warm_up_compiling_s = timer.compiles, timer.compiling_s
    split.recompiling = "continues" if continues else _outlook(timer, typical[0], recorder)
    return split


def _record(timer: VariantTimer, budget_s: float) -> tuple[list[_Call], GraphRecorder]:
    timed, variant, clock = timer.timed, timer.variant, timer.timed.clock
    recorder = GraphRecorder(clock.mark)
    calls: list[_Call] = []
    deadline = time.perf_counter() + budget_s
    while len(calls) < (2 if timer.is_long else 5) or (
        time.perf_counter() < deadline and len(calls) < _MOST_CALLS
    ):
        with (
            variant.stance(),
            no_collections(),
            recorder.recording(),
            compiled_calls.CompileCounter() as compiles,
        ):
            time_s = timed.once(variant)
        runs = [_Run(r.graph, r.backward, clock.between(r.start, r.end)) for r in recorder.runs]
        calls.append(_Call(time_s, compiles.seconds, runs))
        if compiles.count:
            recorder.look_for_graphs()
    return calls, recorder


def _outlook(
    timer: VariantTimer, call: _Call, recorder: GraphRecorder
) -> Literal["stopped", "at-limit", "every-step", "next-call"]:
    if timer.misses:
        return "at-limit"
    by_code: dict[int, list[LiveGraph]] = collections.defaultdict(list)
    for run in call.runs:
        if not run.backward:
            by_code[id(run.graph.code)].append(run.graph)
    for steps in by_code.values():
        is_dynamic = any(isinstance(size, int) for size in recorder.inputs[steps[-1]])
        alone = [graph for graph in steps[-_LAST_STEPS:] if steps.count(graph) == 1]
        if len(alone) == _LAST_STEPS and not is_dynamic:
            return "every-step"
    return "next-call" if timer.outgrows_its_graphs() else "stopped"


def _function(live: LiveGraph, graph: Graph | None) -> str:
    if graph is None:
        return locations.place(locations.start_of(live.code)).function
    if graph.target is None or graph.target in graph.function:
        return graph.function
    return f"{graph.target}: {graph.function}"


def _inputs(sizes: list[tuple[int, ...] | int | None], graph: Graph | None) -> list[str]:
    """The first inputs that are no parameters. The function's own arguments go first."""
    nodes = graph.stages["dynamo"].nodes if graph and "dynamo" in graph.stages else []
    labels = [node.label for node in nodes if node.op == "placeholder"]
    if len(labels) != len(sizes):
        labels = [""] * len(sizes)
    tensors = [(n, size) for n, size in zip(labels, sizes, strict=True) if isinstance(size, tuple)]
    own = [(name, size) for name, size in tensors if "." not in name] or tensors
    return [f"{name} {list(size)}".strip() for name, size in own[:_INPUTS]]
