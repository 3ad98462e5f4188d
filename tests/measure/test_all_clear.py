"""Programs that are silently wrong, or cannot be judged, and so must not be said to match."""

import functools
import json
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitlab
from jitlab.core.report.measurements import NOTHING_COMPILED

jit = functools.partial(jitlab.jit, backend="aot_eager")
compiling = torch.compiler.is_compiling


def damaging(damage):
    """A backend whose outputs go through `damage`."""
    return lambda graph, _: lambda *args: [damage(each) for each in graph(*args)]


def subjects(result):
    return {each.subject for each in result.differences}


def codes(target):
    return [finding.code for finding in jitlab.report(target).findings]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
def test_a_mask_hides_nothing(dtype, fill):
    def scores(x, mask):
        return (x * 0.011).masked_fill(mask, fill)

    target = jitlab.jit(scores, backend=damaging(lambda out: out.where(out < -1, out * 1.1)))
    result = jitlab.check(target, (torch.randn(16, 16).to(dtype), torch.rand(16, 16) < 0.8))
    assert result.outcome == "mismatch"


def test_large_rows_hide_nothing_in_a_small_one():
    scales = torch.logspace(-9, 6, 16)[:, None]
    wrong = damaging(lambda out: torch.cat([out[:1] * 1.01, out[1:]]))
    target = jitlab.jit(lambda x, scales: x @ x.T * scales, backend=wrong)
    assert jitlab.check(target, (torch.randn(16, 16), scales)).outcome == "mismatch"


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_values_that_are_lost_in_eagers_error_are_inconclusive(scale):
    def logistic(x):
        x = x.sigmoid() if compiling() else (x / 2).tanh() / 2 + 0.5
        for _ in range(60):
            x = 4 * x * (1 - x)
        return x * scale

    target = jitlab.jit(logistic, backend="eager")
    result = jitlab.check(target, (torch.randn(64),))
    assert (result.outcome, result.ok) == ("inconclusive", False)
    assert repr(result).startswith("Inconclusive") and "lost in rounding" in result.caveats[0]
    assert codes(target) == ["unrolled-loop", "not-measured"]


def test_nothing_but_nan_is_inconclusive():
    assert jitlab.check(jit(lambda x: x.log()), (-torch.ones(3),)).outcome == "inconclusive"


def test_a_call_that_falls_back_to_eager_is_inconclusive():
    target = jit(lambda x: x.sin())
    assert jitlab.check(target, (torch.ones(2),)).outcome == "match"
    with torch.compiler.set_stance("eager_on_recompile"):
        result = jitlab.check(target, (torch.ones(2, 2),))
    assert (result.outcome, result.caveats) == ("inconclusive", [NOTHING_COMPILED])


def test_a_gradient_that_is_only_noise_spoils_no_match():
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

    def step(x, target):
        optimizer.zero_grad()
        # The same loss, summed in another order.
        x, target = (x.flip(0), target.flip(0)) if compiling() else (x, target)
        F.mse_loss(net(x), target).backward()
        optimizer.step()

    result = jitlab.check(
        jitlab.jit(step, backend="eager"), (torch.randn(32, 8), torch.randn(32, 8))
    )
    texts = {each.subject: each.text for each in result.comparisons}
    assert result.outcome == "match" and "is zero on both sides" in texts["net[0].bias.grad"]
    assert "a gradient that is pure rounding error" in texts["net[0].bias"]


def test_each_parameter_of_an_optimizer_with_state_is_compared_under_its_own_name():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()
        if compiling():
            net[0].weight.data.add_(0.01)

    step(torch.ones(2))
    result = jitlab.check(jitlab.jit(step, backend="eager"), (torch.ones(2),))
    assert subjects(result) == {"net[0].weight"}


def test_namesakes_are_compared_apart():
    def counter(wrong):
        total = torch.zeros(2)
        return lambda x: total.add_(x * (2 if wrong and compiling() else 1))

    first, second = counter(True), counter(False)
    table = {(0, 1): torch.zeros(2), (1, 0): torch.zeros(2)}

    def f(x):
        first(x), second(x)
        table[0, 1].add_(2 if compiling() else 1)
        table[1, 0].add_(1)

    assert subjects(jitlab.check(jit(f), (torch.ones(2),))) == {"total", "table[(0, 1)]"}


