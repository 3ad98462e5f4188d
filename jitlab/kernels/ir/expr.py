"""Scalar expressions: what a kernel computes for one element.

Expressions are interned, so equal ones are the same object and common subexpressions are shared
without a pass for it. The functions that build them also simplify them.
"""

import math
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from jitlab.kernels.ir.index import Atom, Axis, Index
from jitlab.kernels.ir.sizes import Size, at_most

if TYPE_CHECKING:
    from jitlab.kernels.ir.values import Buffer

COMPUTED_AS = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.int64: torch.int64,
    torch.int32: torch.int32,
    torch.int16: torch.int32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.bool: torch.bool,
}
"""Each dtype that a buffer may have, and the dtype of the expressions that work on it."""

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
REDUCTIONS = {"sum": "add", "dot": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
"""Each reduction, and the op with which it combines two values."""
# fmt: off
MATHS = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "asin",
    "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc",
    "hypot", "fmod",
})
# fmt: on
"""Functions that have the name and the meaning of C's."""

_COSTS = {
    **dict.fromkeys(["const", "scalar", "load", "exactly"], 0),
    **dict.fromkeys(["div", "sqrt"], 4),
    **dict.fromkeys([*MATHS, "quotient"], 20),
}
_FOLDED: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "maximum": max,
}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
INT32_MAX = 2**31 - 1

Operand: TypeAlias = "Expr | float"


