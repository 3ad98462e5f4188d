"""`capture-incomplete`: the code ran, but part of what the compiler did is not in the report."""

from collections.abc import Iterator

from jitlab.core.report import Finding, Report

_SHOWN = 3


def rule(report: Report) -> Iterator[Finding]:
    if report.gaps:
        more = len(report.gaps) - _SHOWN
        rest = f"; and {more} more in the report's `gaps`" if more > 0 else ""
        message = f"This report lacks {'; '.join(report.gaps[:_SHOWN])}{rest}."
        fix = "Your code is not affected. The README lists the torch versions that are tested."
        yield Finding("capture-incomplete", "warning", message, fix=fix)
