import re

import pytest
import torch

import jitlab
from jitlab.kernels.preview.gpus import GPUS

pytestmark = pytest.mark.cuda


def step(x, w):
    return torch.nn.functional.gelu(x @ w).softmax(-1).sum(0)


def arguments(device):
    return torch.randn(64, 32, device=device), torch.randn(32, 256, device=device).requires_grad_()


def bodies(kernels):
    """Without the decorator, which names the device."""
    return [(k.phase, k.name, re.split(r"@triton\.jit\n", k.code)[-1]) for k in kernels]


@pytest.fixture
def on_gpu():
    f = jitlab.jit(step)
    f(*arguments("cuda")).square().sum().backward()
    return f


def test_the_preview_is_what_inductor_emits_on_this_gpu(on_gpu):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if arch not in GPUS:
        pytest.skip(f"there is no preview for {arch}")
    on_cpu = jitlab.jit(step, backend="aot_eager")
    on_cpu(*arguments("cpu"))
    real = bodies(jitlab.triton_preview(on_gpu))
    assert bodies(jitlab.triton_preview(on_cpu, arch)) == real
    assert bodies(jitlab.triton_preview(on_gpu, arch)) == real


def test_kernels_that_ran_have_a_launch_and_a_time(on_gpu):
    jitlab.profile(on_gpu, arguments("cuda"), backward=True)
    ran = jitlab.triton_preview(on_gpu)
    assert ran.arch is None
    assert {kernel.phase for kernel in ran} == {"forward", "backward"}
    for kernel in ran:
        assert kernel.preview is None
        assert kernel.launch["registers"] > 0
        assert f".entry {kernel.name}" in kernel.artifacts["ptx"]
        assert ran.times_s[kernel.graph, kernel.phase, kernel.name] > 0
