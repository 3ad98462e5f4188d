"""`not-compiled`: code that was meant for the compiler, and runs as plain Python."""

import re
from collections.abc import Iterator

from jitlab.core.report import EagerCode, Evidence, Finding, Report

_OBSTACLES = {
    "loop": (
        "Dynamo cannot resume from a graph break inside a loop",
        "Remove the break, or move the loop's body into a function of its own and compile that.",
    ),
    "RNN, GRU": (
        "Dynamo skips a function that uses a built-in RNN",
        "Call the RNN from an uncompiled function, and compile the layers around it.",
    ),
    "Observed exception|Failed to find name": (
        "it raised an exception while it was traced",
        "Once the error is fixed, run the cell again.",
    ),
    "stock torch.nn": (
        "Dynamo cannot resume inside a stock `torch.nn` module, so its stock layers run eagerly",
        "Remove the break, or call the layers from a `forward` of your own.",
    ),
    "context manager|GenericContext": (
        "Dynamo cannot resume from a graph break inside this `with` block",
        "Remove the break, or move it out of the block.",
    ),
    "": (
        "Dynamo could not resume after its graph break",
        "Remove the break. If it is inside a `try` or `with` block, move it out.",
    ),
}


def rule(report: Report) -> Iterator[Finding]:
    for code in report.eager:
        if code.cause in ("skipped", "not-resumed"):
            yield _gave_up(code)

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


def _gave_up(code: EagerCode) -> Finding:
    why, fix = next(words for key, words in _OBSTACLES.items() if re.search(key, code.reason))
    name = f"`{code.location.function}`"
    in_library = code.location.cell is None and code.call and "-packages" in code.location.file
    if "stock" in code.reason:
        what = f"`{code.target}` is not compiled as a whole"
    elif code.cause == "skipped":
        what = f"All of {name} runs eagerly"
    else:
        start = code.location if in_library else f"line {code.location.line}"
        what = f"The rest of {name}, from {start}, runs eagerly"
    location = code.call if in_library else code.location
    return Finding(
        "not-compiled", "warning", f"{what}: {why}.", location, fix, Evidence("pipeline")
    )
