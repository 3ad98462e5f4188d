"""The variables of a program, and tensors as windows on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from jitlab.kernels.ir.expr import Expr, load
from jitlab.kernels.ir.index import Axis, Index
from jitlab.kernels.ir.sizes import Size, example, product


@dataclass(eq=False)
class Value:
    """A variable of the generated program. Unless it is a `Buffer`, kernels cannot see into it."""

    name: str
    aliases: list["Value"] = field(default_factory=list, kw_only=True)
    """Values whose memory it may share, because a library call returned a view of them."""


@dataclass(eq=False)
class Scalar(Value):
    """A Python number that is known only when the program runs."""

    dtype: torch.dtype


@dataclass(eq=False)
class Buffer(Value):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def last_address(self) -> Size:
        return sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> Size:
        """Of its memory, with any gaps that its strides leave."""
        return (self.last_address + 1) * self.dtype.itemsize

    @property
    def whole(self) -> "View":
        return View(self, self.shape, self.strides)

    def nbytes_of(self, accesses: int) -> int:
        """The bytes that so many accesses move, if no element is moved twice."""
        return min(accesses, example(self.numel)) * self.dtype.itemsize


class View(NamedTuple):
    """A tensor: a strided window on a buffer."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def address(self, coordinates: Sequence[Index]) -> Index:
        """An element's address. As in torch, dimensions match from the right and 1 broadcasts."""
        dims = zip(coordinates[::-1], self.shape[::-1], self.strides[::-1], strict=False)
        return sum((i * stride for i, size, stride in dims if size != 1), Index(offset=self.offset))

    def at(self, coordinates: Sequence[Index]) -> Expr:
        return load(self.buffer, self.address(coordinates))

    def permuted(self, dims: Sequence[int]) -> "View":
        shape, strides = (tuple(each[dim] for dim in dims) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def counters(shape: Sequence[Size]) -> list[Index]:
    """The coordinates of a loop over `shape`. A dimension of size 1 needs no axis."""
    return [Index() if size == 1 else Index.of(Axis(dim, size)) for dim, size in enumerate(shape)]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple) and not isinstance(tree, View):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def values_in(tree: Any) -> Iterator[Value]:
    for leaf in leaves(tree):
        if isinstance(leaf, View | Value):
            yield leaf.buffer if isinstance(leaf, View) else leaf


def memory_of(value: Value) -> set[Value]:
    return {value}.union(*map(memory_of, value.aliases))
