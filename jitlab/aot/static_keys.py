"""Python values as cache keys: equal only where the traced code cannot tell them apart."""

import enum
import functools
import hashlib
import inspect
import reprlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from jitlab.aot.outer_reads import outer_reads
from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.children import Named, children
from jitlab.core.trials.state.code_names import is_users, names_in

_NUMBERS = (type(None), bool, int, float, complex, np.generic, torch.dtype, torch.device)
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_READ_ELEMENTS = {"tolist", "numpy"}
"""These methods give a trace the elements of a real tensor. Any other use of it is by reference."""


@dataclass(frozen=True)
class StaticKey:
    """An object as it was at the time of one call."""

    frozen: object
    text: str = field(default="", compare=False)
    """It is empty for a value that a report does not show."""

    @classmethod
    def of(cls, value: object) -> "StaticKey":
        return cls(tuple(keys_within([("", value)])), reprlib.repr(value))

    def __str__(self) -> str:
        return self.text


class _Same:
    """A key that is equal only for one object. If it can, it lets that object be freed."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._value: Callable[[], object]
        try:
            self._value = weakref.ref(value)
        except TypeError:
            self._value = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value() is self._value() is not None

    def __hash__(self) -> int:
        return self._id


def keys_within(
    roots: Iterable[Named], inputs: Collection[int] = ()
) -> Iterator[tuple[str, StaticKey]]:
    """A key for each value that code could read through `roots`, under the user's name for it.

    `inputs` has the ids of the modules whose parameters and buffers are inputs of the graph.
    """
    waiting, seen = deque(roots), dict[int, Named]()
    tensors: list[Named] = []
    words: set[str] = set()
    while waiting:
        name, value = waiting.popleft()
        if id(value) in seen:
            yield name, StaticKey(("repeats", seen[id(value)][0]))
        elif (plain := _plain_key(value)) is not None:
            yield name, plain
        elif isinstance(value, torch.Tensor):
            tensors.append((name, value))
        else:
            if type(value) is not tuple:  # Equal tuples may or may not be one object.
                seen[id(value)] = name, value
            if type(value) is types.FunctionType and is_users(value):
                words |= names_in(value.__code__).words
            yield name, StaticKey(_outline(value))
            waiting.extend(_parts(name, value, inputs))
    for name, tensor in tensors:
        version = tensor_internals.version(tensor) if words & _READ_ELEMENTS else None
        shape = None if tensor.is_nested else tensor.shape
        yield name, StaticKey((_Same(tensor), shape, tensor.dtype, tensor.requires_grad, version))


def _plain_key(value: Any) -> StaticKey | None:
    # `==` alone would confuse 1, 1.0 and True, or 0.0 and -0.0.
    if isinstance(value, _NUMBERS) and not isinstance(value, enum.Enum):
        return StaticKey((type(value), repr(value)), repr(value))
    if isinstance(value, str | bytes):  # The trace may never read it, and it may be a secret.
        return StaticKey((type(value), value))
    if type(value) in (list, tuple) and all(type(each) in (bool, int, float) for each in value):
        return StaticKey(repr(value), reprlib.repr(value))
    if (isinstance(value, np.ndarray) and value.dtype != object) or type(value) is bytearray:
        array = np.asarray(value)
        return StaticKey((array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()))
    return None


def _outline(value: Any) -> object:
    """What there is to `value` apart from its parts."""
    kind = type(value)
    if kind is types.FunctionType and is_users(value):
        return value.__code__
    if kind in _WRAPPED:
        return kind, getattr(value, "__name__", "")
    if isinstance(value, object_members.MAPPINGS + object_members.SEQUENCES):
        return kind
    if object_members.has_equality(value) and not isinstance(value, type):
        if object_members.is_record(value):
            return kind
        if isinstance(value, Hashable):
            return kind, value
    return _Same(value)


def _parts(name: str, value: Any, inputs: Collection[int]) -> Iterator[Named]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _of_function(name, value)
    elif kind in _WRAPPED:
        for part in _WRAPPED[kind]:
            yield "self" if part == "__self__" and not name else name, getattr(value, part)
    elif isinstance(value, type):
        for owner in (each for each in value.__mro__ if is_users(each)):
            for key, member in vars(owner).items():
                if not key.startswith(("__", "_abc_")) or inspect.isfunction(member):
                    yield f"{owner.__name__}.{key}", member
    elif isinstance(value, torch.nn.Module):
        yield from _of_module(name, value, id(value) in inputs)
    else:
        yield from children(name, value)
        if isinstance(value, object_members.MAPPINGS):
            keys = (key for key in value if not object_members.is_literal(key))
            yield from ((f"a key of {name}", key) for key in keys)
        if inner := getattr(kind, "cache_info", None) and value.__wrapped__:
            yield name, inner
    if not isinstance(value, type) and is_users(kind):
        yield f"type({name})", kind


def _of_function(name: str, function: types.FunctionType) -> Iterator[Named]:
    if not is_users(function):  # A library's decorator may hold a function of the user's.
        held = (c.cell_contents for c in function.__closure__ or () if c != types.CellType())
        yield from ((name, each) for each in held if callable(each) and not isinstance(each, type))
        return
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    found = names_in(code)
    imported = [(each, sys.modules[each]) for each, _ in found.imports if each in sys.modules]
    for path, value in (*outer_reads(function), *imported):
        yield path, value
        if isinstance(value, types.ModuleType) and is_users(value):
            members = sorted(found.words & vars(value).keys())
            yield from ((f"{path}.{each}", vars(value)[each]) for each in members)


def _of_module(name: str, module: torch.nn.Module, is_input: bool) -> Iterator[Named]:
    own = [*module.parameters(False), *module.buffers(False)] if is_input else []
    for path, part in children(name, module):
        is_unused = path.rpartition(".")[2] in _MODULE_INTERNALS and not part
        if not (is_unused or any(part is each for each in own)):
            yield path, part
