"""A large call is judged with few runs and little memory, and a fault in it still shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import jitlab
from jitlab.core.measure.correctness.float64_reference import Float64Reference
from jitlab.core.trials import host_memory

compiling = torch.compiler.is_compiling


def training_step(runs):
    """Compiled, the batch is summed in another order."""
    torch.manual_seed(0)
    layers = (layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.LayerNorm(512)))
    net = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(net.parameters())
    loss_of = torch.compile(
        lambda x: net(x.flip(0) if compiling() else x).sin().mean(), backend="eager"
    )

    def step(x):
        runs.note()
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()

    return step, sum(each.nbytes for each in net.parameters())


class Runs:
    """A check leaves a dunder alone, so it is not put back."""

    __count__ = 0

    def note(self):
        Runs.__count__ += 1


def test_a_passing_step_takes_few_runs_and_a_few_times_its_state(monkeypatch):
    monkeypatch.setattr(Float64Reference, "__enter__", lambda _: pytest.fail("It needed float64."))
    (step, size), x = training_step(Runs()), torch.randn(32, 512)
    step(x)
    Runs.__count__ = 0
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        result = jitlab.check(step, (x,))
    assert result.ok and "rounding" in {each.agreement for each in result.comparisons}
    assert Runs.__count__ <= 7
    events = profiled.profiler.kineto_results.events()
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"
    )
    assert 8 * size < torch.tensor([nbytes for _, nbytes in changes]).cumsum(0).max() < 16 * size


@pytest.mark.parametrize(("free", "words"), [(10, "The call reaches"), (20, "needs about")])
def test_what_will_not_fit_is_refused_before_it_runs(free, words, monkeypatch):
    (step, size), x = training_step(Runs()), torch.randn(32, 512)
    step(x)
    Runs.__count__ = 0
    monkeypatch.setattr(host_memory, "free", lambda: free * 1e6)
    with pytest.raises(jitlab.JitlabError, match=f"{words}.* only {free} MB of memory is free"):
        jitlab.check(step, (x,))
    assert Runs.__count__ == 0 and 4 * size > 16.8e6


def one_element(y, size):
    y[123, 45] += size * y[123].abs().max()


def a_small_row(y, size):
    """Elements this far below the tensor's ordinary ones are `close` up to 1e-3 of their size."""
    y[3] *= 1 + size + 1e-3


def a_column(y, size):
    y[:, 77] *= 1 + size


def all_a_little(y, size):
    y *= 1 + size / 2


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-3), (torch.bfloat16, 0.4)])
@pytest.mark.parametrize("damage", [None, one_element, a_small_row, a_column, all_a_little])
def test_a_fault_anywhere_in_a_large_tensor_shows(damage, dtype, size):
    def product(a, b, scales):
        if not compiling():
            return (a @ b) * scales
        y = (a[:, :16] @ b[:16] + a[:, 16:] @ b[16:]) * scales
        if damage:
            damage(y, size)
        return y

    scales = torch.logspace(-6, 2, 500)[:, None]
    args = [each.to(dtype) for each in (torch.randn(500, 32), torch.randn(32, 300), scales)]
    result = jitlab.check(jitlab.jit(product, backend="eager"), args)
    assert result.outcome == ("mismatch" if damage else "match")


@pytest.mark.parametrize("seed", range(3))
def test_a_near_tie_that_compiled_code_tips_is_no_mismatch(seed):
    """Two points are within one bit of the greatest, and the gradient goes to either."""

    def pooled(x, w):
        h = x @ w
        nudge = torch.zeros_like(h).index_fill_(0, torch.tensor([1]), 3e-7) if compiling() else 0
        return F.relu(h * (1 + nudge)).max(0).values

    torch.manual_seed(seed)
    x, w = torch.randn(64, 8), torch.randn(8, 1)
    x[1] = x[1] - (x[1] @ w - 50) * w[:, 0] / w.square().sum()
    x[0] = x[0] - (x[0] @ w - 50) * w[:, 0] / w.square().sum()
    while (x @ w)[0] <= (x @ w)[1]:
        x[0] = x[0].nextafter(x[0] * 2)
    target = jitlab.jit(pooled, backend="eager")
    result = jitlab.check(target, (x.requires_grad_(), w.requires_grad_()))
    gaps = [each.max_error for each in result.comparisons if each.aspect == "gradient"]
    assert result.outcome != "mismatch" and max(gaps) > 0.01


def test_a_saturated_activation_with_one_bit_left_needs_no_float64(monkeypatch):
    def gate(x):
        saturated = x.tanh()
        if compiling():
            saturated = saturated.where(saturated > -0.9999999, -1)
        return (1 + saturated) * x

    monkeypatch.setattr(Float64Reference, "__enter__", lambda _: pytest.fail("It needed float64."))
    torch.manual_seed(0)
    x = torch.randn(400, 300)
    x[7] = -8.7
    result = jitlab.check(jitlab.jit(gate, backend="eager"), (x,))
    assert result.ok and result.comparisons[0].agreement == "rounding"


@pytest.mark.parametrize("nudge", [0.0, 1e-4])
def test_a_step_is_judged_from_the_gradients_that_it_was_given(nudge):
    """A gradient is off by a little less than its tolerance, and Adam's square of it by more."""
    torch.manual_seed(0)
    weight, slopes = nn.Parameter(torch.rand(400, 300)), torch.ones(400, 300)
    slopes[7] = 2.0**-20
    optimizer = torch.optim.Adam([weight])
    other = slopes.index_fill(0, torch.tensor([7]), 2.0**-20 * 1.0009)
    loss_of = jitlab.jit(
        lambda: (weight * (other if compiling() else slopes)).sum(), backend="eager"
    )
    move = jitlab.jit(lambda: weight.detach()[3].add_(nudge * compiling()), backend="eager")

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
        move()

    result = jitlab.check(step, backward=False)
    texts = {each.subject: each.text for each in result.comparisons}
    assert "rounding in its gradient" in texts["optimizer.state[0]['exp_avg_sq']"]
    assert ("weight" in [each.subject for each in result.differences]) == bool(nudge)
    assert result.ok == (not nudge)
