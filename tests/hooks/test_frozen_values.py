import pytest
import torch

import jitlab

CELL = """
import functools, types
scale, config, state = 2.0, {{"scale": 2.0}}, types.SimpleNamespace(scale=2.0)
def _times(gradient, by):
    return gradient * by
def step(x, state):
    hidden = x * scale
    hidden.register_hook({hook})
    return hidden.sum()
w = torch.ones(1, requires_grad=True)
{run}
"""
CHANGE = "scale = config['scale'] = state.scale = 5.0"
BETWEEN = f"loss = step(w, state)\n{CHANGE}\nloss.backward()"


@pytest.mark.parametrize("value", ["scale", "config['scale']", "state.scale"])
def test_a_value_that_changes_between_forward_and_backward(shell, alarms, value):
    [finding] = alarms(shell.jit(CELL.format(hook=f"lambda g: g * {value}", run=BETWEEN)))
    assert shell["w"].grad.item() == 2 * 2  # Eager gives 2 * 5.
    assert (finding.code, finding.severity, finding.location.line) == ("hook-frozen", "warning", 8)
    assert f"`{value}` = 2.0" in finding.message
    assert "was 5.0" in finding.message


@pytest.mark.usefixtures("hook_operator")
def test_changing_it_between_steps_is_the_fix(shell, alarms):
    steps = f"step(w, state).backward()\n{CHANGE}\nw.grad = None\nstep(w, state).backward()"
    assert alarms(shell.jit(CELL.format(hook="lambda g: g * scale", run=steps))) == []
    assert shell["w"].grad.item() == 5 * 5


def test_compiled_autograd_is_the_other_fix(shell, alarms):
    cell = CELL.format(hook="lambda g: g * scale", run=BETWEEN)
    assert alarms(shell.jit(cell, "--compiled-autograd")) == []
    assert shell["w"].grad.item() == 2 * 5


@pytest.mark.parametrize(
    "hook", ["functools.partial(_times, by=state.scale)", "lambda g, by=config['scale']: g * by"]
)
def test_a_value_that_eager_freezes_too(shell, alarms, hook):
    assert alarms(shell.jit(CELL.format(hook=hook, run=BETWEEN))) == []


@pytest.mark.usefixtures("hook_operator")
def test_a_later_cell_is_told_even_once_the_value_is_symbolic(shell):
    steps = "for scale in (1.5, 2.5, 3.5):\n    step(w, state).backward()"
    shell.jit(CELL.format(hook="lambda g: g * scale", run=steps))
    assert shell.run("loss = step(w, state)\nscale = 9.0").shown == ""
    assert "`scale` = 3.5" in shell.run("loss.backward()").shown
    assert shell.run("step(w, state).backward()").shown == ""


def test_captured_variables(alarms):
    outer = inner = 2.0

    def hook(gradient):
        return gradient * inner

    def step(x):
        hidden = x.sin()
        hidden.register_hook(hook)
        hidden.register_hook(lambda gradient: gradient * outer)
        return hidden.sum()

    compiled = jitlab.jit(step, backend="aot_eager")
    loss = compiled(torch.ones(1, requires_grad=True))
    outer = inner = 3.0
    loss.backward()
    frozen = [value for each in jitlab.report(compiled).hooks for value in each.frozen]
    assert [(v.source, v.used, v.current) for v in frozen] == [
        ("inner", "2.0", "3.0"),
        ("outer", "2.0", "3.0"),
    ]


def test_a_switch_that_left_no_operation(shell, alarms):
    report = shell.jit("""
        enabled = False
        def _clip(gradient):
            return gradient.clamp(-1, 1) if enabled else None
        def step(x):
            hidden = x * 2
            hidden.register_hook(_clip)
            return hidden.sum()
        loss = step(torch.ones(1, requires_grad=True))
        enabled = True
        loss.backward()
    """)
    assert [finding.location.line for finding in alarms(report)] == [4]


def test_a_custom_backward_freezes_globals_but_ctx_is_no_alarm(shell, alarms):
    report = shell.jit("""
        strength, rate = 1.0, 1.0
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.rate = rate
                return x.clone()
            @staticmethod
            def backward(ctx, gradient):
                return -gradient * strength * ctx.rate
        def step(x):
            return Reverse.apply(x).sum()
        loss = step(torch.ones(1, requires_grad=True))
        strength = rate = 0.5
        loss.backward()
    """)
    [finding] = alarms(report)
    assert finding.message.startswith("`Reverse.backward` used `strength` = 1.0")
