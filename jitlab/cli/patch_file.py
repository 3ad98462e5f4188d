"""A repair as a patch of the bytes on disk, which `git apply` and `patch` take."""

import codecs
import difflib
import io
import os
import re
import shlex
import tokenize
from pathlib import Path

from jitlab.core.report.disk import FileError, write_whole
from jitlab.core.report.experiments import EditedFile
from jitlab.core.source.edits import lines_of, unified_diff

_BYTES = "latin-1"
"""This encoding has one character for each byte, so a diff of its text is one of the bytes."""


def write_patch(edited: list[EditedFile], patch: Path, home: Path, folder: Path) -> str:
    """Write the patch, and say how to apply it from `folder`. A new file goes into `home`."""
    paths = [(home / each.file).resolve() for each in edited]
    # Neither tool follows a link, or a name that leads out of the folder in which it runs.
    root = Path(os.path.commonpath([folder, *paths]))
    write_whole(patch, b"".join(_diff(*each, root) for each in zip(edited, paths, strict=True)))
    name, place = shlex.quote(str(patch)), "" if root == folder else f" in {root}"
    return f"Apply it{place} with `git apply -p1 {name}` or `patch -p1 < {name}`."


def _diff(edit: EditedFile, path: Path, root: Path) -> bytes:
    name, exists = path.relative_to(root).as_posix(), path.exists()
    try:
        old = path.read_bytes() if exists else b""
        new = _edited_bytes(old, edit)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise FileError(f"Cannot make a patch of {path}: {error}.") from None
    names = _quoted(f"a/{name}") if exists else "/dev/null", _quoted(f"b/{name}")
    return unified_diff(old.decode(_BYTES), new.decode(_BYTES), *names).encode(_BYTES)


def _edited_bytes(old: bytes, edit: EditedFile) -> bytes:
    """The file's own bytes for each line that stays, and its encoding and newline for the rest."""
    bom = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    body = old.removeprefix(bom)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(body).readline)
    newline = found[0] if (found := re.search(rb"\r\n?|\n", body)) else b"\n"
    lacking = newline if body and not body.endswith((b"\n", b"\r")) else b""
    lines = (body + lacking).splitlines(keepends=True)
    before, after = (
        [line.removesuffix("\n") for line in lines_of(text)] for text in (edit.before, edit.after)
    )
    if [line.rstrip(b"\r\n").decode(encoding) for line in lines] != before:
        raise FileError(f"{edit.file} is not what the fix was tried on, so it gets no patch.")
    new = [line.encode(encoding) + newline for line in after]
    for at, new_at, count in difflib.SequenceMatcher(None, before, after).get_matching_blocks():
        new[new_at : new_at + count] = lines[at : at + count]
    return bom + b"".join(new).removesuffix(lacking)


def _quoted(name: str) -> str:
    """The name as git writes it: in quotes and with octal escapes, unless it is plain."""
    raw = os.fsencode(name).decode(_BYTES)
    escaped = re.sub(r'[^ -~]|["\\]', lambda found: f"\\{ord(found[0]):03o}", raw)
    return f'"{escaped}"' if escaped != raw or " " in raw else raw
