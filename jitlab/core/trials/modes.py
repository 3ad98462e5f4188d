"""The grad mode and the autocast under which a call is made, and whether a trial makes it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import torch

under_way = contextvars.ContextVar("under_way", default=False)
"""Whether the code that is running is a measurement's, and so is not itself to be measured."""


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> "Modes":
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_now())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def autocast_now() -> dict[str, torch.dtype]:
    """The dtype of each kind of device for which autocast is on."""
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return {device: torch.get_autocast_dtype(device) for device in devices}
