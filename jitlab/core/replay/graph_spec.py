"""A Dynamo graph as plain data, from which another process can build it again.

Taking one copies references to each node's target and constant arguments. Of a tensor it keeps the
layout alone.
"""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from jitlab.core.torch_api import fake_tensors
from jitlab.core.torch_api.fake_tensors import SymbolSpec

Size = Any
"""An integer, or a sympy expression."""

_INLINED_ELEMENTS = 8
"""Inductor writes the values of a constant this small into the kernel."""


class Layout(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: str
    requires_grad: bool = False
    is_leaf: bool = True
    values: Any = None
    """The values of a small constant, or of a Python number that Dynamo passes as a tensor."""


@dataclass(frozen=True)
class Use:
    """An argument that is another node."""

    name: str


class NodeSpec(NamedTuple):
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any


@dataclass
class BodySpec:
    nodes: list[NodeSpec]
    attributes: dict[str, "BodySpec | Layout"]


@dataclass
class GraphSpec:
    body: BodySpec = field(default_factory=lambda: BodySpec([], {}))
    inputs: list[Layout | Size] = field(default_factory=list)
    symbols: dict[sympy.Symbol, SymbolSpec] = field(default_factory=dict)
    grad_enabled: bool = True
    autocast: torch.dtype | None = None
    obstacle: str = ""
    """Why the graph cannot leave this process, if it cannot."""

    def example_inputs(self) -> list[Layout | int]:
        """The inputs at the sizes that the graph was compiled for."""
        examples = {symbol: known.example for symbol, known in self.symbols.items()}
        return [_at(each, examples) for each in self.inputs]


class _Obstacle(Exception):
    pass


def take(module: fx.GraphModule) -> GraphSpec:
    """The spec of a graph that Dynamo is tracing, which knows the modes that it began in."""
    grad_enabled, autocast = fake_tensors.modes_at_entry()
    return replace(without_modes(module), grad_enabled=grad_enabled, autocast=autocast)


def without_modes(module: fx.GraphModule) -> GraphSpec:
    """The spec of a graph of Dynamo's that is to run in the modes of its caller."""
    graph = GraphSpec()
    try:
        graph.inputs = _describe(_inputs(module, "example_value"), graph.symbols)
        graph.body = _body(module)
    except _Obstacle as obstacle:
        graph.obstacle = str(obstacle)
    return graph


def example_inputs(module: fx.GraphModule) -> list[Layout | int] | None:
    """The inputs of an ATen graph. None if one is neither a plain tensor nor an integer."""
    graph = GraphSpec()
    try:
        graph.inputs = _describe(_inputs(module, "val"), graph.symbols)
    except _Obstacle:
        return None
    return graph.example_inputs()


def _inputs(module: fx.GraphModule, key: str) -> Iterable[Any]:
    return (node.meta.get(key) for node in module.graph.find_nodes(op="placeholder"))


def _describe(
    values: Iterable[Any], symbols: dict[sympy.Symbol, SymbolSpec]
) -> list[Layout | Size]:
    def size(value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        expression, found = fake_tensors.symbols_of(value)
        if found is None:
            raise _Obstacle("one of its sizes is ragged, or comes from a float")
        symbols.update(found)
        return expression if expression.free_symbols else int(expression)

    def describe(value: Any) -> Layout | Size:
        if isinstance(value, int | torch.SymInt):
            return size(value)
        is_fake = fake_tensors.is_fake(value)
        if not is_fake or value.layout != torch.strided:
            kind = value.layout if is_fake else type(value).__name__
            raise _Obstacle(f"one of its inputs is a `{kind}`, not a plain tensor")
        number = value.item_memo
        return Layout(
            tuple(map(size, value.shape)),
            tuple(map(size, value.stride())),
            value.dtype,
            str(value.device),
            value.requires_grad,
            value.is_leaf,
            number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else None,
        )

    return [describe(value) for value in values]


def _body(module: fx.GraphModule) -> BodySpec:
    def use(node: fx.Node) -> Any:
        return Use(node.name)

    body = BodySpec([], {})
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), use)
        body.nodes.append(NodeSpec(node.name, node.op, node.target, args, kwargs))
        if node.op in ("get_attr", "call_module"):
            body.attributes[node.target] = _attribute(operator.attrgetter(node.target)(module))
    return body


def _attribute(value: Any) -> BodySpec | Layout:
    if isinstance(value, fx.GraphModule):
        return _body(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise _Obstacle(f"it holds a `{type(value).__name__}`")
    with fake_tensors.real_tensors():
        values = (
            value.tolist() if value.numel() <= _INLINED_ELEMENTS and not value.is_meta else None
        )
    return Layout(tuple(value.shape), value.stride(), value.dtype, str(value.device), values=values)


def _at(described: Layout | Size, examples: Mapping[sympy.Symbol, int]) -> Any:
    if isinstance(described, Layout):
        return described._replace(
            shape=tuple(_at(size, examples) for size in described.shape),
            strides=tuple(_at(size, examples) for size in described.strides),
        )
    return int(sympy.sympify(described).xreplace(examples))
