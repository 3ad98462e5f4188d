"""The wording and columns of a `Tuning`."""

from jitlab.core.report.experiments import Tuning, TuningRow
from jitlab.widgets.measured import Patch, Remark, Row, Sheet, number
from jitlab.widgets.units import nbytes, seconds


def _headline(tuning: Tuning) -> str:
    best, name = tuning.best, f"`{tuning.target}`"
    if best is None:
        return f"No way to compile {name} was shown to match eager."
    default = tuning.rows[0]
    if best == default:
        return f"Nothing that was tried is measurably better for {name} than the default."
    if default.outcome != "match":
        return f"By default, {name} is not shown to match eager. With `{best.name}` it does."
    if tuning.goal == "memory":
        sizes = (nbytes(each.peak_nbytes or 0) for each in (default, best))
        return f"With `{best.name}`, the peak of {name} falls from {' to '.join(sizes)}."
    if tuning.goal == "compile":
        times = (seconds(each.compile_s or 0) for each in (default, best))
        return f"With `{best.name}`, the compile of {name} falls from {' to '.join(times)}."
    if tuning.speedup is None or tuning.interval is None:
        return f"`{best.name}` looked fastest for {name}, but was not timed again."
    low, high = tuning.interval
    return (
        f"With `{best.name}`, {name} is {tuning.speedup:.2f}x as fast as now "
        f"({low:.2f} to {high:.2f}), when timed again."
    )


def sheet_of(tuning: Tuning) -> Sheet:
    sheet = Sheet("Tuning", _headline(tuning), "good" if tuning.best else "warning")
    sheet.add_call(tuning.call, tuning.location, private=True)
    sheet.add_table([_row(each, tuning) for each in tuning.rows], bars="median")
    for row in tuning.rows:
        if row.error:
            sheet.blocks.append(Remark(f"`{row.name}`: {row.error}", "muted"))
        elif row.gives_up and (row.is_trade_off or row == tuning.best):
            sheet.blocks.append(
                Remark(
                    f"`{row.name}`: {row.gives_up}", "warning" if row == tuning.best else "muted"
                )
            )
    eager = [f"Eager takes {seconds(tuning.eager_s)}."] if tuning.eager_s else []
    stopped = ["Interrupted: these are the rows so far."] if tuning.interrupted else []
    sheet.add_small_print(stopped, [*eager, *tuning.notes])
    if tuning.best:
        sheet.blocks += [Patch(tuning.line), Patch(tuning.code)]
    return sheet


def _row(row: TuningRow, tuning: Tuning) -> Row:
    return {
        "options": row.name,
        "median": number(row.median_s, seconds),
        "speed-up": number(row.speedup, "{:.2f}x".format),
        "peak memory": number(row.peak_nbytes, nbytes),
        "compile": number(row.compile_s, seconds),
        "graphs": number(row.graphs or None, str),
        "check": row.outcome,
        "choice": "best" if row == tuning.best else "trade-off" if row.is_trade_off else "",
    }
