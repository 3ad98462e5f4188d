"""The wording and columns of a `Bench`."""

from jitlab.core.findings.timing import outcome
from jitlab.core.report import Bench
from jitlab.core.report.measurements import SizeTiming, SweepPoint, Timing, reference_of
from jitlab.widgets.measured import Cell, Remark, Row, Sheet, Tone, number
from jitlab.widgets.split import add_split
from jitlab.widgets.units import count, nbytes, roughly, seconds

_TONES: dict[str, Tone] = {"faster": "good", "no-difference": "info"}


def sheet_of(bench: Bench) -> Sheet:
    if not bench.timings:
        headline = f"`{bench.target}` was not timed: {bench.baseline.error}"
        return Sheet("Benchmark", headline, "warning")
    best, *others = sorted(bench.timings.values(), key=lambda timing: -(timing.speedup or 0))
    sheet = Sheet("Benchmark", outcome(bench, best), _TONES.get(best.verdict, "warning"))
    sheet.blocks += [Remark(outcome(bench, timing)) for timing in others]
    sheet.add_call(bench.call, bench.location, all(t.private for t in bench.timings.values()))
    sheet.add_table([_row(t) for t in (bench.baseline, *bench.timings.values())], bars="median")
    if bench.sweep:
        sheet.add_table([_sweep_row(point) for point in bench.sweep])
        sheet.blocks += [Remark(_crossover(bench, name)) for name in bench.timings]
    if bench.sizes:
        sheet.add_table([_size_row(point) for point in bench.sizes])
    for timing in bench.timings.values():
        if timing.split:
            add_split(sheet, timing.split)
        prefix = f"{timing.name}: " if others else ""
        sheet.blocks += [Remark(prefix + r.text, "", r.fix, r.location) for r in timing.reasons]
    stopped = ["Interrupted: these are the rounds so far."] if bench.interrupted else []
    threads = f", {count(bench.threads, 'thread')}" if bench.device == "cpu" else ""
    rounds = count(len(bench.baseline.samples_s), "interleaved round")
    sheet.add_small_print(
        [*stopped, *bench.caveats], [*bench.notes, f"{rounds} on {bench.device}{threads}."]
    )
    return sheet


def _row(timing: Timing) -> Row:
    repaid = number(timing.break_even_calls or None, lambda calls: count(int(calls), "call"))
    faults = f"{timing.page_faults:,.0f} (about {seconds(timing.page_fault_s)})"
    return {
        "": timing.name,
        "median": number(timing.median_s, seconds) if timing.median_s else "not timed",
        "speed-up": _speedup(timing),
        "95% interval": " to ".join(map(_ratio, timing.interval)) if timing.interval else "",
        "compile": number(timing.compile_s, seconds),
        "repaid after": "never" if timing.verdict == "slower" else repaid,
        "peak memory": number(timing.peak_nbytes, nbytes),
        "page faults": Cell(faults, timing.page_faults) if timing.page_fault_s else "",
    }


def _speedup(timing: Timing) -> Cell:
    return number(timing.speedup or None, lambda speedup: f"{_ratio(speedup)}x")


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _sweep_row(point: SweepPoint) -> Row:
    size, eager = Cell(f"{point.size:,}", point.size), number(point.baseline.median_s, seconds)
    row = {"size": size, point.baseline.name: eager}
    for name, timing in point.timings.items():
        timed = Cell(f"{seconds(timing.median_s)} ({_speedup(timing).text})", timing.median_s)
        # One backend is itself called "eager".
        row[f"{name} backend" if name in row else name] = (
            timed if timing.speedup else Cell("not timed")
        )
    return row


def _size_row(point: SizeTiming) -> Row:
    row: dict[str, str | Cell] = {"other sizes": point.sizes}
    row |= {t.name: number(t.median_s, seconds) for t in (point.baseline, point.timing)}
    return row | {key: _row(point.timing)[key] for key in ("speed-up", "95% interval")}


def _crossover(bench: Bench, name: str) -> str:
    if name in bench.crossovers:
        size = roughly(bench.crossovers[name])
        return f"{name} overtakes {reference_of(bench)} at a size of about {size}."
    wins = [f"{point.size:,}" for point in bench.sweep if point.timings[name].verdict == "faster"]
    if len(wins) == len(bench.sweep):
        return f"{name} is faster at every size."
    return f"{name} is measurably faster {'only at ' + '; '.join(wins) if wins else 'at no size'}."
