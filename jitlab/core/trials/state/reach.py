"""Finds the state that a call can reach through its arguments, closures, globals and imports.

Each object is taken apart into pieces that can be restored, or is known to hold no state, or is
named in a caveat. To restore a new kind of object, add its piece to `_visit`.
"""

import array
import collections
import contextvars
import functools
import gc
import importlib.util
import io
import os
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, MappingView, MutableMapping
from typing import Any

import numpy as np
import torch

from jitlab.core.errors import UsageError
from jitlab.core.targets.target import find
from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members, pieces
from jitlab.core.trials.state.code_names import CodeNames, is_users, is_users_unimported, names_in
from jitlab.core.trials.state.pieces import Restorable, Variable

_MOST_OBJECTS = 200_000
_LARGEST_MAPPED_BYTES = 1 << 28
_CACHED: type = type(functools.cache(id))
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DECORATORS = (staticmethod, classmethod, property, functools.cached_property)
_DECORATORS += (functools.partialmethod, functools.singledispatchmethod)  # type: ignore[assignment]
_UNDERNEATH = ("__func__", "fget", "fset", "func")
_MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_SETTERS = {"set_float32_matmul_precision", "setrecursionlimit", "setswitchinterval"}
"""Settings that are kept only where the code names their setter."""
_LAST_ATTRIBUTE = re.compile(r"\.(\w+)(\[[^.]*\])*( #\d+)?$")

Named = tuple[str, Any]


