"""Reads a unified diff, and applies it to text."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jitlab.core.errors import UsageError
from jitlab.core.source.edits import Splice, Text

_HEADER = re.compile(r'^--- .*\n\+\+\+ "?([^\t\n"]+).*\n', re.MULTILINE)
_HUNK = re.compile(r"^@@(?: -(\d+))?.*\n", re.MULTILINE)


class Hunk(NamedTuple):
    line: int
    """Where it says that it starts. Its text decides, and this only chooses among equals."""
    old: list[str]
    new: list[str]


def patch_in(file: str) -> str:
    """The text of a diff that the user has named."""
    try:
        patch = Path(file).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"The patch {file} cannot be read: {error}") from error
    read_patch(patch)
    return patch


def read_patch(patch: str) -> dict[str, list[Hunk]]:
    """The hunks of each file, by the name that the diff gives it."""
    _, *parts = _HEADER.split(patch.replace("\r\n", "\n") + "\n")
    found = {name: list(_hunks(body)) for name, body in zip(parts[::2], parts[1::2], strict=True)}
    if not (found and all(found.values())):
        raise UsageError("The patch is not a unified diff: it needs `---`, `+++` and `@@` lines.")
    return found


def _hunks(body: str) -> Iterator[Hunk]:
    _, *parts = _HUNK.split(body.partition("\ndiff --git ")[0])
    for line, text in zip(parts[::2], parts[1::2], strict=True):
        rows = [row or " " for row in text.rstrip("\n").split("\n") if not row.startswith("\\")]
        if wrong := [row for row in rows if row[0] not in " +-"]:
            raise UsageError(f"The patch's line {wrong[0]!r} must start with `+`, `-` or a space.")
        old, new = ([row[1:] for row in rows if row[0] != other] for other in "+-")
        yield Hunk(int(line or 1), old, new)


def patched(text: Text, hunks: list[Hunk], name: str) -> Text:
    lines, splices = text.typed.split("\n"), list[Splice]()
    for hunk in hunks:
        length = len(hunk.old)
        starts = [n for n in range(len(lines) + 1) if lines[n : n + length] == hunk.old]
        if not starts:
            absent = next((each for each in hunk.old if each not in lines), hunk.old[0])
            raise UsageError(f"The patch does not fit {name} at the line `{absent.strip()}`.")
        start = min(starts, key=lambda each: abs(each + bool(length) - hunk.line))
        splices += _changed_lines(hunk, start)
    return text.edited(splices)


def _changed_lines(hunk: Hunk, start: int) -> Iterator[Splice]:
    """Its context stays as it is, since a cell's magics are other text in its code."""
    matcher = difflib.SequenceMatcher(None, hunk.old, hunk.new, autojunk=False)
    for kind, first, end, new_first, new_end in matcher.get_opcodes():
        if kind != "equal":
            new = "".join(f"{each}\n" for each in hunk.new[new_first:new_end])
            yield Splice((start + first + 1, 0), (start + end + 1, 0), new)
