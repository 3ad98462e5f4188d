"""A nest of `dot`s, seen as matrix products: which axes are rows, columns and depth."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from jitlab.kernels.ir.expr import Expr, fits_int32, walk
from jitlab.kernels.ir.index import Axis, Index, runs_as_one, volume
from jitlab.kernels.ir.program import Nest
from jitlab.kernels.ir.sizes import example

_LONG_ENOUGH = 48
"""A matrix with so many columns is preferred to a wider operand that has to be gathered."""
_SHORTEST_STRETCH = 8
"""A window whose memory comes in shorter pieces is not worth copying piece by piece."""


def register_blocks(vector_bytes: int) -> dict[tuple[int, int], float]:
    """The blocks of rows and vectors that fit in the registers, and the time of a step in each."""
    if vector_bytes == 64:
        return {(8, 3): 1.0, (6, 4): 1.0, (7, 3): 1.01, (8, 2): 1.05, (12, 1): 1.2, (8, 1): 1.3}
    return {(4, 3): 1.0, (6, 2): 1.0, (8, 1): 1.2}


class Side(NamedTuple):
    """One operand of each of a nest's products."""

    loads: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    """A run of axes that the results have, and the other operands lack."""

    def has_only_matrices(self, depth: Sequence[Axis]) -> bool:
        return all(is_matrix(read, self.axes, depth) for read in self.loads)


def operands(nest: Nest) -> list[Expr]:
    return [read for dot in nest.dots for read in dot.args[0].args]


def depth_of(nest: Nest, broadcast: Side, packed: Side) -> tuple[Axis, ...]:
    """The axes that are summed, in the order in which a side that is a matrix has them."""
    depth = _outermost_first(nest.inner, broadcast.loads[0].index)
    is_plain = is_matrix(broadcast.loads[0], broadcast.axes, depth)
    return depth if is_plain else _outermost_first(nest.inner, packed.loads[0].index)


def is_matrix(read: Expr, axes: Sequence[Axis], depth: Sequence[Axis]) -> bool:
    """Whether `read` is of a plain matrix, whose rows or columns lie along memory."""
    index = read.index
    even = runs_as_one(axes, [index]) and runs_as_one(depth, [index])
    return even and not read.operands and 1 in (index.stride(axes[-1]), index.stride(depth[-1]))


def stretch_of(read: Expr, depth: Sequence[Axis]) -> Sequence[Axis]:
    """The last axes of the depth, along which `read` follows memory and no mask cuts in."""
    masked = {axis for mask in read.args for axis in mask.axes}
    ends = (depth[start:] for start in range(len(depth)) if read.index.stride(depth[-1]) == 1)
    return next(
        (end for end in ends if masked.isdisjoint(end) and runs_as_one(end, [read.index])), ()
    )


def arrangements(nest: Nest) -> list[tuple[Side, Side]]:
    """The ways to run a nest's products: the side that is broadcast, and the one that is packed."""
    first = operands(nest)[0]
    pairs = [
        sorted(dot.args[0].args, key=lambda read: read.axes != first.axes) for dot in nest.dots
    ]
    ours, theirs = zip(*pairs, strict=True)
    if any(read.axes != reads[0].axes for reads in (ours, theirs) for read in reads):
        return []
    options = _sides(nest, ours, theirs[0].axes), _sides(nest, theirs, ours[0].axes)
    found = []
    for broadcast, packed in options, options[::-1]:
        found += [pair for pair in itertools.product(broadcast, packed) if _can_run(nest, *pair)][
            :1
        ]
    return found


def _can_run(nest: Nest, broadcast: Side, packed: Side) -> bool:
    """One side must be matrices. The other may be windows, which are copied or gathered."""
    depth = depth_of(nest, broadcast, packed)
    if broadcast.has_only_matrices(depth):
        return packed.has_only_matrices(depth) or (
            len(packed.loads) == 1 and _can_gather(packed, depth)
        )
    stretches = (example(volume(stretch_of(read, depth))) for read in broadcast.loads)
    return packed.has_only_matrices(depth) and min(stretches) >= _SHORTEST_STRETCH


def _can_gather(side: Side, depth: Sequence[Axis]) -> bool:
    """Whether a lane can find its float32 by a 32-bit offset that is known when compiling."""
    (read,) = side.loads
    if read.detail.dtype != torch.float32:
        return False
    offsets = Index((axis, read.index.stride(axis)) for axis in (*side.axes, *depth))
    sizes = [*offsets.strides.values(), *(axis.extent for axis in (*side.axes, *depth))]
    return all(isinstance(size, int) for size in sizes) and fits_int32(offsets)


def _sides(nest: Nest, loads: tuple[Expr, ...], others: Collection[Axis]) -> list[Side]:
    """The runs that `loads` could be read along, best first.

    Single axes come last. With them, a nest that can run still can when a store is pruned.
    """
    own = [axis for axis in nest.outer if axis in loads[0].axes and axis not in others]
    used = walk((store.value for store in nest.stores), known=nest.dots)
    results = [*(store.index for store in nest.stores), *(expr.index for expr in used)]
    widest = _best_run(own, results)
    matrix = _best_run(own, [*results, *(read.index for read in loads)])
    wide = example(volume(matrix)) >= min(example(volume(widest)), _LONG_ENOUGH)
    depth = _outermost_first(nest.inner, loads[0].index)
    runs = [matrix] if wide and is_matrix(loads[0], matrix, depth) else []
    return [Side(loads, run) for run in (*runs, widest, matrix, *((axis,) for axis in own))]


def _best_run(axes: Sequence[Axis], indices: Sequence[Index]) -> tuple[Axis, ...]:
    """Of the runs that are one loop to all `indices`, the one along the first, or the longest."""
    runs: list[tuple[Axis, ...]] = []
    for axis in _outermost_first(axes, indices[0]):
        joins = bool(runs) and runs_as_one((runs[-1][-1], axis), indices)
        runs.append((*runs.pop(), axis) if joins else (axis,))
    return max(runs, key=lambda run: (indices[0].stride(run[-1]) == 1, example(volume(run))))


def _outermost_first(axes: Sequence[Axis], index: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: -example(index.stride(axis))))
