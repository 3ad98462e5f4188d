"""Windows that slide over images, and the pooling ops."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from jitlab.kernels.ir.expr import Expr, apply, cast, const, load, nonnegative, position, where
from jitlab.kernels.ir.index import Index
from jitlab.kernels.ir.sizes import Size, contiguous_strides, example, product
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import View
from jitlab.kernels.rules.builder import Builder, Coordinates, Element, lowers, read

_MOST_TAPS = 49
"""The largest window that is written out, tap by tap."""


class Window(NamedTuple):
    """A window's way over the last dimensions of `x`."""

    x: View
    stride: Sequence[Size]
    padding: Sequence[Size]
    dilation: Sequence[Size]

    def places(self, at: Coordinates, taps: Coordinates) -> list[Index]:
        steps = zip(at[-len(taps) :], taps, self.stride, self.padding, self.dilation, strict=True)
        return [
            i * stride + tap * dilation - padding for i, tap, stride, padding, dilation in steps
        ]

    def inside(self, at: Coordinates, taps: Coordinates) -> Expr:
        tests = [const(True, torch.bool)]
        sizes = self.x.shape[-len(taps) :]
        for place, size, padding in zip(self.places(at, taps), sizes, self.padding, strict=True):
            if padding != 0:
                tests += [nonnegative(place), nonnegative(place * -1 + (size - 1))]
        return functools.reduce(operator.and_, tests)

    def element(self, at: Coordinates, taps: Coordinates) -> Expr:
        """What a tap of the window at `at` sees. In the padding that is 0."""
        address = self.x.address([*at[: -len(taps)], *self.places(at, taps)])
        return load(self.x.buffer, address, self.inside(at, taps))

    def padded(self, build: Builder) -> "Window":
        """The same window over a copy of the image that has its padding, channels last."""
        batch, channels, *pixels = self.x.shape
        sizes = [size + 2 * padding for size, padding in zip(pixels, self.padding, strict=True)]
        ones, corner = [1] * len(pixels), [Index()] * len(pixels)
        whole = self._replace(stride=ones)
        copy = build.intermediate(
            (batch, *sizes, channels), lambda at: whole.element([at[0], at[-1], *at[1:-1]], corner)
        )
        image = copy.permuted([0, -1, *range(1, len(pixels) + 1)])
        return self._replace(x=image, padding=[0] * len(pixels))


def window_over(x: View, rank: int, *settings: Sequence[Size]) -> Window:
    return Window(x, *(list(each) * (rank // len(each)) for each in settings))


def each_tap(sizes: Sequence[Size]) -> list[list[Index]]:
    if not isinstance(count := product(sizes), int) or count > _MOST_TAPS:
        raise Unsupported(f"its library kernel is tuned for windows of over {_MOST_TAPS} taps")
    ranges = (range(example(size)) for size in sizes)
    return [[Index(offset=place) for place in tap] for tap in itertools.product(*ranges)]


def stencil(build: Builder, element: Element, number: int = 0) -> View:
    result = build.result(element, number)
    build.nests[-1] = replace(build.nests[-1], rereads=True)
    return result


def _pooling(
    x: View, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Window, list[list[Index]]]:
    if ceil_mode or not x.buffer.dtype.is_floating_point:
        raise Unsupported("it pools integers, or windows that hang over the padding")
    settings = ([n] if isinstance(n, int) else n for n in (stride or size, padding, dilation))
    return window_over(x, 2, *settings), each_tap(list(size) * (2 // len(size)))


@lowers("avg_pool2d")
def _average_pool(
    build: Builder, x: View, size: Any, stride: Any, padding: Any, *rest: Any
) -> View:
    ceil_mode, counts_padding, divisor = rest
    window, taps = _pooling(x, size, stride, padding, 1, ceil_mode)

    def element(at: Coordinates) -> Expr:
        total = functools.reduce(operator.add, (window.element(at, tap) for tap in taps))
        if divisor or counts_padding:
            return total / read(divisor or len(taps), at, total.dtype)
        counts = (cast(window.inside(at, tap), total.dtype) for tap in taps)
        return total / functools.reduce(operator.add, counts)

    return stencil(build, element)


@lowers("avg_pool2d_backward")
def _average_unpool(
    build: Builder, grad: View, x: View, size: Any, stride: Any, padding: Any, *rest: Any
) -> View:
    """Windows that tile the image: each gradient is shared out over its own."""
    ceil_mode, _, divisor = rest
    window, taps = _pooling(x, size, stride, padding, 1, ceil_mode)
    *batch, rows, columns = grad.shape
    high, wide = (tap.offset + 1 for tap in taps[-1])
    is_tiled = list(window.stride) == [high, wide] and not any(window.padding)
    if not is_tiled or x.shape[-2:] != (rows * high, columns * wide):
        raise Unsupported("its windows overlap, or do not cover the image")

    def share(at: Coordinates) -> Expr:
        whole = grad.at([*at[:-3], at[-2]])
        return whole / read(divisor or len(taps), at, whole.dtype)

    shares = build.intermediate([*batch, rows, high, columns, wide], share)
    reason = "joining them would cut its rows into short pieces"
    build.nests[-1] = replace(build.nests[-1], apart=reason)
    return build.result(View(shares.buffer, x.shape, contiguous_strides(x.shape)).at)


@lowers("max_pool2d_with_indices")
def _max_pool(
    build: Builder, x: View, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[View, View]:
    window, taps = _pooling(x, size, stride, padding, dilation, ceil_mode)

    def seen(at: Coordinates, tap: Coordinates) -> Expr:
        return where(window.inside(at, tap), window.element(at, tap), -torch.inf)

    def largest(at: Coordinates) -> Expr:
        return functools.reduce(
            functools.partial(apply, "maximum"), (seen(at, tap) for tap in taps)
        )

    def place(at: Coordinates) -> Expr:
        """As in eager, the first of equal elements, or the last NaN."""
        best, found = largest(at), const(0, torch.int64)

        def flat(tap: Coordinates) -> Expr:
            row, column = window.places(at, tap)
            return position(row * x.shape[-1] + column)

        for tap in reversed(taps):
            is_best = window.inside(at, tap) & apply("eq", seen(at, tap), best)
            found = where(is_best, flat(tap), found)
        for tap in taps:
            found = where(apply("ne", seen(at, tap), seen(at, tap)), flat(tap), found)
        return found

    return stencil(build, largest), stencil(build, place, 1)
