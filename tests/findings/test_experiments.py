"""Faults that are planted in an operator, a pass, a lowering or a decomposition are named."""

import os

import pytest
import torch
from torch._inductor import decomposition, lowering

import jitlab
from jitlab.core.report import Experiment

aten = torch.ops.aten


def failure_of(shell, body, options="--backend aot_eager"):
    assert shell.run(f"%%jit --quiet {options}\n{body}").error
    [failure] = jitlab.report().failures
    return failure


def mismatch_of(f, *args):
    assert jitlab.check(f, args).outcome == "mismatch"
    [finding] = [each for each in jitlab.report(f).findings if each.code == "mismatch"]
    return finding


def chain(x):
    x = x.exp()
    x = torch.nn.functional.softplus(x)
    return x.atan() + 1


LINE = chain.__code__.co_firstlineno


@pytest.fixture
def uncached():
    """Inductor's caches do not know of a changed lowering or decomposition."""
    with torch._inductor.config.patch(force_disable_caches=True):
        yield


def test_a_wrong_lowering_is_named_with_its_line(monkeypatch, uncached):
    monkeypatch.setitem(lowering.lowerings, aten.atan.default, lowering.lowerings[aten.sin.default])
    finding = mismatch_of(jitlab.jit(chain), torch.rand(8))
    assert (finding.cause.kind, finding.cause.callee) == ("lowering", "aten.atan.default")
    assert finding.location.line == LINE + 3


def test_a_wrong_decomposition_of_the_users_is_theirs(monkeypatch, uncached):
    def wrong_softplus(x, beta=1, threshold=20):
        return x.relu()

    monkeypatch.setitem(decomposition.decompositions, aten.softplus.default, wrong_softplus)
    decomposition.fast_random_decomps.cache_clear()
    try:
        finding = mismatch_of(jitlab.jit(chain), torch.rand(8))
    finally:
        decomposition.fast_random_decomps.cache_clear()
    assert (finding.cause.kind, finding.cause.callee) == ("decomposition", "aten.softplus.default")
    assert finding.culprit.line == wrong_softplus.__code__.co_firstlineno
    assert "PyTorch" not in finding.fix
    assert aten.softplus.default not in lowering.lowerings


def test_a_custom_pass_is_named_before_pytorch_is_blamed(uncached):
    def drop_atan(graph):
        for node in graph.find_nodes(op="call_function", target=aten.atan.default):
            node.replace_all_uses_with(node.args[0])

    f = jitlab.jit(chain, options={"post_grad_custom_post_pass": drop_atan})
    finding = mismatch_of(f, torch.rand(8))
    assert (finding.cause.kind, finding.cause.callee) == ("compiler-pass", "drop_atan")
    assert "PyTorch" not in finding.fix


def test_a_lowering_that_raises_is_found_without_being_asked(shell, monkeypatch, uncached):
    monkeypatch.setitem(lowering.lowerings, aten.atan.default, lambda x: 1 / 0)
    failure = failure_of(
        shell, "def f(x):\n    x = x + 1\n    return x.atan()\nf(torch.ones(2))", ""
    )
    assert (failure.cause.callee, failure.location.line) == ("aten.atan.default", 4)
    assert failure.cause.experiments[0] == Experiment("eager", "eager", cured=True)


OPERATOR = """\
@torch.library.custom_op("planted::{name}", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return {real}
@op.register_fake
def _(x):
    return x.new_empty(x.shape)
"""


@pytest.mark.skipif(torch.__version__ < "2.12", reason="`opcheck` does not report strides")
def test_a_fake_kernel_with_wrong_strides_is_named(shell):
    shell.run(OPERATOR.format(name="transposed", real="x.t().contiguous().t()"), may_fail=False)
    failure = failure_of(shell, "def f(x):\n    return op(x) + 1\nf(torch.ones(2, 3))", "")
    assert (failure.cause.kind, failure.fault) == ("fake-mismatch", "code")
    assert "planted::transposed" in failure.summary and failure.culprit.line in (4, 5)


def test_an_undeclared_mutation_is_named(shell):
    shell.run(OPERATOR.format(name="bump", real="x.add_(1).clone()"), may_fail=False)
    shell.jit("def f(x):\n    y = x * 2\n    op(y)\n    return y + 1")
    finding = mismatch_of(shell["f"], torch.ones(2))
    assert finding.cause.kind == "undeclared-mutation" and 'mutates_args=("x",)' in finding.fix


PICKY = """\
def picky(graph, inputs):
    assert not any(isinstance(each, torch.SymInt) for each in inputs), "no symbols"
    return graph
"""
SIZES = "def f(x):\n    return x + 1\nf(torch.ones(2)), f(torch.ones(3))"


def test_the_option_that_brings_a_crash_on_is_found_and_its_fix_works(shell):
    shell.run(PICKY)
    failure = failure_of(shell, SIZES, "--backend picky --dynamic")
    assert "`--no-dynamic`" in failure.fix
    assert shell.run(f"%%jit --backend picky --no-dynamic\n{SIZES}").error is None


