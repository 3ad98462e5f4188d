"""The device that a call runs on, and its clock."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.torch_api import devices

_LAUNCH_S = 5e-4
"""More than it takes Python to launch a kernel."""


def device_among(found: Iterable[torch.device]) -> torch.device:
    """The device that a call on tensors of these is timed on: the first that is a GPU."""
    device = next((each for each in found if each.type not in ("cpu", "meta")), None)
    if device is None:
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        raise JitlabError(
            f"jitlab cannot measure on `{device}`: `torch.accelerator` cannot wait for its work."
        )
    return device


class Clock:
    """Marks moments: under CUDA by events in the current stream, and else by the wall clock."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cuda, self.is_gpu = device.type == "cuda", device.type != "cpu"
        on_gpu = self._event if self.cuda else self._when_settled
        self.mark: Callable[[], Any] = on_gpu if self.is_gpu else time.perf_counter

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _when_settled(self) -> float:
        self.settle()
        return time.perf_counter()

    def settle(self) -> None:
        """Wait for the work that is queued. Marks can be read only after this."""
        if self.is_gpu:
            torch.accelerator.synchronize(self._device)

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1e3 if self.cuda else end - start)

    def time(self, work: Callable[[], object], first: Callable[[], None] = lambda: None) -> float:
        """`first` may queue work of its own, which is not timed."""
        self.settle()
        first()
        start = self.mark()
        work()
        end = self.mark()
        self.settle()
        return self.between(start, end)

    def get_ahead(self, seconds: float) -> None:
        """Under CUDA, hold the device back that long, so that it need not wait for a launch."""
        if self.cuda and seconds:
            with torch.cuda.device(self._device):
                devices.keep_busy(seconds)

    def time_kernel(self, launch: Callable[[], object]) -> float:
        """Under CUDA, as Inductor chooses its kernels: from a cold L2, and without the launch."""

        def prepare() -> None:
            if self.cuda:
                nbytes = torch.cuda.get_device_properties(self._device).L2_cache_size
                torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
            self.get_ahead(_LAUNCH_S)

        return self.time(launch, prepare)
