"""Runs the user's code on inputs that jitlab has made up, for which it may not be fit."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitlab.core.torch_api.device_asserts import AssertsOnHost
from jitlab.core.trials.trial import Trial

_LEAST_CALLS, _TIMES_AS_LONG = 100_000, 50


def _with_nan(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel():
        tensor[(0,) * tensor.dim()] = torch.nan
    return tensor


def _by_kind(*ways: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`ways` are for floats, for masks, and for ints, which are mostly indices or lengths."""
    return lambda t: ways[0 if t.is_floating_point() else 1 if t.dtype == torch.bool else 2](t)


OTHER_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "other values": _by_kind(lambda t: (t + 1) * -30, torch.logical_not, torch.clone),
    "larger values": _by_kind(lambda t: t.abs() * 30 + 1, torch.ones_like, lambda t: t + 1),
    "smaller values": _by_kind(
        lambda t: (t - t.mean()) / 30, torch.clone, lambda t: t if t.is_complex() else t - t // 2
    ),
    "zeros": torch.zeros_like,
    "a NaN": _by_kind(_with_nan, torch.clone, torch.clone),
}
"""Each may change the tensor that it is given."""


class Endless(BaseException):
    """It is no `Exception`, so that the user's handlers let it pass."""


class Watch:
    """Ends a run that takes far longer than the first, as a loop that waits for a NaN to fall.

    On a GPU it also raises before a kernel would assert, since that ends all use of the device.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._most = trial, 0

    @contextlib.contextmanager
    def over_run(self) -> Iterator[None]:
        calls, earlier = itertools.count(), sys.getprofile()

        def count(*_: Any) -> None:
            if next(calls) > self._most > 0:
                raise Endless

        with AssertsOnHost() if self._trial.device.type != "cpu" else contextlib.nullcontext():
            sys.setprofile(count)
            try:
                yield
            except Endless:
                raise RuntimeError("It does not end.") from None
            finally:
                sys.setprofile(earlier)
        self._most = self._most or _LEAST_CALLS + _TIMES_AS_LONG * next(calls)
