"""A float64 reference for any eager code, with no change to the code or its tensors.

Each operator runs twice: as it is, and on float64 twins of its operands. The program keeps its own
dtypes and random numbers, and sees the twins' values, rounded. So what has no float64 form, such as
a custom operator or NumPy, starts from the reference's values too.
"""

import math
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jitlab.core.source.locations import current_stack, is_plumbing
from jitlab.core.torch_api import tensor_internals
from jitlab.core.torch_api.tensor_internals import tree_leaves, tree_map_only
from jitlab.core.trials.state.pieces import is_dense

_WIDE = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
_WIDEST = (torch.float64, torch.complex128)
_ACCUMULATES = re.compile(
    r"sum|mean|^var|^std|norm|mm|mv$|dot|conv|softmax|attention|loss|avg|upsample|prod|fft|linalg|"
    r"rnn|dist|bag|sampler|embedding_dense_backward|"
    r"index_add|scatter_add|lerp|addc|cross"
)
"""The operators that round within themselves, so that even exact operands give them errors."""
_CANCELS = re.compile(
    r"(?<!r)elu|softplus|mish|silu|log_s|log_?it|hard|entropy|erfc|ndtr|gamma|logadd"
)
"""Those whose error follows their first operand, even where their result is far smaller."""
_FEW_TERMS = 16
"""A sum of up to this many terms is as good in any order."""


class Sample(NamedTuple):
    """One way to round every operand."""

    shift: float
    """The factor by which its grid of numbers is shifted from the dtype's own."""
    coarser: int


SAMPLES = [Sample(1 + (n * 0.6180339887) % 1, 1 if n <= 6 else 4) for n in range(1, 13)]
"""The coarser ones are there to tip near ties, such as a ReLU's input that is nearly zero."""


class _Memory(NamedTuple):
    wide: torch.Tensor
    known: torch.Tensor
    """The real values that `wide` stands for."""


