"""Python values that traced backward code reads. They are fixed when forward runs, not backward."""

import dis
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from jitlab.core.capture.hooks.callbacks import Callback, of_code
from jitlab.core.capture.hooks.sources import GONE, Scope, local_root
from jitlab.core.capture.live.frame import show
from jitlab.core.capture.places import Frame, is_library, locate
from jitlab.core.capture.text.names import Names
from jitlab.core.report import Location
from jitlab.core.report.hooks import FrozenValue

_SCALARS = (bool, int, float, str, type(None))
_PATH = re.compile(
    r"(?:[LG]\['(?P<variable>\w+)'\]|.*\.(?P<attribute>\w+))(?P<items>(\[[^][]+\])*)"
)


class Body(NamedTuple):
    """Backward code that Dynamo traced during forward."""

    frames: set[Frame]
    """The lines that its operations come from."""
    readers: list[Any]
    """What each ledger has for it: a `Sighting` or an `Application`."""
    has_context: bool = False
    """It reads `ctx`, whose attributes eager fixes during forward too."""


class Read(NamedTuple):
    source: str
    location: Location | None
    readers: list[Any]


def find_reads(bodies: Sequence[Body], output: Any, scope: Scope, root: CodeType) -> list[Read]:
    """`output` is Dynamo's `OutputGraph`, which has a guard on every Python value that was read."""
    if not bodies:
        return []
    stacks: dict[str, list[Frame]] = {}
    for guard in output.guards:
        frames = (Frame(f.filename, f.lineno, f.name) for f in guard.user_stack or ())
        stacks.setdefault(guard.name, []).extend(frames)
    codes = {of_code(code): code for code in output.traced_code if not is_library(code.co_filename)}

    reads = []
    for body in bodies:
        for callback, code in codes.items():
            for source, stack in stacks.items() if callback.is_in(body.frames) else ():
                is_scalar = type(scope.get(source)) in _SCALARS
                if is_scalar and _looks_up(body, code, source, callback.is_in(stack), root):
                    reads.append(Read(source, _line(callback, stack), body.readers))
    return reads


def _looks_up(body: Body, code: CodeType, source: str, read_there: bool, root: CodeType) -> bool:
    """Whether `code` itself fetches the value. Eager too keeps one that forward handed it."""
    path = _PATH.fullmatch(source)
    if path is None:
        return False
    name, is_local = path["variable"] or path["attribute"], local_root(source) is not None
    outer_names = {*_loaded(code, "LOAD_GLOBAL"), *code.co_freevars}
    if body.has_context:
        outer = re.match(r"[LG]\['(\w+)'\]", source)
        if outer is None or outer[1] not in outer_names:
            return False
    if path["items"] and name not in ("__defaults__", "__kwdefaults__", "keywords", "args"):
        last_key = path["items"].rpartition("[")[2][:-1]
        named = name in (*code.co_names, *code.co_freevars, *code.co_varnames, "cell_contents")
        return last_key in map(repr, code.co_consts) or (read_there and named)
    if name == "cell_contents":
        return read_there
    if path["variable"] and is_local:
        return name in code.co_freevars and name in root.co_freevars
    return name in _loaded(code, "LOAD_GLOBAL" if path["variable"] else "LOAD_ATTR")


def _loaded(code: CodeType, operation: str) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == operation}


def _line(callback: Callback, stack: list[Frame]) -> Location | None:
    return locate([frame for frame in stack if callback.is_in([frame])]) or callback.definition


def changes(
    reads: Sequence[Read], used: Sequence[Any], scope: Scope, names: Names
) -> Iterator[tuple[Read, FrozenValue]]:
    for read, before in zip(reads, used, strict=True):
        now = scope.get(read.source)
        if before is GONE or now is GONE or now is before:
            continue
        if type(now) not in _SCALARS or now != before:
            name = _captured_name(read.source, scope) or names.plain(read.source)
            yield read, FrozenValue(name, show(before), show(now), read.location)


def _captured_name(source: str, scope: Scope) -> str | None:
    cell = re.fullmatch(r"(.*)\.__closure__\[(\d+)\]\.cell_contents(.*)", source)
    return cell and f"{scope.get(cell[1]).__code__.co_freevars[int(cell[2])]}{cell[3]}"
