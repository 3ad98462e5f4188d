"""What a Python object holds, each part named as the user would write it."""

import collections
import enum
import pathlib
import re
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from jitlab.core.torch_api import tensor_internals

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
SEQUENCES = (list, tuple, collections.deque, set, frozenset, weakref.WeakSet)
MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)

# Objects of these packages are machinery, not data. Rolling one back would break it.
_MACHINERY = (
    sys.stdlib_module_names
    | {"IPython", "ipykernel", "ipywidgets", "traitlets", "comm", "zmq", "anywidget"}
    | {"jitlab", "_pytest", "pytest", "hypothesis", "tqdm", "rich", "matplotlib", "plotly"}
    | {"pandas", "triton", "wandb", "tensorboard"}
) - {"collections", "types", "argparse", "configparser", "json", "tarfile", "textwrap", "zipfile"}
_HOOK_TABLE = re.compile(r"(^|\.)_\w+_hooks(_with_kwargs|_always_called)?$")
_TORCH_MACHINERY = ("torch._", "torch.distributed", "torch.utils.tensorboard", "torch.fx.graph.")

# No call changes these packages' objects in a way that its next run or its user would notice.
# A trial drops the records of `logging`.
_INERT = (
    {"builtins", "typing", "abc", "re", "logging", "warnings", "contextlib", "functools"}
    | {"operator", "_operator", "_thread", "_collections", "_abc", "dataclasses", "inspect"}
    | {"string", "torch", "triton", "numpy", "jitlab", "IPython", "ipykernel", "_pytest"}
)


def has_equality(value: Any) -> bool:
    """Whether `value` is compared by what it holds, and not by its identity."""
    return any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def is_inert(value: Any) -> bool:
    """Whether `value`, which is not a record, is known to hold nothing that a call could change."""
    kind = type(value)
    if isinstance(value, pathlib.Path | enum.Enum) or _is_autocast(value):
        return True
    # By Python's convention, what is hashed by its value cannot change, unless it can be closed.
    by_value = isinstance(value, Hashable) and has_equality(value) and not hasattr(kind, "close")
    return by_value or str(kind.__module__).partition(".")[0] in _INERT


def _is_autocast(value: Any) -> bool:
    """One that decorates a function notes the outer mode on itself, and only until it is left."""
    return isinstance(value, torch.autocast)


def is_plot(value: Any) -> bool:
    return str(type(value).__module__).startswith(("matplotlib.", "mpl_toolkits."))


def is_stand_in(value: Any) -> bool:
    """Whether a trial has put `value` in the place of something that it must not use."""
    return hasattr(type(value), "_jitlab_use")


def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY or f"{module}.".startswith(_TORCH_MACHINERY)


def is_record(value: Any) -> bool:
    """Whether `value` keeps its state in attributes that are safe to read and to put back."""
    if isinstance(value, type | types.ModuleType | types.FunctionType | torch.Tensor):
        return False
    if _is_autocast(value):
        return False
    if isinstance(value, torch.nn.Module):
        return True
    kind = type(value)
    return not is_machinery(str(kind.__module__)) and bool(kind.__dictoffset__ or slots(value))


def slots(value: Any) -> list[str]:
    return [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def attributes(record: Any) -> dict[str, Any]:
    """A record's attributes. A module's parameters, buffers and layers count among them."""
    found = dict(vars(record)) if type(record).__dictoffset__ else {}
    for slot in slots(record):
        try:
            found[slot] = object.__getattribute__(record, slot)
        except AttributeError:  # The slot is empty.
            continue
    if isinstance(record, torch.nn.Module):
        for table in tensor_internals.MODULE_MEMBERS:
            found |= found.pop(table, {}).items()  # A TorchScript module's are no dicts.
    return found


def label(owner: str, key: Any, attribute: bool = False) -> str:
    if attribute and str(key).isdigit():  # A layer of a `Sequential` or a `ModuleList`.
        return f"{owner}[{key}]"
    if attribute:
        # A module's parameter is `net.weight` to its user, not `net._parameters['weight']`.
        return owner if key in tensor_internals.MODULE_MEMBERS else f"{owner}.{key}"
    return f"{owner}[{key!r}]"


def entries(name: str, mapping: Mapping[Any, Any], attributes: bool) -> Iterator[tuple[str, Any]]:
    """A dict's values, no two under one name.

    Those under an object, as in an optimizer's state, go by position. So do hooks, whose keys are
    new in every run.
    """
    hooks = not attributes and bool(_HOOK_TABLE.search(name))
    numbers = {key for key in mapping if isinstance(key, int)}
    for position, (key, value) in enumerate(mapping.items()):
        if attributes or (is_literal(key) and not hooks):
            yield label(name, key, attributes), value
        elif not hooks and position in numbers:
            yield f"list({name}.values())[{position}]", value
        else:
            yield label(name, position), value


def is_literal(key: Any) -> bool:
    """Whether `repr(key)` is the same in every run, and tells `key` from any other."""
    if isinstance(key, tuple):
        return all(map(is_literal, key))
    return type(key) in ATOMS or isinstance(key, str | enum.Enum | torch.dtype | torch.device)


def items(name: str, sequence: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """A sequence's members. Those of a set come in an order that is the same in every run."""
    if isinstance(sequence, set | frozenset):
        sequence = sorted(sequence, key=lambda item: repr(item) if is_literal(item) else "")
    fields = getattr(sequence, "_fields", None) or getattr(sequence, "__match_args__", None)
    if isinstance(sequence, tuple) and fields and len(fields) == len(sequence):
        return ((f"{name}.{field}", item) for field, item in zip(fields, sequence, strict=True))
    return ((f"{name}[{index}]", item) for index, item in enumerate(sequence))
