"""Pieces of the user's state. Each remembers how it was found, and can be put back in place."""

import abc
import array
import collections
import functools
import itertools
import operator
import pickle
import types
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSet, Sequence
from typing import Any

import numpy as np
import torch

from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members

MISSING: Any = object()


Members = list[tuple[Any, Any]]


class Restorable(abc.ABC):
    name: str
    owner: Any = None
    """The object whose state this is."""
    key: str = ""
    """The name of the variable, if this is one."""

    @abc.abstractmethod
    def changed(self) -> bool: ...

    @abc.abstractmethod
    def restore(self) -> None: ...

    @abc.abstractmethod
    def contents(self) -> Iterable[tuple[str, Any]]:
        """What it holds now, by name. A check compares this, so nothing is restored unseen."""


class Holder(Restorable):
    """A piece that refers to other objects, each under a key."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner = name, owner
        self._keys, self._values = self._read()

    @abc.abstractmethod
    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Its keys, if it has any, and its values."""

    @abc.abstractmethod
    def hold(self, members: Members) -> None:
        """Make it refer to just these."""

    def members(self) -> Members:
        """What it referred to when it was found."""
        return list(itertools.zip_longest(self._keys, self._values))

    def members_now(self) -> Members:
        return list(itertools.zip_longest(*self._read()))

    def changed(self) -> bool:
        keys, values = self._read()
        return not (_identical(keys, self._keys) and _identical(values, self._values))

    def restore(self) -> None:
        self.hold(self.members())


class Variable(Holder):
    """A global, a closure's variable, a slot or a setting: a name that can be rebound."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        delete: Callable[[], None] = lambda: None,
        owner: Any = None,
        key: str = "",
    ) -> None:
        self.read, self._write, self._delete, self.key = read, write, delete, key
        super().__init__(name, owner)
        self.value = self._values[0]

    @classmethod
    def item(cls, name: str, namespace: MutableMapping[str, Any], key: str) -> "Variable":
        read = functools.partial(namespace.get, key, MISSING)
        write = functools.partial(operator.setitem, namespace, key)
        return cls(name, read, write, lambda: operator.delitem(namespace, key), namespace, key)

    @classmethod
    def attribute(cls, name: str, owner: Any, key: str) -> "Variable":
        def read() -> Any:
            try:
                return getattr(owner, key)
            except (AttributeError, ValueError):  # An empty slot, an empty closure cell.
                return MISSING

        # A frozen dataclass refuses `setattr`.
        is_special = isinstance(owner, type | torch.Tensor | types.ModuleType)
        write = functools.partial(setattr if is_special else object.__setattr__, owner, key)
        variable = name if isinstance(owner, types.CellType) else key
        return cls(name, read, write, lambda: delattr(owner, key), owner, variable)

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), [self.read()]

    def changed(self) -> bool:
        now = self.read()
        return now is not self.value and not _same_text(now, self.value)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [] if (now := self.read()) is MISSING else [(self.name, now)]

    def hold(self, members: Members) -> None:
        if (value := members[0][1]) is not MISSING:
            self._write(value)
        elif self.read() is not MISSING:
            self._delete()


class Items(Holder):
    """The members of a list, a deque, a set or an array of objects."""

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), list(self.owner.flat if isinstance(self.owner, np.ndarray) else self.owner)

    def hold(self, members: Members) -> None:
        items = [value for _, value in members]
        if isinstance(self.owner, np.ndarray):
            for index, value in zip(np.ndindex(self.owner.shape), items, strict=False):
                self.owner[index] = value
        elif isinstance(self.owner, MutableSet):
            self.owner.clear()
            self.owner |= set(items)
        else:
            self.owner.clear()
            self.owner.extend(items)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return object_members.items(self.name, self._read()[1] if self._is_array else self.owner)

    @property
    def _is_array(self) -> bool:
        return isinstance(self.owner, np.ndarray)


class Entries(Holder):
    """The entries of a dict. With `attributes`, it is an object's `__dict__` or acts as one."""

    def __init__(
        self, name: str, container: MutableMapping[Any, Any], attributes: bool = False
    ) -> None:
        self.attributes = attributes
        super().__init__(name, container)

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return list(self.owner), list(self.owner.values())

    def changed(self) -> bool:
        # Each module has a dozen tables of hooks, and nearly all are empty.
        return bool(self._keys or self.owner) and super().changed()

    def hold(self, members: Members) -> None:
        if not _identical(self.owner, [key for key, _ in members]):
            self.owner.clear()
        for key, value in members:
            self.owner[key] = value

    def contents(self) -> Iterable[tuple[str, Any]]:
        yield from object_members.entries(self.name, self.owner, self.attributes)
        if not self.attributes and type(self.owner) is collections.OrderedDict:
            names = object_members.entries(self.name, self.owner, attributes=False)
            yield (
                f"the order of {self.name}",
                ", ".join(n.removeprefix(self.name) for n, _ in names),
            )


