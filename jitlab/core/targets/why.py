"""Whether a call would reuse a compiled graph, answered from the guards alone."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.recompiles import failure_of
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.live.frame_names import probe_of
from jitlab.core.capture.live.guard_eval import rejections
from jitlab.core.capture.parse.guard_failures import read_miss
from jitlab.core.errors import UsageError
from jitlab.core.report import GuardFailure, Why
from jitlab.core.source.locations import is_resume
from jitlab.core.targets.eviction import cached_of
from jitlab.core.targets.target import Target, target_for
from jitlab.core.torch_api.dynamo_cache import CachedGraph
from jitlab.core.torch_api.hook_tables import tables_of


def why(subject: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Why:
    """Say whether `subject(*args, **kwargs)` would hit the cache, without compiling or running it.

    The answer holds for the present grad mode and other global state.
    """
    target = target_for(subject)
    if not isinstance(args, tuple | list):
        raise UsageError("`args` is a tuple of arguments: for one argument, write `(x,)`.")
    if inspect.ismethod(subject):
        args = (subject.__self__, *args)
    if target.is_container and subject is target.subject:
        raise UsageError(f"`{target.name}` cannot be called. Ask about one of its blocks.")
    module = subject if target.is_container else target.subject
    entered = module.forward if target.is_module else target.entered
    _bind(entered, args, kwargs or {}, target.name, follow_wrapped=True)
    function, leading = _first_frame(target, module)
    variables = _bind(function, (*leading, *args), kwargs or {}, target.name)
    variables |= inspect.getclosurevars(function).nonlocals

    compiles = target.journal.compiles
    cached = list(cached_of(function.__code__, compiles))
    answer = Why(target.name, hit=False, notes=list(_notes(target, function, bool(cached))))
    for entry, compiled in cached:
        if entry.fits(variables):
            answer.hit, answer.graph = True, compiled.id
            return answer
    for entry, compiled in sorted(cached, key=lambda pair: -compiles.index(pair[1])):
        answer.failures += _failures(entry, compiled, variables)
    return answer


def _first_frame(target: Target, module: Any) -> tuple[Any, tuple[Any, ...]]:
    """The first function that Dynamo compiles on a call, and what precedes the call's arguments."""
    if target.is_stock:
        return target.root, (module,)
    function = module.forward if target.is_module else target.root
    if inspect.ismethod(function):
        return function.__func__, (function.__self__,)
    if not inspect.isfunction(function):
        return type(function).__call__, (function,)
    return function, ()


def _bind(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name: str,
    follow_wrapped: bool = False,
) -> dict[str, Any]:
    try:
        bound = inspect.signature(function, follow_wrapped=follow_wrapped).bind(*args, **kwargs)
    except ValueError:  # A built-in function has no signature to check against.
        return {}
    except TypeError as error:
        raise UsageError(f"`{name}` cannot be called like this: {error}.") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _notes(target: Target, function: Any, has_entries: bool) -> Iterator[str]:
    compiles = target.journal.compiles
    parts = [compile_report(compiled) for compiled in compiles if compiled.outcome]
    if not has_entries:
        skipped = any(part.eager for part in parts)
        yield (
            f"Dynamo gave up on `{target.name}`, so the call would run eagerly."
            if skipped
            else f"Nothing has been compiled for `{target.name}` yet."
        )
        return
    for hook in target.report().hooks:
        if hook.placement == "skipped" and not hook.removed:
            yield f"A cached graph would skip the hook `{hook.name}` on `{hook.owner}`."
    if any(part.limits for part in parts):
        yield "It has reached its recompile limit: a call that misses runs eagerly."
    later = [c for c in compiles if c.frame.code and c.frame.code() is not function.__code__]
    if any(part.breaks for part in parts) or any(
        is_resume(c.frame.stack[-1].function) for c in later
    ):
        yield (
            "This covers the code up to the first graph break. The frames that resume after it "
            "are guarded on values computed during the call, so they cannot be predicted."
        )
    if target.is_module and tables_of(target.subject)["forward-pre"] and not target.is_stock:
        yield "The module's pre-hooks run first, and may change the arguments that `forward` gets."


def _failures(
    cached: CachedGraph, compiled: CompileLog, variables: dict[str, Any]
) -> list[GuardFailure]:
    # torch stops at the first guard that fails, so the others are evaluated from their text.
    scope, first = {**cached.scope(), "L": variables}, cached.first_failure(variables)
    reasons = list(first) if len(first) == 1 else []
    reasons += rejections(compiled.guards.tree, scope, with_modules=True)
    probe = probe_of(variables, scope["G"])
    failures: dict[str, GuardFailure] = {}
    for reason in reasons or first:
        failure = failure_of(read_miss(compiled.torch_id, reason, probe), compiled, compiled)
        failures.setdefault(failure.source, failure)
    return list(failures.values())
