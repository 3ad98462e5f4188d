"""The pass that transposes the small operands of short reductions, such as pairwise distances.

A short row fills few lanes, and adding its lanes up takes longer than the rest of its work. Once
the operands run along the results instead, each lane can work out a result of its own.
"""

from collections import defaultdict
from dataclasses import replace

from jitlab.kernels.ir.expr import Expr, load, rewrite
from jitlab.kernels.ir.index import Axis, flatten, volume
from jitlab.kernels.ir.program import LoopProgram, Nest, Store
from jitlab.kernels.ir.sizes import contiguous_strides, example
from jitlab.kernels.ir.values import Buffer

_LONGEST_ROW = 32
_LEAST_WORK = 1 << 15
_FEWEST_RESULTS = 8
_FEWEST_USES = 16
"""How often each element of an operand must be read, to repay its copy."""
_NOTE = "It transposes operands, so that the next kernel has a result in each lane."


def turn_operands(program: LoopProgram) -> LoopProgram:
    return program.map_nests(lambda nest: _turned(nest) if program.options.in_c(nest) else [nest])


def _turned(nest: Nest) -> list[Nest]:
    per_row = all(set(store.index.axes).isdisjoint(nest.inner) for store in nest.stores)
    suits = example(volume(nest.inner)) <= _LONGEST_ROW and nest.iterations >= _LEAST_WORK
    if not (nest.is_plain and per_row and suits) or nest.sums_across:
        return [nest]
    along = next((axis for axis in nest.outer if nest.stores[0].index.stride(axis) == 1), None)
    if along is None or example(along.extent) < _FEWEST_RESULTS:
        return [nest]
    across = [read for read in nest.loads if read.index.stride(along) not in (0, 1)]
    if not across or not all(_repays_a_copy(read, nest) for read in across):
        return [nest]
    copies: dict[tuple[Axis, ...], list[Store]] = defaultdict(list)
    for number, read in enumerate(across):
        axes = (*(axis for axis in nest.axes if axis in read.axes and axis != along), along)
        name, shape = f"{nest.writes[0].name}_turned{number}", tuple(a.extent for a in axes)
        buffer = Buffer(name, read.detail.dtype, nest.device, shape, contiguous_strides(shape))
        copies[axes].append(Store(buffer, flatten(axes), read))
    loads = {s.value: load(s.buffer, s.index) for stores in copies.values() for s in stores}
    values = rewrite((store.value for store in nest.stores), replacing=loads)
    stores = (store._replace(value=value) for store, value in zip(nest.stores, values, strict=True))
    first = (Nest(axes, (), (*each,), nest.nodes[:1], note=_NOTE) for axes, each in copies.items())
    return [*first, replace(nest, stores=tuple(stores))]


def _repays_a_copy(read: Expr, nest: Nest) -> bool:
    return not read.operands and nest.iterations >= _FEWEST_USES * example(volume(read.axes))