class Attributes(Holder):
    """The attributes of a tensor, a class or a function, but for Python's and the compiler's."""

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        found = own_attributes(self.owner)
        return list(found), list(found.values())

    def hold(self, members: Members) -> None:
        now, wanted = own_attributes(self.owner), dict(members)
        for key in now.keys() - wanted.keys():
            delattr(self.owner, key)
        for key, value in members:
            if now.get(key, MISSING) is not value:
                setattr(self.owner, key, value)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return object_members.entries(self.name, own_attributes(self.owner), attributes=True)


class Class(Restorable):
    """The class of an object, which a parametrization replaces."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner, self._class = name, owner, type(owner)

    def changed(self) -> bool:
        return type(self.owner) is not self._class

    def restore(self) -> None:
        object.__setattr__(self.owner, "__class__", self._class)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [(f"the class of {self.name}", type(self.owner).__name__)]


class TensorHooks(Restorable):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.owner = name, tensor
        self.hooks = self._read()

    def _read(self) -> list[dict[int, Any]]:
        return [dict(getattr(self.owner, table) or {}) for table in tensor_internals.HOOK_TABLES]

    def changed(self) -> bool:
        return self._read() != self.hooks

    def restore(self) -> None:
        for table, hooks in zip(tensor_internals.HOOK_TABLES, self.hooks, strict=True):
            if (current := getattr(self.owner, table)) is not None:
                current.clear()
                current.update(hooks)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [(f"the number of hooks on {self.name}", sum(map(len, self._read())))]


class TensorData(Restorable):
    """A tensor's values, its layout and what autograd knows of it.

    The values go back into the same memory, so views, overlaps and guards on addresses all hold.
    """

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.owner, self.tensor = name, tensor, tensor
        self._version = tensor_internals.version(tensor)
        self._autograd = (tensor.requires_grad, tensor.is_leaf)
        self._alias = tensor.data
        self._memory = bytes_of(self._alias) if is_dense(tensor) else self._alias
        # A GPU's memory is scarce, so the copy is on the host.
        self._copy = self._memory.to("cpu", copy=True) if is_dense(tensor) else self._memory.clone()

    def written(self) -> bool:
        """Whether the values or the layout differ from those found."""
        if not is_dense(self.tensor):
            return not torch.equal(self.tensor.detach().to_dense(), self._copy.to_dense())
        return self._moved() or not _same_bytes(self._memory.cpu(), self._copy)

    def _moved(self) -> bool:
        return _layout(self.tensor) != _layout(self._alias)

    def changed(self) -> bool:
        autograd = (self.tensor.requires_grad, self.tensor.is_leaf)
        touched = (
            tensor_internals.version(self.tensor) != self._version or autograd != self._autograd
        )
        return touched or self.written()

    def restore(self) -> None:
        tensor, (requires_grad, was_leaf) = self.tensor, self._autograd
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if was_leaf and not tensor.is_leaf and tensor_internals.view_base(tensor) is None:
                tensor.detach_()
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if not is_dense(tensor):
                tensor.copy_(self._copy)
            else:
                self._memory.copy_(self._copy)
                if self._moved():
                    tensor.data = self._alias
        if self._version is not None:
            # Otherwise a backward that the user has yet to run would refuse the tensor.
            tensor_internals.set_version(tensor, self._version)

    def contents(self) -> Iterable[tuple[str, Any]]:
        yield self.name, self.tensor
        if self.tensor.requires_grad != self._autograd[0]:
            yield f"{self.name}.requires_grad", self.tensor.requires_grad


class ArrayData(Restorable):
    def __init__(self, name: str, array: np.ndarray[Any, Any]) -> None:
        self.name, self.array, self._copy = name, array, array.copy()

    def changed(self) -> bool:
        return self.array.tobytes() != self._copy.tobytes()

    def restore(self) -> None:
        self.array[...] = self._copy

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, self.array)]


class Buffer(Restorable):
    """A `bytearray` or an `array.array`. Unlike a NumPy array, it can change its length."""

    def __init__(self, name: str, buffer: "bytearray | array.array[Any]") -> None:
        self.name, self._buffer = name, buffer
        self._copy: Any = buffer[:]

    def changed(self) -> bool:
        return bytes(self._buffer) != bytes(self._copy)

    def restore(self) -> None:
        self._buffer[:] = self._copy

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, np.array(self._buffer))]


class Pickled(Restorable):
    """An object that shows its state only to pickle, such as a data frame or a `BytesIO`."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner = name, owner
        self._state = self._read()

    def _read(self) -> bytes:
        return pickle.dumps(self.owner.__getstate__())

    def changed(self) -> bool:
        return self._read() != self._state

    def restore(self) -> None:
        self.owner.__setstate__(pickle.loads(self._state))
        self._state = self._read()  # Equal objects need not pickle alike.

    def contents(self) -> Iterable[tuple[str, Any]]:
        return []


