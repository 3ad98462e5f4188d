"""What a report holds about each graph."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import jitlab
from jitlab.core.capture.parse.graphs import read_graph
from jitlab.core.targets.target import find


def graph_of(function, *args, **options):
    compiled = jitlab.jit(function, **{"backend": "aot_eager", **options})
    compiled(*args)
    report = jitlab.report(compiled)
    assert report.findings == []
    (graph,) = report.graphs
    for stage in graph.stages.values():
        assert all(node.location for node in stage.nodes)
    return graph


def step(x, w):
    h = x @ w
    h = h.tanh()
    return h.sum()


def offset(location, function=step):
    return location.line - function.__code__.co_firstlineno


def test_stages_have_shapes_and_lines_backward_included():
    graph = graph_of(step, torch.ones(2, 3), torch.ones(3, 4, requires_grad=True))
    assert list(graph.stages) == ["dynamo", "joint", "forward", "backward"]
    assert [node.label for node in graph.stages["dynamo"].nodes[:2]] == ["x", "w"]
    backward = {node.target: node for node in graph.stages["backward"].nodes}
    product, squash = backward["aten.mm.default"], backward["aten.tanh_backward.default"]
    assert (product.shape, product.dtype, offset(product.location)) == ((3, 4), "float32", 1)
    assert (squash.origin, offset(squash.location)) == ("h_1", 2)
    for stage in graph.stages.values():
        lines = stage.code.split("\n")
        calls = [node for node in stage.nodes if node.op.startswith("call")]
        assert all(lines[node.code_line - 1].strip().startswith(node.name) for node in calls)


def test_a_graph_has_its_bytecode_and_times():
    graph = graph_of(step, torch.ones(2, 3), torch.ones(3, 4))
    assert "tanh" in graph.original_bytecode
    assert "__compiled_fn" in graph.bytecode
    assert {"tracing", "AOTAutograd", "guards"} <= set(graph.phases)
    assert sum(graph.phases.values()) == pytest.approx(graph.compile_s)
    assert graph.guard_s > 0


def test_the_environment_has_versions_and_changed_settings():
    compiled = jitlab.jit(step, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=5):
        compiled(torch.ones(2, 3), torch.ones(3, 4))
    environment = jitlab.report(compiled).environment
    assert environment.versions["torch"] == torch.__version__
    assert environment.config["torch._dynamo.config.recompile_limit"] == "5"


def test_a_marked_size_is_a_symbol():
    x = torch.ones(6, 3)
    torch._dynamo.mark_dynamic(x, 0)
    graph = graph_of(step, x, torch.ones(3, 4, requires_grad=True))
    (symbol,) = graph.symbols
    assert (symbol.source, symbol.example) == ("x.shape[0]", 6)
    assert {(saved.shape, saved.nbytes) for saved in graph.saved if not saved.is_input} == {
        ((symbol.name, 4), 6 * 4 * 4)
    }


def test_a_size_from_data_is_a_symbol_with_no_example():
    graph = graph_of(lambda x: x.nonzero() + 1, torch.ones(3), fullgraph=True)
    (symbol,) = graph.symbols
    assert symbol.example is None
    assert graph.stages["dynamo"].nodes[-2].shape == (symbol.name, 1)


def test_the_branches_of_cond_are_subgraphs_with_their_own_lines():
    def choose(x):
        return torch.cond(
            x.sum() > 0,
            lambda x: x.sin(),
            lambda x: x.cos(),
            (x,),
        )

    graph = graph_of(choose, torch.ones(3))
    for stage in graph.stages.values():
        inner = [node for body in stage.subgraphs.values() for node in body.nodes]
        calls = [node for node in inner if node.op.startswith("call")]
        assert [offset(node.location, choose) for node in calls] == [3, 4]


def test_a_checkpoint_is_a_subgraph():
    graph = graph_of(
        lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False),
        torch.ones(3, requires_grad=True),
    )
    (body,) = graph.stages["dynamo"].subgraphs.values()
    assert [node.target for node in body.nodes[1:-1]] == ["sin", "exp"]


def test_numpy_code_is_traced_under_the_users_names():
    graph = graph_of(lambda values: np.sin(values) * 2, np.ones(3))
    assert graph.guards[0].text.startswith("`values` is a float64 tensor of shape [3]")


def test_a_custom_operator_is_one_node():
    @torch.library.custom_op("jitlab_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    graph = graph_of(lambda x: triple(x) + 1, torch.ones(3))
    assert graph.stages["forward"].nodes[1].target == "jitlab_tests.triple.default"


def test_a_tensor_subclass_is_guarded_by_type():
    graph = graph_of(lambda pair: pair * 2, TwoTensor(torch.ones(3), torch.ones(3)))
    assert any("TwoTensor of shape [3]" in guard.text for guard in graph.guards)
    assert [node.target for node in graph.stages["forward"].nodes[2:4]] == ["aten.mul.Tensor"] * 2


def test_a_generator_is_traced_inside_its_consumer():
    def powers(x):
        yield x
        yield x * x

    graph = graph_of(lambda x: sum(powers(x)), torch.ones(3))
    square = next(node for node in graph.stages["dynamo"].nodes if node.target == "mul")
    assert square.location.function == "powers"


class OwnLookup(nn.Module):
    """Dynamo reaches its children through `__dict__`, as in diffusers and PEFT."""

    def __getattr__(self, name):
        return super().__getattr__(name)


@pytest.mark.parametrize("base", [nn.Module, OwnLookup])
def test_nodes_know_their_module(base):
    class Tower(base):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

        def forward(self, x):
            return self.blocks[1](self.blocks[0](x)) + 1

    tower = jitlab.jit(Tower(), backend="aot_eager")
    tower(torch.ones(2))
    nodes = jitlab.report(tower).graphs[0].stages["dynamo"].nodes
    calls = [node.module for node in nodes if node.op == "call_function"]
    assert calls == ["tower.blocks.0", "tower.blocks.1", "tower"]
    guarded = {guard.source for guard in jitlab.report(tower).graphs[0].guards}
    assert "tower.blocks[1].weight" in guarded


LIBRARY = """
import functools, torch
double = torch.nn.Hardtanh()
def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper
def rotate(x):
    return double(x)
