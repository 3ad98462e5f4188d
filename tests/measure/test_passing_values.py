"""Values that compiled code computes, and that never reach the call's result as tensors."""

import queue

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import jitlab


def scaling(factor):
    """A backend that multiplies each float that a graph returns."""

    def scaled(value):
        return value * factor if value.is_floating_point() else value

    return lambda graph, _: lambda *args: [scaled(each) for each in graph(*args)]


def last_bit_off(graph, _):
    return lambda *args: [each.nextafter(2 * each) for each in graph(*args)]


def subjects(result):
    return [each.subject for each in result.differences]


@pytest.mark.parametrize("compile_", [torch.compile, jitlab.jit])
@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda y: print(y.sum().item()), id="printed"),
        pytest.param(lambda y: queue.SimpleQueue().put(y), id="queued"),
        pytest.param(lambda y: bool(y.sum() > 0), id="compared"),
        pytest.param(lambda y: lambda: y, id="in a closure"),
    ],
)
def test_what_a_compiled_function_returns_is_compared_wherever_it_goes(compile_, use):
    def outcome(factor):
        torch.compiler.reset()
        model = compile_(lambda x: x.tan(), backend=scaling(factor))
        return jitlab.check(lambda x: use(model(x)), (torch.ones(3),))

    assert outcome(1).outcome == "match"
    (subject,) = subjects(outcome(2))
    assert subject.endswith("(...)")


@pytest.mark.parametrize("make", [int, float, str, lambda n: np.full(3, n)])
def test_a_python_value_that_is_returned_and_only_printed_is_compared(make):
    def outcome(compiled):
        ours, theirs = make(compiled), make(4)
        model = jitlab.jit(
            lambda x: (x + 1, ours if torch.compiler.is_compiling() else theirs), backend="eager"
        )
        return jitlab.check(lambda x: print(model(x)[1]) or x * 2, (torch.ones(3),))

    assert outcome(4).ok and subjects(outcome(3)) == ["<lambda>(...)[1]"]


def test_a_generator_in_the_result_is_not_taken_to_match():
    model = jitlab.jit(lambda x: x.tan(), backend="eager")
    result = jitlab.check(lambda x: (model(x), (model(x) for _ in "ab")), (torch.ones(3),))
    assert result.outcome == "inconclusive" and "`result[1]` is an iterator" in result.caveats[0]


def test_a_compiled_module_is_named_as_the_user_names_it():
    net = torch.compile(nn.Linear(3, 3), backend=scaling(2))
    assert subjects(jitlab.check(lambda x: print(net(x)), (torch.ones(3),))) == ["net(...)"]


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_what_a_graph_returns_at_a_break_is_compared(is_warm, dropout):
    def logged(x):
        print(F.dropout(x.tan(), dropout).sum())
        return x

    def outcome(backend):
        target = jitlab.jit(logged, backend=backend)
        if is_warm:
            target(torch.ones(64))
        return jitlab.check(target, (torch.ones(64),))

    assert outcome(last_bit_off).outcome == "match"
    result = outcome(scaling(1.01))
    assert subjects(result) == ["output 1 of graph run 1 in logged"]
    assert result.culprit.stage == "kernels"


@pytest.mark.parametrize("use", ["queued", "compared", "dead"])
def test_only_a_value_that_python_uses_at_a_break_is_looked_into(use):
    def hand_over(values):
        if use == "queued":
            kept.put(values["y"])
        elif use == "compared" and values["y"].sum() > 1e9:
            raise ValueError

    def f(x):
        torch.compiler.disable(hand_over)({"y": x.tan()})
        return x

    kept = queue.SimpleQueue()
    target = jitlab.jit(f, backend=scaling(2))
    result = jitlab.check(target, (torch.ones(4),), allow_effects=True)
    assert result.outcome == ("match" if use == "dead" else "mismatch")


def test_a_tangent_that_compiled_code_drops_is_a_mismatch():
    def outcome(backend):
        flow = jitlab.jit(lambda x, t: x * torch.cos(t) + t.square(), backend=backend)

        def slope(x, t):
            with forward_ad.dual_level():
                dual = flow(x, forward_ad.make_dual(t, torch.ones_like(t)))
                tangent = forward_ad.unpack_dual(dual).tangent
            return torch.zeros_like(x) if tangent is None else tangent

        return jitlab.check(slope, (torch.randn(3, 4), torch.rand(3, 1)))

    assert outcome("eager").outcome == "match"
    result = outcome("inductor")
    assert "the tangent of <lambda>(...)" in subjects(result)
    assert "torch.func.jvp" in result.culprit.fix


@pytest.mark.parametrize(
    "leave",
    [
        pytest.param(lambda y: y.tolist(), id="tolist"),
        pytest.param(lambda y: y[0, :3].tolist(), id="a short list"),
        pytest.param(lambda y: y.mean().item(), id="item"),
        pytest.param(lambda y: sum(row.sum().item() for row in y) / 7, id="a sum of items"),
        pytest.param(lambda y: f"loss {y.mean().item()}", id="a format string"),
        pytest.param(lambda y: {"log": f"{y[0, 0]:.9f} and {y[1, 1]:.8e}"}, id="rounded"),
        pytest.param(lambda y: str(y.numpy()), id="a printed array"),
    ],
)
def test_a_number_that_has_left_its_tensor_may_differ_by_rounding_alone(leave):
    def outcome(backend):
        model = jitlab.jit(lambda x: (x * 0.3).exp() * 1.7, backend=backend)
        return jitlab.check(lambda x: leave(model(x)), (torch.randn(8, 8),))

    assert outcome(last_bit_off).outcome == "match"
    assert subjects(outcome(scaling(1.001)))[0].startswith("result")


def test_a_count_in_a_float_is_not_rounded():
    def count(x):
        return x + 1, 2e6 + torch.compiler.is_compiling()

    assert subjects(jitlab.check(jitlab.jit(count, backend="eager"), (torch.ones(2),))) == [
        "result[1]"
    ]
