"""Splits the time of a compiled call into kernels, library calls, guards and the rest."""

import collections
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from jitlab.core.measure.intercept_kernels import intercepted
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.rounds import VariantTimer
from jitlab.core.measure.timing.timed_call import TimedCall, streak
from jitlab.core.report import Graph, Kernel
from jitlab.core.report.measurements import ProfileRow, Span
from jitlab.core.targets.target import LiveProgram
from jitlab.core.torch_api import compiled_calls, profiler
from jitlab.core.torch_api.tensor_internals import tree_leaves
from jitlab.core.trials.subject import Variant

_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_RECOMPILES = 3, 1000, 10
_MOST_AHEAD_S = 0.05


class _TimedLaunch(NamedTuple):
    kernel: Kernel
    start_s: float
    time_s: float


class _CallTimes(NamedTuple):
    time_s: float
    launches: list[_TimedLaunch]


@dataclass
class Breakdown:
    rows: list[ProfileRow]
    total_s: float
    unprofiled_s: float
    timeline: list[Span]
    has_cuda_graphs: bool
    """If so, the rows are not of their replay, but of their kernels launched one by one."""

    def time_s(self, *kinds: str) -> float:
        return sum(row.time_s for row in self.rows if row.kind in kinds)


def break_down(
    timer: VariantTimer, budget_s: float, in_turn: Callable[[], None] = lambda: None
) -> Breakdown:
    """The rows of a warm call: means over the middle half of its runs, so that they add up.

    `in_turn` is called once a round, to time something else under the same conditions.
    """
    timed, variant = timer.timed, timer.variant
    variant.find_programs(lambda: timed.block(variant, 1))
    programs = variant.programs()
    calls, unprofiled_s = _time_launches(timer, programs, budget_s, in_turn)
    typical = stats.middle_half(calls, key=lambda call: call.time_s)
    total_s = statistics.mean(call.time_s for call in typical)
    repeats = 1 if timer.is_long else 3 if total_s > 0.01 else 9
    activities, traffic, has_cuda_graphs = _watch(timed, variant, programs, repeats)
    quietest = min(activities, key=lambda seen: sum(op.time_s for op in seen.operators))
    operators = [op for op in quietest.operators if _computes(op)]

    rows = _kernel_rows(variant, typical, traffic)
    guard_s = statistics.median(seen.guard_s for seen in activities)
    frames = len(quietest.regions)
    others = [*_operator_rows(operators), ProfileRow("guards", "guards", guard_s, 0, frames)]
    # These were timed under torch's profiler, which slows small operators.
    rest_s = total_s - sum(row.time_s for row in rows)
    if (claimed_s := sum(row.time_s for row in others)) > rest_s:
        for row in others:
            row.time_s *= rest_s / claimed_s
    wrapper_s = max(rest_s - claimed_s, 0.0)
    rows += [*others, ProfileRow("wrapper", "wrapper", wrapper_s, 0, frames)]
    for row in rows:
        row.share = row.time_s / total_s
    rows.sort(key=lambda row: -row.time_s)
    timeline = _timeline(typical[len(typical) // 2], operators)
    return Breakdown(rows, total_s, unprofiled_s, timeline, has_cuda_graphs)


def _time_launches(
    timer: VariantTimer, programs: list[LiveProgram], budget_s: float, in_turn: Callable[[], None]
) -> tuple[list[_CallTimes], float]:
    timed, variant = timer.timed, timer.variant
    clock, mark = timed.clock, timed.clock.mark
    marks: list[tuple[Kernel, Any, Any]] = []

    def through(kernel: Kernel, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start = mark()
        result = fn(*args, **kwargs)
        marks.append((kernel, start, mark()))
        return result

    def one_call() -> _CallTimes:
        call = marked_call(0.0)
        if not clock.cuda:
            return call
        # Between two events, an idle GPU also waits for the launch. One that lags behind does not.
        return _with_device_times(call, marked_call(min(2 * call.time_s, _MOST_AHEAD_S)))

    def marked_call(ahead_s: float) -> _CallTimes:
        work = timed.prepare(variant)
        marks.clear()
        clock.settle()
        clock.get_ahead(ahead_s)
        start = mark()
        work()
        end = mark()
        clock.settle()
        launches = [
            _TimedLaunch(k, clock.between(start, a), clock.between(a, b)) for k, a, b in marks
        ]
        return _CallTimes(clock.between(start, end), launches)

    calls: list[_CallTimes] = []
    plain: list[float] = []
    deadline, rounds, recompiles = time.perf_counter() + budget_s, 0, 0
    while rounds < _FEWEST_ROUNDS or (time.perf_counter() < deadline and rounds < _MOST_ROUNDS):
        with variant.stance(), compiled_calls.CompileCounter() as compiles:
            with intercepted(programs, through):
                launched = streak(one_call, timer.is_long)
            untimed = streak(lambda: timed.once(variant), timer.is_long)
        recompiles += compiles.count
        # If the compiler never stops, its time is part of the call's.
        if not compiles.count or recompiles > _MOST_RECOMPILES:
            calls += launched
            plain += untimed
            rounds += 1
            in_turn()
    return calls, statistics.median(plain)


def _with_device_times(call: _CallTimes, lagging: _CallTimes) -> _CallTimes:
    if [id(each.kernel) for each in call.launches] != [
        id(each.kernel) for each in lagging.launches
    ]:
        return call
    pairs = zip(call.launches, lagging.launches, strict=True)
    return call._replace(launches=[a._replace(time_s=min(a.time_s, b.time_s)) for a, b in pairs])


def _watch(
    timed: TimedCall, variant: Variant, programs: list[LiveProgram], repeats: int
) -> tuple[list[profiler.Activity], dict[int, tuple[int, int]], bool]:
    """Profiled calls; each kernel's bytes and FLOPs, by `id`; and whether it has CUDA graphs."""
    launches: list[tuple[Kernel, int]] = []

    def through(kernel: Kernel, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with profiler.as_kernel():
            result = fn(*args, **kwargs)
            leaves = tree_leaves((args, kwargs, result))
            tensors = {id(t): t for t in leaves if isinstance(t, torch.Tensor)}.values()
            sizes = (t.numel() * t.element_size() for t in tensors)
            launches.append((kernel, sum(sizes)))
        return result

    with intercepted(programs, through) as unreplayed:
        activities = [timed.activity(variant) for _ in range(repeats)]
    first = zip(launches, activities[0].kernels, strict=False)
    traffic = {id(kernel): (nbytes, seen.flops) for (kernel, nbytes), seen in first}
    return activities, traffic, bool(unreplayed)


def _kernel_rows(
    variant: Variant, calls: list[_CallTimes], traffic: dict[int, tuple[int, int]]
) -> list[ProfileRow]:
    graphs = {graph.id: graph for graph in variant.graphs()}
    by_kernel: dict[int, list[_TimedLaunch]] = collections.defaultdict(list)
    for launch in (launch for call in calls for launch in call.launches):
        by_kernel[id(launch.kernel)].append(launch)
    rows = []
    for key, launches in by_kernel.items():
        kernel, count = launches[0].kernel, len(launches) / len(calls)
        operand_bytes, counted_flops = traffic.get(key, (0, 0))
        graph = graphs.get(kernel.graph)
        nbytes, flops = kernel.nbytes or operand_bytes, kernel.flops or _rough_flops(kernel, graph)
        if graph and graph.symbols and nbytes:
            # The compiler's estimates are for the sizes that it first saw.
            nbytes, flops = operand_bytes, flops * operand_bytes // nbytes
        rows.append(
            ProfileRow(
                name=kernel.name,
                kind="library" if kernel.language == "library" else "kernel",
                time_s=sum(launch.time_s for launch in launches) / len(calls),
                share=0,
                calls=count,
                phase=kernel.phase,
                graph=kernel.graph or None,
                nbytes=round(nbytes * count) or None,
                flops=round((counted_flops or flops) * count) or None,
                locations=kernel.locations,
                code=kernel.code,
                modules=_modules(kernel, graph),
            )
        )
    return rows


def _modules(kernel: Kernel, graph: Graph | None) -> list[str]:
    traced = graph.stages["dynamo"].nodes if graph and "dynamo" in graph.stages else []
    own = (node for node in traced if node.name in kernel.origins and node.op != "placeholder")
    return list(dict.fromkeys(node.module for node in own if node.module))


def _rough_flops(kernel: Kernel, graph: Graph | None) -> int:
    """One per element of each node. A kernel that plain torch cached has no better estimate."""
    if graph is None or kernel.language == "library" or kernel.stage not in graph.stages:
        return 0
    shapes = (node.shape for node in graph.stages[kernel.stage].nodes if node.name in kernel.nodes)
    sizes = ([size for size in shape if isinstance(size, int)] for shape in shapes if shape)
    return 0 if graph.symbols else sum(map(math.prod, sizes))


def _operator_rows(operators: list[profiler.Operator]) -> list[ProfileRow]:
    rows: dict[tuple[str, bool], ProfileRow] = {}
    for op in operators:
        blank = ProfileRow(op.name, "eager", 0, 0, 0, "backward" if op.backward else "forward")
        row = rows.setdefault((op.name, op.backward), blank)
        row.time_s += op.time_s
        row.calls += 1
        row.flops = (row.flops or 0) + op.flops or None
    return list(rows.values())


def _computes(op: profiler.Operator) -> bool:
    """Making a view or an empty tensor is bookkeeping, and counts as the wrapper's."""
    namespace, _, name = op.name.partition("::")
    if namespace != "aten":
        return True
    packet = getattr(torch.ops.aten, name, None)
    view = packet and any(getattr(packet, each).is_view for each in packet.overloads()[:1])
    return not (name.startswith("empty") or ((view or name == "_unsafe_view") and not op.allocates))


def _timeline(call: _CallTimes, operators: list[profiler.Operator]) -> list[Span]:
    spans = [Span(k.name, k.phase, start_s, time_s) for k, start_s, time_s in call.launches]
    if not spans:
        for op in operators:
            phase = "backward" if op.backward else "forward"
            spans.append(Span(op.name, phase, op.start_s - operators[0].start_s, op.time_s))
    end_s = max([call.time_s, *(span.start_s + span.time_s for span in spans)])
    return [Span("call", "call", 0.0, end_s), *spans]
