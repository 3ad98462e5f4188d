import dataclasses
import functools
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import jitlab
from jitlab.core.targets.target import find

jit = functools.partial(jitlab.jit, backend="aot_eager")


def different(result):
    return {(each.aspect, each.subject) for each in result.differences}


def when_compiled(wrong, right):
    return wrong if torch.compiler.is_compiling() else right


def test_nested_outputs_and_gradients_are_compared():
    @dataclasses.dataclass
    class Out:
        logits: torch.Tensor
        extra: dict

    def f(x, *, scale):
        return Out(x.sin() * scale, {"top": [x.cos().max(0), None], "n": len(x)})

    result = jitlab.check(jit(f), (torch.randn(4, requires_grad=True),), {"scale": 2})
    assert result.ok and not result.differences and not result.caveats
    subjects = {each.subject for each in result.comparisons}
    assert {"result.logits", "result.extra['top'][0].indices", "grad(x)"} <= subjects


def wrong_value(x):
    return {"a": [x, x * when_compiled(1.001, 1)]}


def wrong_tiny_value(x):
    return x * when_compiled(2e-9, 1e-9)


def wrong_last_element(x):
    return x + (torch.arange(len(x)) == len(x) - 1) * when_compiled(1e-3, 0.0)


def wrong_dtype(x):
    return x.to(when_compiled(torch.float64, torch.float16))


def wrong_index(x):
    return x.argmax() + when_compiled(1, 0)


def wrong_nan(x):
    return x * when_compiled(torch.nan, 1)


def wrong_mutation(x):
    when_compiled(x, x.clone()).add_(1)


def wrong_aliasing(x):
    return when_compiled(x[:], x.clone())


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (wrong_value, ("output", "result['a'][1]")),
        (wrong_tiny_value, ("output", "result")),
        (wrong_last_element, ("output", "result")),
        (wrong_dtype, ("output", "result")),
        (wrong_index, ("output", "result")),
        (wrong_nan, ("output", "result")),
        (wrong_mutation, ("mutation", "x")),
        (wrong_aliasing, ("aliasing", "result")),
    ],
)
def test_a_fault_in_the_trace_is_found_and_laid_on_dynamo(fn, expected):
    target = jit(fn)
    result = jitlab.check(target, (torch.linspace(-1, 1, 1000),))
    assert not result.ok and different(result) == {expected}
    assert result.culprit.stage == "dynamo"
    (finding,) = [f for f in jitlab.report(target).findings if f.code == "mismatch"]
    assert finding.severity == "error" and expected[1] in finding.message


def test_a_wrong_buffer_and_a_wrong_gradient_are_named():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(3))
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen = self.seen + when_compiled(2, 1)
            return x * self.w + when_compiled(self.w - self.w.detach(), 0)

    net = jitlab.jit(Net(), backend="aot_eager")
    result = jitlab.check(net, (torch.ones(3),))
    assert different(result) == {("buffer", "net.seen"), ("gradient", "grad(net.w)")}
    assert different(jitlab.check(net, (torch.ones(3),), backward=False)) == {
        ("buffer", "net.seen")
    }


def test_a_fault_of_aotautograd_is_laid_on_it():
    library = torch.library.Library("jitlab_test", "FRAGMENT")
    library.define("bump(Tensor x) -> ()")  # It writes to x and does not say so.
    library.impl("bump", lambda x: x.add_(1) is None or None, "CPU")
    library.impl("bump", lambda x: None, "Meta")

    def f(x):
        y = x * 2
        torch.ops.jitlab_test.bump(y)
        return y

    result = jitlab.check(jit(f), (torch.ones(3),))
    assert not result.ok and result.culprit.stage == "aotautograd"


def layers(x, w):
    h = F.layer_norm(x, (8,)) @ w
    g = h.relu() @ w
    return (g + x).tanh()


