"""The wording and columns of a `Repair`."""

from jitlab.core.report.experiments import Attempt, Repair, Tally
from jitlab.widgets.measured import Patch, Remark, Row, Sheet, Tone, number
from jitlab.widgets.units import count, seconds


def _headline(repair: Repair) -> str:
    name, kept = f"`{repair.target}`", count(len(repair.of("kept")), "change")
    if repair.before is None:
        return f"No fix was tried on {name}."
    if not (repair.before.problems or repair.before.graphs):
        return f"{name} runs no compiled code, so there is nothing to try a fix on."
    if not repair.before.problems:
        return f"{name} has nothing to fix."
    if repair.after is None:
        return f"No change was found that fixes {name} and keeps its behaviour."
    left = (
        f", and {count(len(repair.after.problems), 'finding')} left"
        if repair.after.problems
        else ""
    )
    cells = [f"`In[{each.cell}]`" for each in repair.edited if each.cell is not None]
    others = [cell for cell in cells if cell != name]
    where = f", by editing {' and '.join(others)}" if others else ""
    return f"Repaired {name} with {kept}{where}{left}. On the calls tried, it equals eager."


def sheet_of(repair: Repair) -> Sheet:
    last = repair.after or repair.before
    sheet = Sheet("Repair", _headline(repair), "good" if last and not last.problems else "warning")
    sheet.blocks += [
        Remark(f"{each.change}. {each.reason}".strip(), location=each.location)
        for each in repair.of("kept")
    ]
    if repair.patch:
        sheet.blocks.append(Patch(repair.patch))
    for each in repair.of("offered"):
        sheet.blocks.append(
            _remark("Works, but changes behaviour, so it is not in the repair", each, "warning")
        )
        sheet.blocks += [Patch(each.patch)] if each.patch else []
    tallies = [("before", repair.before), ("after", repair.after)]
    tallies += [("with the offer", each.after) for each in repair.of("offered")]
    if (rows := [_row(name, tally) for name, tally in tallies if tally])[1:]:
        sheet.add_table(rows)
    sheet.blocks += [_remark("Tried", each, "muted") for each in repair.of("failed")]
    sheet.blocks += [_remark("Not tried", each, "muted") for each in repair.of("declined")]
    sheet.add_small_print([], repair.notes)
    return sheet


def _remark(lead: str, attempt: Attempt, tone: Tone) -> Remark:
    change = attempt.change[0].lower() + attempt.change[1:]
    return Remark(f"{lead}: {change}. {attempt.reason}", tone, location=attempt.location)


def _row(name: str, tally: Tally) -> Row:
    return {
        "": name,
        "graphs": number(tally.graphs, str),
        "breaks": number(tally.breaks, str),
        "recompiles": number(tally.recompiles, str),
        "traced operations": number(tally.operations, str),
        "work compiled": number(tally.compiled_share, "{:.0%}".format),
        "a call, roughly": number(tally.time_s, seconds),
        "findings": ", ".join(dict.fromkeys(tally.problems)) or "none",
    }
