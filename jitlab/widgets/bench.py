"""How a `Bench` shows itself."""

from jitlab.core.findings.timing import outcome
from jitlab.core.report import Bench
from jitlab.core.report.measurements import Timing
from jitlab.widgets.measured import Remark, Sheet, Table, roughly
from jitlab.widgets.units import count, nbytes, seconds

_KINDS = {"faster": "good", "no-difference": "info"}
_HEADER = [
    "",
    "median",
    "speed-up",
    "95% interval",
    "compile",
    "repaid after",
    "peak memory",
    "page faults",
]


def text(bench: Bench) -> str:
    return _sheet(bench).text()


def mimebundle(bench: Bench) -> dict[str, str]:
    return _sheet(bench).mimebundle()


def _sheet(bench: Bench) -> Sheet:
    if not bench.timings:
        return Sheet(f"`{bench.target}` was not timed: {bench.baseline.error}", "warning")
    best, *others = sorted(bench.timings.values(), key=lambda timing: -(timing.speedup or 0))
    sheet = Sheet(outcome(bench, best), _KINDS.get(best.verdict, "warning"))
    sheet.blocks += [Remark(outcome(bench, timing)) for timing in others]
    sheet.blocks.append(
        Table(_HEADER, [_row(t) for t in (bench.baseline, *bench.timings.values())])
    )
    if bench.sweep:
        sheet.blocks += [
            _sweep(bench),
            *(Remark(_crossover(bench, name)) for name in bench.timings),
        ]
    for timing in bench.timings.values():
        prefix = f"{timing.name}: " if others else ""
        for reason in timing.reasons:
            place = f" ({reason.location})" if reason.location else ""
            sheet.blocks.append(Remark(prefix + reason.text + place, fix=reason.fix))
    stopped = ["Interrupted: these are the rounds so far."] if bench.interrupted else []
    threads = f", {count(bench.threads, 'thread')}" if bench.device == "cpu" else ""
    rounds = count(len(bench.baseline.samples_s), "interleaved round")
    sheet.add_small_print(
        [*stopped, *bench.caveats], [*bench.notes, f"{rounds} on {bench.device}{threads}."]
    )
    return sheet


def _row(timing: Timing) -> list[str]:
    repaid = count(timing.break_even_calls, "call") if timing.break_even_calls else ""
    faults = f"{timing.page_faults:,.0f} (about {seconds(timing.page_fault_s)})"
    return [
        timing.name,
        seconds(timing.median_s) if timing.median_s else "not timed",
        _speedup(timing),
        " to ".join(map(_ratio, timing.interval)) if timing.interval else "",
        "" if timing.compile_s is None else seconds(timing.compile_s),
        "never" if timing.verdict == "slower" else repaid,
        "" if timing.peak_nbytes is None else nbytes(timing.peak_nbytes),
        faults if timing.page_fault_s else "",
    ]


def _speedup(timing: Timing) -> str:
    return f"{_ratio(timing.speedup)}x" if timing.speedup else ""


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _sweep(bench: Bench) -> Table:
    rows = [
        [
            f"{point.size:,}",
            seconds(point.baseline.median_s),
            *(
                f"{seconds(t.median_s)} ({_speedup(t)})" if t.speedup else "not timed"
                for t in point.timings.values()
            ),
        ]
        for point in bench.sweep
    ]
    return Table(["size", "eager", *bench.timings], rows)


def _crossover(bench: Bench, name: str) -> str:
    if name in bench.crossovers:
        return f"{name} overtakes eager at a size of about {roughly(bench.crossovers[name])}."
    wins = [f"{point.size:,}" for point in bench.sweep if point.timings[name].verdict == "faster"]
    if len(wins) == len(bench.sweep):
        return f"{name} is faster at every size."
    return f"{name} is measurably faster {'only at ' + '; '.join(wins) if wins else 'at no size'}."
