"""Interleaved timing, so that drift in the machine falls on every contestant alike."""

import statistics
import time

import torch


def race(contestants, seconds):
    """The median time per call of each, from short turns taken in rotation."""
    names = list(contestants)
    for contestant in contestants.values():
        contestant()  # compiles
    samples = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 5 or time.perf_counter() < deadline:
        for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
            contestants[name]()  # refills the caches after the others' turns
            turn_ends = time.perf_counter() + 0.004
            while True:
                start = time.perf_counter()
                contestants[name]()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                samples[name].append((end := time.perf_counter()) - start)
                if end > turn_ends:
                    break
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def step(function, inputs, trained):
    """A call of `function`, followed by backward if any input is `trained`."""
    inputs = [x.clone().requires_grad_(place < trained) for place, x in enumerate(inputs)]
    if not trained:
        return lambda: function(*inputs)
    seed = torch.Generator().manual_seed(1)
    result = function(*inputs)
    gradient = torch.randn(result.shape, generator=seed).to(result)
    return lambda: torch.autograd.grad(function(*inputs), inputs[:trained], gradient)
