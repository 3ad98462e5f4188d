"""`not-compiled`: code that was meant for the compiler, and runs as plain Python."""

from collections.abc import Iterator

from jitlab.core.findings import breaks
from jitlab.core.findings._words import in_library
from jitlab.core.report import EagerCode, Evidence, Finding, Report

_OBSTACLES = {
    "loop": (
        "Dynamo cannot resume from a graph break inside a loop",
        "If the break must stay, move the loop's body into a function of its own.",
    ),
    "stock": (
        "Dynamo cannot resume inside a stock `torch.nn` module, so its stock layers run eagerly",
        "If the break must stay, call the layers from a `forward` of your own.",
    ),
    "with": (
        "Dynamo cannot resume from a graph break inside this `with` block",
        "If the break must stay, move it out of the block.",
    ),
    "try": (
        "Dynamo cannot resume from a graph break inside a `try` block",
        "If the break must stay, move it out of the block.",
    ),
    "unknown": ("Dynamo could not resume after the graph break", ""),
}
_BY_KIND = {
    "rnn": "Dynamo skips a function that uses a built-in RNN",
    "exception": "it raised an exception while it was traced",
}


def rule(report: Report) -> Iterator[Finding]:
    causes = breaks.by_site(report)
    for code in report.eager:
        # A library's wrapper, or a frame that only calls others, loses nothing by being eager.
        is_idle = not code.has_tensor_work and in_library(code.location, report)
        if code.cause in ("skipped", "not-resumed") and not is_idle:
            yield _gave_up(code, causes.get(code.follows), report)

    if report.gaps:  # What the report lacks may be the very compile that seems to be missing.
        return

    if not (report.targets or report.graphs or report.breaks or report.failures):
        message = "Nothing was compiled: no compiled code ran, or all of it was cached."
        fix = "`torch.compile(module)` covers `module(...)` alone, not the module's other methods."
        yield Finding("not-compiled", "info", message, fix=fix)

    explained = {code.target for code in report.eager} | {hit.target for hit in report.limits}
    explained |= {failure.target for failure in report.failures}
    for target in report.targets:
        if target.status != "not-compiled" or target.name in explained:
            continue
        if any(found.target == target.name for found in report.breaks):
            message = (
                f"`{target.name}` compiled nothing: it does no tensor work between its breaks."
            )
            fix = ""
        else:
            message = (
                f"`{target.name}` ran, but compiled nothing: Dynamo found no tensor work "
                "that it could trace."
            )
            fix = "Start its name with `_`, or name the targets, to leave it alone."
        yield Finding("not-compiled", "info", message, target.location, fix)


def _is_slight(cause: Finding | None) -> bool:
    """Whether most of the call's tensor work is known to run in graphs all the same."""
    cost = (cause.caused_by or cause).cost if cause else None
    return cost is not None and cost.eager_share is not None and cost.eager_share < 0.5


def _gave_up(code: EagerCode, cause: Finding | None, report: Report) -> Finding:
    why, fix = _OBSTACLES[code.obstacle]
    why = _BY_KIND.get(cause.cause.kind, why) if cause and cause.cause else why
    name, is_library = f"`{code.location.function}`", in_library(code.location, report)
    if code.obstacle == "stock":
        what = f"`{code.target}` is not compiled as a whole"
    elif _is_slight(cause):
        part = name if code.cause == "skipped" else f"The rest of {name}"
        what = f"{part} runs as plain Python, and what it calls is compiled piece by piece"
    elif code.cause == "skipped":
        what = f"All of {name} runs eagerly"
    else:
        start = code.location if is_library else f"line {code.location.line}"
        what = f"The rest of {name}, from {start}, runs eagerly"
    harmless = cause is not None and cause.severity == "info" and not code.has_tensor_work
    return Finding(
        code="not-compiled",
        severity="info" if harmless else "warning",
        message=f"{what}: {why}.",
        location=code.call if is_library and code.call else code.location,
        fix="" if is_library or harmless else fix,
        evidence=Evidence("pipeline"),
        culprit=code.location,
        caused_by=cause and (cause.caused_by or cause),
    )
