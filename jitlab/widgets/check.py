"""The wording and columns of a `Check`."""

import collections
from collections.abc import Iterator

from jitlab.core.findings.mismatch import CUT_FIX, cut_message, fix_of, onset
from jitlab.core.report import Check
from jitlab.core.report.measurements import Comparison, SizeCheck, program_of, reference_of
from jitlab.widgets.measured import Remark, Row, Sheet, Tone, number
from jitlab.widgets.units import count

_SHOWN, _LISTED = 5, 200
_NOUNS = {"mutation": "mutated tensor", "state": "Python value"}


def _headline(check: Check) -> str:
    name, other = program_of(check, check.backend, check.private), reference_of(check)
    if not check.calls:
        return f"{name} was not checked."
    if check.outcome == "inconclusive":
        return f"Inconclusive: {name} is not shown to match {other}, nor to differ."
    if check.outcome == "mismatch":
        places = count(len(check.differences), "place")
        return f"Mismatch: {name} differs from {other} in {places}{onset(check)}."
    compared = [each for each in check.comparisons if each.agreement != "not-comparable"]
    aspects = collections.Counter(each.aspect for each in compared if each.aspect != "aliasing")
    parts = ", ".join(count(total, _NOUNS.get(kind, kind)) for kind, total in aspects.items())
    exception = ", with one exception" if check.cut_outputs else ""
    left_out = len(check.comparisons) - len(compared)
    rest = f" {count(left_out, 'value')} could not be compared." if left_out else ""
    if matching := sum(each.outcome == "match" for each in check.sizes):
        rest += f" So it does at {count(matching, 'other size')}."
    steps = f" at each of {count(len(check.drift), 'step')}" if check.drift else ""
    return f"{name} matches {other}{steps}{exception}: {parts}.{rest}"


def sheet_of(check: Check) -> Sheet:
    tone: Tone = "warning" if check.caveats or check.cut_outputs or not check.ok else "good"
    sheet = Sheet("Check", _headline(check), "error" if check.outcome == "mismatch" else tone)
    sheet.add_call(check.call, check.location, check.private)
    if check.call and check.call.against and not check.ok:
        text = f'Below, "eager" is `{check.call.against}`, and "compiled" is `{check.target}`.'
        sheet.blocks.append(Remark(text, "muted"))
    sheet.blocks += [Remark(each.text) for each in check.differences[:_SHOWN]]
    if more := check.differences[_SHOWN:]:
        sheet.blocks.append(Remark(f"{len(more):,} more are in `.differences`.", "muted"))
    if culprit := check.culprit:
        place = next(iter(culprit.locations), None)
        sheet.blocks.append(Remark(culprit.text, "", fix_of(check), place))
    if check.cut_outputs and not check.differences:
        sheet.blocks.append(Remark(cut_message(check), "warning", CUT_FIX))
    sheet.blocks += [Remark(text, "muted") for text in _course(check)]
    if check.sizes:
        sheet.add_table(list(map(_size_row, check.sizes)))
    sheet.add_small_print(check.caveats, check.notes)
    ordered = sorted(check.comparisons, key=lambda each: each.agreement != "different")
    sheet.add_table(list(map(_row, ordered[:_LISTED])), folded=count(len(ordered), "comparison"))
    return sheet


def _course(check: Check) -> Iterator[str]:
    """What the charts of a check with `steps` show, in words."""
    good = check.drift[: (check.first_bad_step or len(check.drift) + 1) - 1]
    if good:
        before = f"Before step {check.first_bad_step:,}" if check.first_bad_step else "In all steps"
        yield (
            "Eager took each step from the state that compiled code had reached. "
            f"{before}, the largest error is {max(good):.0%} of what rounding explains."
        )
    if check.losses and (steps := min(len(check.losses.eager), len(check.losses.compiled))):
        eager, compiled = check.losses.eager[steps - 1], check.losses.compiled[steps - 1]
        growth = " Rounding errors add up over steps, so these may part." if check.ok else ""
        yield (
            f"When each side runs by itself, the loss at step {steps:,} is {compiled:.5g} "
            f"compiled and {eager:.5g} in eager.{growth}"
        )


def _size_row(check: SizeCheck) -> Row:
    return {
        "other sizes": check.sizes,
        "verdict": check.outcome.replace("-", " "),
        "largest gap": number(check.max_error, "{:.2g}".format),
    }


def _row(comparison: Comparison) -> Row:
    return {
        "": comparison.subject,
        "aspect": comparison.aspect,
        "verdict": comparison.agreement,
        "largest gap": number(comparison.max_error, "{:.2g}".format),
        "eager to float64": number(comparison.eager_error, "{:.2g}".format),
        "compiled to float64": number(comparison.compiled_error, "{:.2g}".format),
        "what differs": comparison.text.replace("`", ""),
    }
