"""The globals and the variables of closures that a function reads, each as narrowly as is safe."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.children import Named
from jitlab.core.trials.state.code_names import names_in

_ABSENT = object()


class _Path(NamedTuple):
    """A variable, and the attributes and constant keys that are taken of it in turn."""

    variable: str
    is_global: bool
    steps: tuple[tuple[bool, Any], ...] = ()
    """Each says whether it is an attribute, and has its name or its key."""


def outer_reads(function: types.FunctionType) -> Iterator[Named]:
    """`config.rate` gives that one value. A use of `config` in any other way gives all of it."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for variable, is_global, steps in _paths(function.__code__):
        if is_global:
            value = function.__globals__.get(variable, _ABSENT)
        else:
            is_bound = variable in cells and cells[variable] != types.CellType()
            value = cells[variable].cell_contents if is_bound else _ABSENT
        if value is _ABSENT:
            continue
        name = variable
        for is_attribute, key in steps:
            if (part := _stored(value, is_attribute, key)) is _ABSENT:
                break
            name, value = object_members.label(name, key, is_attribute), part
        yield name, value


def _stored(value: Any, is_attribute: bool, key: Any) -> Any:
    """A part of `value`, unless some code would run to get it."""
    kind = type(value)
    if is_attribute:
        is_plain = isinstance(value, types.ModuleType) or object_members.is_record(value)
        has_own = is_plain and kind.__dictoffset__ and not hasattr(kind, key)
        is_hooked = isinstance(kind.__getattribute__, types.FunctionType)
        return vars(value).get(key, _ABSENT) if has_own and not is_hooked else _ABSENT
    if kind is dict:
        return value.get(key, _ABSENT)
    is_within = kind in (list, tuple) and type(key) is int and -len(value) <= key < len(value)
    return value[key] if is_within else _ABSENT


@functools.lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> list[_Path]:
    paths = list(dict.fromkeys(_loads(code)))
    loaded = {path.variable for path in paths if path.is_global}
    named = dict.fromkeys(names_in(code).globals)  # These include the keys of `globals()`.
    return paths + [_Path(name, True) for name in named if name not in loaded]


def _loads(code: types.CodeType) -> Iterator[_Path]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for start, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            yield _Path(step.argval, step.opname == "LOAD_GLOBAL", tuple(_taken(steps, start + 1)))
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        yield from _loads(inner)


def _taken(steps: list[dis.Instruction], index: int) -> Iterator[tuple[bool, Any]]:
    while index + 1 < len(steps):
        step, following = steps[index : index + 2]
        is_item = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield True, step.argval
            index += 1
        elif is_item and step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if type(step.argval) not in (int, str):
                return
            yield False, step.argval
            index += 2
        else:
            return
