"""A script's input tensors: their values, layouts and overlaps, and the code that makes them."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from jitlab.core.torch_api import extensions, tensor_internals

Fill = Literal["real", "normal", "range"]
"""The user's values; seeded standard ones; or seeded ones between the user's least and greatest."""

_MOST_SHUFFLED = 100_000
MOST_WRITTEN_OUT = 32
"""Real values go into a file if a tensor has more than this."""


@dataclass(frozen=True, eq=False)
class Operand:
    tensor: torch.Tensor
    """A private copy. Operands that overlapped share their copy's memory."""
    requires_grad: bool = False
    is_leaf: bool = True
    is_parameter: bool = False
    dynamic: tuple[int, ...] = ()
    """The dimensions whose sizes are open."""
    fill: Fill = "real"

    def compact(self) -> "Operand":
        """The same values, contiguous in memory of their own."""
        return replace(self, tensor=self.tensor.clone(memory_format=torch.contiguous_format))

    def resized(self, sizes: Mapping[int, int], is_shared: bool, from_end: bool) -> "Operand":
        """Each dimension whose size is in `sizes` is cut. The order of the strides stays."""
        tensor = self.tensor
        for dim, size in enumerate(self.tensor.shape):
            if (new := sizes.get(size, size)) != size:
                tensor = tensor.narrow(dim, size - new if from_end else 0, new)
        if tensor is not self.tensor and not is_shared:
            tensor = _repacked(tensor, self.tensor)
        return replace(self, tensor=tensor)

    def within(self, sizes: Mapping[int, int]) -> "Operand":
        """With values that may be indices brought within the sizes that have been cut."""
        tensor = self.tensor
        if tensor.dtype not in (torch.int64, torch.int32) or not tensor.numel():
            return self
        bound = min((size for size in sizes if size > tensor.max()), default=None)
        if bound is None:
            return self
        wrapped = _whole(tensor).fmod(sizes[bound])
        return replace(self, tensor=_window(wrapped, tensor))


class Copier:
    """Copies tensors as they are now. Memory is copied again only after a write to it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Any, tuple[object, torch.Tensor]]
        self._copies = weakref.WeakKeyDictionary()

    def operand(self, tensor: torch.Tensor, dynamic: tuple[int, ...] = ()) -> Operand:
        plain = tensor.detach().resolve_conj().resolve_neg()
        storage, state = plain.untyped_storage(), (tensor_internals.version(tensor), tensor.dtype)
        if self._copies.get(storage, (None,))[0] != state:
            with torch.inference_mode(False):
                self._copies[storage] = state, _whole(plain).clone()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copy = _window(self._copies[storage][1], plain)
        return Operand(copy, tensor.requires_grad, tensor.is_leaf, is_parameter, dynamic)


def is_plain(value: Any) -> bool:
    """Whether a script could make a tensor like `value`."""
    return tensor_internals.has_plain_storage(value) and not (value.is_quantized or value.is_meta)


def sharing(operands: Mapping[str, Operand]) -> list[list[str]]:
    """The names, in groups that share memory."""
    groups: dict[Any, list[str]] = {}
    for name, operand in operands.items():
        groups.setdefault(operand.tensor.untyped_storage(), []).append(name)
    return list(groups.values())


def seeded(tensor: torch.Tensor) -> str:
    """The code for a contiguous tensor of the same shape and dtype, with made-up values."""
    return _drawn(tensor, "normal" if _is_inexact(tensor) else "range", [tensor])


class Writer:
    """Writes the statements that make operands, and collects the real values that they need."""

    def __init__(self) -> None:
        self.stored: dict[str, torch.Tensor] = {}
        """What the statements read from `values`."""
        self.real: list[str] = []
        """The names of the operands that have the user's values."""

    def statements(self, operands: Mapping[str, Operand]) -> list[str]:
        lines = []
        for names in sharing(operands):
            group = [operands[name] for name in names]
            if group[0].fill == "real":
                self.real += [name for name in names if name not in self.real]
            lines += self._shared(names, group) if names[1:] else self._alone(names[0], group[0])
        for name, operand in operands.items():
            if dims := operand.dynamic:
                lines.append(
                    f"{extensions.MARK_DYNAMIC}({name}, {list(dims) if dims[1:] else dims[0]})"
                )
        return lines

    def _alone(self, name: str, operand: Operand) -> list[str]:
        tensor = operand.tensor
        repeats = zip(tensor.shape, tensor.stride(), strict=True)
        core = tensor[tuple(slice(1 if n > 1 and not step else None) for n, step in repeats)]
        if (order := _order(core)) is None or tensor.storage_offset():
            code = self._values(name, _span([tensor]), [operand]) + _strided(tensor)
        else:
            code = self._values(name, core.permute(order), [operand])
            back = [order.index(dim) for dim in range(len(order))]
            if back != sorted(back):
                code += ".t()" if len(back) == 2 else f".permute({_listed(back)})"
            if core.shape != tensor.shape:
                code += f".expand({_listed(tensor.shape)})"
        return [f"{name} = {_tracked(code, operand)}"]

    def _shared(self, names: list[str], group: list[Operand]) -> list[str]:
        base = f"{names[0]}_base"
        code = self._values(base, _span([each.tensor for each in group]), group)
        computed = [each for each in group if each.requires_grad and not each.is_leaf]
        lines = [f"{base} = {code}{'.requires_grad_().clone()' if computed else ''}"]
        for name, operand in zip(names, group, strict=True):
            code = base + _strided(operand.tensor)
            if (first := names[group.index(operand)]) != name:
                code = first
            elif operand not in computed:
                code = _tracked(f"{code}.detach()" if computed else code, operand)
            lines.append(f"{name} = {code}")
        return lines

    def _values(self, name: str, values: torch.Tensor, group: list[Operand]) -> str:
        """The code for a contiguous tensor in the shape of `values`."""
        if group[0].fill != "real" or not values.numel():
            return _drawn(values, group[0].fill, [each.tensor for each in group])
        if values.numel() <= MOST_WRITTEN_OUT and not values.is_complex():
            natural = torch.tensor(values.flatten()[0].item()).dtype
            return f"torch.tensor({_digits(values)}{_keywords(values, natural)})"
        key = name if name not in self.stored else f"{name}_{len(self.stored)}"
        self.stored[key] = values.clone(memory_format=torch.contiguous_format)
        return f'values["{key}"]'


