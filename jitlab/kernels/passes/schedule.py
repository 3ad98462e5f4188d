"""The pass that orders a C nest's loops, picks the one to vectorise, and cuts it into sweeps."""

import math
from collections import Counter
from dataclasses import replace

from jitlab.kernels.ir.expr import REDUCTIONS, Expr, cost, walk
from jitlab.kernels.ir.forms import once_per_form
from jitlab.kernels.ir.index import Axis, Index, runs_as_one, volume
from jitlab.kernels.ir.program import LoopProgram, Nest, Schedule, Sweep
from jitlab.kernels.ir.sizes import Size, at_most, example

_WORTH_KEEPING = 8
"""The cost from which a value is kept for a later sweep, instead of being computed again."""
_MOST_KEPT = 1 << 20
"""The most elements that a thread keeps of one value."""
_WORTH_STREAMING = 1 << 16
_STRIP = 2048
_TILE = 64
_STENCIL, _CACHED = 16, 6144
"""With so many loads, a strip is narrowed until a row of all of them fits the nearest cache."""


def schedule(program: LoopProgram) -> LoopProgram:
    options, scheduled = program.options, once_per_form(_schedule)
    nests = (nest for nest in program.nests if options.in_c(nest) and nest.is_plain)
    schedules = {nest: scheduled(nest, options.vector_bytes, options.threads) for nest in nests}
    return replace(program, schedules=schedules)


def _schedule(nest: Nest, vector_bytes: int, threads: int) -> Schedule:
    nest = order_loops(_unroll_shortest(order_loops(nest)))
    plan = vectorised(nest, nest.inner if nest.sums_across else nest.axes, vector_bytes)
    if vector := plan.vector:
        _divide_work(plan, vector, threads)
        _tile_transposes(plan, vector)
        _interleave_rows(plan)
    plan.sweeps = cut_into_sweeps(plan.nest)
    if vector and nest.inner:
        if plan.in_strips:
            _keep_row_values(plan, vector)
        # A strip's scratch can be far larger than the tensor, so its height must be known.
        bounded = not plan.in_strips or isinstance(volume(nest.inner), int)
        if bounded and example(volume(nest.inner)) * plan.strip <= _MOST_KEPT:
            _keep_costly_values(plan)
        if not plan.in_strips:
            _add_accumulators(plan, vector)
            plan.streamed = _streamed(plan.nest, vector)
    return plan


