"""The wording of a `Reduction`."""

from jitlab.core.report.reduction import Reduction
from jitlab.widgets.markup import details, tag
from jitlab.widgets.measured import Patch, Remark, Sheet
from jitlab.widgets.units import count

_HOW = {
    "exception": "raises",
    "mismatch": "differs from eager",
    "death": "kills the process",
    "hang": "hangs",
}
_STOPPED = {"budget": "The budget ran out", "interrupt": "It was interrupted"}


def appendix(reduction: Reduction) -> str:
    return details("Text for an issue", tag("pre", reduction.issue)) if reduction.issue else ""


def _headline(reduction: Reduction) -> str:
    name = f"`{reduction.target}`"
    if reduction.kind is None and reduction.stopped_by == "interrupt":
        return f"It is not yet known whether {name} fails when compiled."
    if reduction.kind is None:
        return f"{name} shows no crash or mismatch when compiled, so there is nothing to reduce."
    how = _HOW[reduction.kind]
    if reduction.script is None:
        return f"Compiled, {name} {how}, but it could not be reduced to a script."
    left = f"{len(reduction.ops):,} of its {count(reduction.ops_before, 'operation')}"
    return f"Compiled, {name} {how}. So does this script, with {left}."


def sheet_of(reduction: Reduction) -> Sheet:
    is_healthy = reduction.kind is None and not (reduction.notes or reduction.stopped_by)
    is_done = reduction.confirmed or is_healthy
    sheet = Sheet("Reduction", _headline(reduction), "good" if is_done else "warning")
    sheet.add_call(reduction.call, reduction.location, private=True)
    if reduction.failure:
        sheet.blocks.append(Remark(f"Your call: {reduction.failure}"))
    if reduction.script is not None:
        sheet.blocks += [Remark(f"The script: {reduction.script_failure}"), Patch(reduction.script)]
        sheet.blocks += [Remark(" ".join(reduction.blame))] if reduction.blame else []
        sheet.add_table(
            [
                {"from": str(each.location), "code": each.text, "operations": ", ".join(each.ops)}
                for each in reduction.lines
            ]
        )
    sheet.add_small_print(_caveats(reduction), [*reduction.notes, *_record(reduction)])
    return sheet


def _caveats(reduction: Reduction) -> list[str]:
    caveats = []
    if stopped := _STOPPED.get(reduction.stopped_by):
        caveats.append(f"{stopped}, so this is what had been found by then.")
    if reduction.script is None:
        return caveats
    if not reduction.confirmed:
        caveats.append("The script has not been run in a new process.")
    if names := ", ".join(f"`{name}`" for name in reduction.real_inputs):
        why = "" if stopped else "Seeded inputs did not fail. "
        where = (
            "a `.pt` file that `save` writes beside it" if reduction.needs_values else "its text"
        )
        caveats.append(f"{why}The script has your real values for {names}, in {where}.")
    if held := ", and ".join(filter(None, _holdings(reduction))):
        caveats.append(f"The script and the text for an issue hold {held}.")
    elif reduction.made_from == "source":  # A report from before these were listed.
        caveats.append("The script is made of your own source and constants, not of a graph.")
    return caveats


def _holdings(reduction: Reduction) -> list[str]:
    source, strings = reduction.own_source, [*map(repr, reduction.own_strings)]
    return [
        f"your source of {_listed(source)}" if source else "",
        f"the string{'s' if strings[1:] else ''} {_listed(strings)}" if strings else "",
    ]


def _listed(names: list[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _record(reduction: Reduction) -> list[str]:
    if reduction.script is None:
        return []
    versions = ", ".join(f"{name} {reduction.versions[name]}" for name in ("torch", "python"))
    confirmed = " It failed in a new process too." if reduction.confirmed else ""
    return [
        f"{count(reduction.trials, 'trial')} in {reduction.seconds:.0f} s, on {versions}."
        f"{confirmed} `.save(path)` writes the script, and `.issue` is the text for a bug report."
    ]
