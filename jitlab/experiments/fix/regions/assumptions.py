"""A flag or a count that is read from a tensor, fixed to the value that the calls have."""

import ast
from collections.abc import Iterator

import torch

from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.regions.region import statement_at
from jitlab.experiments.fix.regions.visits import visited
from jitlab.experiments.fix.rewrites import names


def assumed(problem: Problem) -> Iterator[Candidate]:
    place, cause = problem.finding.culprit, problem.cause
    is_of_data = problem.found_break and cause.excerpts and cause.kind != "random-branch"
    text = problem.text_of(place.file) if place and is_of_data else None
    if not (place and text and (spot := statement_at(text, place.line))):
        return
    statement, function = spot.node, spot.scope
    assert isinstance(statement, ast.stmt) and isinstance(function, ast.FunctionDef)
    parts = (each for each in ast.walk(statement) if isinstance(each, ast.expr))
    node = next((each for each in parts if ast.unparse(each) == cause.excerpts[0].part), None)
    # The check goes above the statement, where it must run as often as the expression does.
    if node is None or text.of(statement).startswith(("elif", "while")):
        return
    tensor = _tensor_in(node)
    if tensor is node and node is not getattr(statement, "test", None):
        return  # Later code takes it for a tensor.
    with visited(problem, text, function) as visits:
        try:
            code = ast.unparse(tensor)
            found = [eval(code, v.globals, v.variables) for v in visits[statement.lineno]]
        except Exception:  # It stands in a comprehension, or behind a test that guards it.
            return
    whole = [t for t in found if torch.is_tensor(t) and not t.is_floating_point()]
    values = {each.item() if each.numel() == 1 else None for each in whole}
    if len(whole) == len(found) and len(values) == 1 and None not in values:
        value, shown = values.pop(), text.of(tensor)
        check = f"{names.operand(tensor, text)} == {value}, {f'{code} is not {value}'!r}"
        splices = [text.before(statement, f"torch._assert_async({check})")]
        yield Candidate(
            f"Take `{shown}` to be {value}",
            edit(text, [*splices, text.instead_of(node, repr(value))]),
            inexact=f"It raises a `RuntimeError` in any call in which `{shown}` is not {value}.",
        )


def _tensor_in(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(inner, "item"), []) | ast.Call(
            ast.Name("int" | "bool"), [inner]
        ):
            return _tensor_in(inner)
    return node
