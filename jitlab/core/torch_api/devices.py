"""What torch has no public function for, on a GPU."""

from typing import Any

import torch

_CYCLES_PER_S = 2e9


def keep_busy(seconds: float) -> None:
    """Queue a spin of about that long on the current CUDA stream."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_S))


def generators() -> list[torch.Generator]:
    """The default random number generators of the CPU, and of each GPU that is in use."""
    found = [torch.default_generator, *torch.cuda.default_generators, *torch.xpu.default_generators]
    if torch.backends.mps.is_available():
        found.append(torch.mps._get_default_mps_generator())
    return found


def allows_tf32(device_type: str, library: str) -> bool:
    """Whether a float32 "matmul", "conv" or "rnn" may keep only 10 bits of each operand.

    cuDNN may by default. On any other device the program must have asked for it.
    """
    backends: Any = torch.backends
    if device_type == "cuda" and library != "matmul":
        switches = [getattr(backends.cudnn, library), backends.cuda.matmul]
    elif device_type == "cuda":
        switches = [backends.cuda.matmul]
    else:
        switches = [getattr(backends.mkldnn, library), backends.cuda.matmul]
    # Inductor may turn a convolution into a product, so the switch for products covers it too.
    return any(each.fp32_precision in ("tf32", "bf16") for each in switches)
