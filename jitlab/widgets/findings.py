"""A list of findings, as text and as HTML."""

import textwrap
from collections.abc import Iterable

from markupsafe import Markup

from jitlab.core.report import Finding
from jitlab.widgets.markup import printable, prose, tag


def findings_text(findings: Iterable[Finding]) -> str:
    lines = []
    for finding in findings:
        place = f" {finding.location}:" if finding.location else ""
        lines.append(f"{finding.severity} [{finding.code}]{place} {finding.message}")
        if finding.fix:
            lines.append(textwrap.indent(f"Fix: {finding.fix}", "    "))
    return printable("\n".join(lines))


def findings_html(findings: Iterable[Finding]) -> Markup:
    return tag("ul", *map(_item, findings))


def _item(finding: Finding) -> Markup:
    place = f" {finding.location}" if finding.location else ""
    parts = [
        tag("b", finding.severity.capitalize(), kind=finding.severity),
        tag("span", f" [{finding.code}]{place} ", kind="muted"),
        prose(finding.message),
    ]
    if finding.fix:
        parts.append(tag("div", tag("b", "Fix: "), prose(finding.fix)))
    return tag("li", *parts)
