"""How a call fails, and whether two failures are the same.

A script must pass in eager, and its mismatch must be one by check's rules, so no bug shrinks to a
rounding error. Two faults that both give wrong values still look alike, which is why the user's own
call is tried without the part that is blamed.
"""

import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from jitlab.core.errors import first_line
from jitlab.core.replay.processes import Died
from jitlab.core.report.reduction import FailureKind
from jitlab.core.source.locations import is_generated, is_jitlab, is_library, is_torch
from jitlab.core.torch_api import device_asserts, extensions

_ENCLOSED = re.compile(
    r"""\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}|'[^']*'|"[^"]*"|`[^`]*`|\u2018.*?\u2019"""
)
_DUMPED_FRAME = re.compile(r'File "(.+)", line \d+ in (\S+)')
_TRACEBACK_LINES = 16


class Difference(NamedTuple):
    """One way in which a result is wrong."""

    is_gradient: bool
    nature: str
    """"values", "non-finite", "dtype", "shape", "aliasing" or "other"."""


@dataclass(frozen=True)
class Symptom:
    kind: FailureKind
    marks: frozenset[Any]
    """Two failures of a kind are the same if they share one. A mismatch's are `Difference`s."""
    text: str
    traceback: str = ""
    in_backward: bool = False
    loses_device: bool = False
    """After this exception, the process can never use its GPU again."""

    @property
    def is_fatal(self) -> bool:
        return self.loses_device or self.kind in ("death", "hang")

    def is_like(self, other: "Symptom | None") -> bool:
        return other is not None and other.kind == self.kind and bool(other.marks & self.marks)


def of_error(error: BaseException) -> Symptom:
    """An exception is known by its type, the function that raised it, and its message's words."""
    inner = extensions.inner_error(error)
    frames = traceback.extract_tb(inner.__traceback__)
    last = frames[-1] if frames else traceback.FrameSummary("", 0, "")
    lines = [line.strip() for line in str(inner).splitlines()]
    # The first line of these errors is always the same. The second of each pair tells them apart.
    telling = [line.partition("error:")[2] for line in lines if " error:" in line][:1]
    telling += [line for line in lines if line.startswith("target:")][:1]
    words = tuple(_words(line) for line in (*lines[:1], *telling))
    text = " ".join([first_line(inner), *(f"({each.strip()})" for each in telling)])
    stack = traceback.format_list([each for each in frames if not is_jitlab(each.filename)][-4:])
    message = "".join(traceback.format_exception_only(inner)).splitlines()[:_TRACEBACK_LINES]
    # A device's fault is raised by whichever call comes next, so the place says nothing.
    is_lost = device_asserts.is_device_lost()
    place = "" if is_lost else _place(last.filename, last.name)
    marks = frozenset([(type(inner).__name__, place, words)])
    log = "".join(stack) + "\n".join(message)
    return Symptom("exception", marks, text, log, loses_device=is_lost)


def of_death(death: Died, limit_s: float) -> Symptom:
    """A death is known by its signal and its place, and a hang by the code that it is within."""
    frames = [each for each in _DUMPED_FRAME.findall(death.stack) if not is_jitlab(each[0])]
    if not death.timed_out:
        place = _place(*frames[0]) if frames else ""
        return Symptom("death", frozenset([(death.status, place)]), death.cause)
    files = [file for file, _ in frames]
    depth = next((n for n, file in enumerate(files) if _is_the_compiler(file)), None)
    if depth is None:
        where = "in compiled code"
    elif all(map(is_library, files[:depth])):
        where = "in the compiler"
    else:
        where = "in code that the compiler called"
    return Symptom("hang", frozenset([where]), f"no result after {limit_s:.0f} s, {where}")


def natures(eager: Any, compiled: Any) -> Iterator[str]:
    """The ways in which two values differ, given that they do."""
    if not (isinstance(eager, torch.Tensor) and isinstance(compiled, torch.Tensor)):
        yield "other"
    elif eager.shape != compiled.shape:
        yield "shape"
    elif eager.dtype != compiled.dtype:
        yield "dtype"
    else:
        eager, compiled = (each.to("cpu", torch.complex128) for each in (eager, compiled))
        finite = eager.isfinite() & compiled.isfinite()
        unequal = (eager != compiled) & ~(eager.isnan() & compiled.isnan())
        yield "non-finite" if (unequal & ~finite).any() else "values"


def _is_the_compiler(file: str) -> bool:
    return PurePath(file).name in ("convert_frame.py", "compile_fx.py")


def _place(file: str, function: str) -> str:
    """Only torch's functions keep their names from the user's program to the script."""
    if is_torch(file) and not is_generated(file):
        return f"{PurePath(file).name}:{function}"
    return ""


def _words(line: str) -> str:
    """`line` without its sizes, names and operands, all of which shrinking changes."""
    while (shorter := _ENCLOSED.sub("", line)) != line:
        line = shorter
    return " ".join(re.findall(r"(?<![\w/])[A-Za-z_]{2,}(?![\w/])", line))
