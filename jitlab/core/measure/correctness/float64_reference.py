"""A float64 reference for any eager code, with no change to the code or its tensors.

Each operator runs twice: as it is, and on float64 twins of its operands. The program keeps its own
dtypes and random numbers, and sees the twins' values, rounded. So what has no float64 form, such as
a custom operator or NumPy, starts from the reference's values too.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jitlab.core.measure.correctness import memory_need
from jitlab.core.measure.correctness.round_trips import RoundTrips
from jitlab.core.measure.correctness.rounding_samples import draws, within_domain
from jitlab.core.torch_api import tensor_internals
from jitlab.core.torch_api.tensor_internals import tree_leaves, tree_map_only
from jitlab.core.trials.state.pieces import is_dense

_WIDE = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
_LOOK_EVERY = 1 << 26
"""The free memory is read again after this many bytes of new twins."""


class _Memory(NamedTuple):
    wide: torch.Tensor
    known: torch.Tensor
    """The real values that `wide` stands for."""


class Float64Reference(tensor_internals.TorchDispatchMode):
    """It raises `MemoryError` before its twins fill the device."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._unchecked_nbytes = 0
        self._memory: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self.drew = False
        self._round_trips = RoundTrips()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The twin of `tensor`. Views of one storage have views of one twin."""
        # What no operator has written, such as a weight, needs no lasting twin.
        if not _is_plain(tensor) or tensor.untyped_storage() not in self._memory:
            return tensor.detach().to(_wide(tensor.dtype))
        memory = self._memory_of(tensor)
        if _unlike(_window(memory.known, tensor), tensor.detach()).any():
            # It was written with no twin: at random, or by a custom operator, Triton or NumPy.
            real = _whole(tensor)
            memory.wide.copy_(real.to(memory.wide).where(_unlike(memory.known, real), memory.wide))
            memory.known.copy_(real)
        return _window(memory.wide, tensor)

    def _memory_of(self, tensor: torch.Tensor) -> _Memory:
        memory, real = self._memory.get(tensor.untyped_storage()), _whole(tensor)
        if memory is None or (memory.known.dtype, memory.known.shape) != (real.dtype, real.shape):
            self._unchecked_nbytes += 12 * real.numel()
            if self._unchecked_nbytes > _LOOK_EVERY:
                memory_need.require_room(real.device, 2 * self._unchecked_nbytes)
                self._unchecked_nbytes = 0
            memory = _Memory(real.to(_wide(real.dtype), copy=True), real.clone())
            self._memory[tensor.untyped_storage()] = memory
        return memory

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A custom operator may have side effects, and a random one must not draw twice.
        if getattr(op, "namespace", "") != "aten" or _only_moves(op):
            return op(*args, **kwargs)
        if draws(op, args, kwargs):
            self.drew = True
            return op(*args, **kwargs)
        args = within_domain(op, args)
        if not tensor_internals.is_cast(op):
            self._round_trips.forget()
        elif self._round_trips.start_of(args[0], kwargs) is not None:
            return op(*args, **kwargs)
        written = tensor_internals.written_arguments(op, args, kwargs)
        twins = self._run(op, args, kwargs, written)
        result = op(*args, **kwargs)
        if twins is None:
            return result
        if isinstance(result, float):
            return twins[0]  # Python's arithmetic then carries the twin on.
        for tensor in filter(_is_plain, written):
            self._adopt(tensor, _window(self._memory_of(tensor).wide, tensor))
        for real, wide in zip(tree_leaves(result), twins, strict=False):
            if _fits(real, wide) and not any(real is tensor for tensor in written):
                self._adopt(real, _window(self._memory_of(real).wide, real).copy_(wide))
        return result

    def _adopt(self, real: torch.Tensor, wide: torch.Tensor) -> None:
        """Gives `real` the values of its twin."""
        known = _window(self._memory_of(real).known, real)
        _window(_whole(real), real).copy_(known.copy_(wide))

    def _run(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[torch.Tensor]
    ) -> list[Any] | None:
        def twin(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is each for each in written):
                return self.of(tensor)
            if not _is_plain(tensor):
                return self.of(tensor).clone()
            self._memory_of(tensor)
            return self.of(tensor)

        try:
            wide = tree_map_only(torch.Tensor, twin, (args, kwargs))
            wide_args, wide_kwargs = tree_map_only(torch.dtype, _wide, wide)
            return tree_leaves(op(*within_domain(op, wide_args), **wide_kwargs))
        except (RuntimeError, IndexError):
            return None  # It has no float64 form, so its real result stands in.


def _is_plain(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor_internals.is_only_zeros(tensor)
    return is_dense(tensor) and not (is_lazy or tensor.is_quantized)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _window(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


def _unlike(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _only_moves(op: Any) -> bool:
    return bool(op.is_view or torch.Tag.inplace_view in op.tags or "empty" in op.__name__)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else _WIDE.get(dtype, dtype)


def _fits(real: Any, wide: Any) -> bool:
    tensors = isinstance(real, torch.Tensor) and isinstance(wide, torch.Tensor)
    return tensors and _is_plain(real) and real.shape == wide.shape
