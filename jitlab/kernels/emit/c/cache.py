"""The disk cache of built libraries. An entry ends in a checksum, which the loader ignores."""

import contextlib
import hashlib
import os
from pathlib import Path

from jitlab.core.report.disk import cache_folder

MOST_BYTES = 256 << 20
_CHECKSUM = hashlib.sha256().digest_size


def directory() -> Path:
    return cache_folder() / "kernels"


def read(entry: Path) -> bytes | None:
    """An entry's content, if it is as it was written. A short library would kill the process."""
    try:
        stored = entry.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    content, checksum = stored[:-_CHECKSUM], stored[-_CHECKSUM:]
    return content if hashlib.sha256(content).digest() == checksum else None


def note_use(entry: Path) -> None:
    with contextlib.suppress(OSError):  # A cache that is read-only still serves.
        os.utime(entry)


def add(built: Path, entry: Path) -> None:
    """Move `built` in, and evict the entries that were used longest ago until the rest fit."""
    with built.open("r+b") as library:
        library.write(hashlib.sha256(library.read()).digest())
    stats = {}
    for each in entry.parent.glob("*.so"):
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            stats[each] = each.stat()
    total = built.stat().st_size
    for each in sorted(stats, key=lambda each: -stats[each].st_mtime_ns):
        if (total := total + stats[each].st_size) > MOST_BYTES:
            each.unlink(missing_ok=True)
    built.replace(entry)
