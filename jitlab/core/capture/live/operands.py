"""The values behind the names in an expression. None of the user's code is run to get them."""

import ast
import builtins
import inspect
import sys
import types
from typing import Any

import numpy as np
import torch

from jitlab.core.capture.live.frame_names import show
from jitlab.core.report import Operand
from jitlab.core.torch_api.hook_tables import untouched
from jitlab.core.torch_api.traced_frames import (
    Opaque,
    TracedFrame,
    is_data_dependent,
    size_text,
)

MISSING = Opaque("missing")
CONSTANTS = (bool, int, float, str, type(None), torch.dtype)


def value_of(node: ast.AST, frame: TracedFrame) -> Any:
    """The value of a constant or a reference, or else `MISSING`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            scopes = (frame.variables, frame.namespace, vars(builtins))
            return next((scope[name] for scope in scopes if name in scope), MISSING)
        case ast.Attribute(owner, name):
            # Within a class, Python puts the class's name before a private one.
            if name.startswith("__") and not name.endswith("__"):
                mangled = (each for each in frame.code.co_names if each.endswith(name))
                name = next(mangled, name)
            return attribute(value_of(owner, frame), name)
        case ast.Subscript(container, ast.Constant(key)):
            return _item(value_of(container, frame), key)
    return MISSING


def attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, Opaque):
        return MISSING
    if issubclass(type(owner), torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner).get(table, ()):
                return vars(owner)[table][name]
    found = inspect.getattr_static(owner, name, MISSING)
    if isinstance(found, property):
        # Such a property mostly hands out a private attribute.
        stored = (vars(owner).get(key, MISSING) for key in (f"_{name}", f"{name}_internal"))
        return (
            next((each for each in stored if each is not MISSING), MISSING)
            if hasattr(owner, "__dict__")
            else MISSING
        )
    return MISSING if inspect.isdatadescriptor(found) else getattr(found, "__func__", found)


def _item(container: Any, key: Any) -> Any:
    if issubclass(type(container), torch.nn.Module):
        return attribute(container, str(key))
    if type(container) in (list, tuple) and type(key) is int and key < len(container):
        return container[key]
    return container.get(key, MISSING) if type(container) is dict else MISSING


def operand(name: str, value: Any) -> Operand:
    found = _operand(name, value)
    if not isinstance(value, Opaque):
        bases = (each for each in type(value).__mro__ if _is_standard(each))
        found.base = full_name(next(bases))
    return found


def _is_standard(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _operand(name: str, value: Any) -> Operand:
    kind = type(value)
    if isinstance(value, Opaque):
        return Operand(name, "numpy-scalar" if "NumPy" in value.type else "object", value.type)
    if issubclass(kind, torch.Tensor):
        return _tensor(name, value)
    if issubclass(kind, np.generic):
        return Operand(name, "numpy-scalar", kind.__name__, str(value), dtype=kind.__name__)
    if issubclass(kind, np.ndarray):
        return Operand(name, "numpy-array", kind.__name__, dtype=str(value.dtype))
    if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
        plain = kind.__name__.removeprefix("Sym").lower()
        return Operand(name, "data-dependent" if is_data_dependent(value) else "symbolic", plain)
    if issubclass(kind, CONSTANTS):
        return Operand(name, "constant", kind.__name__, show(value))
    if issubclass(kind, torch.nn.Module):
        return _module(name, value)
    if issubclass(kind, list | tuple | dict | set):
        is_plain = kind in (list, tuple, torch.Size) and all(
            type(each) is int for each in value[:9]
        )
        return Operand(name, "container", kind.__name__, str([*value[:9]]) if is_plain else "")
    return Operand(name, "function" if inspect.isroutine(value) else "object", kind.__name__)


def _tensor(name: str, tensor: torch.Tensor) -> Operand:
    found = Operand(name, "tensor", type(tensor).__name__.replace("FakeTensor", "Tensor"))
    with untouched():
        found.dtype, found.device = str(tensor.dtype).removeprefix("torch."), tensor.device.type
        found.requires_grad = tensor.requires_grad
        if tensor.is_nested:
            found.kind = "nested"
            return found
        if torch.nn.parameter.is_lazy(tensor):
            return found
        found.shape = tuple(map(size_text, tensor.shape))
        if tensor.layout != torch.strided:
            found.kind = "sparse"
        elif isinstance(tensor, torch.nn.Parameter):
            found.kind = "parameter"
    return found


def range_of_indices(tensor: torch.Tensor) -> str:
    """It is empty unless the tensor is of ints, and its elements can be read with no risk."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    if not (is_plain and tensor.dtype in (torch.int32, torch.int64) and tensor.numel()):
        return ""
    with untouched():
        return f"from {tensor.min().item()} to {tensor.max().item()}"


def is_whole_module(value: object) -> bool:
    """A module that the traced code is building has no tables of its own yet."""
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


def _module(name: str, module: torch.nn.Module) -> Operand:
    found = Operand(name, "module", type(module).__name__)
    if not is_whole_module(module):
        return found
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        found.kind = "lazy-module"
    elif (weight := next(module.parameters(), None)) is not None:
        found.device = weight.device.type
        found.requires_grad = weight.requires_grad and torch.is_grad_enabled()
    return found


def full_name(function: Any) -> str:
    """Such as "time.time" or "torch.nn.functional.one_hot". An object goes by its class."""
    if isinstance(function, Opaque):
        return ""
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        is_ufunc = isinstance(function, np.ufunc)
        return f"numpy.{function.__name__}" if is_ufunc else _object_name(function)
    owner = getattr(function, "__objclass__", function)
    if isinstance(function, types.BuiltinMethodType) and function.__module__ is None:
        bound = function.__self__
        owner = next(
            filter(_is_standard, (bound if inspect.isclass(bound) else type(bound)).__mro__)
        )
    module = getattr(owner, "__module__", None) or ""
    if isinstance(function, types.BuiltinFunctionType) and module.startswith("torch"):
        return f"torch.{function.__name__}"
    return f"{module}.{function.__qualname__}".removeprefix("builtins.").lstrip(".")


def _object_name(value: Any) -> str:
    if type(value).__module__.startswith(("torch._ops", "torch._library")):
        return str(vars(value).get("_qualname") or value).replace("::", ".")
    named = getattr(value, "__dict__", {})
    if "__wrapped__" in named:
        return full_name(named["__wrapped__"])
    return f"{type(value).__module__}.{type(value).__qualname__}"
