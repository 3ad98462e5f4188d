"""Random branchy functions are repaired on one side, and judged on every side by plain Python."""

import itertools
import random

import pytest
import torch

import jitlab
from tests.experiments.judge import plain, repaired, with_offer

# Many of these are infinite, NaN or out of range on the side of zero that the test excludes.
GUARDED = [
    "x / {t}",
    "x * {t}.sqrt()",
    "x + {t}.log()",
    "x * w.gather(0, 9 * ({t} <= 0).long()[None])",
]
TOTAL = ["x * 2", "1 - x", "-x", "x", "(x * w).tanh()", "x.relu()", "x + w", "x / 4"]
FORMS = [
    "if {t} > 0:\n    x = {a}",
    "if {t} > 0:\n    x = {a}\nelse:\n    x = {b}",
    "if not {t} > 0:\n    x = {b}\nelse:\n    h = {a}\n    x = h * h",
    "x = {a} if {t} > 0 else {b}",
    "if {t}.item() <= 0:\n    return {b}\nx = {a}",
    "n = {t} + 0\nwhile n > 0:\n    x = {b}\n    n = n - 1",
]


def function(seed):
    chance, lines = random.Random(seed), []
    for t in ("s", "t"):
        a, b = chance.choice(GUARDED + TOTAL[:3]).format(t=t), chance.choice(TOTAL)
        form = FORMS[seed % len(FORMS)] if t == "t" else chance.choice(FORMS[:4])
        lines += form.format(t=t, a=a, b=b).split("\n")
    return "def f(x, w, s, t):\n" + "".join(f"    {each}\n" for each in [*lines, "return x * w"])


def values_and_gradients(f, s, t):
    inputs = [torch.tensor(each, requires_grad=True) for each in ([1.5, -2.0], [0.5, 3.0], s, t)]
    result = f(*inputs)
    return result, torch.autograd.grad(result.square().sum(), inputs, materialize_grads=True)


def judge(shell, seed):
    source = function(seed)
    call = "f(*(torch.tensor(v, requires_grad=True) for v in ([1.0, 2.0], [3.0, 4.0], 2.0, 2.0)))"
    repair = repaired(shell, source + call)
    shell.run(with_offer(source + call, repair), may_fail=False)
    assert jitlab.report().breaks == [], repair
    original = plain(source)[0]["f"]
    for s, t in itertools.product([-1.0, 0.0, 2.0], repeat=2):
        expected = values_and_gradients(original, s, t)
        torch.testing.assert_close(values_and_gradients(shell["f"], s, t), expected)


@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_values_and_gradients_hold_on_both_sides_of_every_branch(shell, seed):
    judge(shell, seed)


def test_two_branches_may_use_one_name_for_their_own_values(shell, monkeypatch):
    branch = "    if {0} > 0:\n        h = x / {0}\n        x = h * h\n"
    source = f"def f(x, w, s, t):\n{branch.format('s')}{branch.format('t')}    return x * w\n"
    monkeypatch.setattr(f"{__name__}.function", lambda seed: source)
    judge(shell, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 136))
def test_many_more(shell, seed):
    judge(shell, seed)


def test_the_judge_catches_an_unsafe_where(shell, monkeypatch):
    monkeypatch.setattr("jitlab.experiments.fix.rewrites.branches._linear_in", lambda value: "x")
    monkeypatch.setattr("jitlab.experiments.fix.rewrites.branches.is_scalar", lambda *_: True)
    monkeypatch.setattr(f"{__name__}.function", lambda seed: SQUARE_ROOT)
    with pytest.raises(AssertionError, match="nan"):
        judge(shell, 0)


SQUARE_ROOT = "def f(x, w, s, t):\n    return x * s.sqrt() if s > 0 else x\n"
