"""From stack frames to locations in the user's own code."""

import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from jitlab.core.report import Location
from jitlab.core.source.cells import cell_of

_JITLAB = str(Path(__file__).parents[2]) + "/"
_LIBRARY = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3\.\d+[/\\]|"
    # Any other name in angle brackets is a prompt's or a cell's, such as `<python-input-3>`.
    r"^<(frozen |eval_with_key|jitlab |attrs |decorator-gen|lambdifygenerated|__array_function__|"
    r"(built-in|unknown|none|no stack|wrapped|template|guards|program|call|source|invalid)\b)"
)
_TORCH = re.compile(
    r"(^|[/\\])torch[/\\](_\w+|nn|optim|autograd|utils|fx|distributed|compiler|amp|export)\b"
)
_PLUMBING = re.compile(
    r"(^|[/\\])torch[/\\](_\w+|fx|compiler|export|amp|library|overrides|autograd|"
    r"nn[/\\]modules[/\\](module|container)|utils[/\\](_\w+|checkpoint|hooks))\b|"
    r"[/\\](IPython|ipykernel)[/\\]"
)
# Inductor names a file by a hash of its text. The user may have put the cache in any folder.
_GENERATED = re.compile(r"[/\\]torchinductor_|[/\\]c[a-z2-7]{51}\.")
_TRACEBACK_LINE = re.compile(r'^ *File "(.+)", line (\d+), in (\S+)', re.MULTILINE)
_RESUME = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def is_jitlab(file: str) -> bool:
    return file.startswith(_JITLAB)


def is_torch(file: str) -> bool:
    return bool(_TORCH.search(file))


def is_generated(file: str) -> bool:
    return bool(_GENERATED.search(file))


@functools.cache
def is_library(file: str) -> bool:
    installed = bool(_LIBRARY.search(file)) or file.startswith(sysconfig.get_path("stdlib"))
    return installed or is_jitlab(file) or is_torch(file) or is_generated(file)


@functools.cache
def is_plumbing(file: str) -> bool:
    """Whether a file is of the compiler, of torch's dispatching, or of Python itself."""
    is_python = is_library(file) and "-packages" not in file and not is_torch(file)
    return is_python or is_jitlab(file) or is_generated(file) or bool(_PLUMBING.search(file))


def is_resume(function: str) -> bool:
    return bool(_RESUME.fullmatch(function))


def place(frame: Frame) -> Location:
    function = frame.function
    while resumed := _RESUME.fullmatch(function):
        function = resumed[1]
    cell = None if is_library(frame.file) else cell_of(frame.file)
    if cell is None:
        return Location(frame.file, frame.line, function=function)
    return Location(frame.file, cell.typed_line(frame.line), cell.number, function)


def text_at(location: Location) -> str:
    """The line at `location`, as it was typed."""
    if cell := cell_of(location.file):
        return "".join(cell.text.split("\n")[location.line - 1 : location.line])
    return linecache.getline(location.file, location.line).rstrip("\n")


def locate(stack: Sequence[Frame]) -> Location | None:
    """The innermost frame of the user's own code."""
    return next((place(frame) for frame in reversed(stack) if not is_library(frame.file)), None)


def trimmed(stack: Sequence[Frame]) -> list[Location]:
    """`stack` without jitlab's frames, nor those of whatever launched the user's code."""
    start = next((i for i, frame in enumerate(stack) if not is_library(frame.file)), 0)
    for index, frame in enumerate(stack):
        if frame.function == "<module>" and not is_library(frame.file):
            start = index
    return [place(frame) for frame in stack[start:] if not is_jitlab(frame.file)]


def frames_in(text: str) -> list[Frame]:
    """The frames of a formatted stack."""
    return [Frame(file, int(line), name) for file, line, name in _TRACEBACK_LINE.findall(text)]


def frames_of(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk]


def frames_of_summary(summary: Iterable[traceback.FrameSummary]) -> list[Frame]:
    return [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in summary]


def start_of(code: CodeType) -> Frame:
    return Frame(code.co_filename, code.co_firstlineno, code.co_name)


def last_line_of(code: CodeType) -> int:
    return max((end for _, end, _, _ in code.co_positions() if end), default=code.co_firstlineno)


def current_stack() -> list[Frame]:
    return frames_of(traceback.walk_stack(sys._getframe(1)))[::-1]


def culprit_of(stack: Sequence[Frame]) -> Location | None:
    """The innermost frame, library code included, that does more than pass a call on."""
    own = (frame for frame in reversed(stack) if not is_plumbing(frame.file))
    return next(map(place, own), None)


def last_call(word: str, stack: Sequence[Frame]) -> Location | None:
    """The nearest of the user's lines, at or above a frame of `stack`, that has `word` in it."""
    for frame in reversed(stack):
        if not is_library(frame.file):
            for line in range(frame.line, 0, -1):
                if word in linecache.getline(frame.file, line):
                    return place(frame._replace(line=line))
    return None
