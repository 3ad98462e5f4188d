"""What this machine can do, and how busy it is.

The roofs are measured, with a large copy and a matrix product. The cost of a page fault is the time
to map and touch a fresh page. Busy means that threads waited for a core, which only Linux tells; a
neighbour that only shares the caches is not seen.
"""

import contextlib
import functools
import mmap
import os
import platform
import resource
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from jitlab.core.report.measurements import Machine
from jitlab.core.trials.clock import Clock

_BUSY = 0.25
_RUNNING, _WAITING = 0, 1


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Waiting(NamedTuple):
    """The time spent waiting for a core, as shares of the time that passed."""

    own: float = 0.0
    """By the calling thread. It has delayed the work."""
    others: float = 0.0
    """By the process's other threads together. It may have."""


class Crowding:
    """Tells whether other work has been taking the CPU away since this was made. Linux only."""

    def __init__(self) -> None:
        self._start, self._since = _scheduled(), time.perf_counter_ns()

    def others_waiting(self) -> float:
        """How long the process's other threads have waited for a core, over the time passed."""
        passed, waits = time.perf_counter_ns() - self._since, self._spent(_WAITING)
        waits.pop(threading.get_native_id(), None)
        return sum(waits.values()) / passed

    def _spent(self, state: int) -> dict[int, int]:
        return {
            thread: times[state] - self._start.get(thread, (0, 0))[state]
            for thread, times in _scheduled().items()
        }

    def caveats(self) -> list[str]:
        running, waiting = (sum(self._spent(state).values()) for state in (_RUNNING, _WAITING))
        if waiting <= _BUSY * running:
            return []
        return [
            f"The machine was busy: {waiting / (running + waiting):.0%} of the time went on "
            "waiting for a core. Code that uses several threads suffers most, so time it again."
        ]


@contextlib.contextmanager
def own_waiting() -> Iterator[Callable[[], float]]:
    """Yields a quick function for the seconds that this thread has waited for a core so far."""
    path = Path("/proc/thread-self/schedstat")
    if not path.exists():
        yield lambda: 0.0
        return
    with path.open("rb", buffering=0) as file:
        yield lambda: int(os.pread(file.fileno(), 99, 0).split()[_WAITING]) / 1e9


def _scheduled() -> dict[int, tuple[int, int]]:
    """For each thread of this process, the nanoseconds that it has run, and has waited to run."""
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            ran, waited, _ = map(int, path.read_text().split())
            found[int(path.parent.name)] = ran, waited
    return found


@functools.cache
def page_fault_s() -> float:
    """What it costs to get a page from the system, touch it and give it back."""
    size, costs = 1 << 21, []
    for _ in range(9):
        faults, start = page_faults(), time.perf_counter()
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
        costs.append((time.perf_counter() - start) / max(page_faults() - faults, 1))
    return min(costs)


@functools.cache
def roofs(device: torch.device, dtype: torch.dtype, threads: int) -> Machine:
    """The best of a few large copies and matrix products. Neither touches the RNG."""
    clock = Clock(device)
    count, side = (1 << 26, 4096) if clock.is_gpu else (1 << 24, 768)
    with torch.autocast(device.type, enabled=False):
        source = torch.ones(count, dtype=torch.float32, device=device)
        sink = torch.ones_like(source)
        copy_s = min(clock.time(lambda: torch.neg(source, out=sink)) for _ in range(5))
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        product = torch.ones_like(matrix)
        product_s = min(clock.time(lambda: torch.mm(matrix, matrix, out=product)) for _ in range(5))
    name = f"{platform.machine()} CPU, {threads} {'thread' if threads == 1 else 'threads'}"
    if clock.is_gpu:
        name = torch.cuda.get_device_name(device) if clock.cuda else f"{device.type.upper()} device"
    return Machine(
        name=name,
        bytes_per_s=2 * source.nbytes / copy_s,
        flops_per_s=2 * side**3 / product_s,
        dtype=str(dtype).removeprefix("torch."),
    )
