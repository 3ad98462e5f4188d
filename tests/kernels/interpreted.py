"""Runs under Triton's interpreter, which has to be chosen before Triton is imported."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from jitlab.kernels.expr import MATHS

from .support import agrees, check_random_program, trained


def on_host(function):
    """The interpreter has no libdevice."""

    def call(*args):
        data = function(*(torch.from_numpy(np.array(arg.handle.data)) for arg in args)).numpy()
        kind = tl.block_type(args[0].dtype, list(data.shape)) if data.size > 1 else args[0].type
        return tl.tensor(TensorHandle(data, args[0].dtype), kind)

    return call


for name in [*MATHS, "trunc", "copysign", "rint"]:
    setattr(libdevice, name, on_host(getattr(torch, name, torch.round)))

TRITON = {"options": {"triton": True}}
agrees(F.cross_entropy, trained(5, 5000), torch.randint(5000, (5,)), **TRITON)
agrees(lambda x: x.add_(x.std(0)) * x.prod(), 1 + torch.randn(300, 7) / 99, **TRITON)
agrees(lambda x: (x - x.mean(), x.amax()), torch.randn(40_009) - 9, **TRITON)
agrees(lambda x: x[:, 1:].sum(), torch.randn(9, 5000), dynamic=True, **TRITON)
holes = torch.tensor([[1, torch.nan, 2], [torch.inf, 0, 1]])
agrees(lambda x: (x.amax(1), x.sum(1), x.relu(), x.argmin(1)), holes, **TRITON)
lookup = agrees(F.embedding, torch.tensor([2, 0]), torch.randn(3, 5), **TRITON)
try:
    lookup(torch.tensor([3, 0]), torch.randn(3, 5))
except IndexError:
    pass
else:
    raise AssertionError("a bad index went unnoticed")
for seed in range(*map(int, sys.argv[1:])):
    # The interpreter does not round to bfloat16 as a GPU does.
    dtypes = [torch.float32, torch.float32, torch.float64, torch.float16, torch.int64]
    check_random_program(seed, dtypes, dynamic=seed % 5 == 4, **TRITON)
