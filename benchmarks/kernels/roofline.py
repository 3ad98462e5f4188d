"""How near each generated kernel comes to what the machine can do."""

import functools
import time

import torch

import jitlab
from jitlab.core.measure.machine import roofs


@functools.cache
def streaming_s(nbytes, device):
    """The best time for a plain loop to read and write this much, in whichever cache it fits."""
    source = torch.ones(max(nbytes // 8, 1), device=device)
    sink, times = torch.ones_like(source), []
    for _ in range(30):
        start = time.perf_counter()
        torch.neg(source, out=sink)
        if source.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def shares(target, inputs, trained):
    """For each kernel: the least time that its bytes or operations allow, over its own time."""
    device = inputs[0].device
    inputs = [x.clone().requires_grad_(place < trained) for place, x in enumerate(inputs)]
    profile = jitlab.profile(target, tuple(inputs), backward=bool(trained), budget_s=0.3)
    peak = roofs(device, torch.float32, torch.get_num_threads()).flops_per_s
    rows = [row for row in profile.rows if row.kind == "kernel" and row.share > 0.03]
    return [
        max(streaming_s(row.nbytes, device), row.flops / peak) / row.time_s
        for row in sorted(rows, key=lambda row: row.phase != "forward")
    ]
