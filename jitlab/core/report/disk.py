"""Reading and writing the files that people bring: text, perhaps gzipped, of a bounded size."""

import contextlib
import gzip
import io
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from jitlab.core.errors import JitlabError

SIZE_LIMIT = 4_000_000_000
"""The most bytes that one file may hold, after decompression."""
_MOST_PACKED = 300
"""No report or log packs by this factor. One byte over and over packs by 1,000."""


class FileError(JitlabError):
    """A report or log that cannot be read or written."""


def cache_folder() -> Path:
    """Where jitlab keeps what outlives a process."""
    if chosen := os.environ.get("JITLAB_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jitlab")
    except RuntimeError:
        raise FileError("This user has no home folder, so set JITLAB_CACHE_DIR.") from None


def is_pt2(subject: object) -> bool:
    """Whether `subject` is the path of an exported program or of a package."""
    return isinstance(subject, str | os.PathLike) and Path(subject).suffix.lower() == ".pt2"


class _Bounded(io.RawIOBase):
    """A gzip stream whose size is checked as it unpacks. One that was cut off just ends."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._stream, self._path = file, gzip.GzipFile(fileobj=file), path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with contextlib.suppress(EOFError):
            count = self._stream.readinto1(buffer)
            _check_size(self._path, self._stream.tell())
            self._check_ratio()
            return count
        return 0

    def _check_ratio(self) -> None:
        unpacked, read = self._stream.tell(), self._file.tell()
        if unpacked > 50_000_000 and unpacked > _MOST_PACKED * read:
            raise FileError(
                f"{self._path} unpacks to over {_MOST_PACKED} times its size, unlike any report "
                "or log. If it is one, unpack it with `gunzip`."
            )


def _check_size(path: Path, nbytes: int) -> None:
    if nbytes > SIZE_LIMIT:
        raise FileError(
            f"{path} holds more than {SIZE_LIMIT / 1e9:g} GB, the most that jitlab reads from one "
            "file. The first part of a log loads by itself: cut it with `head -c`."
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[TextIO]:
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            stream: io.BufferedReader[Any] = file
            if file.peek(2).startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(_Bounded(file, path))
            encoding = json.detect_encoding(stream.peek(4)[:4])
            yield io.TextIOWrapper(stream, encoding, errors="replace")
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FileError(f"{path} is a damaged gzip file: {error}.") from None
    except MemoryError:
        raise FileError(f"{path} is too large for the memory that this process may use.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` atomically: `path` holds either all of it or what it held before."""
    target = path.resolve()
    draft = target.with_name(f".jitlab-{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"Cannot write {path}: it is not a regular file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from None
