"""`hook-skipped` and `hook-frozen`: callbacks that silently behave otherwise than in eager."""

from collections.abc import Iterator

from jitlab.core.report import CustomFunction, Evidence, Finding, Hook, Remedy, Report

_NAMED_OWNERS = 3


def rule(report: Report) -> Iterator[Finding]:
    # One line often registers a hook on every layer, and two targets may share a module.
    skipped: dict[object, list[Hook]] = {}
    for hook in report.hooks:
        if hook.placement == "skipped":
            skipped.setdefault((hook.name, hook.kind, hook.location), []).append(hook)
    yield from map(_skipped, skipped.values())

    frozen = [
        *(f for hook in report.hooks for f in _frozen(hook, f"The hook `{hook.name}`")),
        *(f for each in report.functions for f in _frozen(each, f"`{each.name}.backward`")),
    ]
    yield from {(finding.message, finding.location): finding for finding in frozen}.values()


def _skipped(hooks: list[Hook]) -> Finding:
    hook = hooks[0]
    call = f" in the call at {hook.skipped_in}" if hook.skipped_in else ""
    if hook.owner == "*":
        message = (
            f"The global {hook.kind} hook `{hook.name}` did not run{call} for the modules that "
            "the graph inlines. They were compiled without it, and torch does not check for new "
            "global hooks."
        )
    else:
        owners = list(dict.fromkeys(f"`{each.owner}`" for each in hooks))
        listed = ", ".join(owners[:_NAMED_OWNERS])
        if len(owners) > _NAMED_OWNERS:
            listed += f" and {len(owners) - _NAMED_OWNERS} more"
        message = (
            f"The {hook.kind} hook `{hook.name}` on {listed} did not run{call}. The graph was "
            "compiled without it, and torch does not check whether a module has gained its first "
            f"{hook.kind} hook."
        )
    evidence = Evidence("hooks", hook.graph, hook.name)
    location = hook.location or hook.skipped_in
    can_guard = hook.target is not None or hook.owner != "*"
    remedies = [Remedy(_fix(hook), options={"guard_hooks": "True"} if can_guard else {})]
    return Finding("hook-skipped", "error", message, location, evidence=evidence, remedies=remedies)


def _fix(hook: Hook) -> str:
    if hook.target is not None:
        return (
            f"Compile with `%%jit {hook.target} --guard-hooks` (`guard_hooks=True` in "
            "`jitlab.jit`), or register the hook before the first call."
        )
    if hook.owner == "*":
        return "Register the hook before the first call, or call `torch.compiler.reset()` after."
    return (
        "Set `torch._dynamo.config.skip_nnmodule_hook_guards = False` before compiling, or "
        "register the hook before the first call."
    )


def _frozen(reader: Hook | CustomFunction, title: str) -> Iterator[Finding]:
    for value in reader.frozen:
        message = (
            f"{title} used `{value.source}` = {value.used}, its value during forward, though it "
            f"was {value.current} by the time of backward. Eager would use the new value."
        )
        fix = "Change it before the forward call, or after backward."
        if isinstance(reader, Hook):
            fix += " With `--compiled-autograd` the hook reads it during backward."
        evidence = Evidence("hooks", reader.graph, reader.name)
        location = value.location or reader.location
        yield Finding("hook-frozen", "warning", message, location, fix, evidence)
