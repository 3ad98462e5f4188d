"""The wording of the outcome of an edit."""

from jitlab.core.report.kernels import EditResult
from jitlab.widgets.measured import Patch, Remark, Sheet, Tone
from jitlab.widgets.units import seconds

_LABELS: dict[str, tuple[str, Tone]] = {
    "accepted": ("Accepted", "good"),
    "restored": ("Restored", "good"),
    "compile-error": ("Does not compile", "error"),
    "wrong": ("Wrong", "error"),
    "crashed": ("Crashed", "error"),
    "timed-out": ("Timed out", "error"),
}


def _timing(result: EditResult) -> str:
    if not (result.original_s and result.edited_s):
        return ""
    times = f"Original {seconds(result.original_s)}, edited {seconds(result.edited_s)}"
    if result.interval is None:
        return f"{times}: no verdict."
    if result.verdict == "no-difference":
        return f"{times}: no measurable difference."
    ratios = [result.original_s / result.edited_s, *result.interval]
    ratio, *interval = ratios if result.verdict == "faster" else [1 / each for each in ratios]
    spread = f"95% interval {min(interval):.2f} to {max(interval):.2f}"
    return f"{times}: {ratio:.2f}x {result.verdict} ({spread})."


def sheet_of(result: EditResult) -> Sheet:
    label, tone = _LABELS[result.outcome]
    at = "" if result.line is None else f"line {result.line}: "
    sheet = Sheet("Edit", f"{label}: {at}{result.message}", tone)
    if result.line is not None:
        sheet.blocks.append(Patch(f"{result.line} | {result.line_text.strip()}"))
    if timing := _timing(result):
        sheet.blocks.append(Remark(timing))
    sheet.add_small_print([], result.notes)
    if result.output:
        sheet.blocks.append(Patch(result.output.rstrip()))
    return sheet
