"""Each finding about memory is triggered, and then removed by following its advice."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitlab

on_both = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def square(grad=False):
    return torch.randn(256, 256, requires_grad=grad)


def findings(function, arguments, backend, backward=False):
    target = jitlab.jit(function, backend=backend)
    jitlab.profile(target, arguments, backward=backward, budget_s=0.005)
    return about_memory(target)


def about_memory(target):
    return [each for each in jitlab.report(target).findings if each.code.startswith("memory")]


@on_both
def test_writes_in_place_that_became_copies(backend):
    def scan(h):
        h[0] = 0
        return h.cumsum_(0)

    [finding] = findings(lambda x: scan(x * 2), (square(),), backend)
    assert (finding.code, finding.location.function) == ("memory-peak", "scan")
    assert "eager at 262 kB" in finding.message and "torch.compiler.disable" in finding.fix
    disabled = torch.compiler.disable(scan)
    assert findings(lambda x: disabled(x * 2), (square(),), backend) == []


@on_both
def test_gradients_that_pile_up_until_backward_ends(backend):
    net, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), torch.ones(2, 256)

    def step():
        net(x).sum().backward()

    step()
    jitlab.jit(net, backend=backend)
    jitlab.profile(step, budget_s=0.005)
    [finding] = about_memory(net)
    assert "difference is in gradients" in finding.message and "each block" in finding.fix

    jitlab.unjit(net)
    blocks = [jitlab.jit(block, backend=backend) for block in net]
    jitlab.profile(step, budget_s=0.005)
    assert jitlab.report(blocks[0]).profiles and about_memory(blocks[0]) == []


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it saves them under `checkpoint` too")
def test_a_value_that_eager_recomputes_and_the_compiler_saves():
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return (x @ w).sin().sum(1, keepdim=True).expand(-1, 4).contiguous()

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return ((x @ w).cos() * gradient.sum(1, keepdim=True)) @ w.t(), None

    def repeated(block):
        def model(x, w):
            for _ in range(6):
                x = block(x, w)
            return x

        return model

    arguments = torch.randn(256, 4, requires_grad=True), torch.randn(4, 256)
    backend = "aot_eager_decomp_partition"
    [finding] = findings(repeated(Thrifty.apply), arguments, backend, backward=True)
    assert "saved for backward" in finding.message and "checkpoint" in finding.fix
    advised = repeated(lambda x, w: checkpoint(Thrifty.apply, x, w, use_reentrant=False))
    assert findings(advised, arguments, backend, backward=True) == []
    with torch._functorch.config.patch(activation_memory_budget=0.1):
        assert findings(repeated(Thrifty.apply), arguments, backend, backward=True) == []


@on_both
def test_small_views_that_are_kept(backend):
    def last_columns(x, keep):
        columns = []
        for _ in range(3):
            x = x @ x
            columns.append(keep(x[:, -1]))
        return columns

    [finding] = findings(last_columns, (square() / 16, lambda view: view), backend)
    assert finding.code == "memory-view" and ".clone()" in finding.fix
    assert finding.message.startswith("`x`, made 3 times, keeps 786 kB alive, though only 3.07")
    assert findings(last_columns, (square() / 16, torch.clone), backend) == []
