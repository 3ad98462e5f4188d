"""Ops that make, copy, join or look up elements. Views need no rule: they are only strides."""

from collections.abc import Sequence
from typing import Any

import torch

from jitlab.kernels import internals
from jitlab.kernels.ir.expr import Expr, apply, cast, nonnegative, position, where
from jitlab.kernels.ir.index import Index
from jitlab.kernels.ir.sizes import (
    Polynomial,
    Size,
    at_most,
    contiguous_strides,
    exact_quotient,
    example,
)
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import View
from jitlab.kernels.rules.builder import Builder, Coordinates, Element, lowers, read, replaced


@lowers("clone", "lift_fresh_copy", "prims.convert_element_type", "scalar_tensor")
def _copy(build: Builder, source: Any, *_: Any) -> View:
    return build.result(lambda at: read(source, at, build.dtype))


@lowers("_to_copy")
def _convert(build: Builder, x: View, *_: Any) -> View:
    """A cast. It keeps its rounding in a round trip such as `x.half().float()`."""
    casts = [build.node, *build.node.all_input_nodes]
    written = (node.meta.get("original_aten", node.target) for node in casts)
    if all(internals.operator_name(op) == "_to_copy" for op in written):
        return build.result(lambda at: apply("exactly", read(x, at, build.dtype)))
    return _copy(build, x)


@lowers("copy", "fill", "full", "full_like")
def _copy_second(build: Builder, _like: Any, source: Any, *_: Any) -> View:
    return _copy(build, source)


@lowers("new_full")
def _new_full(build: Builder, _like: Any, _shape: Any, value: Any, *_: Any) -> View:
    return _copy(build, value)


@lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
def _zeros(build: Builder, *_: Any) -> View:
    return _copy(build, 0)


@lowers("ones", "ones_like", "new_ones")
def _ones(build: Builder, *_: Any) -> View:
    return _copy(build, 1)


def _sequence(build: Builder, start: Any, step: Any) -> View:
    whole = all(isinstance(number, int | Polynomial) for number in (start, step))
    if not whole and not build.dtype.is_floating_point:
        raise Unsupported("it counts integers in steps that are not")
    dtype = torch.int64 if whole else torch.float64
    return build.result(
        lambda at: cast(position(at[0]), dtype) * read(step, at, dtype) + read(start, at, dtype)
    )


@lowers("arange")
def _arange(build: Builder, *arguments: Any) -> View:
    *numbers, _dtype, _layout, _device, _pinned = arguments
    start = numbers[0] if len(numbers) > 1 else 0
    return _sequence(build, start, numbers[2] if len(numbers) > 2 else 1)


@lowers("prims.iota")
def _iota(build: Builder, _length: Size, start: Any, step: Any, *_: Any) -> View:
    return _sequence(build, start, step)


@lowers("flip", "prims.rev")
def _flip(build: Builder, x: View, dims: Sequence[int]) -> View:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    strides = tuple(-step if dim in flipped else step for dim, step in enumerate(x.strides))
    last = sum((size - 1) * x.strides[dim] for dim, size in enumerate(x.shape) if dim in flipped)
    return build.result(View(x.buffer, x.shape, strides, x.offset + last).at)


@lowers("repeat")
def _repeat(build: Builder, x: View, repeats: Sequence[Size]) -> View:
    result = build.results[0]
    if result.strides != contiguous_strides(result.shape):
        raise Unsupported("its result is not contiguous")
    # Each dimension of the result is two: which copy, and where in it.
    sizes = (1,) * (len(repeats) - len(x.shape)) + x.shape
    shape = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    build.results[0] = build.temporary(shape, build.dtype)
    return View(build.result(lambda at: x.at(at[1::2])).buffer, result.shape, result.strides)


def _shifted(x: View, dim: int, start: Size) -> Element:
    return lambda at: x.at(replaced(at, dim, at[dim] + start))


@lowers("cat")
def _cat(build: Builder, tensors: Sequence[View], dim: int) -> View:
    dim %= len(build.shape)
    return build.concatenate(dim, [(x.shape[dim], x.at) for x in tensors if 0 not in x.shape])


@lowers("roll")
def _roll(build: Builder, x: View, shifts: Sequence[Any], dims: Sequence[int]) -> View:
    if not dims or not x.shape:
        raise Unsupported("it rolls the flattened tensor")
    for shift, dim in zip(shifts, (dim % len(x.shape) for dim in dims), strict=True):
        size = x.shape[dim]
        known = isinstance(size, int) and isinstance(shift, int)
        ahead, behind = _signed(shift % size if known else shift)
        if not at_most(ahead + behind, size):
            raise Unsupported("it may roll more than once round")
        cut = behind or size - ahead
        pieces = [(size - cut, _shifted(x, dim, cut)), (cut, x.at)]
        x = build.concatenate(dim, pieces, build.temporary(x.shape, build.dtype))
    return build.result(x.at)


@lowers("constant_pad_nd")
def _pad(build: Builder, x: View, padding: Sequence[Size], value: Any) -> View:
    def filler(at: Coordinates) -> Expr:
        return read(value, at, build.dtype)

    order = sorted(range(len(x.shape)), key=lambda dim: -example(build.results[0].strides[dim]))
    edges = zip(range(len(x.shape) - 1, -1, -1), padding[::2], padding[1::2], strict=False)
    for dim, before, after in edges:
        (before, cut_before), (after, cut_after) = _signed(before), _signed(after)
        kept = x.shape[dim] - cut_before - cut_after
        if not at_most(0, kept):
            raise Unsupported("it may crop more than there is")
        shape = (*x.shape[:dim], build.shape[dim], *x.shape[dim + 1 :])
        pieces = [(before, filler), (kept, _shifted(x, dim, cut_before)), (after, filler)]
        if shape == build.shape and all(edge == 0 for edge in padding[2 * (len(shape) - dim) :]):
            return build.concatenate(dim, pieces)
        x = build.concatenate(dim, pieces, build.temporary(shape, build.dtype, order))
    return build.result(x.at)


