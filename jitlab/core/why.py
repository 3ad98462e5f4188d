"""Whether a call would reuse a compiled graph, answered from the guards alone."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.recompiles import failure_of
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.live.frame_names import probe_of
from jitlab.core.capture.live.guard_eval import rejections
from jitlab.core.capture.parse.guard_failures import read_miss
from jitlab.core.errors import UsageError
from jitlab.core.observers import OBSERVERS
from jitlab.core.report import GuardFailure, Why
from jitlab.core.source.locations import is_resume
from jitlab.core.targets.adopted import Adopted, compiled_for
from jitlab.core.targets.eviction import cached_of
from jitlab.core.targets.target import Compiled, Target
from jitlab.core.torch_api.dynamo_cache import CachedGraph, cached_graphs
from jitlab.core.torch_api.entrances import entrance_of
from jitlab.core.torch_api.hook_tables import tables_of


def why(subject: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Why:
    """Say whether `subject(*args, **kwargs)` would hit the cache, without compiling or running it.

    The answer holds for the present grad mode and other global state.
    """
    target = compiled_for(subject, OBSERVERS)
    if not isinstance(args, tuple | list):
        raise UsageError("`args` is a tuple of arguments: for one argument, write `(x,)`.")
    if inspect.ismethod(subject):
        args = (subject.__self__, *args)
    module, entered, first = _way_in(target, subject)
    _bind(entered, args, kwargs or {}, target.name, follow_wrapped=True)
    function, leading = _as_function(first)
    variables = _bind(function, (*leading, *args), kwargs or {}, target.name)
    variables |= inspect.getclosurevars(function).nonlocals

    compiles, code = target.journal.compiles, function.__code__
    if isinstance(target, Adopted):
        cached = list(target.usable(code))
    else:
        cached = sorted(cached_of(code, compiles), key=lambda pair: compiles.index(pair[1]))
    answer = Why(target.name, hit=False, notes=list(_notes(target, function, bool(cached))))
    if cached and module is not None and tables_of(module)["forward-pre"]:
        answer.notes.append(
            "The module's pre-hooks run first, and may change the arguments that `forward` gets."
        )
    # Dynamo tries the entries in the order of its cache.
    by_id = {entry.compile_id: compiled for entry, compiled in cached}
    for entry in cached_graphs(code):
        if entry.compile_id in by_id and entry.fits(variables):
            answer.hit, answer.graph = True, by_id[entry.compile_id].id
            return answer
    for entry, compiled in reversed(cached):
        answer.failures += _failures(entry, compiled, variables)
    return answer


def _way_in(target: Compiled, subject: Any) -> tuple[Any, Any, Any]:
    """The module whose hooks run before Dynamo starts, if there is one; the function whose
    signature the call must fit; and the first function that Dynamo compiles."""
    if not isinstance(target, Target):
        if (entrance := entrance_of(subject)) is None:
            raise UsageError(f"Give `why` what `torch.compile` returned for this `{target.name}`.")
        first = entrance.first_traced()
        forward = getattr(entrance.subject, "forward", None)
        is_wrapped = forward and getattr(first, "__wrapped__", None) is entrance.subject
        return (
            entrance.subject if first == forward else None,
            forward if is_wrapped else first,
            first,
        )
    if target.is_container and subject is target.subject:
        raise UsageError(f"`{target.name}` cannot be called. Ask about one of its blocks.")
    if not target.is_module:
        return None, target.entered, target.root
    module = subject if target.is_container else target.subject
    if target.is_stock:
        return None, module.forward, MethodType(target.root, module)
    return module, module.forward, module.forward


def _as_function(called: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function that runs, and what precedes the call's arguments."""
    if inspect.ismethod(called):
        return called.__func__, (called.__self__,)
    if not inspect.isfunction(called):
        return type(called).__call__, (called,)
    return called, ()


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


def _notes(target: Compiled, function: Any, has_entries: bool) -> Iterator[str]:
    compiles = target.journal.compiles
    parts = [compile_report(compiled) for compiled in compiles if compiled.outcome]
    if not has_entries:
        if not any(part.eager for part in parts):
            yield f"Nothing has been compiled for `{target.name}` yet."
        elif any(part.graphs for part in parts):
            yield (
                f"The first function of `{target.name}` runs eagerly. What it calls has graphs of "
                "its own, which depend on values computed during the call, so they cannot be "
                "predicted."
            )
        else:
            yield f"Dynamo gave up on `{target.name}`, so the call would run eagerly."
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
