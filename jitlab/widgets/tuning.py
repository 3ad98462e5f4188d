"""The wording and columns of a `Tuning`."""

from jitlab.core.report.experiments import Tuning, TuningRow
from jitlab.widgets.bench import TOO_BUSY, ratio_cells
from jitlab.widgets.measured import Cell, Patch, Remark, Row, Sheet, Tone, number
from jitlab.widgets.units import nbytes, seconds

_STARTS = (
    "A start is the time from `torch.compile` to the results of the compiled code, in a new "
    "process. A cold start has empty disk caches. The best row has the least sum of the two."
)
_BUSY_STARTS = "The machine was busy, so the starts are given in CPU time."


def _headline(tuning: Tuning) -> str:
    best, name = tuning.best, f"`{tuning.target}`"
    if best is None:
        return f"No way to compile {name} was shown to match eager."
    if not tuning.eager_wins:
        return _of_the_best(tuning, best, name)
    does = "needs less memory" if tuning.goal == "memory" else "runs faster"
    if tuning.goal == "compile":
        return f"{_of_the_best(tuning, best, name)} Eager {does} than that, and needs no compile."
    if tuning.undecided:
        return f"Eager {does} than {name} does now. The machine was too busy to rank the others."
    return f"Eager wins: {name} {does} with no compiler than with the best way, `{best.name}`."


def _of_the_best(tuning: Tuning, best: TuningRow, name: str) -> str:
    default = tuning.rows[0]
    if tuning.undecided:
        return f"The machine was too busy to tell which way to compile {name} is the fastest."
    if best == default and best.starts:
        return f"Nothing that was tried starts {name} sooner than the default: {_starts(best)}."
    if best == default:
        return f"Nothing that was tried is measurably better for {name} than the default."
    if default.outcome != "match":
        return f"By default, {name} is not shown to match eager. With `{best.name}` it does."
    if tuning.goal == "memory":
        sizes = (nbytes(each.peak_nbytes or 0) for each in (default, best))
        return f"With `{best.name}`, the peak of {name} falls from {' to '.join(sizes)}."
    if best.starts and default.starts:
        before = " and ".join(seconds(each.trusted_s) for each in default.starts)
        return f"With `{best.name}`, {name} starts in {_starts(best)}, against {before} now."
    if tuning.goal == "compile":
        return f"With `{best.name}`, {name} compiled soonest in this process."
    if tuning.speedup is None or tuning.interval is None:
        return f"`{best.name}` looked fastest for {name}, but was not timed again."
    low, high = tuning.interval
    if tuning.busy:
        span = f"{low:.2f}x to {high:.2f}x"
        return f"With `{best.name}`, {name} is {span} as fast as now, on a busy machine."
    return (
        f"With `{best.name}`, {name} is {tuning.speedup:.2f}x as fast as now "
        f"({low:.2f} to {high:.2f}), in a second timing."
    )


def _starts(row: TuningRow) -> str:
    cold, second = (seconds(each.trusted_s) for each in row.starts)
    return f"{cold} cold and {second} the second time"


def sheet_of(tuning: Tuning) -> Sheet:
    is_settled = tuning.best and not (tuning.undecided or tuning.eager_wins)
    sheet = Sheet("Tuning", _headline(tuning), "good" if is_settled else "warning")
    sheet.add_call(tuning.call, tuning.location, private=True)
    starts = [each for row in tuning.rows for each in row.starts]
    rows = [_row(each, tuning, bool(starts)) for each in tuning.rows]
    sheet.add_table(rows, bars="cold start" if starts else "median")
    for row in tuning.rows:
        if row.error:
            sheet.blocks.append(Remark(f"`{row.name}`: {row.error}", "muted"))
        elif row.gives_up and (row.is_trade_off or row == tuning.best):
            is_offered = row == tuning.best or not row.median_s
            tone: Tone = "warning" if is_offered else "muted"
            sheet.blocks.append(Remark(f"`{row.name}`: {row.gives_up}", tone))
    caveats = ["Interrupted: these are the rows so far."] if tuning.interrupted else []
    caveats += [_BUSY_STARTS] if starts and starts[0].busy else []
    sheet.add_small_print([*caveats, *tuning.caveats], [*[_STARTS][: len(starts)], *tuning.notes])
    for recipe in tuning.recipes:
        sheet.blocks += [Remark(f"{recipe.label}:"), Patch(recipe.code)]
    return sheet


def _row(row: TuningRow, tuning: Tuning, has_starts: bool) -> Row:
    return {
        "options": row.name,
        "choice": _choice(row, tuning),
        "cold start": number(row.cold.trusted_s if row.cold else None, seconds),
        "second start": number(row.second.trusted_s if row.second else None, seconds),
        "median": Cell(TOO_BUSY) if row.withheld else number(row.median_s, seconds),
        **ratio_cells(row.speedup, row.interval, row.busy or row.withheld),
        "peak memory": number(row.peak_nbytes, nbytes),
        "compile": "" if has_starts else _compile_time(row),
        "graphs": number(row.graphs or None, str),
        "check": "" if row.is_eager else row.outcome,
    }


def _compile_time(row: TuningRow) -> Cell:
    cell = number(row.compile_s, seconds)
    cell.text += f" from the cache, which saved {seconds(row.saved_s)}" if row.saved_s else ""
    return cell


def _choice(row: TuningRow, tuning: Tuning) -> str:
    if row.is_eager:
        return "best" if tuning.eager_wins and tuning.goal != "compile" else ""
    if tuning.undecided:
        return ""
    if row == tuning.best:
        return "best compiled" if tuning.eager_wins else "best"
    return "trade-off" if row.is_trade_off and not row.withheld else ""
