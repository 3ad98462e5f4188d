"""Records the memory of one eager call and of one compiled call."""

import dataclasses
from typing import Any

from jitlab.core.errors import JitlabError
from jitlab.core.garbage import no_collections
from jitlab.core.measure.correctness.run_once import flatten
from jitlab.core.measure.intercept_kernels import intercepted
from jitlab.core.measure.memory.levels import levels
from jitlab.core.measure.memory.lifetimes import Lifetimes
from jitlab.core.measure.memory.makers import GraphMakers, SourceMakers
from jitlab.core.measure.memory.tracer import TooMuchPython, Tracer, views_in
from jitlab.core.measure.memory.traces import place_points, trace_of
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.report.memory import Memory, MemoryTrace
from jitlab.core.torch_api import allocator
from jitlab.core.torch_api.graph_runs import GraphRecorder, GraphRun
from jitlab.core.trials.subject import Variant


class NotRecorded(JitlabError):
    """The memory of a call could not be recorded. The message says why."""


def record_memory(timed: TimedCall, variant: Variant) -> Memory:
    """The memory of a warm call. Raises `NotRecorded`."""
    if timed.trial.subject.uses_threads:
        raise NotRecorded("the call uses other threads, whose allocations are not seen")
    try:
        eager, compiled = (_trace(timed, v) for v in (timed.trial.subject.eager, variant))
    except allocator.NoAddresses as error:
        raise NotRecorded(str(error)) from error
    except TooMuchPython:
        raise NotRecorded("the call runs too much Python to follow. Profile a part of it") from None
    place_points([eager, compiled])
    return Memory(
        peak_nbytes=compiled.points[compiled.peak].nbytes,
        eager_peak_nbytes=eager.points[eager.peak].nbytes,
        at_peak=compiled.alive_at(compiled.peak),
        compiled=compiled,
        eager=eager,
        before_nbytes=_before_nbytes(timed),
    )


def _trace(timed: TimedCall, variant: Variant) -> MemoryTrace:
    def noting_result(*args: Any, **kwargs: Any) -> Any:
        result = variant.fn(*args, **kwargs)
        tracer.note_result(dict(flatten("result", result, trial.state.objects)))
        return result

    trial = timed.trial
    tracer = Tracer({id(program.namespace) for program in variant.programs()})
    graphs = GraphRecorder(tracer.boundary)
    # A program whose kernels are intercepted calls each from Python, where its buffers have names.
    one_by_one = intercepted(
        variant.programs(), lambda _, real, args, kwargs: real(*args, **kwargs)
    )
    with variant.stance(), no_collections(), graphs.recording(), one_by_one:
        work = timed.prepare(dataclasses.replace(variant, fn=noting_result))
        with allocator.recording(trial.device, addresses=True) as events, tracer.tracing():
            outcome = work()
    source = SourceMakers(trial.state.objects, trial.location)
    lifetimes = Lifetimes(events, tracer.notes, source, _graph_makers(variant, graphs.runs))
    _name_survivors(lifetimes, timed, outcome)
    return trace_of(lifetimes, levels(events))


def _graph_makers(variant: Variant, runs: list[GraphRun]) -> dict[int, GraphMakers | None]:
    """What names the graph that runs from each of the tracer's boundaries on."""
    makers = {}
    for torch_id, graph in variant.graphs_by_torch_id().items():
        # The parts of a graph that DDP split repeat each other's names.
        if "dynamo" in graph.stages and not any(
            s.code.startswith("# Part") for s in graph.stages.values()
        ):
            for backward in {run.backward for run in runs if run.graph.compile_id == torch_id}:
                makers[torch_id, backward] = GraphMakers(
                    graph, "backward" if backward else "forward"
                )
    starts = {run.start: makers.get((run.graph.compile_id, run.backward)) for run in runs}
    return dict.fromkeys(run.end for run in runs) | starts


def _name_survivors(lifetimes: Lifetimes, timed: TimedCall, outcome: Any) -> None:
    gradients = {name: tensor.grad for name, tensor in timed.trial.inputs if tensor.is_leaf}
    if timed.backward:
        gradients |= timed.by_input(outcome)
    for name, gradient in gradients.items():
        for view in views_in(name, gradient).values():
            lifetimes.outlives(f"{name}.grad", view, "gradient", f"the gradient of `{name}`")
    unexplained = {
        address
        for address, content in lifetimes.alive.items()
        if all(hold.end < lifetimes.end for hold in content.holds)
    }
    for name, tensor in timed.trial.snapshot().tensors if unexplained else ():
        for view in views_in(name, tensor).values():
            if view.address in unexplained:
                lifetimes.outlives(name, view, "variable", f"kept in `{name}`")


def _before_nbytes(timed: TimedCall) -> int:
    trial = timed.trial
    tensors = (t for _, t in trial.state.tensors if views_in("", t) and t.device == trial.device)
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
