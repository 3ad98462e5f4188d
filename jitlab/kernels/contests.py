"""The generated kernels timed against the library's, once for each processor and kind of work."""

import hashlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from jitlab.kernels import internals
from jitlab.kernels.cache import fingerprint
from jitlab.kernels.compiler import generate, load
from jitlab.kernels.emit.c import build, cache
from jitlab.kernels.ir.program import Contest

_TURNS, _SECONDS = 12, 0.03
"""Each contestant's best time is taken from so many turns, or from those that fit in so long."""


def library_speed(contest: Contest) -> float:
    """How many times as fast as the generated kernel the library's is."""
    with internals.real_tensors(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        parts = contest, build.machine(), torch.__version__, fingerprint.of_files()
        key = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
        entry = cache.directory() / f"{key}.timing"
        if (kept := cache.read(entry)) is not None:
            return float(kept)
        speed = _race(contest)
    with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as file:
        file.write(repr(speed))
    cache.add(Path(file.name), entry)
    return speed


def _race(contest: Contest) -> float:
    """Both run on one thread, whose own time does not depend on what else the machine does."""
    operator, tensors, settings = _sample(contest)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        generated = load(generate(_graph(operator, tensors, settings)))
        theirs = _best_time(lambda: operator(*tensors, *settings))
        return _best_time(lambda: generated.call(list(tensors))) / theirs
    finally:
        torch.set_num_threads(threads)


def _sample(contest: Contest) -> tuple[Any, list[torch.Tensor], tuple[Any, ...]]:
    """An operator, its tensors and its other arguments, as a model of middling size has them."""
    aten, generator = torch.ops.aten, torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=contest.dtype, device="cpu")

    if contest.kind == "convolution":
        settings = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        return aten.convolution.default, [drawn(1, 64, 28, 28), drawn(64, 64, 3, 3)], settings
    if contest.kind == "attention":
        attention = aten._scaled_dot_product_flash_attention_for_cpu.default
        return attention, [drawn(1, 4, 256, 64) for _ in "qkv"], ()
    rows = 16 if contest.kind == "thin product" else 192
    return aten.mm.default, [drawn(rows, 768), drawn(768, 768).T], ()


def _graph(operator: Any, tensors: list[torch.Tensor], settings: tuple[Any, ...]) -> fx.GraphModule:
    graph = fx.Graph()
    inputs = [graph.placeholder(f"arg{number}") for number in range(len(tensors))]
    call = graph.call_function(operator, (*inputs, *settings))
    for node, value in zip((*inputs, call), (*tensors, operator(*tensors, *settings)), strict=True):
        node.meta["val"] = value
    graph.output((call,))
    return fx.GraphModule({}, graph)


def _best_time(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _TURNS and sum(times) < _SECONDS):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return min(times)
