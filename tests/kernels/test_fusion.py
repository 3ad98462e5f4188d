"""What becomes one kernel, and what a kernel says about where it ends."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from jitlab.kernels.emit.c.build import processor

from .support import agrees, trained


def rotary(x, cos):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1)


def stencil(x):
    padded = F.pad(x, (1, 1, 1, 1))
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * x


def update(parameter, gradient, momentum):
    momentum.mul_(0.9).add_(gradient)
    parameter.sub_(momentum / (momentum.abs().sqrt() + 1))


ONE_KERNEL = {
    "row chain": (lambda x, w: F.layer_norm(F.gelu(x), (77,), w).softmax(-1), (5, 9, 77), (77,)),
    "column chain": (lambda x: (x - x.mean(0)) / x.std(0), (300, 77)),
    "middle dimension": (lambda x: x.softmax(1), (3, 40, 21)),
    "all dimensions": (lambda x: (x / x.abs().amax()).sum(), (300, 333)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w).relu(), (3, 6, 5, 7), (6,)),
    "views": (lambda x: x.sin().view(6, 4, 10).transpose(0, 1).reshape(4, 60) + 1, (24, 10)),
    "slices": (lambda x: (x.exp()[1:, ::3] * 2).sum(1), (9, 50)),
    "siblings": (lambda x, y: (x.sum(1), (x * y).amax(1), x + 1), (9, 50), (9, 50)),
    "rows and columns": (lambda x: (x.softmax(1), x.sum(0)), (70, 50)),
    "short rows": (lambda a, b: (a[:, None] - b).square().sum(-1), (5, 20), (35, 20)),
    "transposes": (lambda x, y: x + y.mT + y.mT.sin(), (2, 70, 131), (2, 131, 70)),
    "rolls": (lambda x: x.roll((1, -2), (0, 1)) - x, (9, 50)),
    "rotary": (rotary, (2, 3, 5, 32), (5, 32)),
    "stencil": (stencil, (19, 23)),
    "update": (update, (99,), (99,), (99,)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel_with_no_buffer_in_between(name, compilations):
    function, *shapes = ONE_KERNEL[name]
    agrees(function, *map(randn, shapes))
    (compilation,) = compilations
    (nest,) = compilation.stages["fused"].steps
    assert "reads its result" not in nest.note


def test_layer_norm_gets_all_three_gradients_in_one_pass(compilations):
    agrees(lambda x, w, b: F.layer_norm(x, (50,), w, b), trained(70, 50), trained(50), trained(50))
    assert [len(compilation.stages["fused"].steps) for compilation in compilations] == [1, 1]


def test_cross_entropy_never_stores_the_log_probabilities(compilations):
    agrees(
        F.cross_entropy,
        trained(40, 99),
        torch.randint(99, (40,)).index_fill(0, torch.tensor(3), -100),
    )
    forward, backward = compilations
    assert max(b.numel for nest in forward.stages["fused"].nests for b in nest.writes) <= 40
    assert len(backward.stages["fused"].steps) == 1


def test_a_mask_from_lengths_does_not_halve_the_lanes(compilations):
    lengths = torch.tensor([3, 2**40, -(2**63), 20])
    agrees(lambda x, n: x * (torch.arange(40) < n[:, None]), randn(4, 40), lengths)
    (schedule,) = compilations[0].stages["scheduled"].schedules.values()
    assert schedule.lanes == processor().vector_bytes // 4


def test_interleaved_pairs_are_written_out(compilations):
    agrees(lambda x: x[..., ::2] * x[..., 1::2], trained(5, 3, 38))
    assert not any(
        expr.op == "nonnegative"
        for s in compilations[1].stages["scheduled"].schedules.values()
        for expr in s.nest.exprs
    )


def test_a_column_sum_that_needs_another_is_not_summed_across_rows():
    agrees(lambda x: (((x - x.mean(0)) ** 2).sum(0), x.softmax(1), x.var(0)), randn(70, 50))


def test_a_buffer_with_gaps_does_not_take_over_a_smaller_one(compilations):
    def function(a, b):
        product = (b @ b) @ b
        a.copy_(a.T + product)

    agrees(function, randn(18, 36)[:, ::2], randn(18, 18))
    assert all(
        max(buffer.strides) == 18 for buffer in compilations[0].stages["planned"].plan.takes_over
    )


def test_a_costly_value_is_computed_once_for_all_sweeps(compilations):
    # Short rows are worked on several at a time, each with its own call of `exp`.
    agrees(lambda x: x.softmax(-1), randn(4, 1024))
    assert compilations[0].kernels[0].source.count("exp_f32") == 1


def test_repeated_layers_share_a_kernel_and_their_buffers(compilations):
    def layers(x, weight):
        for _ in range(4):
            x = (x @ weight).tanh()
        return x

    agrees(layers, randn(5, 8), randn(8, 8))
    (compilation,) = compilations
    assert [len(kernel.nests) for kernel in compilation.kernels] == [4]
    assert compilation.driver.code.count("empty_cpu") == 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.exp(), "the graph returns its result"),
        (lambda x: x.exp().cumsum(0), "cumsum runs in ATen"),
        (lambda x: (y := x.exp()).sum(0) + y.sum(1), "reduce over different dimensions"),
        (lambda x: (y := x.exp())[1:] - y[:-1], "their loops have different shapes"),
        (lambda x: (y := x.exp()) + y.T, "elements that another iteration writes"),
        (lambda x: (y := x.exp()) + y.cumsum(0), "cumsum has to run in between"),
    ],
)
def test_a_kernel_says_why_fusion_stopped(function, reason, compilations):
    agrees(function, randn(20, 20))
    assert any(reason in nest.note for nest in compilations[0].stages["fused"].nests)


def test_a_chain_too_long_for_one_kernel_is_cut(compilations):
    def chain(x):
        for step in range(220):
            x = x * 0.99 + step
        return x

    agrees(chain, randn(9))
    assert "too large" in compilations[0].stages["fused"].nests[0].note


def test_a_large_transpose_is_not_fused_into_a_reduction(compilations):
    agrees(lambda x: x.softmax(-1).T.contiguous(), torch.randn(300, 500))
    assert "faster in tiles" in compilations[0].stages["fused"].nests[0].note
