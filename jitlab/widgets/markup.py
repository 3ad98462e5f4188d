"""Script-free HTML in jitlab's style. A `str` is always escaped; only `Markup` passes as it is."""

import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup

# Greys are translucent and accents mid-toned, so one sheet suits a light page and a dark one.
_STYLE = Markup(
    "<style>"
    ".jitlab-static{font:13px/1.5 system-ui,sans-serif;border:1px solid #8884;"
    "border-radius:8px;padding:8px 12px;overflow-x:auto}"
    ".jitlab-static p{margin:4px 0}.jitlab-static .within{margin-left:16px}"
    ".jitlab-static code,.jitlab-static pre{font:12px/1.5 ui-monospace,monospace;"
    "background:#8882;border-radius:4px;padding:1px 4px}"
    ".jitlab-static pre{margin:4px 0;padding:8px;max-height:360px;overflow:auto;white-space:pre}"
    ".jitlab-static summary{cursor:pointer}"
    ".jitlab-static details>details{margin-left:16px}"
    ".jitlab-static table{border-collapse:collapse;margin:6px 0;font:inherit;table-layout:auto}"
    ".jitlab-static th,.jitlab-static td{text-align:left;padding:3px 14px 3px 6px;"
    "border-bottom:1px solid #8883}"
    ".jitlab-static .muted{opacity:.72}.jitlab-static .good{color:#2e9a5b}"
    ".jitlab-static .info{color:#3b82d9}.jitlab-static .warning{color:#c47a10}"
    ".jitlab-static .error{color:#e0524d}"
    "</style>"
)


def tag(name: str, *children: str, kind: str = "") -> Markup:
    """An element. `kind` is a class of the sheet: muted, good, info, warning or error."""
    opening = Markup('<{} class="{}">').format(name, kind) if kind else Markup("<{}>").format(name)
    return opening + Markup().join(children) + Markup("</{}>").format(name)


def prose(text: str) -> Markup:
    """A sentence whose `backticks` mark code."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(tag("code", part) if i % 2 else part for i, part in enumerate(parts))


def details(summary: str, *children: str) -> Markup:
    return tag("details", tag("summary", summary), *children)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("thead", head), tag("tbody", *body))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines of plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def panel(*children: str) -> str:
    """A whole `text/html` output. MathJax is told to leave dollar signs in it alone."""
    return str(_STYLE + tag("div", *children, kind="jitlab-static tex2jax_ignore mathjax_ignore"))


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that none can drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
