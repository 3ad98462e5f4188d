"""The verifier: what every pass may assume of a program, and must leave true.

Symbolic sizes are checked at their example values.
"""

from collections import Counter
from collections.abc import Iterator

import torch

from jitlab.kernels.ir.expr import COMPARISONS, COMPUTED_AS, REDUCTIONS, Expr
from jitlab.kernels.ir.index import Index, volume
from jitlab.kernels.ir.program import Attention, EagerCall, LoopProgram, Nest, Run
from jitlab.kernels.ir.sizes import example
from jitlab.kernels.ir.values import Buffer, Value, memory_of, values_in


class InvalidIR(Exception):
    """A pass returned a program that breaks a rule of the IR."""


def verify(program: LoopProgram, stage: str) -> None:
    """Raise `InvalidIR` with every fault of `program`, which is the stage called `stage`."""
    faults = [*_data_flow_faults(program), *_schedule_faults(program), *_plan_faults(program)]
    if program.joined:
        faults += _plan_faults(program.joined)
        runs = (step for step in program.joined.steps if isinstance(step, Run))
        faults += [fault for run in runs for fault in _arena_faults(run)]
    for nest in program.nests:
        faults += [*_loop_faults(nest), *_address_faults(nest), *_dtype_faults(nest)]
    if faults:
        raise InvalidIR(f"The {stage} program is invalid: {'; '.join(dict.fromkeys(faults))}.")


def _data_flow_faults(program: LoopProgram) -> Iterator[str]:
    """Faults in the order of steps: a value must be whole when read, and an input as it was."""
    known: set[Value] = {*program.inputs, *program.constants}
    overwritten: set[Value] = set()
    stored: Counter[Buffer] = Counter()
    for step in program.steps:
        for value in step.reads:
            if value not in known:
                yield f"{value.name} is read before all of it is written"
            if memory_of(value) & overwritten:
                yield f"{value.name} is read after it is overwritten"
        if not isinstance(step, Nest):
            known.update(step.writes)
            continue
        for store in step.stores:
            buffer = store.buffer
            if store.in_place != (buffer in program.inputs):
                yield f"the store to {buffer.name} must be in place if, and only if, it is an input"
            if store.in_place:
                overwritten.add(buffer)
            stored[buffer] += example(volume(store.index.axes))
            if stored[buffer] == example(buffer.numel):
                known.add(buffer)
            elif stored[buffer] > example(buffer.numel):
                yield f"{buffer.name} gets more stores than it has elements"
    for value in values_in(program.outputs):
        if value not in known:
            yield f"{value.name} is returned before all of it is written"
    for name, count in Counter(value.name for value in known).items():
        if count > 1:
            yield f"{count} values are called {name}"


def _loop_faults(nest: Nest) -> Iterator[str]:
    if not nest.stores:
        yield "a nest stores nothing"
    if len({axis.number for axis in nest.axes}) < len(nest.axes):
        yield f"the loops {nest.axes} share a counter"
    for expr in nest.exprs:
        if not expr.axes <= set(nest.axes):
            yield f"a {expr.op} uses a counter that is not among the loops {nest.axes}"
        if expr.op in REDUCTIONS and expr.detail != set(nest.inner):
            yield f"a {expr.op} does not run over just the inner loops {nest.inner}"
    for store in () if isinstance(nest, Attention) else nest.stores:
        axes = set(store.index.axes)
        if store.across:
            axes.update(nest.outer)
        if axes not in (set(nest.outer), set(nest.axes)):
            yield f"{store.buffer.name} is stored neither once a row nor once an element"
        if not store.value.axes <= axes:
            yield f"an element of {store.buffer.name} is given several values"


def _address_faults(nest: Nest) -> Iterator[str]:
    # A masked load may point outside its buffer, where its mask is false.
    reads = [(read.detail, read.index) for read in nest.loads if not read.args]
    for buffer, index in [*reads, *((store.buffer, store.index) for store in nest.stores)]:
        if not _within(index, example(buffer.last_address)):
            yield f"{buffer.name}[{index.text({})}] is out of bounds"


