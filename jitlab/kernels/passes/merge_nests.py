"""Whether two nests can share their loops, and the nest that they then make."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jitlab.kernels.ir.expr import REDUCTIONS, Expr, walk
from jitlab.kernels.ir.index import Atom, Index, NeedsSplit, Unsolvable, flatten, solve, volume
from jitlab.kernels.ir.products import arrangements, operands
from jitlab.kernels.ir.program import Nest, Store
from jitlab.kernels.ir.sizes import example

_LARGEST = 400
_MOST_BUFFERS = 24
_SHORTEST_SIDE = 32
_WORTH_TILES = 1 << 17
_WIDEST_SUM = 16384
"""Columns that each thread can sum in its cache, while it works along the rows."""


class Refusal(Exception):
    """Why two nests stay apart, as a clause."""


def merge(first: Nest, second: Nest, sum_across_rows: bool) -> Nest:
    if len({*first.exprs, *second.exprs}) > _LARGEST or (
        len({*first.reads, *first.writes, *second.reads, *second.writes}) > _MOST_BUFFERS
    ):
        raise Refusal("one kernel for both would be too large")
    refusal = Refusal("their loops have different shapes")
    for host, guest in (first, second), (second, first):
        if guest.iterations > host.iterations:
            continue
        for aligned_host, aligned_guest in _alignments(host, guest):
            try:
                merged = _join(aligned_host, aligned_guest, sum_across_rows)
                if merged.dots and not _keeps_its_tiles(merged, host):
                    raise Refusal("it would cut the matrix product's tiles too small")
            except Refusal as reason:
                refusal = reason
            else:
                nodes = tuple(dict.fromkeys(first.nodes + second.nodes))
                return replace(merged, nodes=nodes, rereads=first.rereads or second.rereads)
    raise refusal


def _alignments(host: Nest, guest: Nest) -> Iterator[tuple[Nest, Nest]]:
    """Ways to run `guest` on `host`'s axes, so that both walk some buffer in step."""
    pairs = [
        (ours, theirs)
        for buffer, ours in host.accesses
        for other, theirs in guest.accesses
        if buffer is other and not ours.lookups and not theirs.lookups
    ]
    shapes = dict.fromkeys((ours - ours.offset, theirs - theirs.offset) for ours, theirs in pairs)
    for ours, theirs in sorted(shapes, key=lambda pair: -example(volume(pair[1].axes)))[:4]:
        try:
            yield _align(host, guest, ours, theirs)
        except Unsolvable:
            continue


def _align(host: Nest, guest: Nest, ours: Index, theirs: Index) -> tuple[Nest, Nest]:
    try:
        axes = solve(ours, theirs)
        if rest := [axis for axis in guest.axes if axis not in axes]:
            axes |= solve(flatten([a for a in host.axes if a not in ours.axes]), flatten(rest))
    except NeedsSplit as need:
        pair = host.halves(need)
        return _align(host.rewrite(pair), guest, ours.substitute(pair), theirs)
    if not all(_covers(index, axis) for axis, index in axes.items()):
        raise Unsolvable
    return host, guest.rewrite(axes)


def _covers(index: Index, axis: Atom) -> bool:
    """Whether `index` takes each value of `axis` exactly once."""
    order = sorted(index.axes, key=lambda part: -example(index.stride(part)))
    return index == flatten(order) and volume(order) == axis.extent


def _join(host: Nest, guest: Nest, sum_across_rows: bool) -> Nest:
    """One nest for two that are on the same axes."""
    inner = host.inner or guest.inner
    outer = tuple(axis for axis in host.axes if axis not in inner)
    if inner and (host.in_place or guest.in_place):
        raise Refusal("an input is not overwritten while a reduction may still read it")
    if not host.inner and len(guest.axes) < len(host.axes):
        raise Refusal("it reads each element many times")
    if host.dots or guest.dots:
        return _join_to_product(host, guest)
    stores = guest.stores
    if guest.inner and set(guest.inner) != set(inner):
        if not sum_across_rows or not _works_along_rows(host, guest):
            raise Refusal("they reduce over different dimensions")
        stores = tuple(_across_rows(store, host) for store in stores)
    elif set(guest.axes) not in (set(outer), set(host.axes)):
        raise Refusal("their loops have different shapes")
    merged = Nest(outer, inner, host.stores + stores, ())
    if _scatters_its_rows(merged):
        raise Refusal("it transposes the rows, which is faster in tiles")
    return _forward(merged)