def _drawn(values: torch.Tensor, fill: Fill, seen: list[torch.Tensor]) -> str:
    shape = _listed(values.shape) or "()"
    sizes = f"({shape},)" if values.dim() == 1 else f"({shape.strip('()')})"
    if not values.numel():
        return f"torch.empty({shape}{_keywords(values, torch.get_default_dtype())})"
    if values.dtype == torch.bool:
        return f"torch.randint(2, {sizes}{_keywords(values, None)})"
    if values.itemsize == 1 and values.is_floating_point():  # torch cannot draw in float8.
        return f"torch.randn({shape}{_keywords(values, values.dtype)}).to({values.dtype})"
    if _is_inexact(values) and (fill == "normal" or values.is_complex()):
        return f"torch.randn({shape}{_keywords(values, torch.get_default_dtype())})"
    every = torch.cat([each.flatten().double() for each in seen]).nan_to_num(0, 0, 0)
    low, high = float(every.min()), float(every.max())
    if values.is_floating_point():
        empty = f"torch.empty({shape}{_keywords(values, torch.get_default_dtype())})"
        return f"{empty}.uniform_({low:.2g}, {high:.2g})"
    # The least and the greatest are elements of the user's, unless they say only a size.
    if high >= len(every):
        low, high = _first_two_digits(low), _first_two_digits(high)
    are_distinct = values.dim() == 1 and len(every.unique()) == len(every) >= len(values)
    if (
        are_distinct
        and low >= 0
        and len(values) <= high + 1 <= _MOST_SHUFFLED
        and values.dtype == torch.int64
    ):
        # Indices that repeat would make the result of a scatter undefined.
        drawn = f"torch.randperm({int(high) + 1}{_keywords(values, torch.int64)})"
        return drawn if len(values) == high + 1 else f"{drawn}[:{len(values)}]"
    bounds = f"{int(low)}, {int(high) + 1}" if low else str(int(high) + 1)
    return f"torch.randint({bounds}, {sizes}{_keywords(values, torch.int64)})"


def _first_two_digits(number: float) -> int:
    unit = 10 ** max(len(str(abs(int(number)))) - 2, 0)
    return int(number / unit) * int(unit)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _digits(values: torch.Tensor) -> str:
    """Nested lists of the shortest numbers that give the same values."""
    if values.dim():
        return f"[{', '.join(map(_digits, values))}]"
    number = values.item()
    if not isinstance(number, float):
        return repr(number)
    if not math.isfinite(number):
        return f"{'-' if number < 0 else ''}torch.{abs(number)}"
    shorter = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return repr(next(n for n in shorter if torch.tensor(n, dtype=values.dtype).item() == number))


def _keywords(tensor: torch.Tensor, natural: torch.dtype | None) -> str:
    # The script may drop a default dtype that the user has set, so only torch's own is left out.
    is_said = tensor.dtype == natural and natural in (torch.float32, torch.int64, torch.bool)
    dtype = "" if is_said else f", dtype={tensor.dtype}"
    return dtype + ("" if tensor.is_cpu else f', device="{tensor.device}"')


def _tracked(code: str, operand: Operand) -> str:
    if operand.is_parameter:
        return f"torch.nn.Parameter({code}{'' if operand.requires_grad else ', False'})"
    return f"{code}.requires_grad_()" if operand.requires_grad else code


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers))


def _strided(tensor: torch.Tensor) -> str:
    offset = f", {tensor.storage_offset()}" if tensor.storage_offset() else ""
    return f".as_strided({tuple(tensor.shape)}, {tensor.stride()}{offset})"


def _order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes `tensor` contiguous, if there is one."""
    dims, strides = list(range(tensor.dim())), tensor.stride()
    order = dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -strides[dim])
    return order if tensor.permute(order).is_contiguous() else None


def _repacked(cut: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`cut` in memory of its own size, with a gap or a repeat wherever `whole` has one."""
    strides, old_extent, extent = [0] * cut.dim(), 1, 1
    for dim in sorted(range(cut.dim()), key=lambda dim: (whole.stride(dim), -dim)):
        if step := whole.stride(dim):
            strides[dim] = extent * 2 if step > old_extent and whole.shape[dim] > 1 else extent
            if whole.shape[dim] > 1:
                old_extent, extent = step * whole.shape[dim], strides[dim] * cut.shape[dim]
    offset = min(whole.storage_offset(), 1)
    packed = cut.new_zeros(offset + max(extent, 1)).as_strided(cut.shape, strides, offset)
    once = tuple(slice(None if step else 1) for step in strides)
    packed[once] = cut[once]
    return packed


def _span(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The memory that the tensors share, up to the last element that one of them has."""
    ends = (
        each.storage_offset()
        + sum((size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True))
        for each in tensors
    )
    return _whole(tensors[0])[: max(ends) + 1]


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _window(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())
