"""Matrix products. One with a single row or column is a plain sum, and the rest are `dot`s."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitlab.kernels.ir.expr import COMPUTED_AS, Expr
from jitlab.kernels.ir.products import arrangements
from jitlab.kernels.ir.program import Contest
from jitlab.kernels.ir.sizes import Size, example, product
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import View, counters
from jitlab.kernels.rules.builder import Builder, Coordinates, lowers, read

Operand = Callable[[Coordinates, Coordinates], Expr]
"""The load for a place in the result, and a place along the depth."""
_WORTH_TIMING = 1 << 22
"""With fewer multiplications than this, a call to the library costs more than it could gain."""
_WORTH_LOSING_FUSION = 1.15
_THIN = 64
"""With so few rows, packing the weights is most of the library's work in float32."""


def require_products(build: Builder, *operands: View) -> None:
    """Leave to the library what only it has a tuned kernel for."""
    options = build.program.options
    if not options.in_c(build.results[0]):
        raise Unsupported("its library kernel is tuned, and jitlab has one only in C")
    if not options.has_products:
        raise Unsupported("its library kernel is tuned, and jitlab's only for AVX2 and AVX-512")
    if any(COMPUTED_AS[x.buffer.dtype] != torch.float32 for x in operands):
        raise Unsupported("its library kernel is tuned, and jitlab's adds only in float32")


def require_a_win(build: Builder, contest: Contest, *sizes: Size) -> None:
    """Leave to the library what it does faster here. `sizes` multiply to the amount of work."""
    if example(product(sizes)) < _WORTH_TIMING:
        return
    if (speed := build.program.options.library_speed(contest)) > _WORTH_LOSING_FUSION:
        raise Unsupported(f"its library kernel was timed at {speed:.1f}x the speed of jitlab's")


def is_frozen(build: Builder, x: View) -> bool:
    return x.buffer.name in build.program.weights


def contract(
    build: Builder, shape: Sequence[Size], depth: Sequence[Size], left: Operand, right: Operand
) -> View:
    """A tensor of `shape`, each element of which sums the product of two loads over `depth`."""
    rank, whole = len(shape), (*shape, *depth)
    at = counters(whole)
    a, b = (operand(at[:rank], at[rank:]) for operand in (left, right))
    kept = {axis for index in at[:rank] for axis in index.axes}
    op = "dot" if (a.axes - b.axes) & kept and (b.axes - a.axes) & kept else "sum"
    total = build.reduce(op, whole, range(rank, len(whole)), lambda _: a * b)
    nest = build.nests[-1] = replace(build.nests[-1], rereads=True)
    if nest.dots and not arrangements(nest):
        raise Unsupported("its library kernel is tuned, and jitlab's needs to know its strides")
    return View(total.buffer, tuple(shape), total.strides[:rank])


def as_matrices(build: Builder, x: View, depth: int) -> View:
    """`x`, copied unless its last two dimensions are matrices. `depth` is the one that is summed.

    A weight is read fastest along its depth, which is worth a copy if that is made only once.
    """
    rank = len(x.shape)
    steps = [step for size, step in zip(x.shape[-2:], x.strides[-2:], strict=True) if size != 1]
    along = [x.strides[depth]] if rank == 2 and is_frozen(build, x) else steps
    if len(steps) < 2 or (0 not in steps and 1 in along):
        return x
    return build.copy(x, sorted(range(rank), key=lambda dim: dim == depth % rank))


def _product(build: Builder, a: View, b: View) -> View:
    require_products(build, a, b)
    dtype, side = a.buffer.dtype, min(map(example, build.shape[-2:]))
    if side > (_THIN if dtype == torch.float32 else 1):
        contest = Contest("product" if side > _THIN else "thin product", dtype)
        require_a_win(build, contest, *build.shape, a.shape[-1])
    a, b = as_matrices(build, a, -1), as_matrices(build, b, -2)
    return contract(
        build,
        build.shape,
        a.shape[-1:],
        lambda at, k: a.at([*at[:-1], *k]),
        lambda at, k: b.at([*at[:-2], *k, at[-1]]),
    )


@lowers("mm", "bmm")
def _mm(build: Builder, a: View, b: View, *_: Any) -> View:
    total = _product(build, a, b)
    is_result = (total.strides, total.buffer.dtype) == (build.results[0].strides, build.dtype)
    return total if is_result else build.result(total.at)


@lowers("addmm", "baddbmm")
def _addmm(build: Builder, bias: View, a: View, b: View, *factors: Any) -> View:
    beta, alpha = factors[-2:]
    if alpha == 0:
        raise Unsupported("with `alpha=0`, the library decides whether a NaN in the product counts")
    total = _product(build, a, b)

    def element(at: Coordinates) -> Expr:
        scaled = total.at(at) * read(alpha, at, torch.float32)
        # As in eager, a factor of 0 leaves out even a NaN.
        return scaled if beta == 0 else scaled + bias.at(at) * read(beta, at, torch.float32)

    return build.result(element)
