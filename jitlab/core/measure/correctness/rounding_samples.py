"""Eager runs that round in other places, and so show how far rounding can move each value.

A sample runs in the call's own dtypes, on torch's own kernels, and needs no more memory than the
call. It changes the last bits of what each operator computes. Every later rounding then falls
otherwise too, those inside a library's kernel included.
"""

import functools
import math
import random
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from jitlab.core.measure.correctness.round_trips import RoundTrips
from jitlab.core.torch_api import devices, tensor_internals
from jitlab.core.torch_api.tensor_internals import tree_leaves

_ACCUMULATES = re.compile(
    r"sum|mean|^var|^std|norm|mm$|mv$|dot|conv|softmax|attention|loss|avg|upsample|prod|fft|linalg|"
    r"rnn|dist|bag|sampler|embedding_dense_backward|index_add|scatter_add|cross|trilinear|"
    r"_transformer_"
)
"""The operators that round within themselves, so that even exact operands give them errors."""
_CANCELS = re.compile(
    r"(?<!r)elu|softplus|mish|silu|log_s|log_?it|hardsw|hardsig|entropy|erfc|ndtr|gamma|logadd"
)
"""Those whose error follows their first operand, even where their result is far smaller."""
_EXACT = re.compile(
    r"(_foreach_)?(abs|neg|sg?i?gn|clone|copy|copysign|positive|where|masked_fill|relu6?|clamp.*|"
    r"clip|f?max|f?min|maximum|minimum|hardtanh.*|threshold.*|ceil|floor|round|trunc|nan_to_num|"
    r"zero|conj_physical|nextafter|frexp|ldexp|norm)_?"
)
"""The elementwise operators that only choose among their operands' values."""
_FEW_TERMS = 16
"""A sum of up to this many terms is as good in any order."""
_TF32_LOST_BITS = 13
_CHUNK = 1 << 17
"""This many elements stay in the processor's cache from one operator to the next."""


class _Format(NamedTuple):
    integer: torch.dtype
    digits: int
    """The bits of its mantissa."""
    hashed: int
    """A value changes only if one of this many last bits is set, so whole numbers stay whole."""


_FORMATS = {
    torch.float64: _Format(torch.int64, 52, 24),
    torch.float32: _Format(torch.int32, 23, 10),
    torch.float16: _Format(torch.int16, 10, 5),
    torch.bfloat16: _Format(torch.int16, 7, 4),
}


class Sample(NamedTuple):
    """One way to round."""

    seed: int
    bits: int = 0
    """How many last bits of a float32 it scrambles. With 0, it flips the last one of some."""


SAMPLES = [
    Sample(seed, bits)
    for seed, bits in enumerate((0, 0, 0, 4, 0, 5, 0, 3, 0, 4, 2, 0, 5, 3, 2, 6, 3, 4, 2, 5))
]
"""The coarser ones are there to tip near ties, such as a ReLU's input that is nearly zero."""
_FIRST_SHIFTED = 7
"""Scrambling only ever raises a value whose last bits are low, and so leaves some ties untipped.
From this sample on, an offset is added first and taken off after, which costs more."""


class _Plan(NamedTuple):
    """What a sample does to one operator."""

    rounds: Literal["nothing", "result", "within", "cast"]
    cancels: bool = False
    writes: bool = False
    library: str = ""
    """Which of torch's switches for TF32 covers it."""
    may_draw: bool = False


@functools.cache
def _plan(op: Any) -> _Plan:
    if getattr(op, "namespace", "") != "aten" or op.is_view:
        return _Plan("nothing")
    name = op.__name__.partition(".")[0]
    may_draw = torch.Tag.nondeterministic_seeded in op.tags
    if tensor_internals.is_cast(op):
        return _Plan("cast")
    writes, cancels = tensor_internals.writes_arguments(op), bool(_CANCELS.search(name))
    if _ACCUMULATES.search(name) and not (writes and name.endswith("_")):
        library = re.search(r"conv|rnn|mm$|attention", name)
        switch = {"conv": "conv", "rnn": "rnn"}.get(library[0], "matmul") if library else ""
        return _Plan("within", cancels, writes, switch, may_draw)
    computes = torch.Tag.pointwise in op.tags or name.startswith(("_foreach_", "_fused_"))
    computes |= cancels or bool(_ACCUMULATES.search(name))
    rounds = computes and not _EXACT.fullmatch(name)
    return _Plan("result" if rounds else "nothing", cancels, writes, may_draw=may_draw)


