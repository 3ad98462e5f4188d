"""The fingerprints of earlier starts, in jitlab's cache folder.

They are kept apart from torch's caches, so that an emptied or moved cache can be named. Each has a
file of its own, which is written once and whole, so processes never edit one another's.
"""

import contextlib
import itertools
import logging
import os
import re
import time
import uuid
import zlib
from pathlib import Path

import msgspec

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.startup.changes import pair
from jitlab.core.capture.startup.fingerprint import Fingerprint, identity, subject_of
from jitlab.core.report.disk import FileError, cache_folder, write_whole
from jitlab.core.torch_api import inductor

MOST_FILES, MOST_BYTES = 500, 100_000
"""The folder holds that many files, each of at most that size."""
_MOST_UNPACKED = 200 * MOST_BYTES
_LONGEST_WRITE_S = 60
_NAME = re.compile(r"(?P<written>\d{20})-(?P<code>\w+)-(?P<start>\w+)")
_log = logging.getLogger(__name__)


class _Start:
    """A run of the program: a process, or what follows a `torch.compiler.reset()` in it."""

    def __init__(self) -> None:
        self.id, self.began = uuid.uuid4().hex[:12], time.time_ns()
        self.compile_ids: set[str] = set()
        self.unpaired: dict[tuple[Path, str], list[Fingerprint]] = {}


_start: _Start | None = None


def folder() -> Path:
    return cache_folder() / "starts-1"


def note_start(compiled: CompileLog) -> None:
    global _start
    # torch uses an id again only after a reset.
    if _start is None or compiled.torch_id in _start.compile_ids:
        _start = _Start()
    _start.compile_ids.add(compiled.torch_id)


def compare_and_keep(compiled: CompileLog) -> None:
    """Compare a compile that has ended with the last start's, and keep it for the next start."""
    target = next((j.observers.running_target() for j in compiled.journals), None)
    is_wanted = os.environ.get("JITLAB_HISTORY") != "0" and not (target and target.private)
    if not (is_wanted and _start and compiled.has_cache_keys):
        return
    code, subject = identity(compiled), subject_of(compiled, str(inductor.cache_folder()))
    try:
        files = folder()
        files.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (files, code) not in _start.unpaired:
            _start.unpaired[files, code] = _last_start(files, code, _start.began)
        pair(compiled, subject, _start.unpaired[files, code])
        _keep(files / f"{time.time_ns():020}-{code}-{_start.id}", subject.fingerprint)
    except (OSError, FileError) as error:  # A read-only home must not put a gap in every report.
        _log.info("jitlab cannot keep this start for the next one: %s", error)


def _last_start(files: Path, code: str, before: int) -> list[Fingerprint]:
    """What was written after `before` is of a process that runs alongside this one."""
    names = filter(None, map(_NAME.fullmatch, sorted(each.name for each in files.iterdir())))
    earlier = [name for name in names if name["code"] == code and int(name["written"]) < before]
    last = (name[0] for name in earlier if name["start"] == earlier[-1]["start"])
    return list(filter(None, (_read(files / name) for name in last)))


def _read(path: Path) -> Fingerprint | None:
    try:
        with path.open("rb") as file:
            unpacker = zlib.decompressobj()
            content = unpacker.decompress(file.read(MOST_BYTES), _MOST_UNPACKED)
        if not unpacker.eof:
            raise zlib.error("the file is cut short")
        return msgspec.json.decode(content, type=Fingerprint)
    except (OSError, zlib.error, msgspec.DecodeError) as error:
        _log.info("jitlab passes over the damaged record %s: %s", path, error)
        return None


def _keep(path: Path, fingerprint: Fingerprint) -> None:
    if len(content := zlib.compress(msgspec.json.encode(fingerprint), 3)) <= MOST_BYTES:
        write_whole(path, content)
    # A draft sorts with the oldest files. Its writer is still at work, or was killed long ago.
    newest_first = sorted((each.name for each in path.parent.iterdir()), reverse=True)
    for name in itertools.islice(newest_first, MOST_FILES, None):
        with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
            file = path.with_name(name)
            if _NAME.fullmatch(name) or file.stat().st_mtime < time.time() - _LONGEST_WRITE_S:
                file.unlink()