@pytest.mark.parametrize(
    ("advance", "subject"),
    [
        (lambda s: setattr(s, "_calls", s._calls + 1), "state._calls"),
        (lambda s: setattr(s, "clock", s.clock + 1e-6), "state.clock"),
        (lambda s: s.average.mul_(1.008), "state.average"),
        (lambda s: setattr(s.average, "tag", 1), "state.average.tag"),
        (lambda s: s.average.requires_grad_(), "state.average.requires_grad"),
        (lambda s: s.numbers.random(), "state.numbers"),
        (lambda s: s.log.extend(b"x"), "state.log"),
    ],
)
def test_state_that_only_eager_advances_is_a_mismatch(advance, subject):
    state = types.SimpleNamespace(_calls=0, clock=1000.0, log=bytearray())
    state.average, state.numbers = torch.ones(16).bfloat16(), np.random.default_rng(0)

    def f(x):
        if not compiling():
            advance(state)
        return x + 1

    assert subjects(jitlab.check(jitlab.jit(f, backend="eager"), (torch.ones(2),))) == {subject}


def test_a_frozen_draw_is_not_excused_as_chance():
    frozen = torch.randn(8)
    target = jit(lambda x: x + (frozen if compiling() else torch.randn(8)))
    assert "result" in subjects(jitlab.check(target, (torch.ones(8),)))


def test_a_number_is_not_a_tensor():
    target = jit(lambda x: (x + 1, torch.tensor(2.0).double() if compiling() else 2.0))
    assert subjects(jitlab.check(target, (torch.ones(2),))) == {"type(result[1])"}


@pytest.mark.parametrize("wrong", [False, True])
def test_gradients_through_cond_are_compared(wrong):
    def f(x):
        x = 2 * x - x.detach() if wrong and compiling() else x
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    result = jitlab.check(jit(f), (torch.ones(3, requires_grad=True),))
    verdicts = {each.subject: each.agreement for each in result.comparisons}
    assert verdicts["grad(x)"] == ("different" if wrong else "equal") and not result.caveats


AUTOCAST_CELL = """
    def logits(h, w):
        with torch.autocast("cpu", enabled=False):
            return h.float() @ w
    w = torch.full((4, 3), 0.001, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = logits(torch.full((8, 4), 300.0), w).sum() * 1000
    {indent}loss.backward()
"""


def test_a_backward_that_was_traced_under_autocast_is_a_mismatch(shell):
    report = shell.jit(AUTOCAST_CELL.format(indent=""), "--check")
    (finding,) = report.findings
    assert shell["w"].grad.isinf().all()
    assert finding.code == "mismatch" and "backward_pass_autocast" in finding.fix
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        report = shell.jit(AUTOCAST_CELL.format(indent=""), "--check")
    assert [finding.code for finding in report.findings] == ["checked"]


def test_a_backward_that_stays_under_autocast_is_no_mismatch(shell):
    report = shell.jit(AUTOCAST_CELL.format(indent="    "), "--check")
    assert [finding.code for finding in report.findings] == ["not-measured"]


def test_a_cut_output_is_a_mismatch_while_the_program_waits_for_its_gradient():
    def score(x):
        features = x.tanh()
        return (features * features).sum(), features

    target, x = jit(score), torch.ones(3, requires_grad=True)
    _, features = target(x)
    assert jitlab.check(target, (x,)).outcome == "match"
    features.retain_grad()
    assert subjects(jitlab.check(target, (x,))) == {"result[1].grad"}


def test_a_mismatch_is_cleared_only_by_a_pass_of_the_same_call():
    net, x = jit(nn.Sequential(nn.Linear(2, 2))), torch.ones(2)
    net(x)
    hook = net[0].register_forward_hook(lambda module, args, out: out * (1 + args[0].sum()))
    assert jitlab.check(net, (x,)).outcome == "mismatch"
    assert jitlab.check(net, (torch.zeros(2),)).ok and "mismatch" in codes(net)
    hook.remove()
    assert jitlab.check(net, (x,), backward=False).ok and "mismatch" in codes(net)
    assert jitlab.check(net, (x.clone(),)).ok and "mismatch" not in codes(net)


@pytest.mark.parametrize(
    ("saved", "outcome"),
    [
        ({"ok": True}, "match"),
        ({"ok": True, "calls": 0}, "inconclusive"),
        ({"ok": True, "caveats": [NOTHING_COMPILED]}, "inconclusive"),
        ({"ok": False}, "mismatch"),
    ],
)
def test_a_check_that_was_saved_with_no_outcome_gets_one(saved, outcome, tmp_path):
    check = {"target": "f", "backend": "inductor", **saved}
    report = {"format": "jitlab-report", "version": 1, "checks": [check]}
    (path := tmp_path / "old.json").write_text(json.dumps(report))
    (check,) = jitlab.load(path).checks
    assert (check.outcome, check.ok) == (outcome, outcome == "match")
