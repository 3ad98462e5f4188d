"""How a `Check` shows itself."""

import collections

from jitlab.core.findings.mismatch import CUT_FIX, cut_message
from jitlab.core.report import Check
from jitlab.widgets.measured import Remark, Sheet, Table
from jitlab.widgets.units import count

_SHOWN, _LISTED = 5, 200
_NOUNS = {"mutation": "mutated tensor", "state": "Python value"}


def text(check: Check) -> str:
    return _sheet(check).text()


def mimebundle(check: Check) -> dict[str, str]:
    return _sheet(check).mimebundle()


def _headline(check: Check) -> str:
    name = f"`{check.target}` with {check.backend}"
    if not check.calls:
        return f"{name} was not checked."
    if not check.ok:
        return f"Mismatch: {name} differs from eager in {count(len(check.differences), 'place')}."
    compared = [each for each in check.comparisons if each.agreement != "not-comparable"]
    aspects = collections.Counter(each.aspect for each in compared if each.aspect != "aliasing")
    if not aspects and len(compared) < len(check.comparisons):
        return f"{name} cannot be compared with eager."
    parts = ", ".join(count(number, _NOUNS.get(kind, kind)) for kind, number in aspects.items())
    return f"{name} matches eager{', with one exception' * bool(check.cut_outputs)}: {parts}."


def _sheet(check: Check) -> Sheet:
    doubtful = check.caveats or check.cut_outputs
    sheet = Sheet(_headline(check), "error" if not check.ok else "warning" if doubtful else "good")
    sheet.blocks += [Remark(each.text) for each in check.differences[:_SHOWN]]
    if more := check.differences[_SHOWN:]:
        sheet.blocks.append(Remark(f"{len(more):,} more are in `.differences`.", "muted"))
    if check.culprit:
        sheet.blocks.append(Remark(check.culprit.text, fix=check.culprit.fix))
    if check.cut_outputs:
        sheet.blocks.append(Remark(cut_message(check), "warning", CUT_FIX))
    sheet.add_small_print(check.caveats, check.notes)
    ordered = sorted(check.comparisons, key=lambda each: each.agreement != "different")
    rows = [
        [
            each.subject,
            each.aspect,
            each.agreement,
            *(
                "" if error is None else f"{error:.2g}"
                for error in (each.max_error, each.eager_error, each.compiled_error)
            ),
        ]
        for each in ordered[:_LISTED]
    ]
    header = ["", "aspect", "verdict", "largest gap", "eager to float64", "compiled to float64"]
    sheet.blocks.append(Table(header, rows, folded=count(len(ordered), "comparison")))
    return sheet
