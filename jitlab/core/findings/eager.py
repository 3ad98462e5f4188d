"""`not-compiled`: code that was meant for the compiler, and runs as plain Python."""

from collections.abc import Iterator

from jitlab.core.report import EagerCode, Evidence, Finding, Report

_OBSTACLES = {
    "loop": (
        "Dynamo cannot resume from a graph break inside a loop",
        "Remove the break, or move the loop's body into a function of its own and compile that.",
    ),
    "Observed exception": (
        "it raised an exception while it was traced",
        "Once the error is fixed, run the cell again.",
    ),
    "stock torch.nn": (
        "Dynamo cannot resume inside a stock `torch.nn` module, so its stock layers run eagerly",
        "Remove the break, or call the layers from a `forward` of your own.",
    ),
    "context manager": (
        "Dynamo cannot resume from a graph break inside this `with` block",
        "Remove the break, or move it out of the block.",
    ),
    "": (
        "Dynamo cannot resume from its graph break, as happens inside `try` and most `with` blocks",
        "Remove the break, or move the code around it into a function of its own.",
    ),
}


def rule(report: Report) -> Iterator[Finding]:
    for code in report.eager:
        if code.cause in ("skipped", "not-resumed"):
            yield _gave_up(code)

    if not (report.targets or report.graphs or report.breaks or report.failures or report.gaps):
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
                f"`{target.name}` ran, but compiled nothing: Dynamo saw no tensor work in it. "
                "It also passes over generators and `async` functions."
            )
            fix = "Start its name with `_`, or name the targets, to leave it alone."
        yield Finding("not-compiled", "info", message, target.location, fix)


def _gave_up(code: EagerCode) -> Finding:
    why, fix = next(words for key, words in _OBSTACLES.items() if key in code.reason)
    name = f"`{code.location.function}`"
    if "stock" in code.reason:
        what = f"Part of `{code.target}` is not compiled"
    elif code.cause == "skipped":
        what = f"All of {name} runs eagerly"
    else:
        what = f"The rest of {name}, from line {code.location.line}, runs eagerly"
    in_library = code.location.cell is None and code.call and "-packages" in code.location.file
    location = code.call if in_library else code.location
    return Finding(
        "not-compiled", "warning", f"{what}: {why}.", location, fix, Evidence("pipeline")
    )