COUNTED = "calls = []\ndef f(x, w):\n    calls.append(1)\n    return x @ w\n"
COUNTED += "f(torch.ones(2, 3), torch.ones(2, 3))"


def test_eager_is_said_to_fail_only_if_it_was_tried(shell, monkeypatch):
    assert "fails in eager too" in failure_of(shell, COUNTED).summary
    assert shell["calls"] == []
    monkeypatch.setenv("JITLAB_EXPERIMENTS", "0")
    untried = failure_of(shell, COUNTED)
    assert "in eager" not in untried.summary and untried.cause.experiments == []


def test_an_error_runs_none_of_the_users_python_again(shell):
    shell.run("turns = (n for n in range(9))")
    body = "def f(x):\n    x = x * 2\n    next(turns)\n    return x @ x\nf(torch.ones(2, 3))"
    assert "fails in eager too" in failure_of(shell, body).summary
    assert next(shell["turns"]) == 1


def test_an_error_from_using_a_result_is_explained(shell):
    failure = failure_of(
        shell,
        "def f(x):\n    h = x.sin()\n    return h, h.sum()\n"
        "h, loss = f(torch.ones(4, requires_grad=True))\ntorch.autograd.grad(loss, h)",
    )
    assert (failure.cause.kind, failure.location.line) == ("cut-output", 6)


def test_a_size_that_is_marked_dynamic_is_followed_to_the_line_that_pins_it(shell):
    body = "def f(x):\n    y = x + 1\n    return y + torch.ones(4)\nx = torch.ones(4)\n"
    failure = failure_of(shell, body + "torch._dynamo.mark_dynamic(x, 0)\nf(x)")
    assert (failure.cause.kind, failure.location.line) == ("pinned-dynamic", 4)


def test_the_zero_gradient_of_an_unused_output_is_a_mismatch(shell):
    shell.jit("""
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        def heads(x):
            return (x * a).sum(), (x * b).sum()
    """)
    shell.run("result = %jit_check heads(torch.ones(2))[0].backward()", may_fail=False)
    assert shell["result"].culprit.cause.kind == "unused-output"


@pytest.mark.skipif(torch.__version__ < "2.12", reason="the setting does not restore the cast")
def test_a_round_trip_through_half_precision_is_a_mismatch_with_a_setting_that_works():
    def rounded(x):
        return x.half().float() * 2

    x = torch.rand(64)
    assert "emulate_precision_casts" in mismatch_of(jitlab.jit(rounded), x).fix
    assert jitlab.check(jitlab.jit(rounded, options={"emulate_precision_casts": True}), (x,)).ok


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch no longer raises")
def test_a_write_to_an_argument_that_backward_saved_is_at_the_write(shell):
    body = "def f(x, w):\n    {}\n    return x\nw = torch.ones(3, requires_grad=True)\n"
    body += "f(w * 2, w).sum().backward()"
    failure = failure_of(shell, body.format("x.sub_(w).div_(w)"), "")
    assert (failure.cause.kind, failure.location.line) == ("overwritten-argument", 3)
    assert shell.jit(body.format("x = (x - w) / w")).findings == []


def test_a_tensor_subclass_is_named_as_the_likely_cause(shell):
    shell.run("class Odd(torch.Tensor):\n    def __getattr__(self, name):\n        return 2")
    failure = failure_of(
        shell, "def f(x):\n    y = Odd([1.0])\n    return x * y.two\nf(torch.ones(1))"
    )
    assert "likely because it works on a `Odd`" in failure.summary


def test_a_read_of_the_environment_is_the_likely_cause_of_a_stale_graph(monkeypatch):
    @jitlab.jit(backend="eager")
    def scaled(x):
        factor = float(os.getenv("JITLAB_TEST_FACTOR", "1"))
        return x * factor

    scaled(torch.ones(2))
    monkeypatch.setenv("JITLAB_TEST_FACTOR", "2")
    finding = mismatch_of(scaled, torch.ones(2))
    assert finding.cause.kind == "unguarded-read" and "getenv" in finding.culprit_source


HANDLED = """\
def f(a):
    try:
        return torch.linalg.{}(a)
    except RuntimeError:
        return a
f(-torch.ones(2, {}))"""


@pytest.mark.skipif(
    torch.__version__[:4] != "2.13", reason="others run the handler for one of these"
)
@pytest.mark.parametrize(("operator", "columns"), [("inv", 3), ("cholesky", 2)])
def test_an_error_that_eager_would_catch_names_the_handler(shell, operator, columns):
    failure = failure_of(shell, HANDLED.format(operator, columns))
    assert (failure.cause.kind, failure.location.line) == ("missed-handler", 4)


def test_the_early_end_of_a_checkpoints_recomputation_is_no_error():
    def layer(x):
        return x.sin().cos()

    f, x = jitlab.jit(layer, backend="aot_eager"), torch.ones(3, requires_grad=True)
    torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x).sum(), x)[0])
    assert jitlab.report(f).findings == []
