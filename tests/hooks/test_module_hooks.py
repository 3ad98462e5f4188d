import functools
import gc
import weakref

import torch
from torch import nn

import jitlab


def targets_of(report, hook):
    graph = next(graph for graph in report.graphs if graph.id == hook.graph)
    return [node.target for node in graph.stages[hook.stage].nodes if node.name in hook.nodes]


def test_submodule_hooks_are_inlined_and_the_roots_is_its_own_graph(lab, placed):
    report = lab.jit("""
        net = Net()
        net.first.register_forward_hook(double)
        net.second.register_forward_pre_hook(lambda module, args: args[0].sin())
        net.register_forward_hook(double)
        net(x)
    """)
    assert placed(report) == [
        ("double", "forward", "net", "own-graph"),
        ("double", "forward", "net.first", "forward-graph"),
        ("<lambda>", "forward-pre", "net.second", "forward-graph"),
    ]
    assert [hook.location.line for hook in report.hooks] == [5, 3, 4]
    assert [targets_of(report, hook) for hook in report.hooks] == [["mul"], ["mul"], ["sin"]]
    assert report.hooks[0].graph != report.hooks[1].graph


def test_one_function_on_every_layer_has_each_layers_nodes(lab, placed):
    report = lab.jit("""
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        for _layer in net.modules():
            _layer.register_forward_hook(double)
        net(x)
    """)
    assert placed(report) == [
        ("double", "forward", owner, "forward-graph") for owner in ("net", "net[0]", "net[1]")
    ]
    assert {hook.location.line for hook in report.hooks} == {4}
    assert [len(hook.nodes) for hook in report.hooks] == [1, 1, 1]
    assert len({hook.nodes[0] for hook in report.hooks}) == 3


def test_a_function_lists_the_hooks_of_the_modules_that_it_calls(lab, placed):
    lab.run("""
        net, unused = Net(), Net()
        net.first.register_forward_hook(double)
        unused.register_forward_hook(double)
    """)
    report = lab.jit("""
        def by_name(x):
            return net(x) + unused.second.bias
        def by_argument(model, x):
            return model(x)
        by_name(x), by_argument(net, x)
    """)
    assert placed(report) == [("double", "forward", "net.first", "forward-graph")] * 2
    assert [hook.target for hook in report.hooks] == ["by_name", "by_argument"]
    assert {(hook.location.cell, hook.location.line) for hook in report.hooks} == {(3, 2)}


def test_partials_methods_factories_and_callable_objects(placed):
    def shift(module, args, output, by):
        return output + by

    def scaling(factor):
        def scale(module, args, output):
            return output * factor

        return scale

    class Probe:
        def __call__(self, module, args, output):
            return output.cos()

        def before(self, module, args, kwargs):
            return (args[0].exp(),), kwargs

    net = nn.Sequential(nn.Tanh())
    net[0].register_forward_pre_hook(Probe().before, with_kwargs=True)
    net[0].register_forward_hook(functools.partial(shift, by=1))
    net[0].register_forward_hook(scaling(3))
    net[0].register_forward_hook(Probe())
    expected = net(torch.ones(2))
    torch.testing.assert_close(jitlab.jit(net, backend="aot_eager")(torch.ones(2)), expected)

    report = jitlab.report(net)
    assert [name for name, *_ in placed(report)] == ["before", "shift", "scale", "Probe"]
    assert [targets_of(report, h) for h in report.hooks] == [["exp"], ["add"], ["mul"], ["cos"]]
    first = report.hooks[0].location.line
    assert [hook.location.line - first for hook in report.hooks] == [0, 1, 2, 3]


def test_a_global_hook_fires_once_on_the_root(lab, placed, alarms):
    report = lab.jit("""
        class Twice(nn.Module):
            def forward(self, x):
                return x * 2
        twice = Twice()
        with nn.modules.module.register_module_forward_hook(double):
            result = twice(x)
    """)
    assert lab["result"].unique().tolist() == [4]
    assert placed(report) == [("double", "forward", "*", "own-graph")]
    assert (report.hooks[0].removed, report.hooks[0].location.line) == (True, 6)
    assert alarms(report) == []


def test_backward_hooks_run_eagerly(lab, placed, alarms):
    report = lab.jit("""
        net = Net()
        net.second.register_full_backward_pre_hook(note)
        net.second.register_full_backward_hook(note)
        net(x).sum().backward()
    """)
    assert lab["fired"] == ["Linear"] * 2
    assert placed(report) == [
        ("note", "backward-pre", "net.second", "eager"),
        ("note", "backward", "net.second", "eager"),
    ]
    assert alarms(report) == []


def test_a_hook_that_cannot_be_traced_is_eager(lab, placed):
    lab.run("net = Net()\nnet.first.register_forward_hook(lambda *_: print('ran'))")
    report = lab.jit("""
        def step(x):
            return net(x).sum()
        step(x)
    """)
    assert placed(report) == [("<lambda>", "forward", "net.first", "eager")]
    assert "breaks inside it" in report.hooks[0].note


def test_removing_a_hook_is_noticed_by_guards_and_by_the_report(lab, placed, alarms):
    report = lab.jit("""
        net = Net()
        plain = Net.forward(net, x)
        handle = net.second.register_forward_hook(double)
        net(x)
    """)
    assert not report.hooks[0].removed
    lab.run("handle.remove()\nafter = net(x)", may_fail=False)
    report = jitlab.report()
    assert torch.equal(lab["after"], lab["plain"])
    assert report.hooks[0].removed
    assert len(report.recompiles) == 1
    assert alarms(report) == []


def test_registering_anew_for_each_call_lists_one_hook(lab, placed):
    report = lab.jit("""
        net = Net()
        for _ in range(3):
            with net.register_forward_hook(note):
                net(x)
    """)
    assert [owner for _, _, owner, _ in placed(report)] == ["net"]


def test_a_lazy_modules_own_hook_is_not_listed(lab, placed):
    assert placed(lab.jit("net = nn.Sequential(nn.LazyLinear(2))\nnet(x)")) == []


def test_recording_lists_hooks(lab, placed):
    lab.run(
        """
        net = Net()
        net.first.register_forward_hook(double)
        with jitlab.record() as report:
            torch.compile(net, backend="aot_eager")(x)
        """,
        may_fail=False,
    )
    assert placed(lab["report"]) == [("double", "forward", "net.first", "forward-graph")]


def test_no_module_hook_or_tensor_is_kept_alive():
    def build():
        net, kept = nn.Sequential(nn.Linear(2, 2)), torch.ones(2, requires_grad=True)
        net[0].register_forward_hook(lambda module, args, output: output + kept)
        kept.register_hook(lambda gradient: gradient * kept)
        step = jitlab.jit(lambda model, x: model(x), backend="aot_eager")
        step(net, kept).sum().backward()
        return step, weakref.ref(net), weakref.ref(kept)

    step, net, kept = build()
    gc.collect()
    assert (net(), kept()) == (None, None)
    assert len(jitlab.report(step).hooks) == 2
