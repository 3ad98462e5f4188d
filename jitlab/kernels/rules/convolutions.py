"""Convolutions. A depthwise one is written out tap by tap, and the others are matrix products."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from jitlab.kernels.ir.expr import Expr, apply
from jitlab.kernels.ir.index import Index
from jitlab.kernels.ir.program import Contest
from jitlab.kernels.ir.sizes import Size, contiguous_strides, exact_quotient, example, product
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import View
from jitlab.kernels.rules import winograd
from jitlab.kernels.rules.builder import Builder, Coordinates, Element, lowers
from jitlab.kernels.rules.products import (
    contract,
    is_frozen,
    require_a_win,
    require_products,
)
from jitlab.kernels.rules.windows import Window, each_tap, stencil, window_over

FEWEST_CHANNELS = 16
"""A group with fewer channels is too narrow for a product, as is an image for channels last."""


def reads_channels_last(weight: Sequence[Size], settings: Sequence[Any], frozen: bool) -> bool:
    """Whether a convolution that is not depthwise has a kernel for images with channels last."""
    stride, _, dilation, *_ = settings
    steps = list(stride) * ((len(weight) - 2) // len(stride))
    overlaps = example(product(weight[2:])) > example(product(steps))
    is_sequence = len(weight) == 3 and list(dilation) == [1]
    return is_sequence or not overlaps or (frozen and example(weight[1]) >= FEWEST_CHANNELS)


@lowers("convolution")
def _convolution(build: Builder, x: View, weight: View, bias: View | None, *settings: Any) -> View:
    stride, padding, dilation, transposed, _output_padding, groups = settings
    require_products(build, x, weight)
    rank = len(weight.shape) - 2
    if transposed or len(x.shape) != rank + 2:
        raise Unsupported("its library kernel is tuned, and jitlab has none that is transposed")
    window = window_over(x, rank, stride, padding, dilation)
    each = exact_quotient(weight.shape[0], groups)
    if groups == x.shape[1] == weight.shape[0] != 1:
        element = _depthwise(build, window, weight)
    elif each is None or (groups != 1 and example(each) < FEWEST_CHANNELS):
        raise Unsupported("its library kernel is tuned, and jitlab has none for such groups")
    else:
        grouped = _split(weight, 0, groups, each)
        return _with_bias(build, _dense(build, window, grouped, settings), bias)
    return stencil(build, lambda at: element(at) + bias.at([at[1]]) if bias else element(at))


def _with_bias(build: Builder, x: View, bias: View | None) -> View:
    return build.result(lambda at: x.at(at) + bias.at([at[1]]) if bias else x.at(at))


def _depthwise(build: Builder, window: Window, weight: View) -> Element:
    taps, rank = each_tap(weight.shape[2:]), len(weight.shape)
    if window.x.strides[1] == 1:
        weight = build.copy(weight, [*range(1, rank), 0])
        if len(taps) > 9:  # A mask for each tap would cost more than a copy.
            window = window.padded(build)
    elif example(build.shape[-1]) < 32:
        raise Unsupported("its library kernel is tuned for short rows that are not channels last")

    def row(at: Coordinates, taps: Sequence[Coordinates]) -> Expr:
        (x, w), *rest = ((window.element(at, t), weight.at([at[1], Index(), *t])) for t in taps)
        return functools.reduce(lambda total, pair: apply("fma", *pair, total), rest, x * w)

    def element(at: Coordinates) -> Expr:
        """Each row of taps has a sum of its own, so that they do not wait for each other."""
        rows = (row(at, list(each)) for _, each in itertools.groupby(taps, lambda tap: tap[:-1]))
        return functools.reduce(operator.add, rows)

    return element


def _dense(build: Builder, window: Window, weight: View, settings: Sequence[Any]) -> View:
    """The convolution with `weight`, whose first dimension is the group."""
    x, (groups, each, channels, *taps) = window.x, weight.shape
    frozen, is_last = is_frozen(build, weight), x.strides[1] == 1 and x.shape[1] != 1
    if is_last and not reads_channels_last(weight.shape[1:], settings, frozen):
        raise Unsupported("its library kernel is tuned for windows that are channels last")
    if not (is_last and frozen and x.buffer.dtype == torch.float32):
        require_a_win(build, Contest("convolution", x.buffer.dtype), *build.shape, channels, *taps)
    shape = (build.shape[0], groups, each, *build.shape[2:])
    is_known = all(isinstance(size, int) for size in shape[3:])
    if not is_last:
        total = _gathered(build, window, weight, shape)
    elif frozen and is_known and winograd.suits(weight.shape[1:], window.stride, window.dilation):
        return winograd.convolve(build, window, weight)
    else:
        total = _by_rows(build, window, weight, shape)
    return View(total.buffer, build.shape, total.strides[:1] + total.strides[2:])


def _gathered(build: Builder, window: Window, weight: View, shape: Sequence[Size]) -> View:
    """A product of the weights, as they lie, with the windows, which are gathered tile by tile."""
    if window.x.buffer.dtype != torch.float32:
        window = window._replace(x=build.copy(window.x, range(len(build.shape)), torch.float32))
    weight = _dense_copy(build, weight)
    return contract(
        build,
        shape,
        weight.shape[2:],
        lambda at, k: weight.at([*at[1:3], *k]),
        lambda at, k: window.element([at[0], at[1] * weight.shape[2] + k[0], *at[3:]], k[1:]),
    )


def _by_rows(build: Builder, window: Window, weight: View, shape: Sequence[Size]) -> View:
    """A product with the weights, in which each window is a row with its channels innermost."""
    batch, groups, each, *pixels = shape
    rank, (channels, *taps) = len(pixels), weight.shape[2:]
    by_tap = _dense_copy(build, weight.permuted([0, 1, *range(3, 3 + rank), 2]))
    total = contract(
        build,
        (batch, *pixels, groups, each),
        (*taps, channels),
        lambda at, k: by_tap.at([*at[-2:], *k]),
        lambda at, k: window.element([at[0], at[-2] * channels + k[-1], *at[1:-2]], k[:-1]),
    )
    return total.permuted([0, rank + 1, rank + 2, *range(1, rank + 1)])


def _dense_copy(build: Builder, weight: View) -> View:
    """`weight`, copied unless it is contiguous."""
    dims = zip(weight.shape, weight.strides, contiguous_strides(weight.shape), strict=True)
    if all(size == 1 or stride == dense for size, stride, dense in dims):
        return weight
    return build.copy(weight, range(len(weight.shape)))


def _split(x: View, dim: int, parts: Size, each: Size) -> View:
    shape = (*x.shape[:dim], parts, each, *x.shape[dim + 1 :])
    strides = (*x.strides[:dim], x.strides[dim] * each, *x.strides[dim:])
    return View(x.buffer, shape, strides, x.offset)