def _scatters_its_rows(nest: Nest) -> bool:
    """Whether a large reduction reads its rows along memory, and would store them across it."""

    def runs_along(index: Index) -> bool:
        return any(abs(example(index.stride(axis))) < 16 for axis in nest.inner)

    def full(indices: Iterable[Index]) -> list[Index]:
        return [index for index in indices if len(index.axes) == len(nest.axes)]

    loads, stores = full(e.index for e in nest.loads), full(s.index for s in nest.stores)
    is_large = nest.iterations >= _WORTH_TILES
    return is_large and any(map(runs_along, loads)) and not all(map(runs_along, stores))


def _join_to_product(host: Nest, guest: Nest) -> Nest:
    """A matrix product takes in the work on each of its results, and products of the same shape."""
    if not host.dots or (guest.inner and not guest.dots):
        raise Refusal("a matrix product gives its result in tiles, not in whole rows")
    if (set(guest.outer), set(guest.inner or host.inner)) != (set(host.outer), set(host.inner)):
        raise Refusal("their loops have different shapes")
    if any(read.detail in host.writes + guest.writes for read in operands(host) + operands(guest)):
        raise Refusal("a matrix product needs its operands in memory")
    return _forward(Nest(host.outer, host.inner, host.stores + guest.stores, ()))


def _keeps_its_tiles(merged: Nest, product: Nest) -> bool:
    """Whether a product's rows and columns have not been cut up into short runs."""

    def lengths(nest: Nest) -> list[int]:
        sides = next(iter(arrangements(nest)), ())
        return sorted(min(example(volume(side.axes)), _SHORTEST_SIDE) for side in sides)

    return lengths(merged) == lengths(product)


def _across_rows(store: Store, host: Nest) -> Store:
    """A sum down the columns, or of everything, as a side job of a kernel that works on rows."""
    value, columns = store.value, set(store.index.axes)
    plain = value.op == "sum" and not any(expr.op in REDUCTIONS for expr in walk(value.args))
    if plain and not store.across:
        (term,) = value.args
        if not columns and value.detail == set(host.outer):
            return store._replace(value=term, across=True)
        if not columns and value.detail == set(host.axes):
            row = Expr("sum", value.dtype, (term,), frozenset(host.inner))
            return store._replace(value=row, across=True)
        narrow = example(volume(host.inner)) <= _WIDEST_SUM
        if narrow and columns == set(host.inner) and value.detail == set(host.outer):
            return store._replace(value=term, across=True)
    raise Refusal("they reduce over different dimensions")


def _works_along_rows(nest: Nest, guest: Nest) -> bool:
    """Whether a nest's rows are many, and lie along memory for it and for its guest."""
    accesses = nest.accesses + guest.accesses
    full = [index for _, index in accesses if len(index.axes) == len(nest.axes)]
    along = all(any(index.stride(axis) == 1 for axis in nest.inner) for index in full)
    return along and example(volume(nest.outer)) >= 32


def _forward(nest: Nest) -> Nest:
    """The nest with each stored value handed straight to the loads of it."""
    for read in nest.loads:
        stores = [store for store in nest.stores if store.buffer is read.detail]
        if any(store.across for store in stores):
            raise Refusal("the sum is complete only after the last row")
        if stores and (read.args or all(store.index != read.index for store in stores)):
            raise Refusal("it reads elements that another iteration writes")
    values = {(s.buffer, s.index): s.value for s in nest.stores if not s.in_place}
    # A forwarded value may itself load what the other nest stores, so go on until none does.
    while any((read.detail, read.index) in values for read in nest.loads):
        nest = nest.rewrite(on_load=lambda e: values.get((e.detail, e.index), e))
    return nest
