"""The test of an `if` or a loop, as a boolean tensor."""

import ast
import re
from collections.abc import Iterator

from jitlab.core.source.edits import Text
from jitlab.core.source.syntax import Spot
from jitlab.experiments.fix.change import Change, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names

_PREDICATES = re.compile(r"any|all|is(nan|inf|finite|close)|logical_\w+|[gl][te]|eq|ne")
_REDUCTIONS = ("sum", "mean", "max", "min", "amax", "amin", "any", "all", "norm", "std", "var")


def tests_at(problem: Problem) -> Iterator[tuple[Text, Spot]]:
    """The innermost `if`, `while` or `assert` of the user's whose test is at fault, if any."""
    place = problem.finding.culprit
    if not (place and (found := problem.at(place))):
        return
    text, spots = found
    wanted = problem.cause.expression.removesuffix("...").partition("(...)")[0]
    for spot in reversed(spots):
        test = getattr(spot.node, "test", None)
        is_here = test and test.lineno <= place.line <= test.end_lineno
        if test and is_here and (wanted in text.of(test) or wanted in ast.unparse(test)):
            if isinstance(spot.scope, ast.FunctionDef | ast.Lambda):
                yield text, spot
            return


def choices_at(problem: Problem) -> Iterator[tuple[Text, Spot]]:
    """The same, if the test chooses between two ways to go on."""
    if problem.cause.kind in ("branch", "random-branch", "empty-shortcut"):
        yield from tests_at(problem)


def reversed_tests(problem: Problem) -> Iterator[tuple[Change, ast.expr]]:
    """The changes so far and one that reverses the test at fault, with that test."""
    for text, spot in tests_at(problem):
        may_not_end = any(isinstance(each, ast.While) for each in spot.loops)
        if isinstance(node := spot.node, ast.If | ast.IfExp | ast.Assert) and not may_not_end:
            reverse = text.instead_of(node.test, f"not ({text.of(node.test)})")
            yield problem.run.change.then(edit(text, [reverse])), node.test


def predicate(test: ast.expr, text: Text, negated: bool = False) -> str | None:
    """None for `and` and `or`, whose later operand the earlier may be there to guard."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return predicate(inner, text, not negated)
        case ast.Call(ast.Name("bool"), [inner]) | ast.Call(ast.Attribute(inner, "item")):
            return predicate(inner, text, negated)
        case ast.BoolOp(op, values) if not any(map(_may_raise, values[1:])):
            parts = [predicate(value, text) for value in values]
            joined = (" & " if isinstance(op, ast.And) else " | ").join(f"({p})" for p in parts)
            return None if None in parts else f"~({joined})" if negated else joined
        case ast.BoolOp():
            return None
    is_boolean = isinstance(test, ast.Compare) or (
        isinstance(test, ast.Call) and _PREDICATES.fullmatch(names.callee_of(test))
    )
    code = text.of(test) if is_boolean and not negated else names.operand(test, text)
    code = code.replace(".item()", "") + ("" if is_boolean else ".bool()")
    code = f"({code})" if "\n" in code else code
    return f"~{code}" if negated else code


def _may_raise(node: ast.expr) -> bool:
    """Whether `node` is more than sums, means and comparisons, which no values make fail."""
    calls = (names.callee_of(n) for n in ast.walk(node) if isinstance(n, ast.Call))
    is_total = all(
        c in ("sum", "mean", "abs", "norm", "item") or _PREDICATES.fullmatch(c) for c in calls
    )
    return not is_total or any(
        isinstance(n, ast.Subscript | ast.FloorDiv | ast.Mod) for n in ast.walk(node)
    )


def is_scalar(node: ast.expr, scope: ast.AST) -> bool:
    """Whether `node` is a tensor with no dimensions, whatever the function is given."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), name), [_], []) if name in _REDUCTIONS:
            return True
        case ast.Call(ast.Attribute(ast.Name("torch"), "rand"), [ast.Tuple([]) | ast.List([])], []):
            return True
        case ast.Call(ast.Attribute(inner, name), [], []):
            return name in _REDUCTIONS or (name in ("item", "abs") and is_scalar(inner, scope))
        case ast.Compare(left, [_], [right]) | ast.BinOp(left, _, right):
            sides = [each for each in (left, right) if names.read(each)]
            return bool(sides) and all(is_scalar(each, scope) for each in sides)
        case ast.UnaryOp(_, inner):
            return is_scalar(inner, scope)
        case ast.Name(name) if name not in names.parameters(scope):
            made = [
                n
                for n in ast.walk(scope)
                if isinstance(n, ast.stmt)
                and name
                in names.bound(*getattr(n, "targets", ()), getattr(n, "target", ast.Pass()))
            ]
            only = made[0] if len(made) == 1 and isinstance(made[0], ast.Assign) else None
            return bool(
                only and name not in names.read(only.value) and is_scalar(only.value, scope)
            )
    return False
