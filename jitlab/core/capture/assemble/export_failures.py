"""All that stands in the way of an export: its own error, and what a draft went on to find."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from jitlab.core.capture.assemble.breaks import break_of
from jitlab.core.capture.assemble.export_sizes import SYMBOL, Sizes
from jitlab.core.capture.assemble.failures import advise, logged_stack, place_failure, quoted_lines
from jitlab.core.capture.assemble.graph import function_name
from jitlab.core.capture.compile_log import BreakLog, CompileLog, Obstacle, Scene
from jitlab.core.capture.parse import constraint_errors
from jitlab.core.capture.parse.constraint_errors import Violation
from jitlab.core.findings import _export_advice, _export_causes
from jitlab.core.findings._remedies import tried
from jitlab.core.report import Cause, Experiment, Failure, Location, Remedy
from jitlab.core.report.exports import Dimension
from jitlab.core.source import syntax
from jitlab.core.source.locations import Frame, culprit_of, is_library, locate
from jitlab.core.source.roles import Calls, roles
from jitlab.core.torch_api.trace_records import Kind

_UNEXPLAINED = ("export-error", "export-setup")
_LOOK_FURTHER = (
    "`%jit_fix` on the call of `export` tries the model in eager, looks for more obstacles behind "
    "this one, and tries fixes."
)


def export_failures(compiled: CompileLog) -> list[Failure]:
    export = compiled.export
    assert export is not None
    failures = list(_failures(compiled))
    drafted = [failure for draft in export.drafts for failure in _failures(draft)]
    # An error of no known kind may be the draft's own.
    known = [failure for failure in drafted if failure.cause.kind not in _UNEXPLAINED]
    if export.drafts and export.strict and not drafted:
        for failure in failures:
            failure.cause.experiments.append(Experiment("option", "`strict=False`", cured=True))
            advise(
                failure,
                [tried(failure.cause.experiments[-1]), Remedy(f"To stay strict: {failure.fix}")],
            )
    for failure in known if export.strict else ():
        if all(failure.culprit != each.culprit for each in failures):
            failure.summary += " That was seen with `strict=False`. Strict export may accept it."
    distinct: dict[object, Failure] = {}
    for failure in (*failures, *known):
        is_of_a_size = failure.cause.kind in _export_causes.OF_A_SIZE
        key = failure.culprit, is_of_a_size and failure.cause.callee
        # Strict export's error has lost its operands, which the draft has seen.
        if key not in distinct or (failure.cause.operands and not distinct[key].cause.operands):
            distinct[key] = failure
    told = {failure.cause.detail for failure in failures}
    stops = [f.cause.detail for f in drafted if f not in known and f.cause.detail not in told]
    if failures and stops:
        failures[0].summary += f" There may be more obstacles, as its draft failed: {stops[0]}"
    if failures and not (export.drafts or export.is_build):
        other_mode = " `strict=False` is among them." if export.strict else ""
        failures[-1].fix = f"{failures[-1].fix} {_LOOK_FURTHER}{other_mode}".lstrip()
    return list(distinct.values())


def _failures(compiled: CompileLog) -> Iterator[Failure]:
    assert compiled.export is not None and compiled.outcome is not None
    for obstacle in compiled.export.obstacles:
        yield _of_obstacle(compiled, obstacle)
    error, message = compiled.outcome.error, compiled.outcome.message
    if error is None:
        return
    read = constraint_errors.read_violations
    if violations := [*read(message)] or [*read(compiled.export.violated)]:
        sizes = Sizes(compiled, {})
        yield from (_of_violation(compiled, sizes, violation) for violation in violations)
    else:
        scene = compiled.error.scene
        stack = scene.stack if scene else [*logged_stack(compiled), *compiled.error.own_stack]
        # Without a scene, the line that starts `forward` says that no line is known to be at fault.
        if scene is None and stack == list(compiled.frame.stack):
            stack = stack[:-1]
        yield _of_error(compiled, error, message, scene, stack)


def _failure(compiled: CompileLog, error: str, message: str, cause: Cause) -> Failure:
    traceback = compiled.error.traceback
    return Failure(
        error, message, "unknown", "", traceback=traceback, cause=cause, is_of_export=True
    )


def _of_obstacle(compiled: CompileLog, obstacle: Obstacle) -> Failure:
    stack = obstacle.scene.stack if obstacle.scene else [*compiled.frame.stack, *obstacle.stack]
    if obstacle.kind is Kind.ASSUMED_VALUE:
        message = f"Could not guard on data-dependent expression {obstacle.subject}"
        return _of_error(compiled, "GuardOnDataDependentSymNode", message, obstacle.scene, stack)
    cause = replace(obstacle.scene.cause) if obstacle.scene else Cause()
    cause.kind = "no-fake-kernel" if obstacle.kind is Kind.NO_FAKE else "fake-mismatch"
    cause.callee, cause.detail = _export_causes.operator_name(obstacle.subject), obstacle.reason
    return _worded(compiled, _failure(compiled, "RuntimeError", obstacle.subject, cause), stack)


def _of_error(
    compiled: CompileLog, error: str, message: str, scene: Scene | None, stack: list[Frame]
) -> Failure:
    assert compiled.export is not None
    cause = replace(scene.cause, experiments=[]) if scene else Cause()
    failure = _failure(compiled, error, message, cause)
    if _export_causes.classify(cause, error, message, compiled.export.is_build):
        callers = compiled.frame.stack[:-1]
        if cause.kind == "export-error" and scene and culprit_of(stack) == culprit_of(callers):
            cause.kind = "export-setup"
        if cause.kind in _export_causes.OF_THE_CALL:
            stack, cause.expression = list(callers), ""
        return _worded(compiled, failure, stack)
    found = break_of(compiled, BreakLog(message, scene), stack)
    failure.cause, failure.location, failure.culprit = found.cause, found.location, found.culprit
    failure.cause.experiments = []
    lines = quoted_lines(found)
    for file, source in lines.sources.items():
        source.lines = compiled.frame.lines.get(file, {}) | {
            n: t for n, t in source.lines.items() if t
        }
    failure.summary, failure.fix = _export_advice.word_break(found, lines, function_name(compiled))
    return failure


def _worded(compiled: CompileLog, failure: Failure, stack: list[Frame]) -> Failure:
    place_failure(failure, stack)
    failure.fault, failure.summary, failure.fix = _export_advice.word(
        failure.cause, function_name(compiled)
    )
    return failure


def _of_violation(compiled: CompileLog, sizes: Sizes, violation: Violation) -> Failure:
    assert compiled.outcome is not None and compiled.outcome.error is not None
    plain = compiled.frame.names.plain
    named = [plain(source) for source in violation.sources]
    dimensions = [
        each for name in dict.fromkeys(named) for each in sizes.dimensions if each.name == name
    ]
    dimensions = dimensions or [
        each for each in sizes.dimensions if each.declared in violation.names
    ]
    cause = Cause(violation.kind, callee=_export_advice.name_dimensions(dimensions, violation.kind))
    failure = _failure(compiled, compiled.outcome.error, violation.text, cause)
    failure.location = cause.related = locate(compiled.frame.stack[:-1])
    lines: tuple[Location | None, Location | None]
    if violation.kind == "fixed-dim":
        lines = next(((d.location, d.culprit) for d in dimensions if d.culprit), (None, None))
        cause.detail = str(dimensions[0].example if dimensions else "its example's size")
    else:
        lines = sizes.lines(_stack_of_guard(compiled, sizes, dimensions, violation))
        guard = constraint_errors.SOURCE.sub(lambda s: plain(s[0]), violation.guard)
        cause.detail = f"`{guard}`" if guard else plain(violation.text)
    if lines[1] is not None and violation.kind != "size-one-dim":
        failure.location, failure.culprit = lines[0] or failure.location, lines[1]
        cause.expression = _export_advice.statement_at(lines[1], compiled.frame.lines)
        cause.syntax = roles(spot, Calls()) if (spot := syntax.spot_of(lines[1])) else []
    roots = {root for d in dimensions for root in re.findall(r"\w+", d.declared)}
    fixes = constraint_errors.suggested_fixes(compiled.outcome.message)
    own = [fix for fix in fixes if fix.partition(" =")[0].lstrip("_") in roots]
    failure.fault, failure.summary, failure.fix = _export_advice.word(
        cause, function_name(compiled), own, bool(lines[1] and is_library(lines[1].file))
    )
    return failure


def _stack_of_guard(
    compiled: CompileLog, sizes: Sizes, dimensions: list[Dimension], violation: Violation
) -> tuple[Frame, ...]:
    """torch words a violated guard anew, so it is known by its symbols, numbers and relation."""
    assert compiled.export is not None
    symbols = set(filter(None, map(sizes.symbol_of, dimensions)))
    guard = constraint_errors.SOURCE.sub("", violation.guard)
    numbers = {int(n) + step for n in re.findall(r"\d+", guard) for step in (-1, 0, 1)}

    def fits(code: str) -> bool:
        if not symbols or not symbols <= set(SYMBOL.findall(code)):
            return False
        if violation.kind == "equal-dims":
            return code.startswith("Eq")
        relation = "Eq" if "==" in guard else "Ne" if "!=" in guard else ""
        own = {int(n) for n in re.findall(r"\b\d+\b", code)}
        same_relation = code.startswith(relation) if relation else not code.startswith(("Eq", "Ne"))
        return same_relation and ("Mod" in code) == ("%" in guard) and (not guard or own <= numbers)

    fitting = [each.stack for code, each in compiled.export.guards.items() if fits(code)]
    # Of several limits, the last to be added is the tightest.
    return fitting[0 if violation.kind == "equal-dims" else -1] if fitting else ()