def _within(index: Index, last: int) -> bool:
    reaches = [example(stride * (atom.extent - 1)) for atom, stride in index.strides.items()]
    low = example(index.offset) + sum(min(reach, 0) for reach in reaches)
    return low >= 0 and low + sum(map(abs, reaches)) <= last


def _dtype_faults(nest: Nest) -> Iterator[str]:
    for expr in nest.exprs:
        if [arg.dtype for arg in expr.args] != _operand_dtypes(expr):
            yield f"a {expr.op} of {expr.dtype} has operands of {[a.dtype for a in expr.args]}"
    for store in nest.stores:
        if store.value.dtype != COMPUTED_AS[store.buffer.dtype]:
            yield f"{store.buffer.name} of {store.buffer.dtype} is given {store.value.dtype}"


def _operand_dtypes(expr: Expr) -> list[torch.dtype]:
    if expr.op == "where":
        return [torch.bool, expr.dtype, expr.dtype]
    if expr.op == "load":
        return [torch.bool for _ in expr.args]
    converts = expr.op == "cast" or expr.op in COMPARISONS
    return [expr.args[0].dtype if converts else expr.dtype for _ in expr.args]


def _schedule_faults(program: LoopProgram) -> Iterator[str]:
    if program.schedules is None:
        return
    in_c = {n for n in program.nests if program.options.in_c(n) and not isinstance(n, Attention)}
    if {*program.schedules, *program.tilings} != in_c:
        yield "the schedules are not those of the nests that become C"
    for tiling in program.tilings.values():
        yield from _loop_faults(tiling.epilogue.nest)
        yield from _dtype_faults(tiling.epilogue.nest)
        if (tiling.height if tiling.turned else tiling.width) % tiling.epilogue.lanes:
            yield "a tile ends within a vector"
    for schedule in program.schedules.values():
        nest, sweeps = schedule.nest, schedule.sweeps
        yield from _loop_faults(nest)
        yield from _dtype_faults(nest)
        # A batch's loop stops early, which its axis does not say.
        if schedule.batch == 1:
            yield from _address_faults(nest)
        work = [*nest.stores, *(expr for expr in nest.exprs if expr.op in REDUCTIONS)]
        if Counter(work) != Counter(job for s in sweeps for job in (*s.stores, *s.reductions)):
            yield "a store or a reduction is not in exactly one sweep"


def _plan_faults(program: LoopProgram) -> Iterator[str]:
    if not (plan := program.plan):
        return
    live: set[Value] = {*program.inputs, *program.constants}
    for step in program.steps:
        for buffer in plan.allocations.get(step, []):
            if old := plan.takes_over.get(buffer):
                if old not in live:
                    yield f"{buffer.name} takes over {old.name}, which has no memory"
                live.discard(old)
            live.add(buffer)
        if isinstance(step, EagerCall):
            live.add(step.result)
        for value in (*step.reads, *step.writes):
            if value not in live:
                yield f"{value.name} is used when it has no memory"
        live.difference_update(plan.releases.get(step, []))
    for value in values_in(program.outputs):
        if value not in live:
            yield f"{value.name} is returned when it has no memory"


def _arena_faults(run: Run) -> Iterator[str]:
    """Faults in a run's memory: a buffer must be read before another is written over it."""
    intact: dict[Buffer, tuple[Buffer, int, int]] = {}
    for nest in run.nests:
        for buffer in nest.writes:
            host, offset = run.homes.get(buffer, (buffer, 0))
            start, end = example(offset), example(offset + buffer.nbytes)
            if end > example(host.nbytes):
                yield f"{buffer.name} does not fit in {host.name}"
            if host is not buffer and host in intact:
                yield f"{buffer.name} is written over the result {host.name}"
            intact = {
                other: (within, low, high)
                for other, (within, low, high) in intact.items()
                if within is not host or high <= start or end <= low
            }
            intact[buffer] = host, start, end
        for value in (*nest.reads, *nest.writes):
            if isinstance(value, Buffer) and value in run.homes and value not in intact:
                host = run.homes[value].host
                yield f"{value.name} is used after its part of {host.name} is overwritten"
