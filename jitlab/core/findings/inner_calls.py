"""`not-compiled`: a module target waits for a call, while modules inside it do the work."""

from collections.abc import Iterator

from jitlab.core.findings._words import listed
from jitlab.core.report import Finding, Remedy, Report

_MOST_OFFERED = 3


def rule(report: Report) -> Iterator[Finding]:
    for target in report.targets:
        if target.status != "waiting" or not target.inner_calls:
            continue
        last, name = target.inner_calls[-1], target.name
        modules = [call.module for call in target.inner_calls]
        caller = f"`{name}.{last.method}`" if last.method else "this line"
        message = (
            f"`{name}` itself has not been called, so none of it is compiled: {caller} calls "
            f"{listed([f'`{each}`' for each in modules])} directly."
        )
        remedies = []
        if last.method == "forward":
            remedies.append(Remedy(f"Write `{name}(...)` for `{name}.forward(...)`."))
        if len(modules) <= _MOST_OFFERED:
            remedies.append(Remedy(f"Compile what does the work: `%%jit {' '.join(modules)}`."))
        elif last.method:
            remedies.append(Remedy(f"Compile the method: `%%jit {name}.{last.method}`."))
        else:
            remedies.append(Remedy("Compile a function of your own that makes these calls."))
        yield Finding("not-compiled", "warning", message, last.location, remedies=remedies)
