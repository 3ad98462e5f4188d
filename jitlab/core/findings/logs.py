"""`from-log`, `unknown-records` and `capture-incomplete`: how much a job's files could tell."""

from collections.abc import Iterator
from pathlib import PurePath

from jitlab.core.report import Finding, Report

_NAMED = 5


def rule(report: Report) -> Iterator[Finding]:
    for log in report.logs:
        name = PurePath(log.path).name
        if log.cut:
            message = f"{name} is cut off {log.cut}. The report has everything before that."
            fix = "The job was killed, or is still running. If it hung, this is where to look."
            yield Finding("capture-incomplete", "warning", message, fix=fix)
        if log.damaged_lines:
            message = (
                f"Lines of {name} that belong to no record were skipped: {log.damaged_lines:,}."
            )
            fix = "Give each process a file of its own, as `TORCH_TRACE=folder` does."
            yield Finding("capture-incomplete", "warning", message, fix=fix)
        if log.altered:
            message = f"Records of {name} do not match their checksums: {log.altered:,}."
            fix = "The file has been changed since torch wrote it. Copy it afresh."
            yield Finding("capture-incomplete", "warning", message, fix=fix)
        if log.unknown:
            kinds = _some([f"`{kind}` ({number:,})" for kind, number in log.unknown.items()])
            message = f"Records of types that jitlab does not know were skipped: {kinds}."
            yield Finding("unknown-records", "info", message)
    if report.logs:
        message = (
            "This report comes from a TORCH_TRACE log, which does not tell of hooks, run times, "
            "module names, bytecode or whole source files."
        )
        yield Finding("from-log", "info", message, fix="`jitlab run script.py` records those too.")

    for reason in report.unread:
        yield Finding("capture-incomplete", "warning", f"A file was left out. {reason}")
    if report.superseded:
        message = (
            "The folder holds more than one run. The newest files were read, and not "
            f"{_some(report.superseded)}."
        )
        fix = "Load one of them by its name, and give each run a folder of its own."
        yield Finding("capture-incomplete", "warning", message, fix=fix)


def _some(items: list[str]) -> str:
    return ", ".join(items[:_NAMED]) + (
        f" and {len(items) - _NAMED:,} more" if items[_NAMED:] else ""
    )