def test_a_fault_in_a_kernel_is_traced_to_it_and_its_line():
    target = jitlab.jit(layers, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    result = jitlab.check(target, (torch.randn(8, 8), torch.randn(8, 8) / 8))
    assert result.culprit.stage == "kernels" and "relu" in result.culprit.kernel
    assert [each.line for each in result.culprit.locations] == [layers.__code__.co_firstlineno + 2]


@pytest.mark.parametrize("fault", ["skipped", "scaled", "backward"])
def test_a_kernel_swapped_in_the_live_program_is_found(fault, monkeypatch):
    target, x = jitlab.jit(layers), torch.randn(8, 8, requires_grad=fault == "backward")
    w = torch.randn(8, 8) / 8
    assert jitlab.check(target, (x, w)).ok
    program = find(target).programs()[-1]
    word = "threshold" if fault == "backward" else "relu"
    (name,) = [k.name for k in program.kernels if word in k.name and k.language == "c++"]
    kernel = program.namespace[name]

    def broken(*buffers):
        if fault != "skipped":
            kernel(*buffers)
            buffers[0].mul_(1.01)

    monkeypatch.setitem(program.namespace, name, broken)
    culprit = jitlab.check(target, (x, w)).culprit
    assert (culprit.stage, culprit.kernel) == ("kernels", name)


def test_a_backend_that_is_wrong_or_raises_is_blamed():
    def off_by_one(graph, inputs):
        return lambda *args: [out + 1 for out in graph(*args)]

    def broken(graph, inputs):
        raise RuntimeError("cannot lower")

    wrong = jitlab.check(jitlab.jit(lambda x: x.sin(), backend=off_by_one), (torch.ones(2),))
    assert wrong.culprit.stage == "kernels" and "off_by_one" in wrong.culprit.text
    failed = jitlab.check(jitlab.jit(lambda x: x.sin(), backend=broken), (torch.ones(2),))
    assert different(failed) == {("exception", "the call")} and "cannot lower" in repr(failed)


def test_a_graph_that_was_compiled_for_separate_tensors_fails_on_overlapping_ones():
    def bump_then_dot(left, right):
        left.add_(10)
        return (left * right).sum()

    target, line = jit(bump_then_dot), torch.zeros(4)
    assert jitlab.check(target, (torch.zeros(3), torch.zeros(3))).ok
    result = jitlab.check(target, (line[:3], line[1:]))
    assert line.tolist() == [0] * 4
    assert result.ok == (target(line[:3], line[1:]).item() == 200)
    assert result.ok or "guards passed" in result.culprit.text


def test_the_eager_side_is_eager_in_nested_targets_too():
    inner = jitlab.jit(lambda x: x * when_compiled(2, 1), backend="eager")
    assert not jitlab.check(jit(lambda x: inner(x) + 1), (torch.ones(2),)).ok


def test_a_mutated_input_is_no_mismatch():
    trace = torch.full((4,), 8.0)
    result = jitlab.check(jit(lambda t: t.mul_(0.5).sum()), (trace,))
    assert result.ok and "mutates `t`" in result.notes[0] and trace.tolist() == [8] * 4


def test_random_ops_are_compared_on_one_stream():
    def jitter(x, fault):
        return F.dropout(x, p=0.5) + 0.1 * torch.randn_like(x) + when_compiled(fault, 0)

    target = jitlab.jit(jitter)
    result = jitlab.check(target, (torch.ones(64), torch.zeros(())))
    assert result.ok and "random ops" in result.notes[0]
    assert {each.agreement for each in result.comparisons} <= {"equal", "close"}
    assert jitlab.check(target, (torch.ones(64), torch.ones(()))).culprit.stage == "dynamo"


@pytest.mark.parametrize(
    ("noise", "factor", "outcome"),
    [(0, 1, "match"), (0, 1.001, "mismatch"), (0.01, 2, "inconclusive")],
)
def test_a_tensor_that_varies_between_eager_runs_is_not_cleared_for_that(noise, factor, outcome):
    class Runs:
        __count__ = 0  # A check leaves a dunder alone.

    def total(x):
        """Its terms come in another order each time, as those of atomic additions do."""
        Runs.__count__ += 1
        order = torch.from_numpy(np.random.default_rng(Runs.__count__).permutation(len(x)))
        return x[order].sum(0) + noise * Runs.__count__

    def scaled(x):
        y = x * (factor if torch.compiler.is_compiling() else 1)
        return torch.compiler.disable(total)(y), x + 1

    torch.manual_seed(0)
    assert jitlab.check(jit(scaled), (torch.randn(1000, 100),)).outcome == outcome


def test_what_cannot_be_compared_is_said_to_be():
    def own_stream(graph, inputs):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    noisy = jitlab.jit(lambda x: (x + torch.rand(8), x * 2), backend=own_stream)
    result = jitlab.check(noisy, (torch.ones(8),))
    verdicts = {c.subject: c.agreement for c in result.comparisons if c.aspect == "output"}
    assert (verdicts["result[0]"], verdicts["result[1]"]) == ("not-comparable", "equal")
    assert result.outcome == "inconclusive" and "other random numbers" in result.caveats[0]
    clocked = jitlab.check(jit(lambda x: (x + 1, time.perf_counter_ns())), (torch.ones(2),))
    assert clocked.ok and "two eager runs disagree" in clocked.notes[0]


def test_rounding_is_judged_against_float64():
    def blend(a, b, t, fault):
        mixed = a * t + b * (1 - t) - a
        return mixed + when_compiled(fault, 0), mixed > 0.01, mixed.float().sum()

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(4096, generator=generator).bfloat16() for _ in range(3)]
    target = jitlab.jit(blend)
    result = jitlab.check(target, (*inputs, torch.zeros(()).bfloat16()))
    (first,) = [c for c in result.comparisons if (c.aspect, c.subject) == ("output", "result[0]")]
    assert result.ok and first.agreement == "rounding"
    assert first.compiled_error < first.eager_error / 2
    assert not jitlab.check(target, (*inputs, torch.tensor(0.05).bfloat16())).ok


