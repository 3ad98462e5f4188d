"""A report as a file."""

import gzip
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from jitlab.core import display
from jitlab.core.report.base import to_json
from jitlab.core.report.disk import FileError, write_whole
from jitlab.core.report.redaction import without_elements
from jitlab.core.report.report import Report

FORMAT = "jitlab-report"
VERSION = 3
MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {
    1: lambda report: None,  # Version 2 only adds a value to an enumeration.
    2: lambda report: None,  # Version 3 only adds values too.
}
"""For each older version, a function that edits a report's JSON into the next version's."""

_parsed: weakref.WeakValueDictionary[int, Report] = weakref.WeakValueDictionary()
"""The reports that were read from saved files, by `id`. Saving one again loses nothing of it."""


class NotAReport(FileError):
    """A file of another kind, as opposed to a report that is damaged or too new."""


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def save(report: Report, path: str | os.PathLike[str]) -> None:
    file = Path(path).expanduser()
    if _parsed.get(id(report)) is not report:
        report = without_elements(report)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        report = of_this_rank(report)
        file /= f"rank_{report.environment.rank or 0}.json"
    name = file.name.lower()
    if name.removesuffix(".gz").endswith((".html", ".htm")):
        content = display.views().page(report).encode(errors="backslashreplace")
    else:
        # The id ties a report to live code, which a file has left behind.
        fields = msgspec.to_builtins(replace(report, id=""))
        content = to_json({"format": FORMAT, "version": VERSION, **fields}) + b"\n"
    write_whole(file, gzip.compress(content, mtime=0) if name.endswith(".gz") else content)


def of_this_rank(report: Report) -> Report:
    """`report`, marked with the place that `torchrun` gave this process, if it did."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal()):
        return report
    environment = replace(report.environment, rank=int(rank), world_size=int(size))
    return replace(report, environment=environment)


def parse(text: str, path: Path) -> Report:
    try:
        header = msgspec.json.decode(text, type=_Header)
    except (msgspec.DecodeError, RecursionError) as error:
        if f'"{FORMAT}"' not in text:
            raise NotAReport(
                f"{path} is not a report, nor one valid JSON object: {error}."
            ) from None
        raise FileError(f"{path} is a report that is cut off or damaged: {error}.") from None
    if header.format != FORMAT:
        raise NotAReport(f'{path} is JSON, but not a report: it has no "format": "{FORMAT}".')
    if type(header.version) is not int or header.version < 1:
        raise FileError(f"{path} is a damaged report: its format version is {header.version!r}.")
    if header.version > VERSION:
        raise FileError(
            f"{path} has format version {header.version}, and this jitlab reads up to version "
            f"{VERSION}. Upgrade jitlab to open it."
        )
    try:
        report = msgspec.json.decode(_migrated(text, header.version, path), type=Report)
    except msgspec.DecodeError as error:
        raise FileError(f"{path} is a damaged report: {error}.") from None
    _parsed[id(report)] = report
    return report


def _migrated(text: str, version: int, path: Path) -> str | bytes:
    """The JSON of a report of `version`, as the present version would have it."""
    if version == VERSION:
        return text
    fields = msgspec.json.decode(text)
    for migrate in [MIGRATIONS[older] for older in range(version, VERSION)]:
        try:
            migrate(fields)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FileError(f"{path} is a damaged version {version} report: {error!r}.") from error
    return msgspec.json.encode(fields)
