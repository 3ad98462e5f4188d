"""Saving a report, and loading one back."""

import gzip
import importlib
import os
from pathlib import Path

import msgspec

from jitlab.core.report.disk import FileError, reading, write_whole
from jitlab.core.report.report import Report

FORMAT = "jitlab-report"
VERSION = 1


class _Header(msgspec.Struct):
    format: object = None
    version: object = None


def save(report: Report, path: str | os.PathLike[str]) -> None:
    file = Path(path).expanduser()
    name = file.name.lower()
    if name.removesuffix(".gz").endswith((".html", ".htm")):
        content = importlib.import_module("jitlab.widgets.export").page(report).encode()
    else:
        fields = msgspec.to_builtins(report)
        fields.pop("id", None)  # It ties a report to live code, which a file has left behind.
        content = msgspec.json.encode({"format": FORMAT, "version": VERSION, **fields}) + b"\n"
    write_whole(file, gzip.compress(content, mtime=0) if name.endswith(".gz") else content)


def load(path: str | os.PathLike[str]) -> Report:
    file = Path(path).expanduser()
    with reading(file) as stream:
        return parse(stream.read(), file)


def parse(text: str, path: Path) -> Report:
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise FileError(f'{path} is JSON, but not a report: it has no "format": "{FORMAT}".')
        if header.version != VERSION:
            newer = isinstance(header.version, int) and header.version > VERSION
            raise FileError(
                f"{path} has format version {header.version!r}, and this jitlab reads version "
                f"{VERSION}.{' Upgrade jitlab to open it.' if newer else ''}"
            )
        return msgspec.json.decode(text, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FileError(f"{path} is not a whole, valid report: {error}.") from None