class Reach:
    """The result of one walk from `roots`. No two things in it share a name."""

    def __init__(self, roots: Iterable[Named], most_bytes: float) -> None:
        self._bytes_left = most_bytes
        self.pieces: list[Restorable] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.buffers: set[str] = set()
        self.streams: list[pieces.RngState] = []
        self.objects: dict[int, Named] = {}
        """By `id`. Holding each object keeps its id from being reused."""
        self.caveats: list[str] = []
        self._owners: dict[str, int] = {}
        """The `id` of what goes by each name."""
        self._repeats: collections.Counter[str] = collections.Counter()
        self._variables: set[tuple[int, str]] = set()
        self._variable_names: set[str] = set()
        self._words: set[str] = set()
        self._stored: set[str] = set()
        self._modules: list[tuple[str, types.ModuleType]] = []
        self._irreversible: list[tuple[str, str]] = []
        self._gradients: list[Restorable] = []
        self._waiting = collections.deque(roots)
        self._last: list[Named] = list(tensor_internals.global_hook_tables().items())
        """These wait until the rest is done, which may find them better names."""
        self._walk()
        self.pieces += self._gradients  # A gradient must fit its tensor, so that goes back first.
        self._add_caveats()

    def _walk(self) -> None:
        # Breadth first, so that each object gets its shortest name.
        while self._waiting and len(self.objects) < _MOST_OBJECTS:
            name, value = self._waiting.popleft()
            if type(value) in weakref.ProxyTypes:
                value = _referent(value)
            if type(value) not in object_members.ATOMS and id(value) not in self.objects:
                self.objects[id(value)] = (name, value)
                self._visit(name, value)
            if not self._waiting:
                self._follow_words()
            if not self._waiting:
                self._follow(self._last)
                self._last = []

    def _add_caveats(self) -> None:
        if any(id(value) not in self.objects for _, value in self._waiting):
            self.caveats.append(
                f"The call reaches more than {_MOST_OBJECTS:,} objects. Changes to those "
                f"from `{self._waiting[0][0]}` on cannot be undone."
            )
        for name, caveat in self._irreversible:
            # An attribute that the user's code never mentions is its library's own affair.
            attribute = _LAST_ATTRIBUTE.search(name)
            if attribute is None or attribute[1] in self._words | {"forward", "__call__"}:
                self.caveats.append(caveat)
        if "backward" in self._words:
            self.caveats += [
                f"`{name}` has autograd history, which a `backward()` through it frees for good."
                for name, tensor in self.tensors
                if tensor.grad_fn is not None and name.isidentifier() and name in self._words
            ]

    def _follow(self, parts: Iterable[Named]) -> None:
        self._waiting.extend(part for part in parts if type(part[1]) not in object_members.ATOMS)

    def _unique(self, name: str, value: Any, variable: bool = False) -> str:
        """`name`, with a number if it is taken. A variable may share its name with its value."""
        unique = name
        while self._owners.setdefault(unique, id(value)) != id(value) or (
            variable and unique in self._variable_names
        ):
            self._repeats[name] += 1
            unique = f"{name} #{self._repeats[name] + 1}"
        return unique

    def _keep(self, holder: Any, key: str, variable: Variable, follow: bool = True) -> None:
        if (id(holder), key) not in self._variables:
            variable.name = self._unique(variable.name, variable.value, variable=True)
            self._variables.add((id(holder), key))
            self._variable_names.add(variable.name)
            self.pieces.append(variable)
            if follow and variable.value is not pieces.MISSING:
                self._follow([(variable.name, variable.value)])

    def _cannot_restore(self, name: str, value: Any) -> None:
        effect = "moves it on" if isinstance(value, Iterator | io.IOBase) else "may change it"
        text = f"`{name}` ({type(value).__name__}) cannot be put back: each extra run that uses it"
        self._irreversible.append((name, f"{text} {effect}."))

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(name, value)
        elif kind in _METHODS:
            owner = name.rpartition(".")[0] or "self"
            self._follow([(owner, value.__self__), (name, getattr(value, "__func__", None))])
        elif kind in _DECORATORS:
            self._follow((name, getattr(value, part, None)) for part in _UNDERNEATH)
        elif kind is _CACHED:
            self._cache(name, value)
        elif bodies := tensor_internals.python_bodies(value):
            self._follow((name, body) for body in bodies)
        elif isinstance(value, types.ModuleType):
            self._modules.append((name, value))
        elif isinstance(value, type):
            self._class(value)
        else:
            self.objects[id(value)] = (name := self._unique(name, value), value)
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(name, value)
        elif isinstance(value, np.ndarray):
            self._array(name, value)
        elif isinstance(value, bytearray | array.array):
            self.pieces.append(pieces.Buffer(name, value))
        elif isinstance(value, memoryview):
            self._follow([(f"{name}.obj", value.obj)])
        elif stream := _stream(name, value):
            self.streams.append(stream)
        elif isinstance(value, functools.partial):
            self._follow([(name, value.func), (f"{name}.args", value.args)])
            self._follow([(f"{name}.keywords", value.keywords)])
        elif isinstance(value, weakref.ref):
            self._follow([(f"{name}()", value())])
        elif isinstance(value, types.MappingProxyType | MappingView):
            self._follow((f"{name}.mapping", mapping) for mapping in gc.get_referents(value))
        elif isinstance(value, contextvars.ContextVar) and _has_value(value):
            self._keep(value, "", Variable.context(f"{name}.get()", value))
        elif value is os.environ:
            return  # `_function` keeps the entries that the code names.
        elif isinstance(value, threading.local):
            self._dict(name, vars(value), attributes=True)
            self._follow([(name, type(value))])
        elif isinstance(value, Iterator | io.IOBase) and not is_users(type(value)):
            if not any(value is each for each in (sys.stdout, sys.stderr)):
                self._cannot_restore(name, value)
        else:
            container, record = self._container(name, value), self._record(name, value)
            if not (container or record or object_members.is_inert(value)):
                self._cannot_restore(name, value)

    def _container(self, name: str, value: Any) -> bool:
        if isinstance(value, _MAPPINGS):
            self._dict(name, value, attributes=False)
            self._last += object_members.items(f"list({name})", list(value))
            if isinstance(value, collections.defaultdict):
                self._follow([(f"{name}.default_factory", value.default_factory)])
        elif isinstance(value, (*object_members.SEQUENCES, weakref.WeakSet)):
            if not isinstance(value, tuple | frozenset):
                self.pieces.append(pieces.Items(name, value))
            if not object_members.ATOMS.issuperset(map(type, value)):
                self._follow(object_members.items(name, value))
        else:
            return False
        return True

    def _record(self, name: str, value: Any) -> bool:
        if not object_members.is_record(value):
            return False
        if isinstance(value, torch.nn.Module):
            buffers = value.named_buffers(recurse=False)
            self.buffers.update(object_members.label(name, key, True) for key, _ in buffers)
            for table in (getattr(value, table) for table in tensor_internals.MODULE_MEMBERS):
                if isinstance(table, dict):
                    self._dict(name, table, attributes=True)
                else:  # A TorchScript module's.
                    self._follow(object_members.entries(name, table, attributes=True))
        if type(value).__dictoffset__:
            self._dict(name, vars(value), attributes=True)
        for slot in object_members.slots(value):
            self._keep(value, slot, Variable.attribute(f"{name}.{slot}", value, slot))
        self._follow([(name, type(value))])
        return True

    def _dict(self, name: str, value: MutableMapping[Any, Any], attributes: bool) -> None:
        self.objects.setdefault(id(value), (name, value))
        self.pieces.append(pieces.Entries(name, value, attributes))
        self._follow(object_members.entries(name, value, attributes))

    def _array(self, name: str, value: np.ndarray[Any, Any]) -> None:
        if not value.flags.writeable:
            return
        if isinstance(value, np.memmap) and value.nbytes > _LARGEST_MAPPED_BYTES:
            self._cannot_restore(name, value)  # It may be mapped because it does not fit in memory.
            return
        self.pieces.append(pieces.ArrayData(name, value))
        if value.dtype == object:
            self._follow(object_members.items(f"{name}.flat", value.flat))

    def _tensor(self, name: str, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"`{name}` is a lazy parameter, and a run would create it for good. "
                "Call the module once first."
            )
        self.tensors.append((name, tensor))
        inner = tensor_internals.inner_tensors(tensor)
        self._follow(object_members.entries(name, inner, attributes=True))
        if not (tensor.is_meta or inner):
            self._bytes_left -= tensor.numel() * tensor.element_size()
            if self._bytes_left < 0:
                raise UsageError("The tensors that the call reaches are too large to copy.")
            try:
                self.pieces.append(pieces.TensorData(name, tensor))
            except RuntimeError as error:
                raise UsageError(f"`{name}` cannot be copied: {error}") from error
        hooks, attributes = pieces.TensorHooks(name, tensor), pieces.Attributes(name, tensor)
        self.pieces += [hooks, attributes]
        self._follow([*attributes.contents(), (name, type(tensor))])
        self._follow((f"a hook on {name}", h) for table in hooks.hooks for h in table.values())
        if tensor.is_leaf or tensor.retains_grad:
            self._gradients.append(gradient := Variable.attribute(f"{name}.grad", tensor, "grad"))
            self._follow(gradient.contents())
        if not tensor.is_leaf:
            nodes = autograd_nodes([tensor])
            self._last += [(f"a leaf of {name}", getattr(n, "variable", None)) for n in nodes]

    def _cache(self, name: str, cached: Any) -> None:
        self._follow([(name, inner := cached.__wrapped__)])
        if isinstance(inner, types.FunctionType) and is_users(inner):
            if not cached.cache_info().currsize:
                self.pieces.append(pieces.EmptyCache(name, cached))
            # The garbage collector is the only way to the results that the cache hands out.
            held = [each for each in gc.get_referents(cached) if each is not vars(cached)]
            tables = [each for each in held if type(each) is dict and _is_table(each, cached)]
            results = [each for each in held if not any(each is table for table in tables)]
            results += [result for table in tables for result in table.values()]
            self._follow((f"{name}(...)", each) for each in results if not callable(each))
            self._follow((f"{name}(...)", m) for m in results if isinstance(m, torch.nn.Module))

    def _function(self, name: str, fn: types.FunctionType) -> None:
        if object_members.is_machinery(fn.__globals__.get("__name__", "")) and not is_users(fn):
            target = find(fn)
            self._follow([(name, target.subject if target else getattr(fn, "__wrapped__", None))])
            self._follow((name, each) for each in vars(fn).get("registry", {}).values())
            return
        for variable, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._keep(cell, "", Variable.attribute(variable, cell, "cell_contents"))
        self._follow([(f"{name}.__defaults__", fn.__defaults__)])
        self._follow([(f"{name}.__kwdefaults__", fn.__kwdefaults__)])
        if not is_users(fn):
            return
        self._dict(self._unique(name, fn), vars(fn), attributes=True)
        names = names_in(fn.__code__)
        self._words |= names.words
        self._stored |= names.stored
        for key in names.globals:
            self._keep(fn.__globals__, key, Variable.item(key, fn.__globals__, key))
        if "environ" in names.words:
            # Only these entries, since the compiler adds some of its own.
            for key in sorted(filter(str.isidentifier, names.strings)):
                self._keep(os.environ, key, Variable.item(f"os.environ[{key!r}]", os.environ, key))
        self._imports(name, fn, names)
        if names.writes_files:
            caveat = f"`{name}` writes a file, which cannot be put back: each extra run writes it."
            self._irreversible.append((name, caveat))

    def _imports(self, name: str, fn: types.FunctionType, names: CodeNames) -> None:
        for module, level in names.imports:
            if level and not (package := fn.__globals__.get("__package__")):
                continue  # The import itself will raise.
            path = importlib.util.resolve_name("." * level + module, package) if level else module
            if path in sys.modules:
                self._follow([(path, sys.modules[path])])
            elif is_users_unimported(path):
                caveat = (
                    f"`{name}` imports `{path}`, which is not loaded yet, so what it changes there "
                    "cannot be put back. Import it first."
                )
                self._irreversible.append((name, caveat))

    def _follow_words(self) -> None:
        """Follows what the user's code names in modules, and the custom operators that it names."""
        for name, module in self._modules:
            if is_users(module):
                self._own_module(name, module)
            else:
                self._library_module(name, module)
        for name, operator in tensor_internals.custom_operators().items():
            if id(operator) not in self.objects and self._words.issuperset(name.split("::")):
                self._follow([(name, operator)])

    def _own_module(self, name: str, module: types.ModuleType) -> None:
        namespace = vars(module)
        for word in sorted(self._words & namespace.keys() | self._stored):
            if not word.startswith("__"):
                self._keep(namespace, word, Variable.item(f"{name}.{word}", namespace, word))

    def _library_module(self, name: str, module: types.ModuleType) -> None:
        """Keeps the settings that the user's code assigns there, or calls a setter of."""
        namespace = vars(module)
        for word in sorted(self._words):
            # A package may be wrapped, as `torch.backends` is, and keep its modules elsewhere.
            member = namespace.get(word, sys.modules.get(f"{module.__name__}.{word}"))
            if isinstance(member, types.ModuleType) and id(member) not in self.objects:
                self._follow([(f"{name}.{word}", member)])
            elif word in _SETTERS and (getter := namespace.get(word.replace("set", "get", 1))):
                setting = Variable.setting(f"{name}.{getter.__name__}()", getter, namespace[word])
                self._keep(namespace, word, setting, follow=False)
        # A module of flags, such as `torch.backends.cudnn`, has a class that keeps them.
        known = namespace if type(module) is types.ModuleType else dir(module) + dir(type(module))
        for word in sorted(self._stored.intersection(known)):
            if not word.startswith("__") and (id(namespace), word) not in self._variables:
                variable = Variable.attribute(f"{name}.{word}", module, word)
                self._keep(namespace, word, variable, follow=False)

    def _class(self, kind: type) -> None:
        if not is_users(kind):
            return
        name = self._unique(kind.__name__, kind)
        self.pieces.append(pieces.Attributes(name, kind))
        self._follow((base.__name__, base) for base in kind.__bases__)
        self._follow(object_members.entries(name, pieces.own_attributes(kind), attributes=True))
        for key, member in vars(kind).items():
            # What `__init__` reads is history, and may be a whole data set, unless it runs again.
            runs = key != "__init__" or kind.__name__ in self._words
            if key.endswith("__") and runs and hasattr(type(member), "__get__"):
                self._follow([(f"{name}.{key}", member)])


def autograd_nodes(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Every node that a backward from `tensors` could run."""
    waiting = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def _is_table(mapping: dict[Any, Any], cached: Any) -> bool:
    """Whether `mapping` may be the cache's own table. A bounded cache's holds opaque links."""
    info = cached.cache_info()
    links = all(type(each).__name__ == "_lru_list_elem" for each in mapping.values())
    return len(mapping) == info.currsize and (info.maxsize is None or links)


def _referent(proxy: Any) -> Any:
    """The object behind a weak proxy, or None if it is gone."""
    try:
        return getattr(proxy.__reduce_ex__, "__self__", None)
    except ReferenceError:
        return None


def _has_value(variable: contextvars.ContextVar[Any]) -> bool:
    try:
        variable.get()
    except LookupError:
        return False
    return True


def _stream(name: str, value: Any) -> pieces.RngState | None:
    if isinstance(value, torch.Generator):
        return pieces.RngState(name, value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return pieces.RngState(name, value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return pieces.RngState(name, lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits = value.bit_generator if isinstance(value, np.random.Generator) else value
        return pieces.RngState(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None
