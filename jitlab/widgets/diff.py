"""How the difference between two reports shows itself."""

from collections import Counter
from collections.abc import Iterator

from markupsafe import Markup

from jitlab.core.report.diff import Change, Diff, Figure
from jitlab.widgets.markup import details, panel, printable, prose, table, tag
from jitlab.widgets.units import count, nbytes, seconds

ROWS = 40
"""The most changes shown in one section. The `Diff` holds them all."""
PATCH_LINES = 200

_SIGNS = {"added": "+", "removed": "-", "changed": "~"}
_COLOURS = {"+": "good", "-": "error", "~": "warning", "@": "muted", "=": "info"}
_HEADINGS = {"saved": "Saved for backward"}
_NOUNS = {"saved": "saved tensor", "config": "setting"}


def headline(diff: Diff) -> str:
    """A whole diff in one line."""
    parts = []
    counts = {figure.name: figure for figure in diff.counts}
    for name in ("errors", *diff.changes):
        figure = counts.get(name)
        if figure and figure.before != figure.after:
            parts.append(f"{name} {figure.before:,.0f} → {figure.after:,.0f}")
        elif name == "saved" and len(set(diff.saved_nbytes)) > 1:
            parts.append("saved for backward {} → {}".format(*map(nbytes, diff.saved_nbytes)))
        elif name == "config" and len(diff.config) == 1:
            parts.append(f"{diff.config[0].subject} {_arrow(diff.config[0])}")
        elif name in diff.changes:
            kinds = Counter(change.kind for change in diff.changes[name])
            noun = _NOUNS.get(name, name.removesuffix("s"))
            parts.append(
                f"{count(kinds['changed'] + max(kinds['added'], kinds['removed']), noun)} changed"
            )
    return ", ".join(parts) or "no change in graphs, breaks, guards, kernels or config"


def _arrow(change: Change) -> str:
    return f"{change.before or 'unset'} → {change.after or 'unset'}"


def _state(change: Change) -> str:
    return " → ".join(filter(None, (change.before, change.after)))


def _heading(name: str) -> str:
    return _HEADINGS.get(name, name.capitalize())


def _times(figure: Figure) -> tuple[str, str, str]:
    before, after = ("none" if s is None else seconds(s) for s in (figure.before, figure.after))
    ratio = f"{figure.after / figure.before:.2f}x" if figure.before and figure.after else ""
    return before, after, ratio


def text(diff: Diff, patches: bool = False) -> str:
    lines = [_sentence(diff), *diff.notes]
    for name, changes in diff.changes.items():
        lines.append(_heading(name))
        for change in changes if patches else changes[:ROWS]:
            place = f" at {change.location}" if change.location else ""
            state = f": {_state(change)}" if _state(change) else ""
            lines.append(f"  {_SIGNS[change.kind]} {change.subject}{place}{state}")
            if patches:
                lines += [f"      {line}" for line in change.patch.splitlines()]
        if len(changes) > ROWS and not patches:
            lines.append(f"  and {len(changes) - ROWS:,} more")
    if diff.timings:
        lines.append("Timings")
        for figure in diff.timings:
            before, after, ratio = _times(figure)
            lines.append(f"  {figure.name}: {before} → {after}" + (ratio and f" ({ratio})"))
    return printable("\n".join(lines))


def _sentence(diff: Diff) -> str:
    line = headline(diff)
    return f"{line[0].upper()}{line[1:]}."


def mimebundle(diff: Diff) -> dict[str, str]:
    return {"text/plain": text(diff), "text/html": panel(*_sections(diff))}


def _sections(diff: Diff) -> Iterator[Markup]:
    yield tag("p", tag("b", prose(_sentence(diff))))
    yield from (tag("p", prose(note), kind="muted") for note in diff.notes)
    for name, changes in diff.changes.items():
        items = list(map(_item, changes[:ROWS]))
        if len(changes) > ROWS:
            items.append(tag("li", f"and {len(changes) - ROWS:,} more", kind="muted"))
        heading = f"{_heading(name)} ({len(changes):,})"
        if len(changes) <= 6:
            yield tag("p", tag("b", heading)) + tag("ul", *items)
        else:
            yield details(tag("b", heading), tag("ul", *items))
    if diff.timings:
        rows = [(prose(figure.name), *_times(figure)) for figure in diff.timings]
        yield details(tag("b", "Timings"), table(("", "Before", "After", "Ratio"), rows))


def _item(change: Change) -> Markup:
    sign = _SIGNS[change.kind]
    parts = [
        tag("b", f"{change.kind.capitalize()} ", kind=_COLOURS[sign]),
        prose(change.subject),
        tag("span", f" {change.location or ''} ", kind="muted"),
        prose(_state(change)),
    ]
    if lines := change.patch.splitlines():
        shown = [
            tag("span", line, "\n", kind=_COLOURS.get(line[:1], "")) for line in lines[:PATCH_LINES]
        ]
        if len(lines) > PATCH_LINES:
            shown.append(tag("span", f"and {len(lines) - PATCH_LINES:,} more lines", kind="muted"))
        parts.append(details("Code", tag("pre", *shown)))
    return tag("li", *parts)


def edit_line(diff: Diff, earlier_cell: int) -> dict[str, str]:
    """The output above the inspector of a cell that has been run before."""
    line = f"Since the last run, In[{earlier_cell}]: {headline(diff)}."
    return {"text/plain": printable(line), "text/html": panel(prose(line))}