"""


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_decorated_forward_has_the_users_names(is_plain, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    for name in "decorating", "rotating":
        (packages / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(packages)
    import decorating
    import rotating

    class Net(nn.Linear):
        @decorating.passing
        def forward(self, x, scale):
            return self.inner(x) * scale * self.factor

    class Inner(nn.Module):
        def forward(self, x):
            return rotating.rotate(x)

    net = Net(2, 2)
    net.inner, net.factor = Inner(), 3
    monkeypatch.setitem(globals(), "net", net)
    compiled = (torch.compile if is_plain else jitlab.jit)(net, backend="eager")
    with jitlab.record() as report:
        compiled(torch.ones(2), scale=2)
    (graph,) = report.graphs
    calls = [node.module for node in graph.stages["dynamo"].nodes if node.op == "call_function"]
    name = "net" if is_plain else "Net"
    assert calls == [f"{name}.inner", name, name]
    groups = {guard.source: guard.group for guard in graph.guards}
    assert (groups["x"], groups["scale"], groups[f"{name}.factor"]) == (*["argument"] * 2, "module")


def test_links_inferred_from_text_keep_repeated_layers_apart():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            h = self.norm(x)
            h = self.up(h)
            h = nn.functional.gelu(h)
            h = self.down(h)
            return x + h

    def blocks(graph):
        nodes = (node for name in ("forward", "backward") for node in graph.stages[name].nodes)
        return [
            (node.name, node.module)
            for node in nodes
            if "mm" in node.target or "norm" in node.target
        ]

    tower = jitlab.jit(nn.Sequential(Block(), Block(), Block()), backend="aot_eager")
    tower(torch.ones(2, 4, requires_grad=True))
    exact = blocks(jitlab.report(tower).graphs[0])
    (compiled,) = find(tower).journal.compiles
    compiled.report = None
    for logged in compiled.graphs.aten:
        logged.links = None
    assert blocks(jitlab.report(tower).graphs[0]) == exact
    assert len({module for _, module in exact}) == 9


def test_a_variable_called_output_keeps_its_node():
    def step(x):
        output = x.sin()
        return output + 1

    step = jitlab.jit(step, backend="eager")
    step(torch.ones(1))
    nodes = jitlab.report(step).graphs[0].stages["dynamo"].nodes
    assert [(node.name, node.target) for node in nodes[1:]] == [
        ("output", "sin"),
        ("add", "add"),
        ("output_1", "output"),
    ]


STATEMENTS = [
    "x = x + y", "x = -x", "x = x.sin()", "x = torch.maximum(x, y)", "x = x.clone(); x += y",
    "x = x.clone(); x[0] = 1", "y = x[:, :1] * y", "x = torch.cat([x, y])[:2]", "x = x ** 2",
    "x = x.T.T", "x, y = torch.stack([x, y]).unbind()", "x = torch.einsum('ij,ij->ij', x, y)",
    "x = torch.where(x > 0, x, y)", "x = torch.nn.functional.gelu(x, approximate='tanh')",
]  # fmt: skip


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=6), st.booleans())
def test_a_printed_graph_reads_back_as_the_live_one(statements, dynamic):
    scope = {"torch": torch}
    exec("def f(x, y):\n" + "".join(f"    {s}\n" for s in statements) + "    return x, y", scope)
    live = []

    def keep(graph, inputs):
        live.append(graph)
        return graph.forward

    jitlab.jit(scope["f"], backend=keep, dynamic=dynamic)(torch.ones(2, 3), torch.ones(2, 3))
    (module,) = live
    text = module.print_readable(print_output=False, include_stride=True, include_device=True)
    read = [(node.name, node.op, set(node.inputs)) for node in read_graph(text).stage.nodes]
    assert read == [
        (node.name, node.op, {source.name for source in node.all_input_nodes})
        for node in module.graph.nodes
    ]
