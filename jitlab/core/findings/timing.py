"""What `bench` found."""

from collections.abc import Iterator

from jitlab.core.report import Bench, Evidence, Finding, Report
from jitlab.core.report.measurements import Timing

_DISTORTIONS = ("recompile", "fallback", "page-faults")


def rule(report: Report) -> Iterator[Finding]:
    for bench in {(each.target, each.backward): each for each in report.benches}.values():
        if not bench.timings:
            message = f"`{bench.target}` was not timed. {bench.baseline.error}"
            yield Finding("not-measured", "warning", message, bench.location)
        for timing in bench.timings.values():
            yield from _findings(bench, timing)


def outcome(bench: Bench, timing: Timing) -> str:
    name = f"`{bench.target}` with {timing.name}{', forward and backward,' * bench.backward}"
    at = f" at size {bench.sweep[-1].size:,}" if bench.sweep else ""
    if timing.speedup is None:
        return f"{name} could not be timed{at}. {timing.error}"
    low, high = timing.interval or (1, 1)
    noisy = " The times are too noisy to rule one out: try a longer `--budget`." * (
        high > 1.25 * low
    )
    return {
        "faster": f"{name} is {timing.speedup:.2f}x as fast as eager{at}.",
        "slower": f"{name} is slower than eager{at}: it takes {1 / timing.speedup:.2f}x as long.",
        "no-difference": f"{name} shows no measurable difference from eager{at}.{noisy}",
        "ran-eagerly": f"{name} fell back to eager{at}, so there is no speed-up to measure.",
    }[timing.verdict]


def _findings(bench: Bench, timing: Timing) -> Iterator[Finding]:
    evidence = Evidence("timing")
    causes = [reason for reason in timing.reasons if reason.cause not in _DISTORTIONS]
    parts = [outcome(bench, timing), *(reason.text for reason in causes)]
    if timing.break_even_calls:
        parts.append(f"Compiling is repaid after {timing.break_even_calls:,} calls.")
    message, fix = " ".join([*parts, *bench.caveats, *bench.notes]), causes[0].fix if causes else ""
    location = next((reason.location for reason in causes if reason.location), bench.location)
    if timing.verdict == "slower":
        yield Finding("slower", "warning", message, location, fix, evidence)
    elif timing.verdict == "failed":
        yield Finding("not-measured", "warning", message, location, fix, evidence)
    else:
        yield Finding("timed", "info", message, location, fix, evidence)
    for reason in timing.reasons:
        if reason.cause in _DISTORTIONS:
            yield Finding(
                "timing-distorted",
                "info" if reason.cause == "page-faults" else "warning",
                f"Timing `{bench.target}` with {timing.name}: {reason.text}",
                reason.location or bench.location,
                reason.fix,
                evidence,
            )
