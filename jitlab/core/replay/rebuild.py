"""Builds a portable graph again, with fake inputs as dynamic as the first ones.

It is on the CPU, unless `gpu` leaves each tensor on the device that it had.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from jitlab.core.replay.graph_spec import BodySpec, GraphSpec, Layout, Use
from jitlab.core.replay.sample_inputs import made_up
from jitlab.core.torch_api.fake_tensors import FakeSizes


def module_of(body: BodySpec, path: str = "", gpu: bool = False) -> fx.GraphModule:
    """Each node's stack trace is its site, which torch hands down to all that is made from it."""
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}

    def argument(value: Any) -> Any:
        return nodes[value.name] if isinstance(value, Use) else value if gpu else _on_cpu(value)

    for node in body.nodes:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), argument)
        if (node.op, node.target) == ("call_method", "cuda") and not gpu:
            new = graph.call_method("cpu", args[:1])
        else:
            new = graph.create_node(node.op, node.target, args, kwargs, node.name)
        new.meta["stack_trace"] = f"<site {path}{node.name}>"
        nodes[node.name] = new
    attributes = {
        name: module_of(value, f"{path}{name}.", gpu)
        if isinstance(value, BodySpec)
        else made_up([value], positive=True, gpu=gpu)[0]
        for name, value in body.attributes.items()
    }
    return fx.GraphModule(attributes, graph)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type != "meta":
        return torch.device("cpu")
    return "cpu" if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value) else value


@contextlib.contextmanager
def modes_of(graph: GraphSpec) -> Iterator[None]:
    autocast = torch.autocast("cpu", graph.autocast, enabled=graph.autocast is not None)
    with torch.set_grad_enabled(graph.grad_enabled), autocast:
        yield


@contextlib.contextmanager
def compiling(graph: GraphSpec, gpu: bool = False) -> Iterator[list[Any]]:
    """Stands in for Dynamo around a call of a backend, and yields the example inputs."""
    fakes = FakeSizes(graph.symbols)

    def tensor(number: int, layout: Layout) -> torch.Tensor:
        shape, strides = [*map(fakes.size, layout.shape)], [*map(fakes.size, layout.strides)]
        fake = torch.empty_strided(
            shape, strides, dtype=layout.dtype, device=layout.device if gpu else "cpu"
        )
        if isinstance(layout.values, float):
            fakes.give_value(fake, f"number_{number}", layout.values)
        fake.requires_grad_(layout.requires_grad)
        return fake if layout.is_leaf else fake.clone()

    with fakes.mode:
        inputs = [
            tensor(number, each) if isinstance(each, Layout) else fakes.size(each)
            for number, each in enumerate(graph.inputs)
        ]
    with fakes.tracing(), contextlib.nullcontext() if gpu else modes_of(graph):
        yield inputs
