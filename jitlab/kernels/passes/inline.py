"""The pass that replaces loads by the expressions they would read, where little work is repeated.

What is left are the nests worth computing once: reductions, results that leave the graph or go to
ATen, and costly values with several readers.
"""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch import fx

from jitlab.kernels import internals
from jitlab.kernels.ir.expr import (
    REDUCTIONS,
    Expr,
    apply,
    const,
    cost,
    masked,
    nonnegative,
    rewrite,
    where,
)
from jitlab.kernels.ir.index import Atom, Index, NeedsSplit, Unsolvable, solve, volume
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Nest, Step
from jitlab.kernels.ir.sizes import example
from jitlab.kernels.ir.values import Buffer, Value, counters, values_in
from jitlab.kernels.passes.freeze import folded_steps

_CHEAP = 8
"""The cost up to which computing a value again beats a trip through memory."""
_LARGEST = 120
"""The most operations in an expression that is inlined."""
_MOST_PIECES = 4
_UNROLLED = 8
"""The longest reduction that is written out, and so vectorised across rows."""


def inline(program: LoopProgram) -> LoopProgram:
    readers = Counter(expr.detail for nest in program.nests for expr in nest.loads)
    calls = [step for step in program.steps if isinstance(step, EagerCall)]
    stored = {*values_in(program.outputs), *(value for call in calls for value in call.reads)}
    products = {nest.stores[0].buffer for nest in program.nests if nest.dots}
    definitions: dict[Value, list[Nest]] = defaultdict(list)
    steps: list[Step] = []
    folded = folded_steps(program)
    for step in program.steps:
        runs_once = step in folded
        if isinstance(step, EagerCall):
            if internals.mutates(step.node.target):
                definitions.clear()
        elif isinstance(step, Nest) and not step.in_place:
            if not step.rereads:
                step = _inline_into(step, definitions, readers, stored)
            step = _unroll(step)
            result = step.stores[0].buffer
            # Its readers would have the product stored as well.
            follows_product = not (step.piece or products.isdisjoint(step.reads))
            is_kept = (follows_product and result in stored) or (runs_once and _is_costly(step))
            if not (step.inner or step.apart or is_kept):
                definitions[result].append(step)
        steps.append(step)
    return prune(replace(program, steps=steps))


def prune(program: LoopProgram) -> LoopProgram:
    """The program without the stores that nothing reads."""
    needed = set(values_in(program.outputs))
    steps: list[Step] = []
    for step in reversed(program.steps):
        if isinstance(step, Nest):
            kept = tuple(s for s in step.stores if s.buffer in needed or s.in_place)
            if not kept:
                continue
            if len(kept) < len(step.stores):
                step = replace(step, stores=kept)
        needed.update(step.reads)
        steps.append(step)
    return replace(program, steps=steps[::-1])


def _inline_into(
    nest: Nest, definitions: dict[Value, list[Nest]], readers: Counter[Value], stored: set[Value]
) -> Nest:
    nodes: list[fx.Node] = []

    def definition(read: Expr) -> Expr:
        buffer = read.detail
        once = readers[buffer] == 1 and buffer not in stored
        if (pieces := definitions.get(buffer)) and _worthwhile(read, pieces, nest, once):
            with contextlib.suppress(Unsolvable):  # then it is read from memory
                read = _evaluate(buffer, pieces, read.index)
                nodes.extend(node for piece in pieces for node in piece.nodes)
        return read

    try:
        inlined = nest.rewrite(on_load=definition)
    except NeedsSplit as need:
        return _inline_into(nest.rewrite(nest.halves(need)), definitions, readers, stored)
    inlined.nodes = tuple(dict.fromkeys([*nodes, *nest.nodes]))
    if nodes and any(_is_sparse(read, inlined) for read in inlined.loads):
        return _inline_into(inlined, definitions, readers, stored)
    return inlined