def vectorised(nest: Nest, choices: tuple[Axis, ...], vector_bytes: int) -> Schedule:
    """The beginning of a schedule: the cheapest of `choices` is in the vector, and innermost."""
    vector = min(
        reversed(choices),
        key=lambda axis: _cost_per_element(nest, axis, lanes_for(axis.extent, vector_bytes // 4)),
        default=None,
    )
    varying = [e for e in nest.exprs if vector in e.axes or e.op in REDUCTIONS]
    lanes = vector_bytes // max([4, *(expr.dtype.itemsize for expr in varying)])
    lanes = lanes_for(vector.extent, lanes) if vector else lanes
    return Schedule(_innermost(nest, vector), vector, lanes)


def lanes_for(extent: Size, most: int) -> int:
    """A row that would leave half of a wide vector empty gets a narrower one."""
    if extent == 4:
        return min(most, 4)
    return min(most, 8) if at_most(extent, 8) else most


def _innermost(nest: Nest, *axes: Axis | None) -> Nest:
    def moved(group: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return (*(a for a in group if a not in axes), *(a for a in axes if a and a in group))

    return replace(nest, outer=moved(nest.outer), inner=moved(nest.inner))


def _divide_work(plan: Schedule, vector: Axis, threads: int) -> None:
    nest = plan.nest
    tasks, long = example(volume(nest.outer)), example(volume(nest.inner)) >= 32 * threads
    if plan.in_strips:
        width = example(vector.extent)
        taps = sum(vector in read.axes for read in nest.loads)
        strips = math.ceil(width / (_STRIP if taps < _STENCIL else max(_CACHED // taps, 64)))
        if tasks // width * strips < 4 * threads and not long:
            strips = threads * math.ceil(strips / threads)
        known = isinstance(vector.extent, int)
        unit = 64 if width > 64 else plan.lanes * math.ceil(width / plan.lanes)
        plan.strip = unit * math.ceil(width / strips / unit) if known else _STRIP // 2
        if _rereads_its_rows(nest, vector) and known and width > 4 * plan.lanes:
            choices = 4 * plan.lanes, 3 * plan.lanes
            plan.strip = min(choices, key=lambda strip: math.ceil(width / strip) * strip)
            plan.overlaps = True
        tasks = tasks // width * math.ceil(width / plan.strip)
    if long and tasks < 4 * threads and tasks % threads and not nest.sums_across:
        plan.shared = max(nest.inner, key=lambda axis: min(example(axis.extent), 8 * threads))


def _rereads_its_rows(nest: Nest, vector: Axis) -> bool:
    """Whether a reduction's operands stay in the cache, so that its sums are best in registers."""
    rows = [read for read in nest.loads if vector in read.axes and read.axes & set(nest.inner)]
    is_small = all(8 * example(volume(read.axes)) <= nest.iterations for read in rows)
    return bool(rows) and is_small and example(volume(nest.inner)) <= 32 and not nest.in_place


def _tile_transposes(plan: Schedule, vector: Axis) -> None:
    if plan.nest.inner:
        return
    plain = [read for read in plan.nest.loads if not read.operands]
    far = [read for read in plain if abs(example(read.index.stride(vector))) > 4]
    for axis in plan.nest.outer:
        turned = [read for read in far if read.index.stride(axis) == 1]
        if turned and example(axis.extent) >= 8:
            plan.nest = _innermost(plan.nest, axis, vector)
            plan.transposed, plan.strip = turned, _TILE
            return


def order_loops(nest: Nest) -> Nest:
    """The nest with its longest strides outermost, and loops joined where every index allows."""
    weight: Counter[Axis] = Counter()
    most = max(len(index.axes) for _, index in nest.accesses)
    for _, index in nest.accesses:
        if len(index.axes) == most:
            weight.update({axis: abs(example(index.stride(axis))) for axis in index.axes})
    outer, inner = (sorted(group, key=lambda a: -weight[a]) for group in (nest.outer, nest.inner))
    nest = replace(nest, outer=tuple(outer), inner=tuple(inner))
    runs: list[list[Axis]] = []
    for axis in nest.axes:
        last = runs[-1][-1] if runs and axis not in nest.inner[:1] else None
        if last and runs_as_one((last, axis), nest.indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    renamed = {run[-1]: Index.of(Axis(number, volume(run))) for number, run in enumerate(runs)}
    return nest.rewrite({axis: renamed.get(axis, Index()) for axis in nest.axes})


def _unroll_shortest(nest: Nest) -> Nest:
    """The nest with an innermost loop over pairs or triples written out, to settle its masks."""
    if nest.inner or len(nest.outer) < 2:
        return nest
    axis = nest.outer[-1]
    masked = any(e.op == "nonnegative" and axis in e.axes for e in nest.exprs)
    if not masked or not isinstance(axis.extent, int) or axis.extent > 4:
        return nest
    copies = [nest.rewrite({axis: Index(offset=place)}) for place in range(axis.extent)]
    return replace(copies[0], stores=tuple(store for copy in copies for store in copy.stores))


def _interleave_rows(plan: Schedule) -> None:
    """Put several short rows in a task, since one alone is a chain of latencies."""
    nest, work = plan.nest, cost(plan.nest.exprs)
    if plan.in_strips or plan.shared or nest.sums_across or not nest.outer or work > 64:
        return
    length = example(volume(nest.inner))
    row, batch = nest.outer[-1], 4 if work <= 24 or length <= 128 else 2
    # Otherwise the last batch would repeat much of the work.
    fits = at_most(8 * batch, row.extent) or (
        isinstance(row.extent, int) and not row.extent % batch
    )
    if length <= 16 * plan.lanes and fits:
        copies = [nest.rewrite({row: Index.of(row) + offset}) for offset in range(batch)]
        plan.nest = replace(nest, stores=tuple(store for copy in copies for store in copy.stores))
        plan.batch = batch


def _cost_per_element(nest: Nest, axis: Axis, lanes: int) -> float:
    """The cost of an element, if `axis` were the one in the vector."""
    work = cost(expr for expr in nest.exprs if axis in expr.axes)
    for stride in (store.index.stride(axis) for store in nest.stores):
        if stride not in (0, 1):
            # With a cache line for each lane, a pointwise nest would pass over its result often.
            work += (4 if abs(example(stride)) >= 16 and not nest.inner else 2) * lanes
    for _, index in nest.accesses:
        if any(axis in lookup.axes for lookup in index.lookups):
            work += 4 * lanes
        else:
            work += 2 * lanes if index.stride(axis) not in (0, 1) else 2
    extent = example(axis.extent)
    vectors = math.ceil(extent / lanes)
    # Entering the loop has a price, and so have a last partial vector and reducing over lanes.
    overhead = 4 + (8 if extent % lanes else 0) + (8 if axis in nest.inner else 0)
    return (work * vectors + overhead) / extent


def cut_into_sweeps(nest: Nest) -> list[Sweep]:
    """A nest's sweeps. Each reduction and store is in the first that has what it needs."""
    depth: dict[Expr, int] = {}
    for expr in nest.exprs:
        depth[expr] = max((depth[e] for e in expr.operands), default=0) + (expr.op in REDUCTIONS)
    sweeps = [Sweep(each) for _ in range(max(depth.values()) + 1) for each in (False, True)]
    for expr in nest.exprs:
        if expr.op in REDUCTIONS:
            sweeps[2 * depth[expr] - 1].reductions.append(expr)
    for store in nest.stores:
        per_element = not set(store.index.axes).isdisjoint(nest.inner)
        sweeps[2 * depth[store.value] + per_element].stores.append(store)
    return sweeps


def _keep_row_values(plan: Schedule, vector: Axis) -> None:
    """Keep what is constant in a row. In a strip the rows are innermost, so it is not hoisted."""
    nest, sweeps = plan.nest, plan.sweeps
    known = {expr for expr in nest.exprs if expr.op in REDUCTIONS}
    for before, sweep in zip(sweeps[::2], sweeps[1::2], strict=True):
        varying = [e for e in walk(sweep.results, known) if not e.axes.isdisjoint(nest.inner)]
        for expr in dict.fromkeys(arg for user in varying for arg in user.args):
            per_row = vector in expr.axes and expr.axes.isdisjoint(nest.inner)
            if per_row and expr not in known and cost(walk([expr], known)) > 0:
                before.keeps.append(expr)
                known.add(expr)


def _keep_costly_values(plan: Schedule) -> None:
    nest, sweeps = plan.nest, plan.sweeps
    free = {e for e in nest.exprs if e.axes.isdisjoint(nest.inner)}
    first: dict[Expr, Sweep] = {}
    for sweep in sweeps[1::2]:
        fresh = walk(sweep.results, free | first.keys())
        wanted = [*sweep.results, *(arg for expr in fresh for arg in expr.args)]
        for expr in dict.fromkeys(e for e in wanted if e in first and e not in free):
            if cost(walk([expr], free)) >= _WORTH_KEEPING:
                first[expr].keeps.append(expr)
                free.add(expr)
        first.update(dict.fromkeys(fresh, sweep))


def _add_accumulators(plan: Schedule, vector: Axis) -> None:
    vectors = example(vector.extent) // plan.lanes
    free = {expr for expr in plan.nest.exprs if expr.axes.isdisjoint(plan.nest.inner)}
    for sweep in plan.sweeps:
        if sweep.reductions and vectors >= 16 and cost(walk(sweep.results, free)) <= _WORTH_KEEPING:
            sweep.ways = 4 if len(sweep.reductions) <= 2 and vectors >= 32 else 2
        free.update(sweep.keeps)


def _streamed(nest: Nest, vector: Axis) -> list[Expr]:
    if not nest.rereads or nest.iterations < _WORTH_STREAMING:
        return []
    along = (read for read in nest.loads if read.index.stride(vector) == 1 and not read.operands)
    return [read for read in along if read.axes.issuperset(nest.outer[-1:])]
