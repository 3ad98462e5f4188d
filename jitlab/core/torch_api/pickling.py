"""Pickles what a graph or a generated program refers to: operators, and a notebook's functions."""

import importlib
import io
import sys
from typing import Any

import cloudpickle
import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _higher_order_ops

_RULES = ("_abstract_fn", "_backward_fn", "_setup_context_fn")


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def provider(namespace: str, name: str) -> Any:
    """What defines `torch.ops.namespace.name` when it is unpickled, if torch itself does not."""
    definition = OPDEFS.get(f"{namespace}::{name}")
    if definition is None:
        return sys.modules.get(namespace)  # As with torchvision's operators.
    module = definition._init_fn.__module__
    return sys.modules[module] if module.startswith("torch.") else definition


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return getattr, (value.overloadpacket, value._overloadname)
        if isinstance(value, OpOverloadPacket):
            names = value._qualified_op_name.split("::")
            return _operator, (*names, provider(*names))
        if isinstance(value, HigherOrderOperator):
            return _higher_order_operator, (type(value).__module__, value.name())
        if isinstance(value, CustomOpDef):
            return _reduce_definition(value)
        return super().reducer_override(value)


def _reduce_definition(definition: CustomOpDef) -> tuple[Any, ...]:
    # The rules come second, as state: they may call the operator.
    parts = definition._namespace, definition._name, definition._schema, definition._init_fn
    return _define, parts, {rule: getattr(definition, rule) for rule in _RULES}


def _define(namespace: str, name: str, schema: str, function: Any) -> CustomOpDef:
    definition = CustomOpDef(namespace, name, schema, function)
    definition.register_kernel(None)(function)
    return definition


def _operator(namespace: str, name: str, _provider: Any) -> Any:
    return getattr(getattr(torch.ops, namespace), name)


def _higher_order_operator(module: str, name: str) -> Any:
    importlib.import_module(module)
    return _higher_order_ops[name]