class EmptyCache(Restorable):
    """A function's `functools.cache` that had no entries. Any other keeps those that it gains."""

    def __init__(self, name: str, function: Any) -> None:
        self.name, self._function = name, function

    def changed(self) -> bool:
        return bool(self._function.cache_info().currsize)

    def restore(self) -> None:
        self._function.cache_clear()

    def contents(self) -> Iterable[tuple[str, Any]]:
        return []  # Dynamo traces through a cache, and the values show whether that matters.


class RngState(Restorable):
    """A random number generator of torch, NumPy or Python."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self.name, self._read, self._write = name, read, write
        self._state = read()
        self._position = _position(self._state)

    def position(self) -> object:
        """A value that is equal for equal states."""
        return _position(self._read())

    def changed(self) -> bool:
        return self.position() != self._position

    def restore(self) -> None:
        self._write(self._state)

    def contents(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, f"at state {zlib.crc32(repr(self.position()).encode()):08x}")]


def own_attributes(owner: Any) -> Mapping[str, Any]:
    """The attributes that code has put on a tensor, a class or a function."""
    return {
        key: value
        for key, value in vars(owner).items()
        if not (
            key.endswith("__") or key == "_abc_impl" or tensor_internals.COMPILER_MARKS.match(key)
        )
    }


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is an ordinary strided window on memory of its own."""
    wrapper = tensor.is_nested or tensor.is_meta or tensor_internals.inner_tensors(tensor)
    return tensor.layout == torch.strided and not wrapper


def extent(tensor: torch.Tensor) -> range:
    """The bytes of its storage from a dense tensor's first element to its last."""
    if tensor.numel() == 0:
        return range(0)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first, width = int(tensor.storage_offset()), tensor.element_size()
    return range(first * width, (first + sum((n - 1) * step for n, step in steps) + 1) * width)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a dense tensor, from its first element to its last."""
    span = extent(tensor)
    with torch.inference_mode(False):
        window = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return window.set_(tensor.untyped_storage(), span.start, (len(span),), (1,))


def _same_bytes(now: torch.Tensor, before: torch.Tensor) -> bool:
    """`torch.equal` takes as long for a byte as for a word of eight."""
    if len(now) % 8 or now.storage_offset() % 8 or not len(now):
        return torch.equal(now, before)
    return torch.equal(now.view(torch.int64), before.view(torch.int64))


def _layout(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _same_text(a: Any, b: Any) -> bool:
    """Whether both are one string or integer. A setting gives a new object at each read."""
    return type(a) is type(b) and type(a) in (str, int) and a == b


def _identical(now: Any, before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _position(state: Any) -> object:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        return [_position(value) for value in state.values()]
    return state
