"""What a lowering rule works with: one ATen node, and ways to define its results as loops."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import fx

from jitlab.kernels.ir.expr import COMPUTED_AS, Expr, cast, const, position
from jitlab.kernels.ir.index import Index
from jitlab.kernels.ir.program import CatPiece, LoopProgram, Nest, Store
from jitlab.kernels.ir.sizes import Polynomial, Size, example, strides_in_order
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import Buffer, Scalar, View, counters

Coordinates: TypeAlias = Sequence[Index]
Element: TypeAlias = Callable[[Coordinates], Expr]
"""A tensor, as the function from coordinates to the element there."""


class Builder:
    def __init__(self, node: fx.Node, results: list[Buffer], program: LoopProgram) -> None:
        self.node = node
        self.results = results
        """A buffer for each result of the node, laid out as eager mode would or channels last."""
        self.program = program
        self.nests: list[Nest] = []
        self._numbers = itertools.count()

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.results[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def result(self, element: Element, number: int = 0) -> View:
        buffer = self.results[number]
        self._fill(buffer.whole, element)
        return buffer.whole

    def copy(self, x: View, order: Sequence[int], dtype: torch.dtype | None = None) -> View:
        """`x` in memory of its own, whose dimensions lie in `order`, outermost first."""
        buffer = self.temporary(x.shape, dtype or x.buffer.dtype, order)
        self._fill(buffer.whole, x.at)
        return buffer.whole

    def intermediate(
        self, shape: Sequence[Size], element: Element, dtype: torch.dtype | None = None
    ) -> View:
        buffer = self.temporary(shape, dtype or self.dtype)
        self._fill(buffer.whole, element)
        return buffer.whole

    def concatenate(
        self, dim: int, pieces: Sequence[tuple[Size, Element]], into: Buffer | None = None
    ) -> View:
        """Fill the result along `dim` with pieces, each a length and its elements."""
        if any(length != 0 and example(length) == 0 for length, _ in pieces):
            raise Unsupported("a piece of symbolic length happens to be empty")
        buffer = into or self.results[0]
        start: Size = 0
        for length, element in pieces:
            if length != 0:
                shape = (*buffer.shape[:dim], length, *buffer.shape[dim + 1 :])
                window = View(buffer, shape, buffer.strides, start * buffer.strides[dim])
                self._fill(window, element, CatPiece(dim, start, length))
            start += length
        return buffer.whole

    def reduce(
        self, op: str, shape: Sequence[Size], dims: Collection[int], element: Element
    ) -> View:
        """Reduce `element` over `dims` of `shape`. They stay in the result, with size 1."""
        at = counters(shape)
        inner = tuple(axis for dim in sorted(dims) for axis in at[dim].axes)
        outer = tuple(axis for index in at for axis in index.axes if axis not in inner)
        value = element(at)
        if inner:
            value = Expr(op, value.dtype, (value,), frozenset(inner))
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        buffer = self.temporary(kept, value.dtype)
        store = Store(buffer, buffer.whole.address(at), value)
        self.nests.append(Nest(outer, inner, (store,), (self.node,), tuple(counters(kept))))
        return buffer.whole

    def temporary(
        self, shape: Sequence[Size], dtype: torch.dtype, order: Sequence[int] = ()
    ) -> Buffer:
        """It is contiguous, unless its dimensions are to lie in another `order`."""
        name = f"{self.results[0].name}_t{next(self._numbers)}"
        strides = strides_in_order(shape, order or range(len(shape)))
        return Buffer(name, dtype, self.results[0].device, tuple(shape), strides)

    def _fill(self, window: View, element: Element, piece: CatPiece | None = None) -> None:
        at = counters(window.shape)
        store = Store(window.buffer, window.address(at), cast(element(at), window.buffer.dtype))
        axes = tuple(axis for index in at for axis in index.axes)
        self.nests.append(Nest(axes, (), (store,), (self.node,), tuple(at), piece))


def read(operand: Any, at: Coordinates, dtype: torch.dtype) -> Expr:
    """An element of a tensor, or a number, as `dtype`."""
    match operand:
        case View():
            return cast(operand.at(at), dtype)
        case Scalar():
            return cast(Expr("scalar", operand.dtype, detail=operand), dtype)
        case Polynomial():
            return cast(position(Index(offset=operand)), dtype)
        case float() if not dtype.is_floating_point:
            return cast(const(operand, torch.float64), dtype)
        case bool() | int() | float():
            return const(operand, dtype)
    raise Unsupported(f"it takes a {type(operand).__name__}")


def widened(x: View, dtype: torch.dtype) -> Element:
    """The elements of `x` as `dtype`, ready for arithmetic."""
    return lambda at: cast(read(x, at, dtype), COMPUTED_AS[dtype])


def replaced(at: Coordinates, dim: int, index: Index) -> list[Index]:
    return [*at[:dim], index, *at[dim + 1 :]]


Rule: TypeAlias = Callable[..., View | tuple[View, ...]]
RULES: dict[str, Rule] = {}
"""The rule for each operator's name. It takes a `Builder`, then the arguments in schema order."""


_R = TypeVar("_R", bound=Rule)


def lowers(*names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
