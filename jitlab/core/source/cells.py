"""The notebook cells that have run, by the file names of their code."""

import contextlib
import contextvars
import functools
import itertools
import linecache
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jitlab.core.report.base import original_file


class Cell(NamedTuple):
    number: int
    text: str
    """As the user typed it."""
    id: str | None = None
    lines: tuple[int, ...] = ()
    """The line of `text` for each line of its code. Empty if they are numbered alike."""

    def typed_line(self, line: int) -> int:
        return self.lines[line - 1] if 0 < line <= len(self.lines) else line


cells: dict[str, Cell] = {}
"""The `%%jit` cells that have run, by the file name of their code."""
cell_ids: dict[int, str] = {}
"""The notebook's id for each execution count."""


_elsewhere = contextvars.ContextVar("elsewhere", default=False)


@contextlib.contextmanager
def from_elsewhere() -> Iterator[None]:
    """A block that reads another process's log, whose files are not this kernel's cells."""
    token = _elsewhere.set(True)
    try:
        yield
    finally:
        _elsewhere.reset(token)


def cell_of(file: str) -> Cell | None:
    if _elsewhere.get():
        return None
    for name in (file, original_file(file)):
        if name in cells:
            return cells[name]
    if (number := number_of(file)) is None:
        return None
    text = code = "".join(linecache.getlines(file))
    history = _shell().history_manager
    # A cell that was run without history leaves its number to the next one.
    if history.input_hist_parsed[number : number + 1] == [code.rstrip("\n")]:
        text = history.input_hist_raw[number]
    return Cell(number, text, cell_ids.get(number), _typed_lines(text, code))


@functools.lru_cache(maxsize=256)
def _typed_lines(text: str, code: str) -> tuple[int, ...]:
    """The line of `text` for each line of the `code` that IPython made of it.

    IPython drops the blank lines at the top, and joins a `!` or `%` line to its continuations.
    """
    typed = enumerate(text.split("\n"), start=1)
    remaining = itertools.dropwhile(lambda each: not each[1].strip(), typed)
    numbers = []
    for made, (number, line) in zip(code.split("\n"), remaining, strict=False):
        numbers.append(number)
        # Python's own continued lines keep their backslash.
        while line.endswith("\\") and not made.endswith("\\"):
            _, line = next(remaining, (0, ""))
    return tuple(numbers)


def numbered_as_typed(text: str, code: str) -> str:
    """The `code` that IPython made of `text`, with a blank line for each that it dropped."""
    lines = dict(zip(_typed_lines(text, code), code.split("\n"), strict=False))
    return "\n".join(lines.get(number, "") for number in range(1, max(lines, default=0) + 1))


def code_of(text: str) -> str:
    """The Python of a cell, numbered as typed. The cell magics at its top become comments."""
    lines = text.split("\n")
    top = list(itertools.takewhile(lambda line: line.lstrip()[:2] in ("%%", ""), lines))
    body = "\n".join([*(f"# {line}" for line in top), *lines[len(top) :]])
    return numbered_as_typed(body, _shell().transform_cell(body))


def name_as_cell(file: str, number: int) -> None:
    """Have IPython's tracebacks call `file` by this execution count. IPython 7 calls none so."""
    getattr(_shell().compile, "_filename_map", {})[file] = number


def cell_files() -> list[str]:
    """The file names of all the cells that have run, the oldest first."""
    if (shell := _shell()) is None:
        return []
    if hasattr(shell.compile, "_filename_map"):
        return list(shell.compile._filename_map)
    return [file for file in vars(linecache)["_ipython_cache"] if file in cells or number_of(file)]


def number_of(file: str) -> int | None:
    """The execution count of the latest cell whose code had this file name."""
    if (shell := _shell()) is None:
        return None
    if hasattr(shell.compile, "_filename_map"):
        number: int | None = shell.compile._filename_map.get(file)
        return number
    # IPython 7, which Colab has, keeps only the code of each file.
    if file not in vars(linecache)["_ipython_cache"]:
        return None
    code = "".join(linecache.getlines(file)).rstrip("\n")
    history = shell.history_manager.input_hist_parsed
    alike = [number for number, each in enumerate(history) if number and each == code]
    named = [number for number in alike if file.startswith(f"<ipython-input-{number}-")]
    return max(named or alike, default=None)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