class Expr:
    """One operation. Besides arithmetic on `args`, `op` may be:

    const        the number `detail`
    scalar       the Python number that the program holds in `detail`
    index        the value of `index`
    nonnegative  whether `index >= 0`
    load         the element of the buffer `detail` at `index`; 0 where a mask in `args` is false
    checked      its argument, which must lie in `range(detail)`; an atom for an `Index`
    cast         its argument as `dtype`
    narrow       its argument, rounded or wrapped to what the dtype `detail` can hold
    exactly      its argument, which must be rounded at each step as in eager mode
    sum, ...     its argument, reduced over the set of axes `detail`
    dot          a `sum` of the product of two loads, which is computed as a matrix product
    attention    a result of an `Attention` nest, from the scale and a load of each operand
    """

    __slots__ = ("__weakref__", "args", "axes", "detail", "dtype", "index", "op", "operands")
    _interned: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()

    op: str
    dtype: torch.dtype
    args: tuple["Expr", ...]
    detail: Any
    index: Index
    operands: tuple["Expr", ...]
    """`args`, and the lookups in `index`."""
    axes: frozenset[Axis]
    """The axes along which it varies."""

    def __new__(
        cls,
        op: str,
        dtype: torch.dtype,
        args: tuple["Expr", ...] = (),
        detail: Any = None,
        index: Index = Index(),  # noqa: B008 (immutable)
    ) -> "Expr":
        # By value, 0.0 would equal -0.0 and NaN would equal nothing.
        key = (op, dtype, args, repr(detail) if op == "const" else detail, index)
        if (self := cls._interned.get(key)) is None:
            self = cls._interned[key] = super().__new__(cls)
            self.op, self.dtype, self.args, self.detail, self.index = op, dtype, args, detail, index
            self.operands = (*args, *index.lookups)
            self.axes = frozenset(index.axes).union(*(e.axes for e in self.operands))
            if op in REDUCTIONS:
                self.axes -= detail
        return self

    @property
    def extent(self) -> Size:
        assert self.op == "checked"
        size: Size = self.detail
        return size

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __and__(self, other: Operand) -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: Operand) -> "Expr":
        return apply("or", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __lt__(self, other: Operand) -> "Expr":
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return apply("lt", other, self)


def const(value: float, dtype: torch.dtype) -> Expr:
    """`value` as a tensor of `dtype` would hold it."""
    if dtype == torch.bool:
        value = bool(value)
    elif not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        value = (int(value) - info.min) % 2**info.bits + info.min
    else:
        with np.errstate(over="ignore"):
            value = float(value if dtype == torch.float64 else np.float32(value))
        if dtype != COMPUTED_AS[dtype]:
            return Expr("narrow", torch.float32, (const(value, torch.float32),), dtype)
    return Expr("const", COMPUTED_AS[dtype], detail=value)


def position(index: Index) -> Expr:
    if not index.strides and isinstance(index.offset, int):
        return const(index.offset, torch.int64)
    return Expr("index", torch.int64, index=index)


def nonnegative(index: Index) -> Expr:
    if (bounds := index.bounds()) and (at_most(0, bounds[0]) or at_most(bounds[1], -1)):
        return const(at_most(0, bounds[0]), torch.bool)
    return Expr("nonnegative", torch.bool, index=index)


def load(buffer: "Buffer", index: Index, mask: Expr | None = None) -> Expr:
    if mask is not None and mask.op == "const":
        return load(buffer, index) if mask.detail else const(0, COMPUTED_AS[buffer.dtype])
    return Expr("load", COMPUTED_AS[buffer.dtype], () if mask is None else (mask,), buffer, index)


def masked(mask: Expr, read: Expr) -> Expr:
    """The same load, made only where `mask` holds."""
    return load(read.detail, read.index, mask & read.args[0] if read.args else mask)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    """`value` as a tensor of `dtype` would hold it."""
    computed = COMPUTED_AS[dtype]
    if value.op == "const" and (dtype.is_floating_point or not value.dtype.is_floating_point):
        return const(value.detail, dtype)
    if value.dtype != computed:
        if value.op == "where" and all(arg.op == "const" for arg in value.args[1:]):
            # torch makes such a choice in int64, which would halve the lanes.
            return where(value.args[0], *(cast(arg, dtype) for arg in value.args[1:]))
        if computed == torch.bool:
            return apply("ne", value, 0)
        if value.op == "index" and computed != torch.int64 and fits_int32(value.index):
            value = Expr("index", torch.int32, index=value.index)  # twice the lanes
        if value.dtype != computed:
            value = Expr("cast", computed, (value,))
    held = value.detail.dtype if value.op == "load" else value.op == "narrow" and value.detail
    return value if dtype in (computed, held) else Expr("narrow", computed, (value,), dtype)


def fits_int32(index: Index) -> bool:
    return index.within(-INT32_MAX // 2, INT32_MAX // 2)


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    a, b = _alike(yes, no)
    if condition.op == "const" or a is b:
        return a if condition.detail else b
    if a.op == "load" and a.args == (condition,) and b is const(0, b.dtype):
        return a
    return Expr("where", a.dtype, (condition, a, b))


def apply(op: str, *operands: Operand) -> Expr:
    """An arithmetic op, a comparison or a function, on operands of one dtype."""
    args = _alike(*operands)
    dtype = args[0].dtype
    if dtype == torch.bool:
        if op in COMPARISONS:
            return apply(op, *(cast(arg, torch.int32) for arg in args))
        op = _ON_BOOLS.get(op, op)
        if op in ("and", "or") and any(arg.op == "const" for arg in args):
            known, other = args if args[0].op == "const" else args[::-1]
            return other if known.detail == (op == "and") else known
    if dtype == torch.int64 and (folded := _on_indices(op, args)):
        return folded
    if dtype == torch.int64 and op in COMPARISONS and (halved := _as_int32(args)):
        return apply(op, *halved)
    if op in _FOLDED and all(e.op == "const" and math.isfinite(e.detail) for e in args):
        return const(_FOLDED[op](*(e.detail for e in args)), dtype)
    if op in ("mul", "div") and args[1] is const(1, dtype):
        return args[0]
    return Expr(op, torch.bool if op in COMPARISONS else dtype, args)


def _alike(*operands: Operand) -> tuple[Expr, ...]:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def _on_indices(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """An op on `arange`s in affine form, if it has one, so that `tril` needs no 64-bit lanes."""
    small = [e.op == "index" or (e.op == "const" and abs(e.detail) < INT32_MAX) for e in args]
    if len(args) != 2 or not all(small):
        return None
    a, b = (e.index if e.op == "index" else Index(offset=e.detail) for e in args)
    match op:
        case "add" | "sub":
            return position(a + b if op == "add" else a - b)
        case "mul" if not b.strides:
            return position(a * b.offset)
        case "lt" | "le":
            return nonnegative(b - a - int(op == "lt"))
        case "eq":
            return nonnegative(b - a) & nonnegative(a - b)
    return None


def _as_int32(args: tuple[Expr, ...]) -> list[Expr] | None:
    """The operands of a comparison with a small `arange`, in 32 bits for twice the lanes."""
    small = [e.op == "index" and fits_int32(e.index) for e in args]
    if not any(small):
        return None
    clamped = (apply("minimum", apply("maximum", e, -INT32_MAX), INT32_MAX) for e in args)
    choices = zip(args, small, clamped, strict=True)
    return [cast(e if fits else c, torch.int32) for e, fits, c in choices]


def identity(reduction: str, dtype: torch.dtype) -> Expr:
    if reduction in ("sum", "prod"):
        return const(reduction == "prod", dtype)
    if dtype.is_floating_point:
        return const(-torch.inf if reduction == "amax" else torch.inf, dtype)
    return const(torch.iinfo(dtype).min if reduction == "amax" else torch.iinfo(dtype).max, dtype)


def walk(roots: Iterable[Expr], known: Container[Any] = ()) -> list[Expr]:
    """Every expression under `roots`, operands first, without entering those in `known`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            order.append(expr)
        elif expr not in seen and expr not in known:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((operand, False) for operand in reversed(expr.operands))
    return order


def cost(exprs: Iterable[Expr]) -> int:
    """Roughly, the instructions that `exprs` take, their operands aside."""
    return sum(_COSTS.get(expr.op, 1) for expr in exprs)


def rewrite(
    roots: Iterable[Expr],
    axes: Mapping[Atom, Index] | None = None,
    on_load: Callable[[Expr], Expr] | None = None,
    skip: Callable[[Expr], bool] | None = None,
    replacing: Mapping[Expr, Expr] | None = None,
) -> list[Expr]:
    """`roots` with `axes` substituted, loads put through `on_load`, and `skip`'s ops left out.

    What `replacing` lists gives way to its replacement as that stands.
    """
    roots = list(roots)
    atoms = {a: index for a, index in (axes or {}).items() if index != Index.of(a)}
    if not (atoms or on_load or skip or replacing):
        return roots
    new = dict(replacing or {})
    for old in walk(roots, new):
        args = tuple(new[arg] for arg in old.args)
        if skip and skip(old):
            new[old] = args[0]
            continue
        index, detail = old.index.substitute(atoms), old.detail
        if old.op in REDUCTIONS:
            detail = frozenset(b for a in detail for b in Index.of(a).substitute(atoms).axes)
        same = args == old.args and index is old.index and detail is old.detail
        expr = old if same else _rebuild(old, args, detail, index)
        new[old] = on_load(expr) if on_load and old.op == expr.op == "load" else expr
        if old.op == "checked" and expr is not old:
            atoms[old] = Index.of(expr)
    return [new[root] for root in roots]


def _rebuild(old: Expr, args: tuple[Expr, ...], detail: Any, index: Index) -> Expr:
    match old.op:
        case "load":
            return load(detail, index, *args)
        case "index":
            return cast(position(index), old.dtype)
        case "nonnegative":
            return nonnegative(index)
        case "cast" | "narrow":
            return cast(args[0], detail or old.dtype)
        case "where":
            return where(*args)
        case op if op == "checked" or op in REDUCTIONS:
            return Expr(op, old.dtype, args, detail)
    return apply(old.op, *args)
