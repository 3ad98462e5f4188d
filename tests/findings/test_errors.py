import pickle

import pytest
import torch

import jitlab


def failure_in(shell, body, options=""):
    ran = shell.run(f"%%jit --quiet --backend aot_eager {options}\n{body}")
    (failure,) = jitlab.report().failures
    assert [f.severity for f in jitlab.report().findings if f.code == "compile-error"] == ["error"]
    assert ran.stdout.startswith(f"{type(ran.error).__name__}: {failure.location}")
    assert "Traceback" in failure.traceback
    return ran, failure


def test_a_shape_bug_is_the_users_with_real_sizes(shell):
    ran, failure = failure_in(
        shell,
        "def f(x, w):\n    h = x.exp()\n    return h @ w\n"
        "f(torch.ones(2, 4), torch.ones(4, 3))\nf(torch.ones(2, 7), torch.ones(4, 3))",
    )
    assert isinstance(ran.error, RuntimeError)
    assert (failure.fault, failure.location.line) == ("code", 4)
    assert "[2, 7] and [4, 3]" in failure.summary
    report = jitlab.report()
    assert (len(report.graphs), report.breaks, report.recompiles) == (1, [], [])


def test_a_break_under_fullgraph_is_a_limit_of_the_compiler(shell):
    body = "def f(x):\n    y = x + 1\n    return y if y.any() else x\nf(torch.ones(2))"
    ran, failure = failure_in(shell, body, "--fullgraph")
    assert isinstance(ran.error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)
    assert (failure.fault, failure.location.line) == ("compiler", 4)
    assert "--fullgraph" in failure.fix


PENALTY = """\
def score(x):
    return x.sin().sum()
x = torch.ones(2, requires_grad=True)
(slope,) = torch.autograd.grad(score(x), x, create_graph=True)
slope.sum().backward()
"""


def test_double_backward_names_the_function_and_the_line_that_asked(shell):
    _, failure = failure_in(shell, PENALTY)
    assert (failure.fault, failure.location.line) == ("compiler", 6)
    assert "`score`" in failure.summary and "`create_graph=True` (line 5)" in failure.summary
    assert shell.jit(PENALTY, "--backend eager").findings == []


RETAIN = """\
def losses(x, w):
    h = (x @ w).cos() @ w
    return h.sum(), h.square().sum()
w = torch.ones(3, 3, requires_grad=True)
sum(losses(torch.ones(3, 3), w)).backward()
"""
AGAIN = "losses(torch.ones(3, 3), w)[0].backward(retain_graph=True)"


def test_donated_buffers_are_explained_in_a_later_plain_cell(shell):
    shell.jit(RETAIN)
    ran = shell.run(AGAIN)
    assert type(ran.error) is RuntimeError
    assert "The backward of `losses`" in ran.shown and "donated_buffer = False" in ran.shown
    with torch._functorch.config.patch(donated_buffer=False):
        assert shell.jit(RETAIN + AGAIN).findings == []


def test_a_failing_backend_keeps_the_traced_graph(shell):
    shell.run("def broken(graph, inputs):\n    raise ValueError('no lowering')")
    _, failure = failure_in(
        shell, "def f(x):\n    return x + 1\nf(torch.ones(1))", "--backend broken"
    )
    assert failure.fault == "compiler" and "no lowering" in failure.summary
    assert [graph.failed for graph in jitlab.report().graphs] == [True]


def test_an_error_in_a_running_graph_has_its_line_and_shapes(shell):
    body = "def f(x, i):\n    return x[i] + 1\nf(torch.ones(2), torch.tensor([5]))"
    ran, failure = failure_in(shell, body)
    assert (type(ran.error), failure.fault) == (IndexError, "code")
    assert "out of bounds" in failure.summary and "[2] and [1]" in failure.summary
    assert failure.location.line == 3


def test_overwriting_what_backward_needs_is_the_users_fault(shell):
    body = "def f(x):\n    y = x.sigmoid()\n    {}\n    return y.sum()\n"
    body += "f(torch.ones(2, requires_grad=True)).backward()"
    _, failure = failure_in(shell, body.format("y += 1"))
    assert failure.fault == "code"
    assert shell.jit(body.format("y = y + 1")).findings == []


def test_the_users_own_exception_is_left_alone(shell):
    ran = shell.run(
        "%%jit --backend eager\ndef f(x):\n    raise KeyError('mine')\nf(torch.ones(1))"
    )
    assert type(ran.error) is KeyError and "--> 3     raise" in ran.stdout
    report = jitlab.report()
    assert report.failures == []
    assert "raised an exception while it was traced" in report.findings[0].message


def test_in_a_script_the_explanation_is_a_note_on_the_same_exception():
    f = jitlab.jit(lambda x, i: x[i], backend="aot_eager")
    with pytest.raises(IndexError) as caught:
        f(torch.ones(2), torch.tensor([5]))
    assert "The fault is in your code" in pickle.loads(pickle.dumps(caught.value)).__notes__[-1]
