"""`check` over many steps, and under `%%jit --check` over many calls."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitlab

PLOTLY = "application/vnd.plotly.v1+json"
STEPS, LATE = 12, 10


class Training:
    """From step `bad` on, compiled code scales the hidden layer by `factor`."""

    def __init__(self, dtype=torch.float32, bad=STEPS + 1, factor=1.0, backend="aot_eager"):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
        self.count, self.bad, self.factor = torch.zeros((), dtype=torch.int64), bad, factor
        self.batches = [
            (torch.randn(16, 8).to(dtype), torch.randn(16, 2).to(dtype)) for _ in range(STEPS)
        ]
        self.loss_of = jitlab.jit(lambda x, y: self.loss(x, y), backend=backend)

    def loss(self, x, y):
        hidden, factor = self.net[:2](x), 1.0
        if torch.compiler.is_compiling():
            # The same loss, summed in another order.
            hidden, y = hidden.flip(0), y.flip(0)
            factor = torch.where(self.count >= self.bad, self.factor, 1.0).to(x.dtype)
        return F.mse_loss(self.net[2](hidden * factor), y)

    def step(self, x, y):
        self.count += 1
        self.optimizer.zero_grad()
        loss = self.loss_of(x, y)
        loss.backward()
        self.optimizer.step()
        return loss

    def check(self):
        return jitlab.check(self.step, lambda step: self.batches[step - 1], steps=STEPS)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float64, 1.000001),
        (torch.float32, 1.001),
        (torch.float16, 1.05),
        (torch.bfloat16, 1.3),
    ],
)
def test_a_fault_that_begins_late_is_found_at_its_step(dtype, factor):
    result = Training(dtype, LATE, factor).check()
    assert (result.outcome, result.first_bad_step) == ("mismatch", LATE)
    assert (
        len(result.drift) == STEPS and max(result.drift[: LATE - 1]) <= 1 < result.drift[LATE - 1]
    )
    assert result.culprit.stage == "dynamo" and f"first at step {LATE} of {STEPS}" in repr(result)


def test_healthy_steps_match_with_the_losses_of_two_real_runs_and_train_nothing():
    training = Training(torch.bfloat16)
    before = copy.deepcopy(training.net.state_dict())
    result = training.check()
    assert result.ok and result.first_bad_step is None and len(result.drift) == STEPS
    torch.testing.assert_close(training.net.state_dict(), before, rtol=0, atol=0)
    assert not training.optimizer.state and training.count == 0
    assert result.losses.compiled == [training.step(*each).item() for each in training.batches]
    eager = Training(torch.bfloat16)
    with torch.compiler.set_stance("force_eager"):
        assert result.losses.eager == [eager.step(*each).item() for each in eager.batches]


def test_chaos_excuses_nothing_and_accuses_nothing():
    def outcome(fault):
        state, count = torch.rand(64) * 0.8 + 0.1, torch.zeros(())

        def step():
            count.add_(1)
            if torch.compiler.is_compiling():
                state.copy_(3.9 * state - 3.9 * state * state + fault * (count == 55))
            else:
                state.copy_(3.9 * state * (1 - state))
            return state[0].item()

        return jitlab.check(jitlab.jit(step, backend="eager"), steps=60)

    healthy = outcome(0.0)
    gaps = [abs(a - b) for a, b in zip(healthy.losses.eager, healthy.losses.compiled, strict=True)]
    assert healthy.ok and max(gaps) > 0.01
    assert outcome(1e-4).first_bad_step == 55


def test_the_kernel_and_the_line_of_the_first_bad_step_are_named():
    def grow(x):
        y = x * 2
        return y.abs().sum()

    def step():
        x.sub_(0.1)
        return compiled(x)

    def drop_abs(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
            node.target = torch.ops.aten.clone.default

    x = torch.full((8,), 0.65)
    compiled = jitlab.jit(grow, options={"post_grad_custom_post_pass": drop_abs})
    result = jitlab.check(step, steps=9)
    assert result.first_bad_step == 7 and result.culprit.kernel and "drop_abs" in repr(result)
    assert grow.__code__.co_firstlineno + 2 in [each.line for each in result.culprit.locations]


def test_a_step_that_is_all_nan_on_both_sides_is_inconclusive():
    x = torch.full((4,), 2.5)
    root = jitlab.jit(lambda: x.sub_(1).sqrt(), backend="eager")
    result = jitlab.check(root, steps=4)
    assert result.outcome == "inconclusive" and result.caveats[0].startswith("At step 3 and 1 more")


def test_steps_with_dropout_are_compared_on_eagers_numbers():
    total = torch.zeros(64)
    step = jitlab.jit(lambda x: total.add_(F.dropout(x, 0.5)).sum())
    result = jitlab.check(step, (torch.ones(64),), steps=4)
    assert result.ok and result.losses.eager == result.losses.compiled


def test_a_stale_graph_with_dropout_is_found_at_the_step_where_it_matters():
    net, count = nn.Sequential(nn.Identity(), nn.Dropout(0.5)), torch.zeros(())
    total, x = torch.compile(lambda x: net(x).sum()), torch.ones(64)
    total(x)
    net[0].register_forward_hook(lambda _, __, y: torch.where(count == 3, y * 2, y))
    result = jitlab.check(lambda: (count.add_(1), total(x))[1], steps=5)
    assert result.first_bad_step == 3 and [each > 1 for each in result.drift].count(True) == 1


def test_a_value_that_is_only_printed_at_a_break_is_compared_at_every_step():
    def wrong_at_three(graph, _):
        return lambda x: [y * 2 if y[0] == 30 else y for y in graph(x)]

    def report(x):
        print(x * 10)
        return x + 1

    compiled = torch.compile(report, backend=wrong_at_three)
    assert jitlab.check(compiled, lambda n: torch.ones(4) * n, steps=5).first_bad_step == 3


def test_the_magic_draws_two_charts_and_a_saved_report_has_no_loss(shell, tmp_path):
    shell.run("""
        w = torch.tensor([1.2345678], requires_grad=True)
        loss_of = jitlab.jit(lambda w: w.square().sum(), backend="aot_eager")
        def step():
            loss_of(w).backward()
            w.data -= 0.1 * w.grad
            w.grad = None
    """)
    ran = shell.run("result = %jit_check --steps 5 step()")
    assert "matches eager at each of 5 steps" in ran.shown
    assert len([each for each in ran.displays if PLOTLY in each]) == 2
    assert shell["result"].losses.eager[0] == pytest.approx(1.2345678**2)
    jitlab.report(shell["loss_of"]).save(tmp_path / "report.json")
    (saved,) = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert len(saved["drift"]) == 5 and "1.524" not in json.dumps(saved)


@pytest.mark.parametrize(("args", "steps"), [((), 0), ((), 2.5), (lambda step: (), None)])
def test_steps_must_be_a_count(args, steps):
    with pytest.raises(jitlab.JitlabError, match="`steps`"):
        jitlab.check(lambda: None, args, steps=steps)


def test_a_cell_names_the_first_call_that_failed(shell):
    report = shell.jit(
        """
        def f(x):
            return x.clamp(max=4) if torch.compiler.is_compiling() else x + 0
        for n in range(1, 8):
            f(torch.full((2,), float(n)))
        """,
        "--check --backend eager",
    )
    (finding,) = [each for each in report.findings if each.code == "mismatch"]
    assert "in 3 calls, first in call 5" in finding.message


def test_a_parameter_goes_by_its_modules_name_and_not_its_optimizers():
    net = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(2, 2))))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    loss_of = torch.compile(lambda x: net(x).sum(), backend="eager")

    def step(x):
        loss_of(x).backward()
        optimizer.step()

    names = {each.subject for each in jitlab.check(step, (torch.ones(2),)).comparisons}
    assert {"net[0][0][0].weight", "net[0][0][0].bias.grad"} <= names