class Float64Reference(tensor_internals.TorchDispatchMode):
    """With `sample`, the twins are rounded as finely as the real operands, but at other points.

    That shows how far rounding can move each result. Eager's own error is only one sample of
    that, and may be near zero by luck.
    """

    supports_higher_order_operators = True

    def __init__(self, sample: Sample | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sample = sample
        self._generator = torch.Generator().manual_seed(hash(sample or 0) % 2**32)
        self._memory: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self.drew = False
        self._narrowed: tuple[object, ...] = ()
        """The line, the shape and the dtype of the last cast, if that was to a narrower float."""

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The twin of `tensor`. Views of one storage have views of one twin."""
        if not _is_plain(tensor):
            return tensor.detach().to(_wide(tensor.dtype), copy=True)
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
        if _draws(op, args, kwargs):
            self.drew = True
            return op(*args, **kwargs)
        if not tensor_internals.is_cast(op):
            self._narrowed = ()
        elif self._is_round_trip(args[0], kwargs):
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
                self._adopt(real, self.of(real).copy_(wide))
        return result

    def _is_round_trip(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether this cast undoes one on the same line, as in `x.half().float()`.

        Such code asks for the rounding, so the reference must do it too.
        """
        dtype = kwargs.get("dtype") or tensor.dtype
        line = [frame for frame in current_stack() if not is_plumbing(frame.file)][-1:]
        earlier, self._narrowed = self._narrowed, ()
        if not (
            dtype.is_floating_point and tensor.is_floating_point()
        ) or torch.is_autocast_enabled(tensor.device.type):
            return False
        if dtype.itemsize < tensor.itemsize:
            self._narrowed = (line, tensor.shape, dtype)
        return dtype.itemsize > tensor.itemsize and earlier == (line, tensor.shape, tensor.dtype)

    def _adopt(self, real: torch.Tensor, wide: torch.Tensor) -> None:
        """Gives `real` the values of its twin."""
        known = _window(self._memory_of(real).known, real)
        _window(_whole(real), real).copy_(known.copy_(wide))

    def _run(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[torch.Tensor]
    ) -> list[Any] | None:
        name = op.__name__.partition(".")[0]
        accumulates = bool(_ACCUMULATES.search(name))

        def operand(tensor: torch.Tensor, terms: float) -> torch.Tensor:
            wide = self.of(tensor)
            if not (self.sample and is_dense(tensor) and _wide(tensor.dtype) in _WIDEST):
                return wide
            rounded = _round(wide, tensor.dtype, self.sample, terms if accumulates else 0)
            return wide.copy_(rounded) if any(tensor is each for each in written) else rounded

        def run(terms: float) -> list[Any]:
            wide = tree_map_only(torch.Tensor, lambda t: operand(t, terms), (args, kwargs))
            wide_args, wide_kwargs = tree_map_only(torch.dtype, _wide, wide)
            return tree_leaves(op(*wide_args, **wide_kwargs))

        try:
            results = run(1)
        except (RuntimeError, IndexError):
            return None  # It has no float64 form, so its real result stands in.
        if self.sample and not written and _CANCELS.search(name):
            results[0] = self._cancelled_otherwise(results[0], args[0], "backward" in name)
        if not (self.sample and accumulates) or written:
            return results
        operands = tree_leaves(args)
        if (terms := _most_elements(operands) / _most_elements(results)) > _FEW_TERMS:
            results = run(terms)  # Partial sums are larger than the terms, and round more.
        return [self._summed_otherwise(each, operands) for each in results]

    def _noise(self, result: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
        """Random errors of one unit in the last place. Half precision is computed in float32."""
        eps = torch.finfo(torch.promote_types(operand.dtype, torch.float32)).eps
        return eps * torch.randn(result.shape, generator=self._generator, device="cpu").to(result)

    def _cancelled_otherwise(self, result: Any, operand: Any, backward: bool) -> Any:
        """`result` with the error of a formula such as `1 + erf(x)` far below zero."""
        if not (_fits(operand, result) and result.is_floating_point()):
            return result
        size = operand.abs().nan_to_num(posinf=0)
        size = (size if backward else size.clamp(max=1)).where(result != 0, 0)
        return result + self._noise(result, operand) / 4 * size

    def _summed_otherwise(self, result: Any, operands: list[Any]) -> Any:
        """`result` with the error of a long sum that adds its terms one by one."""
        floats = [t for t in operands if isinstance(t, torch.Tensor) and t.is_floating_point()]
        if not (floats and isinstance(result, torch.Tensor) and result.is_floating_point()):
            return result
        terms = _most_elements(floats) / _most_elements([result])
        if terms <= _FEW_TERMS or not is_dense(result):
            return result
        return result * (1 + self._noise(result, floats[0]) / 8 * math.sqrt(terms / _FEW_TERMS))


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)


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


def _round(values: torch.Tensor, dtype: torch.dtype, sample: Sample, terms: float) -> torch.Tensor:
    """`values` on a shifted grid. Unlike added noise, that keeps equal values equal.

    `terms` of them are to be added up, or 0. Whole numbers stay as they are, and so, outside a sum,
    does whatever `dtype` holds exactly.
    """
    if values.is_complex():
        parts = torch.view_as_real(values.resolve_conj())
        return torch.view_as_complex(_round(parts, dtype.to_real(), sample, terms).contiguous())
    # In float64 the shift itself rounds, so its grid must be a little coarser than its own.
    accumulator = torch.promote_types(dtype, torch.float32)
    summed = torch.finfo(accumulator).eps * math.sqrt(terms / _FEW_TERMS)
    step = max(torch.finfo(dtype).eps, summed, 2.0**-50) / 2 * sample.coarser
    # Below the smallest normal number the grid gets no finer, and float16 reaches that often.
    lowest = math.frexp(torch.finfo(dtype).tiny)[1]
    exponent = torch.frexp(values * sample.shift).exponent.clamp(min=lowest)
    grid = step * torch.exp2(exponent.double()) / sample.shift
    rounded = (values / grid).round() * grid
    exact = values == values.to(dtype) if dtype != torch.float64 else values == values.float()
    if terms:
        exact &= values == values.round()
    return torch.where(rounded.isfinite() & ~exact, rounded, values)


def _most_elements(values: list[Any]) -> int:
    return max([1, *(each.numel() for each in values if isinstance(each, torch.Tensor))])


def _draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention is tagged for its dropout, which is the first float that it is given.
    floats = (each for each in (*args, kwargs.get("dropout_p")) if isinstance(each, float))
    return "attention" not in op.__name__ or next(floats, 0.0) > 0


def _fits(real: Any, wide: Any) -> bool:
    tensors = isinstance(real, torch.Tensor) and isinstance(wide, torch.Tensor)
    return tensors and _is_plain(real) and real.shape == wide.shape
