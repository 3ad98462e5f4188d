"""Old spellings that Dynamo does not trace, each replaced by its equal in every call."""

import ast
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitlab.core.source.edits import Splice, Text
from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names

Resolve = Callable[[ast.expr], Any]
Spelling = Callable[[ast.Call, Text, Resolve], str | None]

_FACTORIES = (
    torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn, torch.eye, torch.arange,
    torch.linspace, torch.from_numpy, torch.zeros_like, torch.ones_like,
)  # fmt: skip


def _variable(call: ast.Call, text: Text, resolve: Resolve) -> str | None:
    """`Variable(x)` is `x.detach()`: it shares the memory of `x`, and has none of its history."""
    flags = [*call.args[1:], *(each.value for each in call.keywords if each.arg != "volatile")]
    if not call.args or any(ast.unparse(each) != "False" for each in flags):
        return None
    inner = call.args[0]
    is_new = isinstance(inner, ast.Call) and not inner.keywords
    is_new = is_new and any(resolve(inner.func) is each for each in _FACTORIES)  # type: ignore[attr-defined]
    is_cut_off = is_new or (isinstance(inner, ast.Attribute) and inner.attr == "data")
    return names.operand(inner, text) + ("" if is_cut_off else ".detach()")


def _forward_jacobian(call: ast.Call, text: Text, resolve: Resolve) -> str | None:
    return text.of(call).replace(text.of(call.func), "torch.func.jacrev", 1)


_TABLE: list[tuple[object, str, Spelling]] = [
    (torch.autograd.Variable, "Write `x.detach()` for `Variable(x)`", _variable),
    (torch.func.jacfwd, "Write `jacrev` for `jacfwd`", _forward_jacobian),
]


def modernised(problem: Problem) -> Iterator[Candidate]:
    """Where the line at fault has such a call, all those of its class or function are replaced."""
    place = problem.finding.culprit
    text, spots = problem.at(place) or problem.at(problem.finding.location) or (None, [])
    if text is None or not spots:
        return
    resolve = _resolver(text, problem)
    for function, what, spelling in _TABLE:
        if any(isinstance(n, ast.Call) and resolve(n.func) is function for n, _ in spots):
            new, line = text, spots[0].node.lineno  # type: ignore[attr-defined]
            while splice := next(_splices(new, line, function, spelling, resolve), None):
                new = new.edited([splice])
            if new != text:
                yield Candidate(what, edit(new, []))


def _splices(
    text: Text, line: int, function: object, spelling: Spelling, resolve: Resolve
) -> Iterator[Splice]:
    """Those in the definition at `line`, but for `__init__`, which is not traced or run again."""
    for node, ancestors in text.spots():
        scopes = [each for each in ancestors if isinstance(each, ast.FunctionDef)]
        if not (scopes and isinstance(node, ast.Call) and resolve(node.func) is function):
            continue
        is_here = text.outermost(node).lineno == line and scopes[-1].name != "__init__"
        if is_here and (new := spelling(node, text, resolve)):
            yield text.instead_of(node, new)


def _resolver(text: Text, problem: Problem) -> Resolve:
    """Gives the object that a dotted name of the file's stands for, or else None."""
    loaded = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    own = (each for each in loaded if each.get("__file__") == text.file)
    namespace = next(own, None) or problem.runner.program.scope

    def resolve(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = resolve(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, type(sys)) else None
        return namespace.get(node.id) if isinstance(node, ast.Name) else None

    return resolve
