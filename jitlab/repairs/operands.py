"""Takes Python arguments apart into what an operator can be given, and puts them together again.

The taking apart is traced by Dynamo, and so is written in the plainest Python.
"""

import ctypes
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

CONSTANTS = (type(None), bool, float, str, torch.dtype, torch.device)
Outline = tuple[Any, ...]
"""A kind, and then what is constant of a value of that kind."""

_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def can_pass(value: Any) -> bool:
    """Whether `value` would be the same when it is put together again."""
    if isinstance(value, (tuple, list, dict)):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (tuple, list, dict, torch.Size) and all([*map(can_pass, parts)])
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter)
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, (*CONSTANTS, torch.nn.Module)) or hasattr(type(value), "__weakref__")


def taken_apart(value: Any, tensors: list[torch.Tensor], sizes: list[int]) -> Outline:
    """The outline of `value`. Its tensors and its ints, which may be symbols, join the lists."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor", value.requires_grad, isinstance(value, torch.nn.Parameter)
    if isinstance(value, CONSTANTS):
        return "constant", value
    if isinstance(value, int):
        sizes.append(value)
        return ("int",)
    if isinstance(value, dict):
        return "dict", *[taken_apart(each, tensors, sizes) for each in value.items()]
    if isinstance(value, (tuple, list)):
        kind = "Size" if isinstance(value, torch.Size) else type(value).__name__
        return kind, *[taken_apart(each, tensors, sizes) for each in value]
    held = []
    if isinstance(value, torch.nn.Module):
        held = [(name, taken_apart(p, tensors, sizes)) for name, p in value.named_parameters()]
    return "object", _key_of(id(value)), *held


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(address: int) -> str:
    """torch 2.11 hands such a function only constants, so the object comes as its `id`.

    The frame that is being traced keeps the object alive.
    """
    key = next((key for key, each in _objects.items() if id(each) == address), None)
    if key is None:
        value = ctypes.cast(address, ctypes.py_object).value
        _objects[key := f"{type(value).__name__} {next(_numbers)}"] = value
    return key


class Assembler:
    """Makes the values again, of tensors that the graph does not own and has no history for."""

    def __init__(self, tensors: list[torch.Tensor], sizes: list[int]) -> None:
        self._given: Iterator[torch.Tensor] = iter(tensors)
        self._sizes = iter(sizes)
        self.leaves: list[torch.Tensor] = []
        """The gradient of each tensor arrives at one of these."""
        self.tensors: list[torch.Tensor] = []
        self.modules = torch.nn.ModuleList()
        self.parameters: dict[str, torch.Tensor] = {}
        """What stands in for each parameter of `modules`."""

    def value(self, outline: Outline) -> Any:
        match outline:
            case "tensor", requires_grad, is_parameter:
                leaf = next(self._given).detach().requires_grad_(requires_grad)
                self.leaves.append(leaf)
                # The graph may reuse its buffer while autograd still needs the values.
                self.tensors.append(leaf if is_parameter else leaf.clone())
                return self.tensors[-1]
            case "constant", value:
                return value
            case ("int",):
                return next(self._sizes)
            case "object", key, *held:
                self.parameters |= {f"{len(self.modules)}.{n}": self.value(p) for n, p in held}
                self.modules.extend([_objects[key]] if held else [])
                return _objects[key]
        kinds: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple, "Size": torch.Size}
        return kinds[outline[0]]([self.value(each) for each in outline[1:]])


def described(args: tuple[Any, ...]) -> str:
    """All of the arguments, but for sizes and numbers, on which a result's form may depend."""
    found: list[Any] = []
    _gather(args, found)
    tensors = [each for each in found if isinstance(each, torch.Tensor)]
    is_autocast = any(torch.is_autocast_enabled(each.device.type) for each in tensors)
    floats = [each.dtype for each in tensors if each.is_floating_point()]
    has_modules = any(isinstance(each, torch.nn.Module) for each in found)
    any_float = all(each == floats[0] for each in floats) and not (is_autocast or has_modules)
    return ", ".join([_word(each, any_float) for each in found] + ["autocast"] * is_autocast)


def has_rnn(value: Any) -> bool:
    found: list[Any] = []
    _gather(value, found)
    modules = [each for each in found if isinstance(each, torch.nn.Module)]
    return any(isinstance(part, torch.nn.RNNBase) for each in modules for part in each.modules())


def is_trained(value: Any) -> bool:
    """Whether it has a tensor or a parameter that requires grad."""
    found: list[Any] = []
    _gather(value, found)
    for module in [each for each in found if isinstance(each, torch.nn.Module)]:
        found += [*module.parameters()]
    return any(each.requires_grad for each in found if isinstance(each, torch.Tensor))


def _gather(value: Any, found: list[Any]) -> None:
    if isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            _gather(each, found)
    else:
        found.append(value)


def _word(value: Any, any_float: bool) -> str:
    if isinstance(value, torch.Tensor):
        dtype = "float" if any_float and value.is_floating_point() else str(value.dtype)[6:]
        device = "" if value.device.type == "cpu" else f" on {value.device.type}"
        return f"{value.dim()}-d {dtype}{device}"
    if isinstance(value, torch.nn.Module):
        return f"{type(value).__name__} of {sum([each.numel() for each in value.parameters()])}"
    if value is None or isinstance(value, (str, torch.dtype)):
        return str(value)
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "value"
