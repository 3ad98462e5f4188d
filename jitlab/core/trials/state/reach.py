"""Finds the state that a call can reach through its arguments, closures, globals and imports.

Each object is taken apart into pieces that can be restored, or is known to hold no state, or is
opaque. To restore a new kind of object, add its piece to `_visit`. The walk copies no data.
"""

import array
import collections
import contextvars
import functools
import gc
import importlib.util
import io
import math
import os
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, MappingView
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from jitlab.core.source.locations import is_library
from jitlab.core.targets.target import find
from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members, pieces
from jitlab.core.trials.state.children import Named, children
from jitlab.core.trials.state.code_names import is_users, names_in
from jitlab.core.trials.state.pieces import Restorable, Variable

_LARGEST_MAPPED_BYTES = 1 << 28
_CACHED: type = type(functools.cache(id))
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DECORATORS = (staticmethod, classmethod, property, functools.cached_property)
_DECORATORS += (functools.partialmethod, functools.singledispatchmethod)  # type: ignore[assignment]
_UNDERNEATH = ("__func__", "fget", "fset", "func")
_SETTERS = {"set_float32_matmul_precision", "setrecursionlimit", "setswitchinterval"}
"""Settings that are kept only where the code names their setter."""
_LAST_ATTRIBUTE = re.compile(r"\.(\w+)(\[[^.]*\]| #\d+)*$")


