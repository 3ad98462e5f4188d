import copy

import pytest
import torch

import jitlab

BRANCHING = """
    def step(x):
        y = x.sin()
        if y.sum() > 0:
            y = y + 1
        return y
    step(torch.ones(3));
"""
STRAIGHT = """
    def step(x):
        y = x.sin()
        return torch.where(y.sum() > 0, y + 1, y)
    step(torch.ones(3));
"""


def recorded_with(function, *calls, **options):
    target = jitlab.jit(function, **{"backend": "aot_eager", **options})
    for args in calls:
        target(*args)
    return jitlab.report(target)


def summary(changes):
    return [(change.kind, change.before, change.after) for change in changes]


def test_code_that_only_moved_has_not_changed(shell):
    diff = jitlab.diff(shell.jit(BRANCHING), shell.jit("\n    # A note.\n" + BRANCHING))
    assert diff.changes == {}
    assert repr(diff).startswith(
        "No change in graphs, breaks, guards, kernels or config.\n  Timings"
    )


def test_a_break_that_was_mended(shell):
    diff = jitlab.diff(shell.jit(BRANCHING), shell.jit(STRAIGHT))
    assert summary(diff.breaks) == [("removed", "`if y.sum() > 0:`", "")]
    assert [change.kind for change in diff.graphs] == ["removed", "changed"]
    assert "`torch.where`" in diff.graphs[1].after
    assert "+        where" in diff.graphs[1].patch


def test_guards_recompiles_and_config():
    def scale(x, by):
        return x * by

    before = recorded_with(scale, (torch.ones(3), 2))
    with torch._dynamo.config.patch(recompile_limit=5):
        after = recorded_with(
            scale, (torch.ones(3), 3), (torch.ones(3).double(), 3), fullgraph=True
        )
    diff = jitlab.diff(before, after)
    assert summary(diff.guards) == [("changed", "`by` is `2`", "`by` is `3`")]
    assert summary(diff.recompiles) == [("added", "", "`x.dtype` changed from float32 to float64")]
    assert {change.subject: change.after for change in diff.config} == {
        "`torch._dynamo.config.recompile_limit`": "5",
        "`fullgraph`": "True",
    }


def test_two_functions_of_different_names_are_compared():
    def first(x):
        return x.sin()

    def second(x):
        return x.cos()

    diff = jitlab.diff(*(recorded_with(f, (torch.ones(2),)) for f in (first, second)))
    assert summary(diff.graphs) == [("changed", "dynamo: 1 op (with `sin`)", "1 op (with `cos`)")]


def test_kernels_and_timings(recorded):
    edited = copy.deepcopy(recorded)
    graph = edited.graphs[0]
    generated = next(kernel for kernel in graph.kernels if kernel.language == "c++")
    generated.code += "\n// <b>unrolled</b>"
    gone = graph.kernels.pop(0)
    graph.compile_s += 2
    diff = jitlab.diff(recorded, edited)
    assert [(c.kind, c.subject.split("`")[1]) for c in diff.kernels] == [
        ("removed", gone.name),
        ("changed", generated.name),
    ]
    assert diff.timings[0].after - diff.timings[0].before == pytest.approx(2)
    assert "+// &lt;b&gt;unrolled" in diff._repr_mimebundle_()["text/html"]


def test_something_that_is_not_a_report(recorded):
    with pytest.raises(jitlab.JitlabError, match="not a jitlab target"):
        jitlab.diff(recorded, 3)


def test_a_rerun_says_what_the_edit_changed(shell):
    def line(body, options=""):
        outcome = shell.run(f"\n    %%jit --backend aot_eager {options}{body}", may_fail=False)
        return [text for text in outcome.shown.split("\n") if text.startswith("Since the last run")]

    assert line(BRANCHING) == []
    (mended,) = line(STRAIGHT)
    assert mended.startswith("Since the last run, In[2]: graphs 2 → 1, breaks 1 → 0, guards ")
    shell.run("step(torch.ones(7))")
    assert line(STRAIGHT) == [
        "Since the last run, In[3]: no change in graphs, breaks, guards, kernels or config."
    ]
    assert line(STRAIGHT.replace("+ 1", "+ 2")) == ["Since the last run, In[5]: 1 graph changed."]
    assert line(STRAIGHT, "--quiet") == []
    assert line(STRAIGHT.replace("step", "other")) == []
