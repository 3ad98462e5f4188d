"""Pass 4: order each nest's loops, choose the one to vectorise, and cut its body into sweeps."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from jitlab.kernels.expr import REDUCTIONS, Expr, cost, walk
from jitlab.kernels.index import Axis, Index, volume
from jitlab.kernels.ir import Nest, Store
from jitlab.kernels.sizes import example

_WORTH_KEEPING = 8
"""The cost from which a value is kept for a later sweep, instead of being computed again."""
_MOST_KEPT = 1 << 20
"""Elements per thread."""
_STRIP = 2048


@dataclass
class Sweep:
    """One pass over a row's elements or, if `per_element` is false, the work between two."""

    per_element: bool
    reductions: list[Expr] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Expr] = field(default_factory=list)
    """Values that it leaves in scratch memory for later sweeps."""

    @property
    def results(self) -> list[Expr]:
        return [r.args[0] for r in self.reductions] + [s.value for s in self.stores] + self.keeps


@dataclass
class Schedule:
    """How a CPU runs a nest.

    If `vector` is an inner axis, a task is one row and its lanes are reduced at the end. If it is
    an outer axis, a task is a strip of neighbouring rows, each in a lane of its own.
    """

    nest: Nest
    sweeps: list[Sweep]
    vector: Axis | None
    lanes: int
    strip: int
    shared: Axis | None
    """With too few tasks to go round, all threads work on each, and split this inner axis."""

    @property
    def in_strips(self) -> bool:
        return self.vector in self.nest.outer


def schedule(nest: Nest, vector_bytes: int, threads: int) -> Schedule:
    nest = order_loops(nest)
    across = any(store.across for store in nest.stores)
    vector = min(
        reversed(nest.inner if across else nest.axes),
        key=lambda axis: _cost_per_element(nest, axis, vector_bytes // 4),
        default=None,
    )
    nest = replace(
        nest,
        outer=tuple(sorted(nest.outer, key=lambda axis: axis == vector)),
        inner=tuple(sorted(nest.inner, key=lambda axis: axis == vector)),
    )
    varying = [e for e in nest.exprs if vector in e.axes or e.op in REDUCTIONS]
    lanes = vector_bytes // max([4, *(expr.dtype.itemsize for expr in varying)])

    length = example(volume(nest.inner))
    tasks, strip = example(volume(nest.outer)), 1
    if vector and vector in nest.outer:
        width = example(vector.extent)
        strips = math.ceil(width / _STRIP)
        if tasks // width * strips < 4 * threads and length < 32 * threads:
            strips = threads * math.ceil(strips / threads)
        known = isinstance(vector.extent, int)
        strip = 64 * math.ceil(width / strips / 64) if known else _STRIP // 2
        tasks = tasks // width * math.ceil(width / strip)
    shared = None
    if not across and tasks < 4 * threads and tasks % threads and length >= 32 * threads:
        shared = max(nest.inner, key=lambda axis: min(example(axis.extent), 8 * threads))

    sweeps = cut_into_sweeps(nest)
    if vector and vector in nest.outer:
        _keep_row_values(nest, vector, sweeps)
    if length * strip <= _MOST_KEPT:
        _keep_costly_values(nest, sweeps)
    return Schedule(nest, sweeps, vector, lanes, strip, shared)


def order_loops(nest: Nest) -> Nest:
    """Longest strides outermost. Neighbours that every index walks as one become one."""
    weight: Counter[Axis] = Counter()
    for _, index in nest.accesses:
        if len(index.axes) == len(nest.axes) or len(index.axes) > 1:
            for axis in index.axes:
                weight[axis] += abs(example(index.stride(axis))) * len(index.axes) ** 4
    nest = replace(
        nest,
        outer=tuple(sorted(nest.outer, key=lambda axis: -weight[axis])),
        inner=tuple(sorted(nest.inner, key=lambda axis: -weight[axis])),
    )
    indices = {expr.index for expr in nest.exprs} | {store.index for store in nest.stores}
    runs: list[list[Axis]] = []
    for axis in nest.axes:
        last = runs[-1][-1] if runs and axis not in nest.inner[:1] else None
        if last and all(i.stride(last) == i.stride(axis) * axis.extent for i in indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    renamed = {run[-1]: Index.of(Axis(number, volume(run))) for number, run in enumerate(runs)}
    return nest.rewrite({axis: renamed.get(axis, Index()) for axis in nest.axes})


def _cost_per_element(nest: Nest, axis: Axis, lanes: int) -> float:
    """If `axis` were the one in the vector."""
    work = cost(expr for expr in nest.exprs if axis in expr.axes)
    for _, index in nest.accesses:
        if any(axis in lookup.axes for lookup in index.lookups):
            work += 4 * lanes
        else:
            work += 2 * lanes if index.stride(axis) not in (0, 1) else 2
    extent = example(axis.extent)
    vectors = math.ceil(extent / lanes)
    # Entering the loop has a price, and so have a last partial vector and reducing over lanes.
    return (work * vectors + 4 + 8 * bool(extent % lanes) + 8 * (axis in nest.inner)) / extent


def cut_into_sweeps(nest: Nest) -> list[Sweep]:
    """Each reduction and store goes in the first sweep that has the reductions it needs."""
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


def _keep_row_values(nest: Nest, vector: Axis, sweeps: list[Sweep]) -> None:
    """In a strip the rows are the innermost loop, so what is constant in a row can't be hoisted."""
    known = {expr for expr in nest.exprs if expr.op in REDUCTIONS}
    for before, sweep in zip(sweeps[::2], sweeps[1::2], strict=True):
        varying = [e for e in walk(sweep.results, known) if not e.axes.isdisjoint(nest.inner)]
        for expr in dict.fromkeys(arg for user in varying for arg in user.args):
            per_row = vector in expr.axes and expr.axes.isdisjoint(nest.inner)
            if per_row and expr not in known and cost(walk([expr], known)) > 0:
                before.keeps.append(expr)
                known.add(expr)


def _keep_costly_values(nest: Nest, sweeps: list[Sweep]) -> None:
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
