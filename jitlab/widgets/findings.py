"""A list of findings, as text and as HTML. A cause's consequences are folded under it."""

import contextlib
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

from markupsafe import Markup

from jitlab.core.report import Finding, Location
from jitlab.core.report.base import original_file
from jitlab.core.report.report import families
from jitlab.widgets.markup import printable, prose, tag
from jitlab.widgets.units import count


def _is_elsewhere(finding: Finding) -> bool:
    return bool(finding.culprit_source) and finding.culprit != finding.location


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
    lines = []
    for cause, *consequences in families(findings):
        details = []
        if cause.culprit and _is_elsewhere(cause):
            details += [f"At {place(cause.culprit)}: {cause.culprit_source}"]
        details += [f"Cost: {cause.cost.text}."] if cause.cost else []
        details += [f"Fix: {cause.fix}"] if cause.fix else []
        details += [f"So: {_line(each, place)}" for each in consequences]
        lines += [_line(cause, place), *(textwrap.indent(detail, "    ") for detail in details)]
    return printable("\n".join(lines))


def _line(finding: Finding, place: Place) -> str:
    at = f" {place(finding.location)}:" if finding.location else ""
    return f"{finding.severity} [{finding.code}]{at} {finding.message}"


def findings_html(findings: Iterable[Finding]) -> Markup:
    return tag("ul", *(_item(*family) for family in families(findings)))


def _item(finding: Finding, *consequences: Finding) -> Markup:
    place = f" {finding.location}" if finding.location else ""
    parts = [
        tag("b", finding.severity.capitalize(), kind=finding.severity),
        tag("span", f" [{finding.code}]{place} ", kind="muted"),
        prose(finding.message),
    ]
    if _is_elsewhere(finding):
        parts.append(
            tag("div", tag("b", f"At {finding.culprit}: "), tag("code", finding.culprit_source))
        )
    if finding.cost:
        parts.append(tag("div", tag("b", "Cost: "), f"{finding.cost.text}."))
    if finding.fix:
        parts.append(tag("div", tag("b", "Fix: "), prose(finding.fix)))
    if consequences:
        heading = tag("summary", count(len(consequences), "consequence"))
        parts.append(tag("details", heading, tag("ul", *map(_item, consequences))))
    return tag("li", *parts)
