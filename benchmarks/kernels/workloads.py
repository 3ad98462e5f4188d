"""Functions that a fusing compiler should speed up, written as a user would write them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import randn


class Workload(NamedTuple):
    function: Callable
    inputs: Callable[[], tuple]
    trained: int
    """How many of the first inputs take gradients, when it is run with backward."""


WORKLOADS: dict[str, Workload] = {}


def workload(inputs, trained=1):
    def register(function):
        WORKLOADS[function.__name__] = Workload(function, inputs, trained)
        return function

    return register


@workload(lambda: (randn(512, 1024), randn(1024)), trained=2)
def bias_gelu(x, bias):
    return F.gelu(x + bias)


@workload(lambda: (randn(333, 1537),))
def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


@workload(lambda: (randn(512, 2048),))
def swiglu(x):
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@workload(lambda: (randn(257, 1031),))
def mish(x):
    return x * torch.tanh(F.softplus(x))


@workload(lambda: (randn(256, 2048), randn(256, 512)), trained=2)
def lstm_gates(gates, cell):
    i, f, g, o = gates.chunk(4, dim=1)
    return o.sigmoid() * torch.tanh(f.sigmoid() * cell + i.sigmoid() * g.tanh())


@workload(lambda: (randn(8, 128, 768), randn(8, 128, 768), randn(768), randn(768)), trained=4)
def add_layer_norm(x, residual, weight, bias):
    return F.layer_norm(x + residual, (768,), weight, bias)


@workload(lambda: (randn(1001, 771), randn(771)), trained=2)
def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


@workload(lambda: (randn(512, 2048).bfloat16(), randn(2048).bfloat16()), trained=2)
def rms_norm_bfloat16(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


@workload(lambda: (randn(8, 64, 32, 32), randn(64), randn(64)), trained=3)
def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 8, weight, bias))


@workload(lambda: (randn(16, 64, 28, 28), randn(64), randn(64)), trained=3)
def batch_norm_relu(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


@workload(lambda: (randn(512, 1024), randn(1024), randn(1024)), trained=3)
def gelu_norm_softmax(x, weight, bias):
    return F.layer_norm(F.gelu(x), (1024,), weight, bias).softmax(-1)


@workload(lambda: (randn(2, 12, 197, 197), torch.ones(197, 197).triu(1).bool()))
def masked_softmax(scores, mask):
    return (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


@workload(lambda: (randn(256, 5003), torch.randint(5003, (256,))))
def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


@workload(lambda: (randn(512, 1000), torch.rand(512, 1000)))
def binary_cross_entropy(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target)


@workload(lambda: (randn(1024, 1000),))
def row_statistics(x):
    return x.mean(1) + x.std(1) + x.amax(1)


@workload(lambda: (randn(2000, 515),))
def column_standardise(x):
    return (x - x.mean(0)) / (x.std(0) + 1e-5)


@workload(lambda: (randn(2048, 512), randn(2048, 512)), trained=2)
def cosine_similarity(a, b):
    return F.cosine_similarity(a, b)


@workload(lambda: (randn(4, 12, 256, 64), randn(256, 64), randn(256, 64)))
def rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


@workload(lambda: (randn(4, 12, 256, 64), randn(256, 32), randn(256, 32)))
def rotary_interleaved(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


@workload(lambda: (*(randn(500_009) for _ in range(3)), torch.rand(500_009)), trained=0)
def adamw(parameter, gradient, mean, square):
    mean.lerp_(gradient, 0.1)
    square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    parameter.mul_(1 - 1e-5).addcdiv_(mean, square.sqrt() / 0.3 + 1e-8, value=-1e-3)
    return parameter


@workload(lambda: (randn(1001, 1001),))
def heat_stencil(u):
    centre = u[1:-1, 1:-1]
    return centre + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre)


@workload(lambda: (randn(300, 64), randn(257, 64)), trained=2)
def pairwise_distances(a, b):
    return (a[:, None] - b[None]).pow(2).sum(-1).sqrt()
