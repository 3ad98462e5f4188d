"""The wording and columns of a `Bench`."""

from jitlab.core.findings.timing import outcome
from jitlab.core.report import Bench
from jitlab.core.report.measurements import SizeTiming, SweepPoint, Timing, reference_of, trusted
from jitlab.widgets.measured import Cell, Remark, Row, Sheet, Tone, number
from jitlab.widgets.split import add_split
from jitlab.widgets.units import count, nbytes, roughly, seconds

TOO_BUSY = "too busy"
_TONES: dict[str, Tone] = {"faster": "good", "no-difference": "info"}


def sheet_of(bench: Bench) -> Sheet:
    if not bench.timings:
        headline = f"`{bench.target}` was not timed: {bench.baseline.error}"
        return Sheet("Benchmark", headline, "warning")
    best, *others = sorted(bench.timings.values(), key=lambda timing: -(timing.speedup or 0))
    sheet = Sheet("Benchmark", outcome(bench, best), _TONES.get(best.verdict, "warning"))
    sheet.blocks += [Remark(outcome(bench, timing)) for timing in others]
    sheet.add_call(bench.call, bench.location, all(t.private for t in bench.timings.values()))
    shown = trusted(bench.baseline, bench.timings.values())
    timings = (bench.baseline, *bench.timings.values())
    sheet.add_table([_row(each, each in shown) for each in timings], bars="median")
    if bench.sweep:
        sheet.add_table([_sweep_row(point) for point in bench.sweep])
        sheet.blocks += [Remark(_crossover(bench, name)) for name in bench.timings]
    if bench.sizes:
        sheet.add_table([_size_row(point) for point in bench.sizes])
    for timing in bench.timings.values():
        if timing.split:
            add_split(sheet, timing.split, with_times=not timing.is_withheld)
        prefix = f"{timing.name}: " if others else ""
        sheet.blocks += [Remark(prefix + r.text, "", r.fix, r.location) for r in timing.reasons]
    stopped = ["Interrupted: these are the rounds so far."] if bench.interrupted else []
    threads = f", {count(bench.threads, 'thread')}" if bench.device == "cpu" else ""
    rounds = count(len(bench.baseline.samples_s), "interleaved round")
    sheet.add_small_print(
        [*stopped, *bench.caveats], [*bench.notes, f"{rounds} on {bench.device}{threads}."]
    )
    return sheet


def _row(timing: Timing, is_trusted: bool) -> Row:
    repaid = number(timing.break_even_calls or None, lambda calls: count(int(calls), "call"))
    faults = f"{timing.page_faults:,.0f} (about {seconds(timing.page_fault_s)})"
    has_faults = timing.page_fault_s and is_trusted
    return {
        "": timing.name,
        "median": _median(timing, is_trusted),
        **_ratios(timing),
        "compile": number(timing.compile_s, seconds),
        "repaid after": "never" if timing.verdict == "slower" else repaid,
        "peak memory": number(timing.peak_nbytes, nbytes),
        "page faults": Cell(faults, timing.page_faults) if has_faults else "",
    }


def _median(timing: Timing, is_trusted: bool) -> Cell:
    if is_trusted:
        return number(timing.median_s, seconds)
    return Cell(TOO_BUSY if timing.median_s else "not timed")


def _ratios(timing: Timing) -> dict[str, Cell]:
    if timing.verdict == "ran-eagerly":
        return ratio_cells(None, None, False)
    return ratio_cells(timing.speedup, timing.interval, timing.busy)


def ratio_cells(
    speedup: float | None, interval: tuple[float, float] | None, busy: bool
) -> dict[str, Cell]:
    """On a busy machine the interval stands alone, since the ratio itself may be far off."""
    return {
        "speed-up": number(None if busy else speedup or None, lambda ratio: f"{_ratio(ratio)}x"),
        "95% interval": Cell(" to ".join(map(_ratio, interval or ()))),
    }


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _sweep_row(point: SweepPoint) -> Row:
    shown = trusted(point.baseline, point.timings.values())
    row = {"size": Cell(f"{point.size:,}", point.size)}
    row[point.baseline.name] = _median(point.baseline, point.baseline in shown)
    for name, timing in point.timings.items():
        cell = _median(timing, timing in shown)
        speedup, interval = _ratios(timing).values()
        if timing in shown and (ratio := speedup.text or interval.text):
            cell.text += f" ({ratio})"
        row[f"{name} backend" if name in row else name] = cell  # One is itself called "eager".
    return row


def _size_row(point: SizeTiming) -> Row:
    shown = trusted(point.baseline, [point.timing])
    medians = {t.name: _median(t, t in shown) for t in (point.baseline, point.timing)}
    return {"other sizes": point.sizes, **medians, **_ratios(point.timing)}


def _crossover(bench: Bench, name: str) -> str:
    if name in bench.crossovers:
        size = roughly(bench.crossovers[name])
        return f"{name} overtakes {reference_of(bench)} at a size of about {size}."
    wins = [f"{point.size:,}" for point in bench.sweep if point.timings[name].verdict == "faster"]
    if len(wins) == len(bench.sweep):
        return f"{name} is faster at every size."
    return f"{name} is measurably faster {'only at ' + '; '.join(wins) if wins else 'at no size'}."