@pytest.mark.parametrize("seed", range(10))
def test_a_sum_that_cancels_is_no_false_alarm(seed):
    def total(x):
        return when_compiled(x.flip(0).view(-1, 2).sum(0).sum(), x.sum())

    x = torch.randn(1000, generator=torch.Generator().manual_seed(seed))
    assert jitlab.check(jitlab.jit(total, backend="eager"), (x - x.mean(),)).ok


def test_prints_appear_once(capsys):
    def f(x):
        print("inside")
        return x * when_compiled(2, 1)

    assert not jitlab.check(jit(f), (torch.ones(2),)).ok
    assert capsys.readouterr().out == "inside\n"


def test_an_output_that_feeds_another_is_pointed_out():
    def score(x):
        features = x.tanh()
        return (features * features).sum(), features

    x = torch.ones(3, requires_grad=True)
    result = jitlab.check(jit(score), (x,))
    assert result.cut_outputs == ["result[1]"] and "retain_grad" in repr(result)
    assert jitlab.check(jitlab.jit(score, backend="eager"), (x,)).cut_outputs == []


@pytest.mark.parametrize("tool", [jitlab.check, functools.partial(jitlab.bench, budget_s=0.02)])
@pytest.mark.parametrize("retains", [(True, False, True), (False, True)])
def test_a_measurement_does_not_decide_how_backward_is_compiled(tool, retains):
    def outcomes(measure):
        target = jit(lambda x, w: ((x @ w).cos() @ w).sum())
        args, seen = (torch.ones(3, 3), torch.ones(3, 3, requires_grad=True)), []
        measure(target, args, backward=True)
        for retain in retains:
            try:
                seen.append(
                    torch.autograd.grad(target(*args), args[1], retain_graph=retain)[0].tolist()
                )
            except RuntimeError as error:
                seen.append(str(error))
        return seen, [
            each.code for each in jitlab.report(target).findings if each.severity == "error"
        ]

    unmeasured = outcomes(lambda *_, **__: None)
    assert outcomes(tool) == unmeasured
    assert ("donated" in str(unmeasured[0])) == (not retains[0])


def test_a_backward_that_has_donated_its_buffers_is_checked_too():
    x, w = torch.ones(4, 4), torch.full((4, 4), 0.1, requires_grad=True)
    spent = jit(lambda x, w: ((x @ w).cos() @ w).square().mean())
    spent(x, w).backward()
    assert any(c.aspect == "gradient" for c in jitlab.check(spent, (x, w)).comparisons)


def test_plain_torch_compile_and_methods_can_be_checked():
    class Scaler:
        factor = 3

        @jit
        def scale(self, x):
            return x * when_compiled(self.factor, 1)

    assert jitlab.check(Scaler().scale, (torch.ones(2),)).culprit.stage == "dynamo"
    model = torch.compile(nn.Linear(2, 2), backend="aot_eager")
    result = jitlab.check(model, (torch.ones(2),))
    assert result.ok and not result.caveats