class Reach:
    """The result of one walk from `roots`. No two things in it share a name."""

    def __init__(
        self, roots: Iterable[Named], most_objects: float = math.inf, global_hooks: bool = True
    ) -> None:
        self.pieces: list[Restorable] = []
        self.data: list[Named] = []
        """The tensors, arrays and others whose contents a snapshot must copy."""
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.buffers: set[str] = set()
        self.streams: list[pieces.RngState] = []
        self.objects: dict[int, Named] = {}
        """By `id`. Holding each object keeps its id from being reused."""
        self.opaque: dict[int, Named] = {}
        """What may hold state that no piece can put back, by `id`."""
        self.mapped: list[np.ndarray[Any, Any]] = []
        """The arrays on files that may not fit in memory."""
        self.stored: set[str] = set()
        """The attributes that the user's code assigns."""
        self.rebound: set[str] = set()
        """The globals and the variables of closures that it assigns."""
        self._owners: dict[str, int] = {}
        """The `id` of what goes by each name."""
        self._repeats: collections.Counter[str] = collections.Counter()
        self._variables: set[tuple[int, str]] = set()
        self._variable_names: set[str] = set()
        self._words: set[str] = set()
        self._modules: list[tuple[str, types.ModuleType]] = []
        self._unknown: list[Named] = []
        self._methods: list[Named] = []
        self._gradients: list[Restorable] = []
        self._waiting = collections.deque(roots)
        self._last: list[Named] = (
            [*tensor_internals.global_hook_tables().items()] if global_hooks else []
        )
        """These wait until the rest is done, which may find them better names."""
        self._walk(most_objects)
        self.pieces += self._gradients  # A gradient must fit its tensor, so that goes back first.
        self._sort_unknown()

    def _walk(self, most_objects: float) -> None:
        # Breadth first, so that each object gets its shortest name.
        while self._waiting and len(self.objects) < most_objects:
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

    def is_mentioned(self, name: str) -> bool:
        """Whether the user's code names this. Any other attribute is its library's own affair."""
        attribute = _LAST_ATTRIBUTE.search(name)
        return attribute is None or attribute[1] in self._words | {"forward", "__call__"}

    def _sort_unknown(self) -> None:
        for name, value in self._unknown:
            if _shows_state_to_pickle(value):
                self.data += [(name, value)] if self.is_mentioned(name) else []
            elif self.is_mentioned(name) or not _is_native(value):
                self.opaque[id(value)] = (name, value)
        for name, method in self._methods:
            if id(method.__self__) in self.opaque:
                self.opaque[id(method)] = (name, method)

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

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if object_members.is_stand_in(value):
            return
        if kind is types.FunctionType:
            self._function(name, value)
        elif kind is types.FrameType:
            self._follow(dict(value.f_locals).items() if value.f_code.co_name != "<module>" else ())
            if not is_library(value.f_code.co_filename):
                self._code(value.f_code, value.f_globals)
        elif kind in _METHODS:
            self._method(name, value)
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

    def _method(self, name: str, method: Any) -> None:
        self._methods.append((name, method))
        is_own = issubclass(kind := type(method.__self__), torch.nn.Module) or is_users(kind)
        owner = name.rpartition(".")[0] or ("self" if is_own else f"{name}.__self__")
        if self._owners.get(owner) in (None, id(method.__self__)):
            self._follow([(owner, method.__self__)])
        else:  # A wrapper keeps the methods of what it wraps, which has a better name of its own.
            self._last.append((f"{name}.__self__", method.__self__))
        self._follow([(name, getattr(method, "__func__", None))])

    def _object(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(name, value)
        elif isinstance(value, np.ndarray):
            self._array(name, value)
        elif isinstance(value, bytearray | array.array):
            self.data.append((name, value))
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
            self._keep(value, "", Variable(f"{name}.get()", value.get, value.set))
        elif value is os.environ:
            return  # `_function` keeps the entries that the code names.
        elif isinstance(value, threading.local):
            self._attribute_table(name, vars(value))
            self._follow([*object_members.entries(name, vars(value), True), (name, type(value))])
        elif isinstance(value, io.IOBase) and not is_users(type(value)):
            self._file(name, value)
        elif (isinstance(value, Iterator) or _is_handle(value)) and not is_users(type(value)):
            self._unknown.append((name, value))
        else:
            container, record = self._container(name, value), self._record(name, value)
            if isinstance(value, torch.optim.Optimizer):
                # Its parameters are to have the names that their modules give them.
                self._last += children(name, value)
            elif container or record:
                self._follow(() if _has_only_atoms(value) else children(name, value))
            elif not object_members.is_inert(value):
                self._unknown.append((name, value))

    def _file(self, name: str, file: io.IOBase) -> None:
        if any(file is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            return
        try:
            if file.seekable() and not file.writable():
                return self.pieces.append(Variable(f"{name}.tell()", file.tell, file.seek))
        except ValueError:  # It is closed, and so has no state.
            return None
        except OSError:  # A text file that is being iterated over does not tell where it is.
            pass
        return self._unknown.append((name, file))

    def _container(self, name: str, value: Any) -> bool:
        if isinstance(value, object_members.MAPPINGS):
            self.pieces.append(pieces.Entries(name, value))
            self._last += object_members.items(f"list({name})", list(value))
            if isinstance(value, collections.defaultdict):
                self._follow([(f"{name}.default_factory", value.default_factory)])
        elif not isinstance(value, object_members.SEQUENCES):
            return False
        elif not isinstance(value, tuple | frozenset):
            self.pieces.append(pieces.Items(name, value))
        return True

    def _record(self, name: str, value: Any) -> bool:
        if not object_members.is_record(value):
            return False
        tables = [vars(value)] if type(value).__dictoffset__ else []
        if isinstance(value, torch.nn.Module):
            buffers = value.named_buffers(recurse=False)
            self.buffers.update(object_members.label(name, key, True) for key, _ in buffers)
            tables[:0] = (vars(value).get(table) for table in tensor_internals.MODULE_MEMBERS)
        for table in (each for each in tables if isinstance(each, dict)):
            self._attribute_table(name, table)
        for slot in object_members.slots(value):
            self._keep(value, slot, Variable.attribute(f"{name}.{slot}", value, slot), follow=False)
        self.pieces.append(pieces.Class(name, value))
        self._follow([(name, type(value))])
        return True

    def _attribute_table(self, name: str, table: dict[str, Any]) -> None:
        self.objects.setdefault(id(table), (name, table))
        self.pieces.append(pieces.Entries(name, table, attributes=True))

    def _array(self, name: str, value: np.ndarray[Any, Any]) -> None:
        if value.dtype == object:
            self._follow(object_members.items(f"{name}.flat", value.flat))
        if not value.flags.writeable:
            return
        if value.dtype == object:
            self.pieces.append(pieces.Items(f"{name}.flat", value))
        elif isinstance(value, np.memmap) and value.nbytes > _LARGEST_MAPPED_BYTES:
            self.mapped.append(value)
        else:
            self.data.append((name, value))

    def _tensor(self, name: str, tensor: torch.Tensor) -> None:
        self.tensors.append((name, tensor))
        inner = tensor_internals.inner_tensors(tensor)
        self._follow(object_members.entries(name, inner, attributes=True))
        if not (tensor.is_meta or inner):
            self.data.append((name, tensor))
        hooks, attributes = pieces.TensorHooks(name, tensor), pieces.Attributes(name, tensor)
        self.pieces += [hooks, attributes, pieces.Class(name, tensor)]
        self._follow([*children(name, tensor), (name, type(tensor))])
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
        self.pieces.append(pieces.Attributes(name := self._unique(name, fn), fn))
        self._follow(object_members.entries(name, vars(fn), attributes=True))
        self._code(fn.__code__, fn.__globals__)

    def _code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names = names_in(code)
        self._words |= names.words
        self.stored |= names.stored
        self.rebound |= names.rebound
        for key in names.globals:
            self._keep(namespace, key, Variable.item(key, namespace, key))
        if "environ" in names.words:
            # Only these entries, since the compiler adds some of its own.
            for key in sorted(filter(str.isidentifier, names.strings)):
                self._keep(os.environ, key, Variable.item(f"os.environ[{key!r}]", os.environ, key))
        for module, level in names.imports:
            if not level or (package := namespace.get("__package__")):
                path = importlib.util.resolve_name("." * level + module, package if level else None)
                self._follow([(path, sys.modules.get(path))])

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
        for word in sorted(self._words & namespace.keys() | self.stored):
            if not word.startswith("__"):
                self._keep(namespace, word, Variable.item(f"{name}.{word}", namespace, word))

    def _library_module(self, name: str, module: types.ModuleType) -> None:
        """Keeps the objects that the user's code names there, and the settings that it changes."""
        namespace, package = vars(module), module.__name__.partition(".")[0]
        has_data = package not in ("torch", "numpy", "jitlab", *sys.stdlib_module_names)
        for word in sorted(self._words):
            # A package may be wrapped, as `torch.backends` is, and keep its modules elsewhere.
            member = namespace.get(word, sys.modules.get(f"{module.__name__}.{word}"))
            if isinstance(member, types.ModuleType) and id(member) not in self.objects:
                self._follow([(f"{name}.{word}", member)])
            elif has_data and word in namespace and not word.startswith("__") and _is_data(member):
                self._keep(namespace, word, Variable.item(f"{name}.{word}", namespace, word))
            elif word in _SETTERS and (getter := namespace.get(word.replace("set", "get", 1))):
                setting = Variable(f"{name}.{getter.__name__}()", getter, namespace[word])
                self._keep(namespace, word, setting, follow=False)
        # A module of flags, such as `torch.backends.cudnn`, has a class that keeps them.
        known = namespace if type(module) is types.ModuleType else dir(module) + dir(type(module))
        for word in sorted(self.stored.intersection(known)):
            if not word.startswith("__") and (id(namespace), word) not in self._variables:
                variable = Variable.attribute(f"{name}.{word}", module, word)
                self._keep(namespace, word, variable, follow=False)

    def _class(self, kind: type) -> None:
        if not is_users(kind):
            # torch makes such a class for one module, and changes it with that.
            if kind.__module__ == parametrize.__name__:
                self.pieces.append(pieces.Attributes(self._unique(kind.__name__, kind), kind))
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


def _has_only_atoms(value: Any) -> bool:
    """A long list of numbers is passed over without a name being made for each."""
    return type(value) in (list, tuple) and object_members.ATOMS.issuperset(map(type, value))


def _is_data(member: Any) -> bool:
    """Whether a module's member is an object, or a method of one, as `wandb.log` is."""
    if isinstance(member, types.MethodType):
        return not isinstance(member.__self__, type)
    return not (callable(member) or isinstance(member, types.ModuleType))


def _is_native(value: Any) -> bool:
    """Whether `value` is of an extension's type, about whose state nothing is known."""
    is_known = isinstance(value, Iterator | io.IOBase) or hasattr(type(value), "commit")
    module = str(type(value).__module__)
    return not (is_known or object_members.is_machinery(module) or object_members.is_plot(value))


def _is_handle(value: Any) -> bool:
    """Whether `value` wraps a file that an extension holds open, and that a use could change."""
    if isinstance(value, torch.nn.Module) or not object_members.is_record(value):
        return False
    if str(type(value).__module__).startswith("h5py._hl."):  # Reading there moves no position.
        return hasattr(type(value), "file") and bool(value) and value.file.mode != "r"
    return hasattr(type(value), "write") and hasattr(type(value), "close")


def _shows_state_to_pickle(value: Any) -> bool:
    holds_data = type(value).__module__.partition(".")[0] in ("pandas", "_io") or _is_native(value)
    return holds_data and hasattr(type(value), "__setstate__")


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
