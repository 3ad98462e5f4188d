"""Which calls are watched for the order of their hooks, and what watching leaves behind."""

import cProfile
import functools
import gc
import logging
import re
import sys
import weakref

import msgspec
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitlab
from jitlab.core.hooks import pass_watch
from jitlab.core.targets.target import target_for
from jitlab.core.torch_api.trace_records import TRACE_LOGGER


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.spare, self.fc2, self.stem = (nn.Linear(2, 2) for _ in range(4))

    def forward(self, x):
        h = self.stem(x)
        return self.head(self.fc2(h))


def ones():
    return torch.ones(2, requires_grad=True)


def nothing(*_):
    return None


def jit(subject, backend="aot_eager"):
    return jitlab.jit(subject, backend=backend)


def order(subject, phase=None):
    """The owner of each hook that ran, or for a global one the module that it ran for."""
    report = jitlab.report(subject)
    assert report.gaps == []
    hooks = {hook.id: hook for hook in report.hooks}
    steps = (step for each in report.passes if phase in (None, each.phase) for step in each.steps)
    return [step.module or hooks[step.hook].owner for step in steps if step.hook]


def ran(subject):
    return {hook.owner: hook.ran for hook in jitlab.report(subject).hooks}


def test_layers_run_in_the_order_of_their_calls_and_a_spare_one_not_at_all():
    net = Net()
    for layer in net.children():
        layer.register_full_backward_hook(nothing)
    net.head.weight.register_hook(torch.clone)
    jitlab.jit(net, backend="aot_eager")(ones()).sum().backward()
    assert order(net) == ["net.head.weight", "net.head", "net.fc2", "net.stem"]
    assert ran(net)["net.spare"] is False


def test_a_layer_after_a_break_is_in_its_graph():
    net = Net()
    net.fc2.register_full_backward_hook(nothing)
    jitlab.jit(net, backend="aot_eager")(ones()).sum().backward()
    report = jitlab.report(net)
    first, second = (graph.id for graph in report.graphs)
    forward, backward = ([(s.module, s.graph) for s in each.steps] for each in report.passes)
    assert forward == [("net.stem", first), ("net.fc2", None), ("net.head", second)]
    assert backward == [("", second), ("net.fc2", None), ("net.fc2", None), ("", first)]


def test_two_lambdas_on_one_line_are_two_hooks():
    net = Net()
    hooks = [lambda m, a, y: y.sin(), lambda m, a, y: y.cos(), lambda m, a, y: y.exp(), lambda *_: None]  # fmt: skip  # noqa: E501
    for hook, module in zip(hooks, (net.stem, net.stem, net, net), strict=True):
        module.register_forward_hook(hook)
    jitlab.jit(net, backend="eager")(ones())
    report = jitlab.report(net)
    by_id = {hook.id: hook for hook in report.hooks}
    in_order = [by_id[step.hook] for step in report.passes[0].steps if step.hook]
    assert [(hook.placement, hook.nodes) for hook in in_order] == [
        ("forward-graph", ["hook_result"]),
        ("forward-graph", ["hook_result_1"]),
        ("own-graph", ["exp"]),
        ("eager", []),
    ]


@pytest.mark.parametrize("always_call", [False, True])
def test_a_hook_that_is_compiled_on_its_own_has_that_lane_and_graph(always_call):
    net = Net()
    net.register_forward_pre_hook(lambda module, args: args[0].sin())
    net.register_forward_hook(lambda module, args, y: y * 2, always_call=always_call)
    jit(net, "eager")
    for _ in ("compiling", "from the cache"):
        target_for(net).prepared_at = -1  # As at the start of a cell.
        net(ones())
        report = jitlab.report(net)
        before, model, after = (graph.id for graph in report.graphs)
        assert [(step.placement, step.graph) for step in report.passes[0].steps] == [
            ("own-graph", before),
            *[("forward-graph", model)] * 3,
            ("own-graph", after),
        ]


