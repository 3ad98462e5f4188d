"""Writes a node of Dynamo's graph as the Python that a person would have written."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from jitlab.core.source.edits import indented
from jitlab.core.torch_api import extensions
from jitlab.experiments.reduce.carry import Carrier
from jitlab.experiments.reduce.definitions import Definition, Unwritable, unused

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">=",
}  # fmt: skip
_IN_PLACE = {f"i{name.strip('_')}": f"{sign}=" for name, sign in _INFIX.items()}
_PREFIX = {"neg": "-", "pos": "+", "invert": "~", "not_": "not "}


class NodeWriter:
    """`name` gives the code for the value of another node."""

    def __init__(self, carrier: Carrier, module: fx.GraphModule, name: Callable[[fx.Node], str]):
        self._carrier, self._module, self._name = carrier, module, name

    def code(self, node: fx.Node) -> str:
        """An expression, or an assignment if `is_statement(node)`."""
        target, args = node.target, node.args
        if node.op == "call_method":
            return f"{self._value(args[0])}.{target}({self._arguments(args[1:], node.kwargs)})"
        if node.op != "call_function":
            raise Unwritable(f"The graph calls the module `{target}`, which was not traced into.")
        name = _operator_name(node)
        operands = [self._value(each) for each in args] if name else []
        wrapped = [
            f"({each})" if each.startswith("-") and name == "pow" else each for each in operands
        ]
        if name in _INFIX:
            return f"{wrapped[0]} {_INFIX[name]} {operands[1]}"
        if name in _IN_PLACE:
            is_tensor = isinstance(example_of(args[0]), torch.Tensor)
            sign = _IN_PLACE[name] if is_tensor else _IN_PLACE[name][:-1]
            return f"{operands[0]} {sign} {operands[1]}"
        if name in _PREFIX:
            return _PREFIX[name] + operands[0]
        if name == "getitem":
            return f"{operands[0]}[{self._index(args[1])}]"
        if name == "setitem":
            return f"{operands[0]}[{self._index(args[1])}] = {operands[2]}"
        if target is getattr:
            return f"{self._value(args[0])}.{args[1]}"
        kwargs = dict(node.kwargs)
        if operation_of(node) == "tag_activation_checkpoint":
            callee = self._carrier.bind("checkpoint", checkpoint)
            return f"{callee}({self._arguments(args, {'use_reentrant': False})})"
        return f"{self._carrier.spell(target)}({self._arguments(args, kwargs)})"

    def _arguments(self, args: Any, kwargs: Any) -> str:
        keywords = (f"{key}={self._value(each)}" for key, each in kwargs.items())
        return ", ".join([*map(self._value, args), *keywords])

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            held = operator.attrgetter(str(value.target)) if value.op == "get_attr" else None
            if held and isinstance(body := held(self._module), fx.GraphModule):
                return self._function(value.name, body)
            return self._name(value)
        found: list[fx.Node] = []
        fx.map_arg(value, found.append)
        if not found:
            return self._carrier.spell(value)
        if isinstance(value, slice):
            return f"slice({self._arguments((value.start, value.stop, value.step), {})})"
        if isinstance(value, dict):
            return f"dict({self._arguments((), value)})"
        items = self._arguments(value, {})
        return f"[{items}]" if isinstance(value, list) else f"({items}{'' if value[1:] else ','})"

    def _index(self, index: Any) -> str:
        if isinstance(index, slice):
            parts = (index.start, index.stop, index.step)
            return ":".join("" if p is None else self._value(p) for p in parts).removesuffix(":")
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        return self._value(index)

    def _function(self, name: str, body: fx.GraphModule) -> str:
        """Define a function for the body of a higher-order operator, and return its name."""
        aliases: dict[fx.Node, str] = {}
        inner = NodeWriter(self._carrier, body, lambda node: aliases.get(node, node.name))
        lines = []
        for node in body.graph.nodes:
            if node.op == "output":
                lines.append(f"return {inner._value(node.args[0])}")
            elif node.op.startswith("call") and is_statement(node):
                lines.append(inner.code(node))
                aliases[node] = inner._value(node.args[0])
            elif node.op.startswith("call"):
                lines.append(f"{node.name} = {inner.code(node)}")
        inputs = ", ".join(node.name for node in body.graph.find_nodes(op="placeholder"))
        name = unused(name, self._carrier.definitions)
        text = "\n".join([f"def {name}({inputs}):", *map(indented, lines)])
        self._carrier.definitions[name] = Definition(tuple(ast.parse(text).body))
        return name


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _operator_name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", "")
    return name if getattr(operator, name, None) is node.target else ""


def is_statement(node: fx.Node) -> bool:
    """Whether the node is written as an assignment to its first operand."""
    name = _operator_name(node)
    is_on_tensor = name in _IN_PLACE and isinstance(example_of(node.args[0]), torch.Tensor)
    return name == "setitem" or is_on_tensor


def operation_of(node: fx.Node) -> str:
    """The name of the node's operation. It is empty if that does no work on a tensor."""
    operands = [example_of(each) for each in node.all_input_nodes]
    value = example_of(node)
    if _operator_name(node) == "getitem" and isinstance(example_of(node.args[0]), tuple | list):
        return ""
    is_size = isinstance(value, torch.Size | torch.SymInt | torch.SymFloat | torch.SymBool)
    if is_size and (
        node.target in ("size", "stride", "numel") or not any(map(torch.is_tensor, operands))
    ):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name = extensions.operator_name(node.target).replace("::", ".")
    return name or str(getattr(node.target, "__name__", node.target))
