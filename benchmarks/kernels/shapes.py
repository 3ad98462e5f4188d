"""The fusion workloads' kinds of work on awkward shapes: short rows, odd lengths, tall and wide."""

import torch
import torch.nn.functional as F
from torch import randn

from benchmarks.kernels.workloads import Workload


def weighted_distance(x, centre, weight):
    return ((x - centre).square() * weight).sum(-1)


def logsigmoid_mean(x, y):
    return -(F.logsigmoid(x) + F.logsigmoid(-y)).mean()


def softmax(x):
    return (x * 0.5).softmax(-1)


def layer_norm(x, weight):
    return F.layer_norm(x, x.shape[-1:], weight)


def bias_silu(x, bias):
    return F.silu(x + bias)


def column_softmax(x):
    return x.log_softmax(0)


def normalise(x):
    return F.normalize(x, dim=-1)


def nearest(x, centres):
    return (x[:, None] - centres).abs().sum(-1).amin(-1)


def logsumexp(x, bias):
    return torch.logsumexp(x + bias, -1)


def huber(x, y):
    return F.smooth_l1_loss(x.tanh(), y)


def cases(*rows):
    def case(function, *shapes):
        name = "_".join([function.__name__, "x".join(map(str, shapes[0]))])
        return name, Workload(function, lambda: tuple(map(randn, shapes)), len(shapes))

    return dict(case(*each) for each in rows)


TUNED = cases(
    (weighted_distance, (3000, 1, 12), (1, 16, 12), (16, 12)),
    (weighted_distance, (1000, 1, 20), (1, 33, 20), (33, 20)),
    (weighted_distance, (700, 1, 3), (1, 300, 3), (300, 3)),
    (logsigmoid_mean, (400_003,), (400_003,)),
    (softmax, (50_000, 10)),
    (softmax, (3, 200_001)),
    (layer_norm, (30_001, 17), (17,)),
    (logsumexp, (15_000, 31), (31,)),
    (bias_silu, (170_000, 3), (3,)),
    (column_softmax, (40_000, 13)),
)
HELD_OUT = cases(
    (weighted_distance, (450, 1, 43), (1, 35, 43), (35, 43)),
    (softmax, (100_000, 5)),
    (layer_norm, (7, 70_001), (70_001,)),
    (normalise, (60_000, 9)),
    (nearest, (2000, 24), (50, 24)),
    (logsumexp, (7000, 75), (75,)),
    (huber, (701, 703), (701, 703)),
    (column_softmax, (5, 100_003)),
)
"""Shapes that no heuristic of the generator was fitted to."""
