import torch
from torch._dynamo import compiled_autograd

import jitlab

CELL = """
calls = []
def _count(gradient):
    calls.append(1)
    return gradient * 2
def _decay(parameter):
    parameter.grad.mul_(0.5)
def _flip(module, inputs, outputs):
    return tuple(-each for each in inputs)
net = Net()
net.first.weight.register_post_accumulate_grad_hook(_decay)
net.second.register_full_backward_hook(_flip)
def step(x):
    hidden = net(x)
    hidden.register_hook(_count)
    return hidden.sin()
loss = step(x).sum()
loss.register_hook(lambda gradient: gradient + 1)
loss.backward()
"""


def backward_graphs(report):
    return [graph for graph in report.graphs if graph.kind == "compiled-autograd"]


def test_one_graph_holds_the_whole_backward_and_its_hooks(lab, placed):
    lab.run(f"torch.manual_seed(0)\n{CELL}\nexpected = net.first.weight.grad", may_fail=False)
    lab.run("torch.manual_seed(0)")
    report = lab.jit(CELL, "--compiled-autograd")
    torch.testing.assert_close(lab["net"].first.weight.grad, lab["expected"])
    assert (lab["calls"], report.breaks) == ([1], [])

    [graph] = backward_graphs(report)
    assert sorted(placed(report)) == [
        ("<lambda>", "tensor", "loss", "backward-graph"),
        ("_count", "tensor", "hidden", "backward-graph"),
        ("_decay", "post-accumulate", "net.first.weight", "backward-graph"),
        ("_flip", "backward", "net.second", "backward-graph"),
    ]
    targets = {node.name: node.target for node in graph.stages["dynamo"].nodes}
    became = {hook.name: {targets[name] for name in hook.nodes} for hook in report.hooks}
    assert {hook.graph for hook in report.hooks} == {graph.id}
    assert became["_count"] == {"mul"}
    assert became["_flip"] == {"neg"}
    assert became["<lambda>"] == {"add"}
    assert "mul_" in became["_decay"]
    assert [f for f in report.findings if f.severity != "info"] == []


def test_a_rerun_captures_it_again_and_later_cells_are_left_alone(lab):
    cell = "net = Net()\nnet(x).sum().backward()"
    for _ in range(2):
        assert len(backward_graphs(lab.jit(cell, "--compiled-autograd"))) == 1
    assert not compiled_autograd.compiled_autograd_enabled
    lab.run("net(x).sum().backward()", may_fail=False)
    assert len(backward_graphs(jitlab.report())) == 1


def test_a_target_with_deferred_hooks_still_trains_after_the_cell(lab):
    lab.jit(CELL, "--compiled-autograd")
    lab.run("step(x).sum().backward()", may_fail=False)
    assert lab["calls"] == [1, 1]


def test_it_traces_a_custom_backward_that_dynamo_could_not(shell):
    report = shell.jit(
        """
        steps = []
        class Counted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2
            @staticmethod
            def backward(ctx, gradient):
                steps.append(1)
                return gradient * 2
        def step(x):
            return Counted.apply(x).sum()
        step(torch.ones(2, requires_grad=True)).backward()
        """,
        "--compiled-autograd",
    )
    assert [(each.name, each.backward_traced) for each in report.functions] == [("Counted", True)]
    assert shell["steps"] == [1]
