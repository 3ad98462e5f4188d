"""Runs under Triton's interpreter, from which a process cannot go back."""

import sys

import torch
import torch.nn.functional as F

from jitlab.kernels.preview import interpreter

from .support import agrees, check_random_program, trained

interpreter.start()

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
