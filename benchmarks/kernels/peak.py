"""The most float32 operations that the processor can do, and how many a model's products take."""

import ctypes
import functools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from jitlab.kernels.emit.c.build import processor

_SUMS, _TURNS = 12, 20_000_000
_SOURCE = """
void spin(void) {{
    __asm__ volatile("vzeroall");
    for (long turn = 0; turn < {turns}; turn++) __asm__ volatile("{instructions}");
    __asm__ volatile("vzeroall");
}}
"""


@functools.cache
def peak_flops():
    """Operations a second, when each of torch's threads does nothing but multiply and add."""
    vector_bytes, threads = processor().vector_bytes, torch.get_num_threads()
    name = {16: "%xmm", 32: "%ymm", 64: "%zmm"}[vector_bytes]
    each = (f"vfmadd231ps {name}14, {name}15, {name}{number}" for number in range(_SUMS))
    source = _SOURCE.format(turns=_TURNS, instructions="; ".join(each))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "spin.so")
        command = ["cc", "-O2", "-shared", "-xc", "-", "-o", built]
        subprocess.run(command, input=source, text=True, check=True)
        spin = ctypes.CDLL(str(built)).spin
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda _: spin(), range(threads)))
            times.append(time.perf_counter() - start)
    return threads * _TURNS * _SUMS * vector_bytes / 2 / min(times)


def flops(step):
    """The operations of the products, convolutions and attention in an eager step."""

    def forward(q, k, v, *_, **__):
        return sdpa_flop_count(q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))

    def backward(grad, q, k, v, *_, **__):
        return sdpa_backward_flop_count(grad, q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))

    attention = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: forward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
    }
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        step()
    return counter.get_total_flops()
