"""Old spellings that Dynamo does not trace, each replaced by its equal in every call."""

import ast
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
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
_ARRAYS = (
    np.array, np.asarray, np.zeros, np.ones, np.full, np.eye, np.arange, np.linspace, np.stack,
    np.concatenate,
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


def _typed_constructor(dtype: torch.dtype | None) -> Spelling:
    """Dynamo takes a size for data in `torch.FloatTensor(x.size())`, and fails on an array.

    One argument of no evident type may be a size, a count, data or a tensor to share memory with.
    """

    def spelling(call: ast.Call, text: Text, resolve: Resolve) -> str | None:
        rest = ", ".join([*[f"dtype={dtype}"] * bool(dtype), 'device="cpu"'])
        if len(call.args) != 1 or call.keywords:
            return None
        if _is_size(given := call.args[0]):
            return f"torch.empty({text.of(given)}, {rest})"
        if dtype and (isinstance(given, ast.List | ast.ListComp) or _is_array(given, resolve)):
            return f"torch.as_tensor({text.of(given)}, {rest})"
        return None

    return spelling


def _is_size(node: ast.expr) -> bool:
    match node:
        case ast.Subscript(inner, ast.Slice()):
            return _is_size(inner)
        case ast.Attribute(_, "shape") | ast.Call(ast.Attribute(_, "size"), [], []):
            return True
    return False


def _is_array(node: ast.expr, resolve: Resolve) -> bool:
    return isinstance(node, ast.Call) and any(resolve(node.func) is each for each in _ARRAYS)


_TYPES = {
    torch.FloatTensor: torch.float32, torch.DoubleTensor: torch.float64, torch.Tensor: None,
    torch.HalfTensor: torch.float16, torch.LongTensor: torch.int64, torch.IntTensor: torch.int32,
    torch.ByteTensor: torch.uint8, torch.BoolTensor: torch.bool,
}  # fmt: skip
_TABLE: list[tuple[object, str, Spelling]] = [
    (torch.autograd.Variable, "Write `x.detach()` for `Variable(x)`", _variable),
    (torch.func.jacfwd, "Write `jacrev` for `jacfwd`", _forward_jacobian),
    *(
        (kind, f"Give `torch.{kind.__name__}` its modern spelling", _typed_constructor(dtype))
        for kind, dtype in _TYPES.items()
    ),
]


def modernised(problem: Problem) -> Iterator[Candidate]:
    """Where the line at fault has such a call, all those of its class or function are replaced.

    A call that is traced wrongly shows only in an error or a result, so then any line counts.
    """
    for text, line, suspects in _suspects(problem):
        resolve = _resolver(text, problem)
        called = [resolve(each.func) for each in suspects if isinstance(each, ast.Call)]
        for function, what, spelling in _TABLE:
            new, is_called = text, any(each is function for each in called)
            while is_called and (
                splice := next(_splices(new, line, function, spelling, resolve), None)
            ):
                new = new.edited([splice])
            if new != text:
                yield Candidate(what, edit(new, []))


def _suspects(problem: Problem) -> Iterator[tuple[Text, int, list[ast.AST]]]:
    """The nodes that may be at fault, with their text and the first line of their definition."""
    finding = problem.finding
    found = [problem.at(finding.culprit) or problem.at(finding.location)]
    if finding.code == "mismatch":
        stages = (g.stages["dynamo"] for g in problem.report.graphs if "dynamo" in g.stages)
        places = (place for stage in stages for node in stage.nodes for place in node.stack)
        found += map(problem.at, {(each.file, each.function): each for each in places}.values())
    for text, spots in filter(None, found):
        for whole in (each.node for each in spots[:1] if isinstance(each.node, ast.stmt)):
            is_anywhere = finding.code in ("mismatch", "compile-error")
            yield text, whole.lineno, [*ast.walk(whole)] if is_anywhere else [s.node for s in spots]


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
