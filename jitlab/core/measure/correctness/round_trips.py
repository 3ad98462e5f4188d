"""Tells a cast that undoes one on the same line, as in `x.half().float()`.

Such code asks for the rounding, so a reference must round just so too.
"""

from typing import Any

import torch

from jitlab.core.source.locations import current_stack, is_plumbing


class RoundTrips:
    def __init__(self) -> None:
        self._last: tuple[tuple[object, ...], torch.Tensor] | None = None
        """The line, shape and dtype of the last cast to a narrower float, and its operand."""

    def forget(self) -> None:
        """Another operator has come after the last cast."""
        self._last = None

    def start_of(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """If this cast of `tensor` ends a round trip, the tensor with which that began."""
        dtype, last, self._last = kwargs.get("dtype") or tensor.dtype, self._last, None
        is_of_floats = dtype.is_floating_point and tensor.is_floating_point()
        if not is_of_floats or torch.is_autocast_enabled(tensor.device.type):
            return None
        if dtype.itemsize < tensor.itemsize:
            self._last = (_line(), tensor.shape, dtype), tensor
        elif last and dtype.itemsize > tensor.itemsize:
            return last[1] if last[0] == (_line(), tensor.shape, tensor.dtype) else None
        return None


def _line() -> object:
    return next((each for each in reversed(current_stack()) if not is_plumbing(each.file)), None)
