"""The graph that Dynamo had when a compile failed, and the real values of its inputs."""

import traceback
from typing import Any, NamedTuple

import torch
from torch import fx

from jitlab.core.torch_api import fake_tensors, traced_frames


class FailedTrace(NamedTuple):
    module: fx.GraphModule
    inputs: list[Any]
    is_whole: bool
    """The backend failed on it. Otherwise it ends at an operation that could not be traced."""


def failed_trace(error: BaseException) -> FailedTrace | None:
    """It must be asked while the error is logged, since torch then takes its frames away."""
    walks = (traceback.walk_tb(each.__traceback__) for each in traced_frames.chain_of(error))
    for frame in (frame for walk in walks for frame, _ in walk):
        name, variables = frame.f_code.co_name, frame.f_locals
        if name == "_call_user_compiler":
            return _with_inputs(variables["gm"], is_whole=True)
        if name == "get_fake_value":
            node, output = variables["node"], variables["tx"].output
            # The body of a higher-order operator has no real inputs, and constants are gone by now.
            has_constants = any(each.op in ("get_attr", "call_module") for each in node.graph.nodes)
            if node.graph is output.root_tracer.graph and not has_constants:
                return _with_inputs(_up_to(node), is_whole=False)
    return None


def _up_to(last: fx.Node) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in last.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output((copies[last],))
    return fx.GraphModule({}, graph)


def _with_inputs(module: fx.GraphModule, is_whole: bool) -> FailedTrace | None:
    nodes = module.graph.find_nodes(op="placeholder")
    inputs = [_real(node.meta.get("example_value")) for node in nodes]
    return None if any(each is None for each in inputs) else FailedTrace(module, inputs, is_whole)


def _real(fake: Any) -> Any:
    """The value that `fake` was made from, if that is known."""
    if isinstance(fake, torch.SymInt):
        return fake.node.hint
    if not fake_tensors.is_fake(fake):
        return None
    if isinstance(number := fake.item_memo, torch.SymInt | torch.SymFloat):
        with fake_tensors.real_tensors():
            return torch.tensor(number.node.hint, dtype=fake.dtype)
    converter = fake.fake_mode.fake_tensor_converter.meta_converter
    described = converter.describer.lookup_tensor.items()
    return next((real for real, key in described if converter.tensor_memo.get(key) is fake), None)