class Rerounding(tensor_internals.TorchDispatchMode):
    """Within the block, eager code rounds as `sample` says.

    A change depends on the value alone, so equal values stay equal. It never reaches the exponent,
    so a probability stays at most 1, and what is finite stays finite.
    """

    supports_higher_order_operators = True

    def __init__(self, sample: Sample) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sample = sample
        self._multiplier = random.Random(sample.seed).getrandbits(64) | 1
        self._allows_tf32 = functools.cache(devices.allows_tf32)
        self.drew = False
        self.used_tf32 = False
        self._bits = sample.bits
        self._round_trips = RoundTrips()

    @property
    def coarser(self) -> float:
        """How many times as large as a fine sample's its errors are, unless it tips a near tie."""
        return 0.6 * 2**self._bits if self._bits else 1.0

    def _bits_in(self, dtype: torch.dtype) -> int:
        # Half precision has few bits to spare, and tips near ties at every turn anyway.
        if dtype.itemsize >= 4:
            return self._sample.bits
        self._bits = min(self._bits, 2)
        return self._bits

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        plan, kwargs = _plan(op), kwargs or {}
        if plan.may_draw and draws(op, args, kwargs):
            self.drew = True
            return op(*args, **kwargs)
        if plan.rounds == "nothing":
            return op(*args, **kwargs)
        if plan.rounds != "cast":
            self._round_trips.forget()
        elif (start := self._round_trips.start_of(args[0], kwargs)) is not None:
            return op(start.to(args[0].dtype), **kwargs)
        if plan.rounds == "within":
            return self._accumulate(op, plan, list(within_domain(op, args)), kwargs)
        result = op(*args, **kwargs)
        if plan.rounds == "cast":
            if _is_plain(result) and _is_plain(args[0]) and result.itemsize < args[0].itemsize:
                self._change(result)
            return result
        if plan.cancels and not plan.writes:
            self._cancel(result, args[0], "backward" in op.__name__)
        if isinstance(result, torch.Tensor):
            changed = [result]
        else:
            changed = [*tree_leaves(result), *tensor_internals.written_arguments(op, args, kwargs)]
        for each in filter(_is_plain, changed):
            self._change(each)
        return result

    def _accumulate(self, op: Any, plan: _Plan, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Changing one operand is enough, and spares a pass over the weights."""
        places = [place for place, each in enumerate(args) if _is_plain(each) and each.numel()]
        if not places:
            return op(*args, **kwargs)
        matrices = [place for place in places if args[place].dim() > 1]
        # The first operand of `addmm` is only added.
        first = places[-2:][0] if op.__name__.startswith(("add", "badd")) else places[0]
        operand = args[first]
        if (
            plan.library
            and operand.dtype == torch.float32
            and self._allows_tf32(operand.device.type, plan.library)
        ):
            self.used_tf32 = True
            for place in matrices:
                args[place] = self._as_tf32(args[place])
        else:
            args[first] = self._changed(operand, self._bits_in(operand.dtype))
        result = op(*args, **kwargs)
        results = list(filter(_is_plain, result if isinstance(result, tuple | list) else [result]))
        if plan.cancels and results:
            self._cancel(results[0], operand, "backward" in op.__name__)
        if not plan.library:
            is_norm = "norm" in op.__name__ and "backward" not in op.__name__
            written = tensor_internals.written_arguments(op, args, kwargs) if is_norm else []
            self._sum_otherwise(operand, [*results, *filter(_is_plain, written)], is_norm)
        return result

    def _sum_otherwise(
        self, operand: torch.Tensor, results: list[torch.Tensor], is_norm: bool
    ) -> None:
        """A kernel that adds its terms one by one loses more than torch's, which adds in a tree."""
        # Half precision is summed in float32.
        results = [each for each in results if each.numel() and each.itemsize >= 4]
        ratios = (operand.numel() / each.numel() / _FEW_TERMS for each in results)
        bits = [int(math.log2(max(each, 1)) / 2) for each in ratios]
        if is_norm and bits:  # Its statistics pass their errors on to all that they scale.
            bits[0] = max(bits[0], max(bits) - 1)
        for result, more in zip(results, bits, strict=True):
            if more:
                self._change(result, more + self._sample.bits // 2)

    def _as_tf32(self, operand: torch.Tensor) -> torch.Tensor:
        """A library may round to TF32 or cut down to it, and the second has a bias."""
        if operand.dtype != torch.float32:
            return operand
        if self._sample.seed % 2:
            return (operand.view(torch.int32) & -(1 << _TF32_LOST_BITS)).view(torch.float32)
        return self._changed(operand, _TF32_LOST_BITS + self._bits_in(torch.float16))

    def _cancel(self, result: Any, operand: Any, backward: bool) -> None:
        """Gives `result` the error of a formula such as `1 + erf(x)` far below zero."""
        alike = _is_plain(result) and _is_plain(operand) and result.shape == operand.shape
        if not alike or result.is_complex() or operand.is_complex():
            return
        # Half precision is computed in float32.
        wide = operand.to(torch.promote_types(operand.dtype, torch.float32))
        size = (wide if backward else wide.clamp(-1, 1)).nan_to_num(0, 0, 0)
        noise = self._hash(wide.view(_FORMATS[wide.dtype].integer), _FORMATS[wide.dtype])
        scale = torch.finfo(wide.dtype).eps / 2 / torch.iinfo(noise.dtype).max
        # An error that is larger than the result would change its sign.
        limit = result.abs()
        result.add_(size.mul_(noise).mul_(scale).clamp_(-limit, limit).to(result.dtype))

    def _change(self, tensor: torch.Tensor, least_bits: int = 0) -> None:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        form = _FORMATS[real.dtype]
        bits, whole = max(self._bits_in(real.dtype), least_bits), real.view(form.integer)
        is_long = whole.numel() > _CHUNK and whole.is_cpu and whole.is_contiguous()
        for part in whole.view(-1).split(_CHUNK) if is_long else [whole]:
            part.bitwise_xor_(self._flips(part, form, bits))

    def _changed(self, tensor: torch.Tensor, bits: int) -> torch.Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self._changed(torch.view_as_real(tensor), bits))
        whole = tensor.view((form := _FORMATS[tensor.dtype]).integer)
        return self._flips(whole, form, bits).bitwise_xor_(whole).view(tensor.dtype)

    def _flips(self, whole: torch.Tensor, form: _Format, bits: int) -> torch.Tensor:
        hashed, width = self._hash(whole, form, bits), 8 * whole.itemsize
        if not bits:
            return hashed.gt_(1 << (width - 2))  # One value in four moves, as far as rounding does.
        flips = hashed.bitwise_right_shift_(width - bits).bitwise_and_((1 << bits) - 1)
        if self._sample.seed < _FIRST_SHIFTED:
            return flips
        offset = (self._multiplier >> 32) % (1 << bits)
        flips.bitwise_xor_(whole + offset).sub_(offset).bitwise_xor_(whole)
        return flips.mul_(flips.bitwise_right_shift(form.digits) == 0)

    def _hash(self, whole: torch.Tensor, form: _Format, bits: int = 0) -> torch.Tensor:
        """The product overflows, and leaves a shuffle of the last bits in the first ones."""
        width, hashed = 8 * whole.itemsize, min(max(form.hashed, bits + 2), form.digits)
        factor = (self._multiplier << (width - hashed)) % (1 << width)
        return whole * (factor - (1 << width) if factor >> (width - 1) else factor)


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor of floats whose bits can be read."""
    return (
        tensor_internals.has_plain_storage(value)
        and value.dtype.to_real() in _FORMATS
        and not (value.is_conj() or value.is_neg() or value.is_meta)
    )


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an ATen operator draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention is tagged for its dropout, which is the first float that it is given.
    floats = (each for each in (*args, kwargs.get("dropout_p")) if isinstance(each, float))
    return "attention" not in op.__name__ or next(floats, 0.0) > 0


def within_domain(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """`args`, with a probability that other rounding has put above 1 brought back.

    On CUDA the operator would assert on the device, which ends the user's own CUDA context.
    """
    if op.overloadpacket is not torch.ops.aten.binary_cross_entropy:
        return args
    return [args[0].clamp(0, 1), args[1].clamp(0, 1), *args[2:]]
