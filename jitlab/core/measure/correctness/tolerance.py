"""The one rule for whether two tensors agree, and the table of its tolerances."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

CHUNK = 1 << 16
SMALL = 4096
"""A tensor of more elements has its typical figures taken from some of them."""
_UNNOTICED = 1e-3
SLIGHT = 64
"""Times a dtype's tolerance. Unless samples explain it, a larger difference is not rounding."""
HUGE = 1e3
"""A value this large may be a mask, which says nothing of the size of its neighbours."""


class Tolerance(NamedTuple):
    """An element may be off by `rtol` times its own magnitude plus its tensor's `typical` one."""

    by_dtype: tuple[float, float, float, float]
    average: Callable[[torch.Tensor], torch.Tensor | float]
    """It makes the typical magnitude of the finite ones."""
    spares_small: bool = False
    """So little of that counts beside a small element that large ones hide nothing in it."""

    def relative(self, dtype: torch.dtype) -> float:
        unlisted = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
        return dict(zip(_COLUMNS, self.by_dtype, strict=True)).get(dtype.to_real(), unlisted)

    def allowance(
        self, expected: torch.Tensor, rtol: float, typical: float | None = None
    ) -> torch.Tensor:
        """`typical` is that of the whole tensor, where `expected` is only a part of it."""
        sizes = magnitude(expected)
        if not rtol:
            return sizes.zero_()
        typical = self.typical(expected) if typical is None else typical
        if not self.spares_small:
            return sizes.add_(typical).mul_(rtol)
        return sizes.mul(max(1.0, _UNNOTICED / rtol)).clamp_(max=typical).add_(sizes).mul_(rtol)

    def typical(self, expected: torch.Tensor) -> float:
        values = wide(expected)
        sizes = values[values.isfinite()].abs()
        return float(self.average(sizes)) if sizes.numel() else 0.0

    def exceeded(self, actual: torch.Tensor, expected: torch.Tensor, rtol: float) -> torch.Tensor:
        return distance(actual, expected) > self.allowance(expected, rtol)


def ordinary_size(magnitudes: torch.Tensor) -> float:
    """The root mean square of the magnitudes that are not masks, or else of all."""
    ordinary = magnitudes[magnitudes < HUGE]
    chosen = ordinary if ordinary.any() else magnitudes.nan_to_num()
    return float(chosen.double().square().mean().sqrt()) if chosen.numel() else 0.0


def _ordinary_median(magnitudes: torch.Tensor) -> float:
    ordinary = magnitudes[(magnitudes > 0) & (magnitudes < HUGE)]
    return min(float(ordinary.median()), 1.0) if ordinary.numel() else 0.0


_COLUMNS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

RESULT = Tolerance((1e-12, 1.3e-6, 1e-3, 8e-3), _ordinary_median, spares_small=True)
"""A result against eager's. Beyond it, a float64 reference decides."""
WITHIN_OPERATOR = Tolerance((1e-12, 1.3e-6, 1.3e-6, 1.3e-6), lambda m: min(ordinary_size(m), 1.0))
"""What one operator may lose where the reference cannot see it, as in a fused multiply-add."""
BUFFER = Tolerance((1.5e-5, 1.5e-5, 1.5e-2, 1.5e-2), torch.max)
"""A kernel's buffer against a value of the graph that it may hold."""
EDIT = Tolerance((1e-9, 1e-4, 2e-3, 2e-2), torch.median)
"""An edited kernel against the original: room for another order of summation, or another `exp`."""


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype in which the difference of two neighbouring values is exact."""
    if tensor.is_complex():
        return tensor.detach().to(torch.complex128)
    is_narrow = tensor.is_floating_point() and tensor.itemsize <= 4
    return tensor.detach().to(torch.float32 if is_narrow else torch.float64)


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero where the two agree, NaN with NaN included; infinite where only one is finite."""
    x, y = wide(a), wide(b).to(a.device)
    gap = (x - y).abs()
    if a.dtype == b.dtype == torch.int64:  # Neighbours beyond 2**53 are one float64.
        return gap.maximum(a != b.to(a.device))
    if math.isfinite(gap.sum()):
        return gap
    gap = gap.nan_to_num(nan=math.inf, posinf=math.inf)
    return gap.where((x != y) & ~(x.isnan() & y.isnan()), 0)


def magnitude(values: torch.Tensor) -> torch.Tensor:
    return wide(values).abs().nan_to_num_(posinf=0)


def largest(distances: torch.Tensor) -> float:
    """The largest finite one of `distances`."""
    if not distances.numel():
        return 0.0
    most = float(distances.amax())
    return most if math.isfinite(most) else float(distances.nan_to_num(posinf=0).amax())


def rms(values: torch.Tensor) -> float:
    """The root mean square of the finite values."""
    length = torch.linalg.vector_norm(values.nan_to_num(posinf=0), dtype=torch.float64)
    return float(length) / math.sqrt(max(values.numel(), 1))


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """The same stretch of each tensor's elements, on the host, with the index of its first.

    So a comparison needs little memory, and works within the processor's cache.
    """
    flat = [each.reshape(-1) for each in tensors]
    for start in range(0, len(flat[0]), CHUNK):
        yield start, [each[start : start + CHUNK].cpu() for each in flat]


def spread(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over `tensor` that can stand for it, on the host. A small one gives all."""
    flat = tensor.detach().reshape(-1)
    return (flat if len(flat) <= SMALL else flat[spread_index(len(flat))]).cpu()


@functools.lru_cache(64)
def spread_index(count: int) -> torch.Tensor:
    """Steps of the golden ratio fall evenly, and keep in step with no row or column."""
    with torch.inference_mode(False):
        steps = torch.arange(SMALL // 4, dtype=torch.float64, device="cpu") * 0.6180339887498949
        return (steps.frac() * count).long().sort().values
