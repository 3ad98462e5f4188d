import pytest
import torch
from torch.autograd import Function

import jitlab


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class WithSetup(Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Marking(Function):
    @staticmethod
    def forward(ctx, x):
        sign = x.sign()
        ctx.mark_non_differentiable(sign)
        ctx.save_for_backward(sign)
        return x.abs(), sign

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]


class ByClass(Function):
    @classmethod
    def forward(cls, ctx, x):
        return x * 2

    @classmethod
    def backward(cls, ctx, gradient):
        return gradient * 2


class LoudForward(Function):
    @staticmethod
    def forward(ctx, x):
        y = x * 2
        print("forward")
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class LoudBackward(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        print("backward")
        return gradient * 2


class ReadsStride(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 if gradient.stride() else gradient


class Unmaterialised(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class WithJvp(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 2


def apply(function, requires_grad=True):
    def step(x):
        result = function.apply(x.sin())
        return (result[0] if isinstance(result, tuple) else result).sum()

    compiled = jitlab.jit(step, backend="aot_eager")
    x = torch.tensor([1.0, -2.0], requires_grad=requires_grad)
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, step)))
    else:
        compiled(x)
    report = jitlab.report(compiled)
    assert (report.gaps, report.hooks) == ([], [])
    [found] = report.functions
    assert found.name == function.__name__
    assert "function.apply" in report.source_line(found.location)
    return report, found


@pytest.mark.parametrize("function", [Square, WithSetup, Marking])
def test_both_halves_are_traced(function):
    report, found = apply(function)
    assert (found.forward_traced, found.backward_traced, found.note) == (True, True, "")
    assert found.subgraphs == list(report.graphs[0].stages["dynamo"].subgraphs)
    lines = {report.source_line(n.location) for n in report.graphs[0].stages["backward"].nodes}
    assert any("ctx.saved_tensors[0]" in line for line in lines)


@pytest.mark.parametrize(
    ("function", "forward_traced", "why"),
    [
        (LoudForward, False, "breaks in its forward"),
        (LoudBackward, True, "breaks in its backward"),
        (WithJvp, True, "only its forward"),
    ],
)
def test_a_break_leaves_backward_eager(function, forward_traced, why):
    _, found = apply(function)
    assert (found.forward_traced, found.backward_traced) == (forward_traced, False)
    assert why in found.note


@pytest.mark.parametrize("function", [ByClass, ReadsStride, Unmaterialised])
def test_what_only_some_torch_versions_trace(function):
    report, found = apply(function)
    assert found.backward_traced == (not report.breaks) == (not found.note)


def test_one_that_is_allowed_in_the_graph_is_traced_by_aot_autograd():
    @torch.compiler.allow_in_graph
    class Allowed(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    compiled = jitlab.jit(lambda x: Allowed.apply(x), backend="aot_eager")
    compiled(torch.ones(2, requires_grad=True))
    [found] = jitlab.report(compiled).functions
    assert (found.name, found.forward_traced, found.backward_traced) == ("Allowed", True, True)


def test_without_gradients_only_forward_is_traced():
    _, found = apply(Square, requires_grad=False)
    assert (found.forward_traced, found.backward_traced, found.subgraphs) == (True, False, [])
    assert "No gradient" in found.note
