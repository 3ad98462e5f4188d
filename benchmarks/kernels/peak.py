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
typedef float vector __attribute__((vector_size(BYTES)));
void spin(void) {
    vector sums[SUMS] = {0}, a = {0}, b = {0};
    for (long turn = 0; turn < TURNS; turn++)
        _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++)
            __asm__ volatile("vfmadd231ps %1, %2, %0" : "+v"(sums[i]) : "v"(a), "v"(b));
}
"""


@functools.cache
def peak_flops():
    """Operations a second, when each of torch's threads does nothing but multiply and add."""
    target, threads = processor(), torch.get_num_threads()
    sizes = [f"-DBYTES={target.vector_bytes}", f"-DSUMS={_SUMS}", f"-DTURNS={_TURNS}"]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "spin.so")
        command = ["cc", "-O2", "-shared", *target.flags, *sizes, "-xc", "-", "-o", built]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        spin = ctypes.CDLL(str(built)).spin
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda _: spin(), range(threads)))
            times.append(time.perf_counter() - start)
    return threads * _TURNS * _SUMS * target.vector_bytes / 2 / min(times)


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