def _worthwhile(read: Expr, pieces: list[Nest], reader: Nest, once: bool) -> bool:
    exprs = [expr for piece in pieces for expr in piece.exprs]
    if len(exprs) > _LARGEST or len(pieces) > _MOST_PIECES:
        return False
    numel = example(read.detail.numel)
    reads_all = not read.operands and volume(read.index.axes) == read.detail.numel
    if any(expr.op == "checked" for expr in exprs) and (len(pieces) > 1 or not reads_all):
        return False  # A bad index must raise even if nothing reads its element.
    if len(pieces) > 1:
        # Every piece is computed for every element, and all but one thrown away.
        return cost(exprs) <= 2 * _CHEAP
    if numel == 1 or (once and reader.iterations <= numel):
        return True
    if _is_sparse(read, reader) or (_is_hoisted(read, reader) and cost(exprs) <= 5 * _CHEAP):
        return True
    streams = sum(example(volume(read.axes)) >= numel for read in pieces[0].loads)
    return cost(exprs) <= _CHEAP and streams <= 1


def _is_costly(nest: Nest) -> bool:
    """Whether its result is cheaper to read than to work out. Pieces are inlined all or none."""
    looks_up = any(read.index.lookups for read in nest.loads)
    return not nest.piece and (looks_up or cost(nest.exprs) > _CHEAP)


def _is_sparse(read: Expr, reader: Nest) -> bool:
    """Whether `read` looks up a few of many elements, as a loss does among its classes."""
    return bool(read.index.lookups) and 8 * reader.iterations <= example(read.detail.numel)


def _is_hoisted(read: Expr, reader: Nest) -> bool:
    """Whether `read` stays the same through a long innermost loop."""
    rest = [axis for axis in reader.axes if axis not in read.axes]
    full = [index for _, index in reader.accesses if len(index.axes) == len(reader.axes)]
    along = all(any(index.stride(axis) == 1 for axis in rest) for index in full)
    return along and example(volume(rest)) >= 32


def _evaluate(buffer: Buffer, pieces: list[Nest], address: Index) -> Expr:
    """The element of `buffer` at `address`, from the nests that fill it."""
    dims = counters(buffer.shape)
    solution = solve(address, buffer.whole.address(dims))
    at = [dim.substitute(solution) for dim in dims]
    result: Expr | None = None
    # Constants go first, as the background, so that padding with zeros is just a masked load.
    for nest in sorted(pieces, key=lambda nest: nest.stores[0].value.op != "const"):
        inside, local = const(True, torch.bool), list(at)
        if piece := nest.piece:
            local[piece.dim] = place = at[piece.dim] - piece.start
            inside = nonnegative(place) & nonnegative(place * -1 + (piece.length - 1))
            if inside is const(False, torch.bool):
                continue
        axes: dict[Atom, Index] = {}
        for wanted, own in zip(local, nest.coordinates, strict=True):
            if len(own.axes) > 1:
                axes |= solve(wanted, own)
            elif own.axes:
                axes[own.axes[0]] = wanted
        guard = None if inside.op == "const" else functools.partial(masked, inside)
        (value,) = rewrite([nest.stores[0].value], axes, guard)
        result = value if result is None else where(inside, value, result)
    if result is None:
        raise Unsolvable
    return result


def _unroll(nest: Nest) -> Nest:
    count = volume(nest.inner)
    if not nest.inner or not isinstance(count, int) or count > _UNROLLED:
        return nest
    (store,) = nest.stores
    places = ([Index(offset=i) for i in range(example(axis.extent))] for axis in nest.inner)
    points = (zip(nest.inner, point, strict=True) for point in itertools.product(*places))
    terms = [rewrite(store.value.args, dict(point))[0] for point in points]
    value = functools.reduce(functools.partial(apply, REDUCTIONS[store.value.op]), terms)
    if store.value.op in ("amax", "amin"):  # Backward compares its terms with it.
        value = apply("exactly", value)
    return replace(nest, inner=(), stores=(store._replace(value=value),))
