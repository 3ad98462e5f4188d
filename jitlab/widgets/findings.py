"""A list of findings, as text and as HTML. A cause's consequences are folded under it."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from markupsafe import Markup
from msgspec.structs import replace

from jitlab.core.report import Finding, Location
from jitlab.core.report.base import original_file
from jitlab.core.report.report import families
from jitlab.widgets.measured import Block, Remark, html_of, text_of
from jitlab.widgets.units import count

Place = Callable[[Location], str]


def openable(location: Location) -> str:
    """A location that a terminal or an editor can open from the working directory."""
    if location.cell is not None:
        return str(location)
    file = Path(original_file(location.file))
    with contextlib.suppress(ValueError, FileNotFoundError):  # It is elsewhere, or that is gone.
        file = file.relative_to(Path.cwd())
    return f"{file}:{location.line}"


def findings_text(findings: Iterable[Finding], place: Place = str) -> str:
    return text_of(_remark(place, *family) for family in families(findings))


def findings_html(findings: Iterable[Finding]) -> Markup:
    return html_of(_remark(str, *family) for family in families(findings))


def _remark(place: Place, cause: Finding, *consequences: Finding) -> Remark:
    details: list[Block] = []
    if cause.culprit and cause.culprit_source and cause.culprit != cause.location:
        details.append(Remark(f"`{cause.culprit_source}`", label=f"At {place(cause.culprit)}:"))
    if cause.cost:
        details.append(Remark(f"{cause.cost.text}.", label="Cost:"))
    if cause.fix:
        details.append(Remark(cause.fix, label="Fix:"))
    if consequences:
        following: list[Block] = [_heading(each, place) for each in consequences]
        label = f"{count(len(consequences), 'consequence')}:"
        details.append(Remark("", label=label, details=following, is_folded=True))
    return replace(_heading(cause, place), details=details)


def _heading(finding: Finding, place: Place) -> Remark:
    at = f" {place(finding.location)}:" if finding.location else ""
    return Remark(
        f"[{finding.code}]{at} {finding.message}", finding.severity, label=finding.severity
    )