def test_a_call_that_runs_no_compiled_code_is_not_passed_in_silence():
    result = jitlab.check(jit(lambda n: n + 1), (2,))
    assert "No compiled code ran" in result.caveats[0]


def test_a_call_that_sets_its_own_seed_is_no_false_alarm():
    def noise(x):
        torch.manual_seed(0)
        return x + torch.rand(8)

    assert jitlab.check(noise, (torch.ones(8),)).ok


def test_other_strides_are_a_note():
    target = jit(lambda x: when_compiled(x.t().contiguous().t(), x.clone()))
    result = jitlab.check(target, (torch.ones(2, 3),))
    assert result.ok and "strides [1, 2] compiled and [3, 1] in eager" in result.notes[0]


def reentrant(x):
    return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True)


def through_numpy(x):
    return x.detach().double().numpy().sum()


@pytest.mark.parametrize(
    ("fn", "compared"),
    [
        (reentrant, "grad(x)"),
        (through_numpy, "result"),
        (lambda x: torch.distributions.Normal(x * 2, 1.0), "result.loc"),
        (lambda x: (x.cfloat() * 1j, x[:0], x[x > 0]), "result[2]"),
    ],
)
def test_unusual_results_are_no_false_alarm(fn, compared):
    x = torch.randn(4, requires_grad=True)
    result = jitlab.check(jit(fn), (x,))
    assert result.ok and compared in {each.subject for each in result.comparisons}
    assert x.grad is None


def noisy_layers():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))


@pytest.mark.parametrize("shift", [100, 0.01])
def test_with_dropout_it_is_the_graph_that_runs_that_is_judged(shift):
    """The small shift is lost among the draws, and shows only from the same seed."""
    net, x = noisy_layers(), torch.randn(8, 16)
    model = torch.compile(lambda x: net(x))
    with torch.no_grad():
        assert jitlab.check(model, (x,)).outcome == "match"
        net[3].register_forward_hook(lambda module, args, out: out + shift)
        result = jitlab.check(model, (x,))
    assert different(result) == {("output", "result")} and "guards passed" in result.culprit.text


@pytest.mark.parametrize("only_with", ["max_autotune", "its own numbers"])
def test_with_dropout_a_fault_that_needs_the_users_options_is_found(only_with):
    config = torch._inductor.config

    def damage(graph):
        if config.max_autotune if only_with == "max_autotune" else not config.fallback_random:
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
                node.target = torch.ops.aten.cos.default

    target = jitlab.jit(lambda x: F.dropout(x.sin(), 0.1), mode="max-autotune-no-cudagraphs")
    with config.patch(post_grad_custom_post_pass=damage):
        assert different(jitlab.check(target, (torch.randn(64),))) == {("output", "result")}


@pytest.mark.slow
def test_a_graph_that_has_become_dynamic_draws_as_a_fresh_one_does():
    net = jitlab.jit(noisy_layers())
    for rows in (3, 5):
        net(torch.randn(rows, 16))
    assert jitlab.check(net, (torch.randn(37, 16),)).outcome == "match"


def test_nan_that_only_compiled_code_has_is_a_mismatch_with_its_cure():
    def norm(x, mean, square):
        return (x - mean) / torch.sqrt(square - mean * mean + 1e-5)

    x = torch.full((8, 16), 1.046875).bfloat16()
    result = jitlab.check(jitlab.jit(norm), (x + 1, x.mean(0), (x * x).mean(0)))
    assert "is NaN compiled, but finite in eager" in result.differences[0].text
    assert "emulate_precision_casts" in result.culprit.fix
    assert result.culprit.locations[0].line == norm.__code__.co_firstlineno + 1


def test_a_late_hook_under_plain_compile_is_named_by_its_line():
    def early(module, args, out):
        return out * 2

    def late(module, args, out):
        return out + 1

    def harmless(module, args):
        return None

    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3, 4)
    net[0].register_forward_hook(early)
    model = torch.compile(lambda x: net(x), backend="aot_eager")
    model(x)
    net[1].register_forward_hook(late)
    net[2].register_forward_pre_hook(harmless)
    culprit = jitlab.check(model, (x,)).culprit
    assert [each.line for each in culprit.locations] == [late.__code__.co_firstlineno]
    assert "It skips the hook on `net[1]`" in culprit.text and len(net[1]._forward_hooks) == 1
