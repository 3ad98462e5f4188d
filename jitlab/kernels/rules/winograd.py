"""A 3 x 3 convolution by Winograd's F(2, 3), which takes 16 multiplications where it would take 36.

Along each side, four pixels d and three taps g give two results:

    m0 = (d0 - d2) g0                       m1 = (d1 + d2) (g0 + g1 + g2) / 2
    m3 = (d3 - d1) g2                       m2 = (d2 - d1) (g0 - g1 + g2) / 2
    y0 = m0 + m1 + m2                       y1 = m3 + m1 - m2

Each result uses the pixels of its own window alone, so a NaN spreads no further than in eager mode.
Larger tiles would save more, but lose that, and a digit of accuracy.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch

from jitlab.kernels.ir.expr import Expr, cast, load, nonnegative, position
from jitlab.kernels.ir.index import Index
from jitlab.kernels.ir.program import Nest, Store
from jitlab.kernels.ir.sizes import Size, example
from jitlab.kernels.ir.values import View, counters
from jitlab.kernels.rules.builder import Builder, Coordinates
from jitlab.kernels.rules.products import contract
from jitlab.kernels.rules.windows import Window

_FEWEST_CHANNELS = 48
"""With fewer, the transforms take longer than the multiplications that they save."""
Transform = Callable[[Sequence[Expr]], list[Expr]]


def suits(weight: Sequence[Size], stride: Sequence[Size], dilation: Sequence[Size]) -> bool:
    is_plain = tuple(weight[2:]) == (3, 3) and all(step == 1 for step in (*stride, *dilation))
    return is_plain and min(map(example, weight[:2])) >= _FEWEST_CHANNELS


def convolve(build: Builder, window: Window, weight: View) -> View:
    """The convolution with `weight`, whose first dimension is the group. No side is symbolic."""
    x, (groups, each, channels, *_) = window.x, weight.shape
    batch, _, *pixels = build.shape
    tiles = [(example(size) + 1) // 2 for size in pixels]

    def pixel(at: Coordinates, down: int, across: int) -> Expr:
        row, column = at[1] * 2 + down - window.padding[0], at[2] * 2 + across - window.padding[1]
        edges = row, column, row * -1 + (x.shape[2] - 1), column * -1 + (x.shape[3] - 1)
        inside = functools.reduce(operator.and_, map(nonnegative, edges))
        return load(x.buffer, x.address([at[0], at[3], row, column]), inside)

    def tap(at: Coordinates, down: int, across: int) -> Expr:
        return weight.at([*at, Index(offset=down), Index(offset=across)])

    d = _transformed(build, (batch, *tiles, x.shape[1]), pixel, 4, _of_pixels)
    g = _transformed(build, (groups, each, channels), tap, 3, _of_taps)
    m = contract(
        build,
        (16, batch, *tiles, groups, each),
        [channels],
        lambda at, k: d.at([*at[:4], at[4] * channels + k[0]]),
        lambda at, k: g.at([at[0], *at[4:], *k]),
    )

    def result(at: Coordinates) -> Expr:
        image, row, down, column, across, channel = at

        def term(a: Index, b: Index) -> Expr:
            return m.at([a * 4 + b, image, row, column, Index(), channel])

        return _combined(down, lambda a: _combined(across, lambda b: term(a, b)))

    shape = (batch, tiles[0], 2, tiles[1], 2, build.shape[1])
    y = build.intermediate(shape, result, torch.float32)
    return y.permuted([0, 5, 2, 4])._replace(shape=build.shape)


def _of_pixels(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _of_taps(g: Sequence[Expr]) -> list[Expr]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _combined(which: Index, m: Callable[[Index], Expr]) -> Expr:
    """y0 or y1, in one expression whose addresses are affine, so that what follows can fuse."""
    sign = cast(position(which * -2 + 1), torch.float32)
    return m(which * 3) + m(Index(offset=1)) + m(Index(offset=2)) * sign


def _transformed(
    build: Builder,
    shape: Sequence[Size],
    element: Callable[[Coordinates, int, int], Expr],
    side: int,
    transform: Transform,
) -> View:
    """Sixteen tensors of `shape`, from a square of elements at each place, along both its sides."""
    at, buffer = counters(shape), build.temporary((16, *shape), torch.float32)
    rows = [transform([element(at, a, b) for b in range(side)]) for a in range(side)]
    columns = [transform(column) for column in zip(*rows, strict=True)]
    stores = tuple(
        Store(buffer, buffer.whole.address([Index(offset=4 * a + b), *at]), columns[b][a])
        for a, b in itertools.product(range(4), repeat=2)
    )
    axes = tuple(axis for index in at for axis in index.axes)
    apart = "Winograd's transform makes sixteen values at once"
    build.nests.append(Nest(axes, (), stores, (build.node,), rereads=True, apart=apart))
    return buffer.whole
