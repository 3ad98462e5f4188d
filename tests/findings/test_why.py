import functools

import pytest
import torch

import jitlab


def negate(module, args, output):
    return -output


def scaled(x, mode="a", *, gain=2):
    return x * gain * len(mode)


@pytest.mark.parametrize(
    ("args", "kwargs", "changed"),
    [
        ((torch.zeros(2, 3),), {}, set()),
        ((torch.ones(2, 3), "a"), {"gain": 2}, set()),
        ((torch.ones(2, 5),), {}, {"x.shape[1]"}),
        ((torch.ones(2, 3).double(),), {}, {"x.dtype"}),
        ((torch.ones(2, 3, requires_grad=True),), {}, {"x.requires_grad"}),
        ((torch.ones(2, 3), "bb"), {}, {"mode"}),
        ((torch.ones(2, 3).double(), "bb"), {"gain": 3}, {"x.dtype", "mode", "gain"}),
    ],
)
def test_the_call_bears_the_answer_out(args, kwargs, changed):
    compiled, ran = [], []

    def counting(graph, inputs):
        compiled.append(graph)
        return lambda *args: ran.append(compiled.index(graph)) or graph(*args)

    f = jitlab.jit(scaled, backend=counting, dynamic=False)
    f(torch.ones(2, 3))
    answer = jitlab.why(f, args, kwargs)
    assert (len(compiled), ran) == (1, [0])
    f(*args, **kwargs)
    assert (answer.hit, len(compiled), ran) == (
        (False, 2, [0, 1]) if changed else (True, 1, [0, 0])
    )
    assert {failure.source for failure in answer.failures} == changed
    assert answer.graph == (None if changed else jitlab.report(f).graphs[0].id)
    assert jitlab.why(f, args, kwargs).graph == jitlab.report(f).graphs[ran[-1]].id


def test_every_failing_guard_of_every_graph_is_listed_and_nothing_runs():
    calls = []

    def counting(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    def f(x, mode="a", *, gain=2):
        return x * gain * len(mode)

    f = jitlab.jit(f, backend=counting, dynamic=False)
    f(torch.ones(2))
    f(torch.ones(3))
    calls.clear()
    older, newer = (graph.id for graph in jitlab.report(f).graphs)
    assert jitlab.why(f, (torch.ones(2),), {"gain": 2}).graph == older

    answer = jitlab.why(f, (torch.ones(3).double(), "bb"))
    assert {(failure.graph, failure.source) for failure in answer.failures} == {
        (newer, "x.dtype"),
        (newer, "mode"),
        (older, "x.dtype"),
        (older, "x.shape[0]"),
        (older, "mode"),
    }
    assert "`mode` changed from 'a' to 'bb'" in repr(answer)
    assert (calls, len(jitlab.report(f).graphs)) == ([], 2)


def test_a_module_is_judged_under_the_present_grad_mode():
    for module in (
        torch.nn.Linear(2, 2),
        type("Own", (torch.nn.Module,), {"forward": lambda self, x: -x})(),
    ):
        jitlab.jit(module, backend="eager")(torch.ones(2))
        assert jitlab.why(module, (torch.ones(2),)).hit
        with torch.no_grad():
            (failure,) = jitlab.why(module, (torch.ones(2),)).failures
        assert failure.text == "grad mode changed from on to off"


def test_what_cannot_be_predicted_is_said():
    f = jitlab.jit(lambda x: x + 1 if x.sum() > 0 else x, backend="eager")
    assert "Nothing has been compiled" in jitlab.why(f, (torch.ones(2),)).notes[0]
    f(torch.ones(2))
    answer = jitlab.why(f, (torch.ones(2),))
    assert answer.hit and "cannot be predicted" in answer.notes[0]


def test_a_bad_call_is_named():
    f = jitlab.jit(lambda x: x + 1, backend="eager")
    with pytest.raises(jitlab.JitlabError, match="missing a required argument: 'x'"):
        jitlab.why(f, ())
    with pytest.raises(jitlab.JitlabError, match=r"write `\(x,\)`"):
        jitlab.why(f, torch.ones(2))
    with pytest.raises(jitlab.JitlabError, match="not a jitlab target"):
        jitlab.why(torch.sin, ())


def test_arguments_keep_their_names_under_a_decorated_forward():
    def passing_through(method):
        @functools.wraps(method)
        def wrapper(self, *args, **kwargs):
            return method(self, *args, **kwargs)

        return wrapper

    class Wrapped(torch.nn.Module):
        @passing_through
        def forward(self, ids, scale=None):
            return ids * scale

    net = jitlab.jit(Wrapped(), backend="eager")
    net(torch.ones(2), scale=2)
    answer = jitlab.why(net, (torch.ones(3),), {"scale": 3})
    assert {failure.source for failure in answer.failures} == {"ids.shape[0]", "scale"}


@pytest.mark.parametrize("guard_hooks", [False, True])
def test_a_late_hook_is_either_a_miss_or_said_to_be_skipped(guard_hooks):
    compiled = []

    def counting(graph, inputs):
        compiled.append(graph)
        return graph

    x = torch.ones(2)
    net = jitlab.jit(
        torch.nn.Sequential(torch.nn.Tanh()), backend=counting, guard_hooks=guard_hooks
    )
    net(x)
    net[0].register_forward_hook(negate)
    answer = jitlab.why(net, (x,))
    hook_ran = torch.equal(net(x), -x.tanh())
    if guard_hooks:
        assert (answer.hit, len(compiled), hook_ran) == (False, 2, True)
        assert [failure.source for failure in answer.failures] == ["net[0]._forward_hooks"]
    else:
        assert (answer.hit, len(compiled), hook_ran) == (True, 1, False)
        assert "would skip the hook `negate` on `net[0]`" in jitlab.why(net, (x,)).notes[0]


def test_a_faulty_rule_becomes_a_finding(monkeypatch):
    monkeypatch.setattr("jitlab.core.findings.recompiles._is_runaway", lambda failures: 1 / 0)
    f = jitlab.jit(lambda x: x + 1, backend="eager")
    f(torch.ones(2)), f(torch.ones(3))
    (finding,) = jitlab.report(f).findings
    assert finding.code == "capture-incomplete" and "ZeroDivisionError" in finding.message


def test_a_function_that_runs_eagerly_around_compiled_ones_is_not_called_all_eager():
    def inner(x):
        return x.sin()

    def outer(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = inner(x)
        return x

    f = jitlab.jit(outer, backend="eager")
    f(torch.ones(2))
    (note,) = jitlab.why(f, (torch.ones(2),)).notes
    assert "What it calls has graphs of its own" in note
