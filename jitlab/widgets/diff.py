"""The wording of the difference between two reports."""

from collections import Counter

from jitlab.core.report.diff import Change, Diff, Figure
from jitlab.widgets.markup import panel, printable, prose
from jitlab.widgets.measured import Block, Patch, Remark, Sheet, Tone
from jitlab.widgets.units import count, nbytes, seconds

ROWS = 40
"""The most changes shown in one section. The `Diff` holds them all."""
PATCH_LINES = 200

_OPEN_ROWS = 6
_SIGNS: dict[str, tuple[str, Tone]] = {
    "added": ("+", "good"),
    "removed": ("-", "error"),
    "changed": ("~", "warning"),
}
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


def sheet_of(diff: Diff, patches: bool = False) -> Sheet:
    """With `patches`, it has every change with its code, and nothing is folded away."""
    line = headline(diff)
    sheet = Sheet("Diff", f"{line[0].upper()}{line[1:]}.", "")
    sheet.add_small_print([], diff.notes)
    for name, changes in diff.changes.items():
        shown = changes if patches else changes[:ROWS]
        items: list[Block] = [_item(change, patches) for change in shown]
        if len(changes) > len(shown):
            items.append(Remark(f"and {len(changes) - len(shown):,} more", "muted"))
        label, is_long = _HEADINGS.get(name, name.capitalize()), len(changes) > _OPEN_ROWS
        sheet.blocks.append(
            Remark(f"({len(changes):,})", label=label, details=items, is_folded=is_long)
        )
    if diff.timings:
        times: list[Block] = [Remark(_times(figure)) for figure in diff.timings]
        sheet.blocks.append(Remark("", label="Timings", details=times, is_folded=True))
    return sheet


def _item(change: Change, is_whole: bool) -> Remark:
    sign, tone = _SIGNS[change.kind]
    place = f" at {change.location}" if change.location else ""
    state = " → ".join(filter(None, (change.before, change.after)))
    item = Remark(f"{change.subject}{place}{state and ': '}{state}", tone, label=sign)
    if lines := change.patch.splitlines():
        if len(lines) > PATCH_LINES and not is_whole:
            lines[PATCH_LINES:] = [f"@@ and {len(lines) - PATCH_LINES:,} more lines"]
        item.details.append(Patch("\n".join(lines), "" if is_whole else "Code"))
    return item


def _times(figure: Figure) -> str:
    before, after = ("none" if s is None else seconds(s) for s in (figure.before, figure.after))
    ratio = f" ({figure.after / figure.before:.2f}x)" if figure.before and figure.after else ""
    return f"{figure.name}: {before} → {after}{ratio}"


def edit_line(diff: Diff, earlier_cell: int) -> dict[str, str]:
    """The output above the inspector of a cell that has been run before."""
    line = f"Since the last run, In[{earlier_cell}]: {headline(diff)}."
    return {"text/plain": printable(line), "text/html": panel(prose(line))}
