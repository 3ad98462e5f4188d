"""The generator's own code, as data that differs whenever the code does."""

import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from jitlab.core.torch_api.autograd_cache import Uncacheable, digest

_GENERATOR = re.compile(r"jitlab\.kernels\b(?!\.preview|\.workbench)")
_LIBRARIES = {*sys.stdlib_module_names, "jitlab", "numpy", "sympy", "torch"} - {"unittest"}
_PLAIN = (type(None), int, float, complex, str, bytes, re.Pattern, torch.dtype)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    property: ("fget",),
    **dict.fromkeys([MethodType, classmethod, staticmethod], ("__func__",)),
}
"""The attributes in which each kind of wrapper holds what it runs."""
_OF_THE_PROCESS = ("_PROCESS",)
"""The generator's globals that differ between processes, and change no code."""


def of_generator() -> str:
    """It raises `Uncacheable` if the generator has been patched with code from elsewhere."""
    return digest([of_files(), *_live_generator()])


def of_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _described(value, set()) for name, value in settings.items()}


def home_of(value: Any) -> str:
    """The module that defines a value. `functools.wraps` cannot disguise a function's globals."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return (value if isinstance(value, type) else type(value)).__module__


@functools.cache
def of_files() -> str:
    """The package's source and headers. An entry also holds parts of a report, which are core's."""
    root, whole = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.h")]):
        whole.update(path.read_bytes())
    return whole.hexdigest()


def _live_generator() -> Iterator[Any]:
    """The generator as it is in memory, which may have been patched or reloaded."""
    seen: set[int] = set()
    for name in sorted(filter(_GENERATOR.match, list(sys.modules))):
        for attribute, value in list(vars(sys.modules[name]).items()):
            is_skipped = attribute.startswith("__") or attribute in _OF_THE_PROCESS
            if not (is_skipped or isinstance(value, ModuleType)):
                yield attribute, _described(value, seen)


def _described(value: Any, seen: set[int]) -> Any:
    """A value as plain data that is the same in every process."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_described(each, seen) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(each, seen)) for each in value)
    if isinstance(value, dict):  # Some are filled from sets, whose order varies.
        return _described(sorted(value.items(), key=lambda pair: str(pair[0])), seen)
    if parts := _WRAPPERS.get(type(value)):
        return _described([getattr(value, part) for part in parts], seen)
    name, home = getattr(value, "__qualname__", type(value).__qualname__), home_of(value)
    if home.partition(".")[0] not in _LIBRARIES and not home.startswith("namedtuple_"):
        raise Uncacheable(f"The compiler runs `{name}` from `{home}`, which may have changed.")
    if id(value) in seen or not _GENERATOR.match(home):
        return name
    seen.add(id(value))
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        given = [value.__defaults__, value.__kwdefaults__, *cells]
        return _bytecode(value.__code__), _described(given, seen)
    # Python adds notes such as `__slotnames__` to a class as it runs.
    members = getattr(value, "__dict__", {}).items()
    return name, _described([m for m in members if callable(m[1]) or m[0][:2] != "__"], seen)


@functools.cache
def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return digest([code.co_code, code.co_names, _described(constants, set())])
