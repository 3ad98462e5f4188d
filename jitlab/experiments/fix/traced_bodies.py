"""Tells from the graphs whether `torch.cond` and `torch.while_loop` are exact where they stand."""

import re
from collections.abc import Iterator

import torch

from jitlab.core.report import Node, Report, Stage

_DRAWS = re.compile(
    r"(dropout(\dd)?|rand\w*|bernoulli|multinomial|\bnormal|uniform|rrelu|gumbel_softmax"
    r"|poisson|exponential|attention(_forward)?)_?$"
)
"""The ends of the names of torch's functions that may draw random numbers."""
_OPERATORS = ("cond", "while_loop")


def bodies_in(report: Report) -> list[tuple[Node, list[Stage]]]:
    """Each such operator that a compile has traced, with its bodies. An export's are left out,
    as an exported program has no backward and is never traced again."""
    graphs = (each for each in report.graphs if "dynamo" in each.stages and not each.export)
    return [found for graph in graphs for found in _within(graph.stages["dynamo"])]


def _within(stage: Stage) -> Iterator[tuple[Node, list[Stage]]]:
    bodies = {n.name: stage.subgraphs[n.target] for n in stage.nodes if n.target in stage.subgraphs}
    for node in stage.nodes:
        if node.op == "call_function" and node.target.rpartition(".")[2] in _OPERATORS:
            yield node, [bodies[name] for name in node.inputs if name in bodies]
    for body in stage.subgraphs.values():
        yield from _within(body)


def difference(report: Report) -> str:
    """How a later call can tell one of them from the Python that it was."""
    for node, bodies in bodies_in(report):
        if not node.target.endswith("cond"):
            return "`torch.while_loop` runs its body again in backward, and takes no hooks."
        sources = [_differentiable_sources(each) for each in bodies]
        if sources[0] != sources[1]:
            return (
                "A value that only one side uses gets a gradient of zeros from the other, and not "
                "None. An optimizer then decays it, and the zeros can become NaN."
            )
        if any(_DRAWS.search(each.target) for body in bodies for each in body.all_nodes()):
            return "`torch.cond` runs its side again in backward, and draws other random numbers."
        called = {n.module for each in bodies for n in each.all_nodes()} - {"", node.module}
        if called:
            return f"`torch.cond` raises once `{min(called)}` has a hook that stores anything."
        nodes = (each for body in bodies for each in body.nodes if each.op.startswith("call"))
        if not all(_is_pointwise(each) for each in nodes if each.shape):
            return "`torch.cond` raises for an input that its sides give different strides."
    return ""


def _is_pointwise(node: Node) -> bool:
    """Whether its result is laid out as its operands are. A nested operator is judged apart."""
    name = node.target.rpartition(".")[2].replace("truediv", "div")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_nested = name == "getitem" and node.inputs[0].startswith(_OPERATORS)
    return is_nested or any(torch.Tag.pointwise in each.tags for each in overloads)


def _differentiable_sources(body: Stage) -> list[set[int]]:
    """For each result, the operands from which floats lead to it."""
    sources: dict[str, set[int]] = {}
    for number, node in enumerate(body.nodes):
        found = set[int]().union(*(sources[name] for name in node.inputs))
        is_float = node.dtype is None or "float" in node.dtype or "complex" in node.dtype
        if not is_float or node.target.endswith(("detach", "_like", "_get_data_attr")):
            found = set()
        elif node.op == "placeholder" and node.shape is not None:
            found = {number}
        sources[node.name] = found
    return [sources[name] for name in body.nodes[-1].inputs]