def test_a_traced_hook_that_has_run_is_never_said_not_to_have():
    def step(x):
        h = x.sin()
        h.register_hook(lambda g: g * 2)
        return h.sum()

    compiled = jit(step, "eager")
    compiled(ones()).backward()
    [hook] = jitlab.report(compiled).hooks
    assert hook.ran is (None if torch.__version__ < "2.12" else True)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="their nodes differ only by line")
def test_two_registrations_on_one_line_have_their_own_tensors():
    def step(x):
        a, b = x.sin(), x.cos()
        a.register_hook(lambda g: g * 2), b.register_hook(lambda g: g * 3)
        return (a * b).sum()

    for backend in ("eager", "aot_eager"):
        compiled = jit(step, backend)
        compiled(ones()).backward()
        assert order(compiled) == ["b", "a"]


def test_a_module_hook_that_the_graph_registers_and_removes():
    def step(net, x):
        handle = net.fc2.register_forward_hook(lambda module, args, output: output * 2)
        y = net(x)
        handle.remove()
        return y

    step, net = jit(step, "eager"), Net()
    step(net, ones())
    [hook] = jitlab.report(step).hooks
    assert (hook.owner, hook.placement, hook.removed) == ("net.fc2", "forward-graph", True)
    assert order(step) == ["net.fc2"] and len(hook.nodes) == 1


def test_hooks_on_results_are_listed_and_run_as_they_would_unwatched():
    def loss(function, log):
        first, second = function(ones())
        second.register_hook(lambda _: log.append("second"))
        first.register_hook(lambda _: log.append("first"))
        first.register_hook(nothing).remove()
        return (first + second).sum()

    def pair(x):
        return x.sin(), x.cos()

    compiled, ours, plain = jit(pair), [], []
    loss(compiled, ours).backward()
    loss(torch.compile(pair, backend="aot_eager"), plain).backward()
    assert order(compiled) == ours == plain
    report = jitlab.report(compiled)
    assert report.source_line(report.hooks[0].location).startswith("second.register_hook")
    assert [hook.ran for hook in report.hooks] == [True, True, False]


def test_builtins_and_hooks_that_remove_themselves():
    net, gradients = nn.Sequential(nn.Linear(2, 2)), []
    net.register_forward_hook(functools.partial(nothing, 1))
    net[0].bias.register_hook(gradients.append)
    handle = net[0].weight.register_hook(lambda _: handle.remove())
    jitlab.jit(net, backend="aot_eager")(ones()).sum().backward()
    assert sorted(order(net, "backward")) == ["net[0].bias", "net[0].weight"]
    assert list(net[0].bias._backward_hooks.values()) == [gradients.append]
    assert not net[0].weight._backward_hooks


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_runs_forward_hooks_in_backward(use_reentrant):
    net, log = Net(), []
    net.stem.register_forward_hook(lambda *_: log.append("net.stem"))
    net.fc2.register_full_backward_hook(lambda *_: log.append("net.fc2"))
    step = jit(lambda x: checkpoint(net, x * 2, use_reentrant=use_reentrant).sum())
    step(ones()).backward()
    assert order(step) == log and len(log) == 3


