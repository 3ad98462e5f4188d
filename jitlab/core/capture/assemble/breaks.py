"""A compile's graph breaks, and the code that they leave eager."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from jitlab.core.capture.assemble.graph import function_name
from jitlab.core.capture.compile_log import BreakLog, CompileLog
from jitlab.core.capture.parse.breaks import LoggedBreak, read_break
from jitlab.core.findings._breaks import record_of
from jitlab.core.report import Break, Cause, EagerCode
from jitlab.core.source.locations import (
    Frame,
    culprit_of,
    is_jitlab,
    is_plumbing,
    is_resume,
    is_torch,
    locate,
    place,
    trimmed,
)


def followed_site(compiled: CompileLog) -> str:
    """The site of the break that left this frame to be compiled apart, if one did."""
    return site_of(compiled.follows) if compiled.follows else ""


def site_of(compiled: CompileLog) -> str:
    """The site of the break at which a compile's graph ends, or else of the one it follows."""
    if not compiled.breaks:
        return followed_site(compiled)
    logged = _read(compiled.breaks[-1], compiled)
    return _site(logged)


def _read(log: BreakLog, compiled: CompileLog, stack: Sequence[Frame] = ()) -> LoggedBreak:
    logged = read_break(log.payload)
    # torch's own stack drops a caller that has the same name as a resumed function.
    logged.stack = (
        (log.scene and log.scene.stack) or logged.stack or list(stack or compiled.frame.stack)
    )
    return logged


def _site(logged: LoggedBreak) -> str:
    """A break is logged once for each frame that it passes through, and has one site in all."""
    frames = [frame for frame in logged.stack if not is_plumbing(frame.file)]
    outside_torch = [frame for frame in frames if not is_torch(frame.file)]
    places = dict.fromkeys(f"{f.file}:{f.line}" for f in (*outside_torch[-1:], *frames[-1:]))
    return " ".join([*places, logged.code or logged.reason])


def break_of(compiled: CompileLog, log: BreakLog, stack: Sequence[Frame] = ()) -> Break:
    """`stack` serves where the log has none of its own."""
    logged = _read(log, compiled, stack)
    found = Break(
        reason=logged.reason,
        location=locate(logged.stack) or locate(compiled.frame.stack),
        stack=trimmed(logged.stack),
        code=logged.code,
        explanation=logged.explanation,
        hints=logged.hints,
        context=logged.context,
        target=compiled.target,
        culprit=culprit_of(logged.stack),
        cause=replace(log.scene.cause, kind="unknown") if log.scene else Cause(),
        site=_site(logged),
        follows=followed_site(compiled),
        has_tensor_work=_has_tensor_work(compiled),
    )
    if logged.code == "gb0291" or not found.cause.expression:
        found.cause.callee = logged.callee
    found.cause.kind = record_of(found).kind
    return found


def read_breaks(compiled: CompileLog, logs: list[BreakLog]) -> Iterator[Break | EagerCode]:
    root, call = compiled.frame.stack[-1], locate(compiled.frame.stack[:-1])
    # A backend's refusal is logged twice, and the first time has only its traceback.
    for log in (each for each in logs if not each.payload.startswith("WON'T CONVERT")):
        found, logged = break_of(compiled, log), _read(log, compiled)
        yield found
        if is_jitlab(root.file) and call and _is_under_stock(logged) and found.cause.kind != "rnn":
            reason = "Dynamo cannot resume inside a stock torch.nn module"
            yield EagerCode(
                call, call.line, "skipped", reason, compiled.target, call, found.site, "stock"
            )
        elif logged.outcome != "resumed" and not (is_torch(root.file) or is_jitlab(root.file)):
            own = [f for f in logged.stack if (f.file, f.function) == (root.file, root.function)]
            start = own[-1] if own and logged.outcome == "not-resumed" else root
            outcome = "not-resumed" if is_resume(root.function) else logged.outcome
            eager = eager_frame(compiled, start, outcome, logged.obstacle or logged.reason)
            eager.follows, eager.obstacle = found.site, _obstacle(logged, log)
            yield eager


def _is_under_stock(logged: LoggedBreak) -> bool:
    """Whether the target's `forward` is torch's, and not only wrapped in one of its decorators."""
    start = max((n for n, frame in enumerate(logged.stack) if is_jitlab(frame.file)), default=0)
    entered = itertools.takewhile(lambda frame: is_torch(frame.file), logged.stack[start + 1 :])
    return any(frame.function == "forward" for frame in entered)


def _has_tensor_work(compiled: CompileLog) -> bool:
    if compiled.graphs.dynamo or compiled.work.eager:
        return True
    return (
        compiled.work.eager is None and compiled.frame.has_tensors and not compiled.frame.is_wrapper
    )


def _obstacle(logged: LoggedBreak, log: BreakLog) -> Any:
    if "loop" in logged.obstacle:
        return "loop"
    if "GenericContext" in logged.obstacle:
        return "with"
    return "try" if log.scene and "try" in log.scene.root_syntax else "unknown"


def eager_frame(compiled: CompileLog, start: Frame, cause: Any, reason: str) -> EagerCode:
    """The compiled frame's lines from `start` on."""
    location = replace(place(start), function=function_name(compiled))
    last_line = place(start._replace(line=max(compiled.frame.last_line, start.line))).line
    call = locate(compiled.frame.stack[:-1])
    eager = EagerCode(location, last_line, cause, reason, compiled.target, call)
    eager.has_tensor_work = compiled.work.eager != 0 and not compiled.frame.is_wrapper
    return eager


def eager_shares(compiles: list[CompileLog]) -> dict[str, float]:
    """By site, the part of a call's tensor work that each break left eager when last counted."""
    shares: dict[str, float] = {}
    for first in compiles:
        counted: dict[str, float] = {}
        for compiled, share in first.work.shares.items():
            site = site_of(compiled)
            counted[site] = counted.get(site, 0.0) + share
        shares |= counted
    return shares
