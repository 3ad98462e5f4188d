"""How precompiling shows in torch's trace. Logs are read with this, so it imports no torch."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from jitlab.core.source.locations import Frame, is_torch
from jitlab.core.torch_api.trace_records import CAPTURE_EVENT, STAGES, Kind, Record

Entrance = Literal["aot_compile", "function", "package"]
"""The making of a precompiled function, its loading, or the loading of a `CompilePackage`."""
BACKEND_EVENT, FRAME_EVENT = "backend_compile", "entire_frame_compile"
_ENTRANCES: dict[tuple[str, str], Entrance] = {
    ("aot_compile.py", "aot_compile_fullgraph"): "aot_compile",
    ("aot_compile.py", "deserialize"): "function",
    ("package.py", "install"): "package",
}
_INSTALLER = ("eval_frame.py", "__call__")
"""The stack that torch logs for a package stops here, short of the package's own frames."""


def may_be_first(record: Record) -> bool:
    if record.kind is Kind.PHASE:
        return CAPTURE_EVENT in record.payload and record.event() == (CAPTURE_EVENT, "B")
    return record.kind in (Kind.START, Kind.GUARDS, *STAGES)


def entrance_of(stack: Sequence[Frame]) -> Entrance | None:
    """How the code at the end of `stack` has come to precompile or to load, if it does."""
    functions = {function for _, function in _ENTRANCES}
    named = (_named(frame) for frame in stack if frame.function in functions)
    found = next(filter(None, map(_ENTRANCES.get, named)), None)
    return found or ("package" if list(map(_named, stack[-2:-1])) == [_INSTALLER] else None)


def _named(frame: Frame) -> tuple[str, str]:
    return PurePath(frame.file).name if is_torch(frame.file) else "", frame.function