def test_a_checkpoint_with_forward_hooks_alone():
    net, log = Net(), []
    net.stem.register_forward_hook(lambda *_: log.append("net.stem"))
    step = jit(lambda x: checkpoint(net, x, use_reentrant=False).sum(), "eager")
    step(ones()).backward()
    assert order(step) == log == ["net.stem"] * 2


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch itself raises")
def test_a_nested_graph_break_leaves_the_order_unseen():
    class Broken(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    net = Net()
    net.fc2 = Broken()
    net.fc2.register_forward_pre_hook(nothing)
    net.fc2.register_forward_hook(nothing)
    with torch._dynamo.config.patch(nested_graph_breaks=True):
        jitlab.jit(net, backend="eager")(ones())
    assert order(net) == [] and ran(net) == {"net.fc2": None}


def test_a_backward_through_two_calls_shows_both():
    net = Net()
    net.stem.register_forward_hook(nothing)
    net.head.register_full_backward_hook(nothing)
    jitlab.jit(net, backend="eager")
    (net(ones()) + net(ones())).sum().backward()
    assert order(net) == ["net.stem"] * 2 + ["net.head"] * 2


def test_a_recompile_and_a_new_hook_are_watched_anew():
    net = Net()
    handle = net.stem.register_forward_hook(nothing)
    net.head.register_forward_hook(nothing)
    jitlab.jit(net, backend="eager")
    net(ones()), net(ones())
    handle.remove()
    net(ones())
    assert order(net) == ["net.head"]
    net.register_forward_pre_hook(nothing)
    net(ones())
    assert order(net) == ["net", "net.head"]


def test_no_order_is_given_where_none_was_seen():
    net = Net()
    net.stem.register_forward_hook(nothing)
    net.stem.weight.register_hook(nothing)
    with jitlab.record() as recorded:
        torch.compile(lambda x: net(x), backend="eager")(ones()).sum().backward()
    assert recorded.passes == [] and [hook.ran for hook in recorded.hooks] == [None, None]

    jitlab.jit(net, backend="eager")(ones())
    assert ran(net) == {"net.stem": True, "net.stem.weight": None}

    jitlab.jit(net, backend="eager")
    with cProfile.Profile() as profiler:
        net(ones()).sum().backward()
        assert sys.getprofile() in (profiler, None)  # From 3.12 on, it listens in another way.
        is_shared = sys.getprofile() is None
    assert set(ran(net).values()) == {True if is_shared else None}


def test_a_pass_that_is_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(pass_watch, "_MOST_EVENTS", 10)
    net = Net()
    net.stem.register_forward_hook(nothing)
    jitlab.jit(net, backend="eager")(ones())
    assert "too long" in jitlab.report(net).passes[0].unseen
    assert (order(net), sys.getprofile()) == ([], None)


def test_a_failed_backward_puts_the_hooks_back():
    def fail(gradient):
        raise ValueError("from the hook")

    net = Net()
    net.head.weight.register_hook(fail)
    net.stem.weight.register_hook(nothing)
    with pytest.raises(ValueError, match="from the hook"):
        jitlab.jit(net, backend="eager")(ones()).sum().backward()
    assert list(net.stem.weight._backward_hooks.values()) == [nothing]
    assert (order(net), sys.getprofile()) == (["net.head.weight"], None)


def test_a_call_with_no_hook_and_no_break_is_not_followed(monkeypatch):
    functions, set_profile = [], sys.setprofile
    monkeypatch.setattr(sys, "setprofile", lambda each: (functions.append(each), set_profile(each)))
    net = Net()
    step = jit(lambda x: net(x).sum())
    for target in (step, jit(Net())):
        target(ones()).sum().backward()
    assert functions == []
    net.stem.weight.register_hook(nothing)
    step(ones()).backward()
    assert any(functions) and order(step) == ["net.stem.weight"]


@pytest.mark.parametrize("times", [1, 2])
def test_a_hook_that_python_registers_past_a_break_is_seen_in_the_first_call(times):
    @torch.compiler.disable
    def hooked(h):
        h.register_hook(nothing)
        return h

    def once(x):
        return hooked(x.sin()).sum()

    def looped(x):
        for _ in range(2):
            x = hooked(x.sin())
        return x.sum()

    step = jit(once if times == 1 else looped, "eager")
    step(ones()).backward()
    assert order(step) == ["h"] * times


def test_steady_steps_are_not_watched_and_keep_nothing_alive():
    net, profiles, outputs = Net(), [], []
    net.fc2.register_full_backward_hook(lambda *_: profiles.append(sys.getprofile()))
    net.fc2.register_forward_hook(
        torch.compiler.disable(lambda m, a, output: outputs.append(weakref.ref(output)))
    )
    jitlab.jit(net, backend="aot_eager")
    net(ones()).sum().backward()  # Compiling makes garbage that only a collection frees.
    target_for(net).prepared_at = -1  # As at the start of a cell.
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            net(ones()).sum().backward()
            assert [output() for output in outputs] == [None] * len(outputs)
    finally:
        gc.enable()
    assert [each is not None for each in profiles] == [True, True, False, False]


def test_watching_changes_nothing_that_is_compiled():
    def compiled_by(compiler):
        def train(x):
            net(x).sum().backward()

        torch._dynamo.reset()
        net = Net()
        net.stem.register_forward_hook(lambda module, args, output: output * 2)
        net.fc2.register_full_backward_hook(lambda module, given, _: (given[0] * 3,))
        net.head.weight.register_hook(lambda gradient: gradient * 4)
        step = compiler(train, backend="aot_eager")
        with jitlab.record() as report:
            step(ones()), step(ones())
        return [(g.stages["dynamo"].code, len(g.guards)) for g in report.graphs]

    ours = compiled_by(jitlab.jit)
    assert ours == compiled_by(torch.compile) and len(ours) > 3


def test_compiled_autograd_gets_no_mark_of_an_earlier_call(lab):
    lab.jit("net = Net()\nnet.first.weight.register_hook(note)\ny = net(x).sum()")
    report = lab.jit("y.backward()", "--compiled-autograd")
    assert b"_on_node" not in msgspec.json.encode(report)
    assert lab["fired"] == ["Tensor"]


def test_compiled_autograd_gives_the_order_if_each_hook_is_its_own_function(lab):
    cell = """
        def _logging(name):
            scope = {"fired": fired}
            exec(compile(f"def {name}(*_): fired.append({name!r})", f"{name}.py", "exec"), scope)
            return scope[name]
        net = Net()
        net.first.weight.register_post_accumulate_grad_hook(_logging("a"))
        net.second.register_full_backward_hook(_logging("b"))
        net.second.register_full_backward_pre_hook(_logging("c"))
        net.second.bias.register_hook(_logging("d"))
        net(x).sum().backward()
    """
    report = lab.jit(cell, "--compiled-autograd")
    names = {hook.id: hook.name for hook in report.hooks}
    assert [names[step.hook] for step in report.passes[-1].steps] == lab["fired"]
    assert sorted(lab["fired"]) == list("abcd")

    report = lab.jit(re.sub(r'_logging\("\w"\)', "note", cell), "--compiled-autograd")
    assert report.passes[-1].steps == [] and "Compiled autograd" in report.passes[-1].unseen
    assert {hook.ran for hook in report.hooks} == {None}


def test_a_global_hook_is_a_step_each_time_that_it_runs(lab):
    report = lab.jit("""
        runs = torch.zeros(())
        def _count(module, args):
            runs.add_(1)
        net = Net()
        with nn.modules.module.register_module_forward_pre_hook(_count):
            net(x)
    """)
    modules = [step.module for step in report.passes[0].steps if step.hook]
    assert len(modules) == lab["runs"]
    assert [each for each in modules if each != "GraphModule"] == ["net", "net.first", "net.second"]


def test_a_compile_that_never_ended_does_not_stop_the_watch_of_the_next_with_its_id():
    def hooked():
        torch.compiler.reset()
        net = Net()
        net.stem.register_forward_hook(nothing)
        jitlab.jit(net, backend="eager")(ones())
        return net

    def unless_it_ends(record):
        return "compilation_metrics" not in record.metadata

    trace = logging.getLogger(TRACE_LOGGER)
    trace.addFilter(unless_it_ends)
    try:
        unended = hooked()
    finally:
        trace.removeFilter(unless_it_ends)
    assert [each.outcome for each in target_for(unended).journal.compiles] == [None]
    assert order(hooked()) == ["net.stem"]
