"""Branches that can go: a shortcut past work that does nothing, and a check that only raises."""

import ast
from collections.abc import Iterator

from jitlab.core.source.edits import Text
from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names
from jitlab.experiments.fix.rewrites.conditions import choices_at, predicate, tests_at

_ALWAYS = (
    "The write then happens in every call, and raises for a tensor that autograd needs unchanged "
    "or whose dtype cannot hold the value."
)
_ON_EMPTY = (
    "The code after it then runs on empty tensors too. An operation such as `max` raises on those, "
    "and its parameters get zeros for a gradient, not None."
)


def dropped(problem: Problem) -> Iterator[Candidate]:
    for text, spot in choices_at(problem):
        node = spot.node
        if not isinstance(node, ast.If) or node.orelse:
            return
        skips = len(node.body) == 1 and isinstance(node.body[0], ast.Continue)
        splice = text.instead_of_block([node], "" if skips else text.block(node.body))
        mask = _mask_of(node.test, text, wants_none=skips)
        work = names.siblings(spot)[1] if skips else node.body
        if mask and work and all(_is_idle_without(mask, each, text) for each in work):
            yield Candidate("Drop the shortcut", edit(text, [splice]), inexact=_ALWAYS)
        elif work and (
            problem.cause.kind == "empty-shortcut" or (mask and f"[{mask}]" in text.block(work))
        ):
            yield Candidate("Drop the shortcut", edit(text, [splice]), _ON_EMPTY)


def _mask_of(test: ast.expr, text: Text, wants_none: bool) -> str | None:
    """The mask of which `test` asks whether any element is set, or whether none is."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return _mask_of(inner, text, not wants_none)
        case ast.Call(ast.Attribute(ast.Name("torch"), "any"), [mask], []) if not wants_none:
            return text.of(mask)
        case ast.Call(ast.Attribute(mask, "any"), [], []) if not wants_none:
            return text.of(mask)
    return None


def _is_idle_without(mask: str, statement: ast.stmt, text: Text) -> bool:
    """Whether `statement` only puts a constant where `mask` is set."""
    match statement:
        case ast.Assign([ast.Subscript(_, index)], value):
            return text.of(index) == mask and _is_constant(value)
        case ast.Assign(
            [ast.Name(name)], ast.Call(ast.Attribute(ast.Name(same), "masked_fill"), [given, value])
        ):
            return name == same and text.of(given) == mask and _is_constant(value)
        case ast.Expr(ast.Call(ast.Attribute(_, "masked_fill_"), [given, value])):
            return text.of(given) == mask and _is_constant(value)
    return False


def _is_constant(value: ast.expr) -> bool:
    return set(names.read(value)) <= {"float", "math"}


def asserted(problem: Problem) -> Iterator[Candidate]:
    for text, spot in tests_at(problem):
        match node := spot.node:
            case ast.Assert(test, message):
                holds = predicate(test, text)
            case ast.If(test, [ast.Raise(error)], []):
                holds = predicate(test, text, negated=True)
                message = error.args[0] if isinstance(error, ast.Call) and error.args else None
            case _:
                return
        said = text.of(message) if isinstance(message, ast.Constant) else repr(ast.unparse(test))
        if holds:
            splice = text.instead_of_block([node], f"torch._assert_async({holds}, {said})")
            alters = (
                "It raises a `RuntimeError`, and on a GPU one that the process cannot recover from."
            )
            yield Candidate("Use `torch._assert_async`", edit(text, [splice]), alters)