def _signed(size: Any) -> tuple[Size, Size]:
    """The positive and the negative part of `size`."""
    if isinstance(size, int | Polynomial):
        if at_most(0, size):
            return size, 0
        if at_most(size, 0):
            return 0, -size
    raise Unsupported("the sign of an offset is not known until it runs")


def _from_start(place: Any, size: Size) -> Size:
    """A Python index into `size` elements, as a slice would clamp it."""
    ahead, behind = _signed(place)
    start = ahead if behind == 0 else size - behind
    if at_most(start, 0):
        return 0
    if at_most(0, start) and at_most(start, size):
        return start
    if at_most(size, start):
        return size
    raise Unsupported("a slice may be cut short when it runs")


def _overwrite(build: Builder, x: View, dim: int, start: Size, length: Size, new: Element) -> View:
    rest = x.shape[dim] - start - length, _shifted(x, dim, start + length)
    return build.concatenate(dim, [(start, x.at), (length, new), rest])


@lowers("slice_scatter")
def _slice_scatter(
    build: Builder, x: View, source: View, dim: int, start: Any, _end: Any, step: Any
) -> View:
    dim %= len(x.shape)
    start, length = _from_start(start or 0, x.shape[dim]), source.shape[dim]
    if step == 1 or length == 1:
        return _overwrite(build, x, dim, start, length, source.at)
    if exact_quotient(x.shape[dim], step) != length or not at_most(start + 1, step):
        raise Unsupported("its steps do not tile the dimension")

    # Seen as `length` groups of `step`, it overwrites one place in each group.
    def grouped(view: View) -> View:
        shape = (*view.shape[:dim], length, step, *view.shape[dim + 1 :])
        strides = (*view.strides[:dim], view.strides[dim] * step, *view.strides[dim:])
        return View(view.buffer, shape, strides, view.offset)

    result = build.results[0]
    window = result.whole
    _, result.shape, result.strides, _ = grouped(window)
    _select_scatter(build, grouped(x), source, dim + 1, start)
    return window


@lowers("select_scatter")
def _select_scatter(build: Builder, x: View, source: View, dim: int, place: Any) -> View:
    dim %= len(x.shape)
    start = _from_start(place, x.shape[dim])
    return _overwrite(build, x, dim, start, 1, lambda at: source.at([*at[:dim], *at[dim + 1 :]]))


def _lookup(places: View, at: Coordinates, size: Size, wrap: bool = False) -> Index:
    if places.buffer.dtype not in (torch.int32, torch.int64):
        raise Unsupported("it indexes with a mask")
    place = read(places, at, torch.int64)
    if wrap:
        place = where(place < 0, place + read(size, at, torch.int64), place)
    return Index.of(Expr("checked", torch.int64, (place,), size))


def _indexed_dim(x: View, dim: int) -> int:
    # With one element the address would not use the index, and so would not check it.
    if not x.shape or example(x.shape[dim]) == 1 or x.strides[dim] == 0:
        raise Unsupported("it indexes a dimension with only one element")
    return dim % len(x.shape)


@lowers("embedding")
def _embedding(build: Builder, table: View, places: View, *_: Any) -> View:
    rows = table.shape[_indexed_dim(table, 0)]
    return build.result(lambda at: table.at([_lookup(places, at[:-1], rows), at[-1]]))


@lowers("gather")
def _gather(build: Builder, x: View, dim: int, places: View, *_: Any) -> View:
    dim = _indexed_dim(x, dim)
    return build.result(
        lambda at: x.at(replaced(at or [Index()], dim, _lookup(places, at, x.shape[dim])))
    )


@lowers("index_select")
def _index_select(build: Builder, x: View, dim: int, places: View) -> View:
    d = _indexed_dim(x, dim)
    return build.result(lambda at: x.at(replaced(at, d, _lookup(places, [at[d]], x.shape[d]))))


@lowers("index", "_unsafe_index")
def _index(build: Builder, x: View, indices: Sequence[View | None]) -> View:
    given = {_indexed_dim(x, d): places for d, places in enumerate(indices) if places is not None}
    rank = max(len(places.shape) for places in given.values())
    # As in NumPy, the looked-up dimensions go first unless the indices are adjacent.
    first = min(given) if max(given) - min(given) < len(given) else 0

    def element(at: Coordinates) -> Expr:
        shared, rest = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        found = {d: _lookup(places, shared, x.shape[d], wrap=True) for d, places in given.items()}
        return x.at([found[dim] if dim in found else next(rest) for dim in range(len(x.shape))])

    return build.result(element)


@lowers("scatter", "scatter_add")
def _scatter(build: Builder, x: View, dim: int, places: View, source: Any, *reduce: Any) -> View:
    """A scatter of one write per row, as in a loss's gradient, done by comparing positions."""
    dim = _indexed_dim(x, dim)
    if reduce or places.shape != (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        raise Unsupported("it may write to a row more than once")
    adds = "scatter_add" in str(build.node.target)

    def element(at: Coordinates) -> Expr:
        gap = _lookup(places, at, x.shape[dim]) - at[dim]
        new = read(source, replaced(at, dim, Index()), build.dtype)
        hit = nonnegative(gap) & nonnegative(gap * -1)
        return where(hit, apply("add", x.at(at), new) if adds else new, x.at(at))

    return build.result(element)
