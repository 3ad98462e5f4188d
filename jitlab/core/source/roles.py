"""What an expression is part of, and what later code needs of its value."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from jitlab.core.source.syntax import FUNCTIONS, LOOPS, Spot, has_slice, references

_REPORTING = re.compile(r"print|_?warnings\.warn|logging\.[\w.]+|transformers\.utils\.logging\.\w+")
_GRADIENTS = ("torch.autograd.grad", "torch.autograd.backward")
_PARTIAL = re.compile(
    r"(a|arg)?(max|min)|topk|kthvalue|gather|scatter\w*|index_\w+|take\w*|embedding|one_hot|"
    r"multinomial|cholesky|inv|inverse|solve|eigh?|svd|(binary_)?cross_entropy|nll_loss"
)
"""The operations that raise for some values, or for a tensor that is empty."""


class Calls:
    """What is known of the functions that some code calls. Of source alone, nothing is."""

    def name(self, call: ast.Call) -> str:
        """The full name of the function. It is empty if that is not known."""
        return ""

    def entered(self, call: ast.Call) -> "Callee | None":
        """The function, if it is the user's own."""
        return None


class Callee(NamedTuple):
    definition: ast.FunctionDef
    given: dict[str, ast.expr]
    """The arguments of the call, by the names of their parameters."""
    calls: Calls


def roles(spot: Spot, calls: Calls) -> list[str]:
    """What the node is part of, in the words of `Cause.syntax`."""
    found, child = [], spot.node
    if isinstance(child, ast.BoolOp) or isinstance(spot.ancestors[0], ast.BoolOp):
        found.append("logic")
    written = [child, *getattr(child, "targets", ()), getattr(child, "target", None)]
    if any(isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store) for each in written):
        found.append("store")
    for parent in spot.within_function:
        if getattr(parent, "test", None) is child:
            found += _branch_roles(parent, calls) + ["optional"] * _may_give_none(parent, spot)
            found += ["guard"] * any(_may_raise(n, calls) for n in _guarded_by(parent, spot))
        elif isinstance(parent, LOOPS) and child is not getattr(parent, "iter", None):
            found.append("loop")
        elif isinstance(parent, ast.Try | ast.With) and isinstance(child, ast.stmt):
            found.append(type(parent).__name__.lower())
        elif isinstance(parent, ast.Call) and (role := _argument_role(parent, calls)):
            found.append(role)
        elif isinstance(parent, ast.Subscript) and child is parent.slice and not has_slice(child):
            found.append("key")
        else:
            found += sorted(_fate_of_operand(spot, parent, calls))
        child = parent
    if isinstance(spot.scope, FUNCTIONS) and _uses_gradients(spot.scope, calls):
        found.append("autograd")
    return list(dict.fromkeys(found))


def _uses_gradients(scope: ast.AST, calls: Calls) -> bool:
    return any(
        (isinstance(node, ast.Call) and calls.name(node) in _GRADIENTS)
        or (isinstance(node, ast.Attribute) and node.attr in ("grad", "backward"))
        for node in ast.walk(scope)
    )


def _branch_roles(branch: ast.AST, calls: Calls) -> list[str]:
    if isinstance(branch, ast.While):
        return ["while", "loop"]
    if isinstance(branch, ast.Assert):
        return ["assert"]
    if isinstance(branch, ast.If) and not branch.orelse:
        only_reports = all(_only_reports(each, calls) for each in branch.body)
        if isinstance(branch.body[-1], ast.Raise) or only_reports:
            return ["if", "check", *["reports"] * only_reports]
        if isinstance(branch.body[-1], ast.Break):
            return ["if", "exit"]
    has_effects = any(map(_is_effect, ast.walk(branch)))
    divides = any(isinstance(each, ast.Div) for each in ast.walk(branch))
    rebinds = any(isinstance(n, ast.Attribute) and _is_effect(n) for n in _assigned_in(branch))
    return ["if", *["effects"] * has_effects, *["rebinds"] * rebinds, *["division"] * divides]


def _assigned_in(node: ast.AST) -> Iterator[ast.AST]:
    assignments = (each for each in ast.walk(node) if isinstance(each, ast.Assign))
    return (part for each in assignments for target in each.targets for part in ast.walk(target))


def _may_give_none(branch: ast.AST, spot: Spot) -> bool:
    """Whether `branch` chooses between None and some other value."""
    given: list[ast.expr | None] = []
    if isinstance(branch, ast.IfExp):
        given = [branch.body, branch.orelse]
    elif isinstance(branch, ast.If):
        # Without an `else`, the other side of a `return` is the statement after the `if`.
        block = getattr(spot.ancestors[spot.ancestors.index(branch) + 1], "body", [])
        after = block[block.index(branch) + 1 :][:1] if branch in block else []
        other = branch.orelse or (after if isinstance(branch.body[-1], ast.Return) else [])
        last = [branch.body[-1], *other[-1:]]
        given = [each.value for each in last if isinstance(each, ast.Return | ast.Assign)]
    return [each is None or ast.unparse(each) == "None" for each in given].count(True) == 1


def _guarded_by(branch: ast.AST, spot: Spot) -> Iterator[ast.AST]:
    """All that runs or not as `branch` decides. After an early exit, that is the rest too."""
    sides: list[ast.AST] = []
    if isinstance(branch, ast.IfExp):
        sides = [branch.body, branch.orelse]
    elif isinstance(branch, ast.If):
        sides = [*branch.body, *branch.orelse]
        block = getattr(spot.ancestors[spot.ancestors.index(branch) + 1], "body", [])
        if isinstance(branch.body[-1], ast.Return | ast.Continue) and branch in block:
            sides += block[block.index(branch) + 1 :]
    return (node for side in sides for node in ast.walk(side))


def _may_raise(node: ast.AST, calls: Calls) -> bool:
    match node:
        case ast.Call() if callee := calls.entered(node):
            inside = (n for each in callee.definition.body for n in ast.walk(each))
            return any(_may_raise(each, callee.calls) for each in inside)
        case ast.Subscript(_, index, ast.Load()):
            parts = index.elts if isinstance(index, ast.Tuple) else [index]
            return any(any(references(p)) for p in parts if not isinstance(p, ast.Slice))
        case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
            return not isinstance(divisor, ast.Constant)
        case ast.Call(ast.Attribute(_, name)):
            return bool(_PARTIAL.fullmatch(name))
    return isinstance(node, ast.Assert | ast.Raise)


def _is_effect(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_store or isinstance(node, ast.Expr | ast.Continue | ast.Break | ast.Raise)


def _only_reports(statement: ast.stmt, calls: Calls) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and _argument_role(call, calls) == "message"


def _argument_role(call: ast.Call, calls: Calls) -> str:
    name = calls.name(call)
    if _REPORTING.fullmatch(name):
        return "message"
    return "range" if name == "range" else ""


def _fate_of_operand(spot: Spot, parent: ast.AST, calls: Calls) -> set[str]:
    """What becomes of the value at `spot`, which `parent` assigns, returns or passes on."""
    is_list = getattr(getattr(spot.node, "func", None), "attr", "") == "tolist"
    if isinstance(parent, ast.Assign):
        end = parent.end_lineno or parent.lineno, parent.end_col_offset or 0
        return _fate(_stored(parent), end, spot.scope, calls, is_list)
    return _fate_in_call(parent, {ast.unparse(spot.node)}, calls, is_list)


def _fate(
    names: set[str], end: tuple[int, int], scope: ast.AST, calls: Calls, is_list: bool
) -> set[str]:
    """Whether a line of `scope` after `end` "steers" by the variables, and if they are "returned".

    With `is_list` their lengths are known, so that a loop over one needs no value.
    """
    found: set[str] = set()
    for node in sorted((each for each in ast.walk(scope) if _start(each) > end), key=_start):
        is_range = isinstance(node, ast.Call) and _argument_role(node, calls) == "range"
        if isinstance(node, ast.Assign | ast.AugAssign) and _is_made_of(node.value, names):
            names = names | _stored(node)
        elif (is_range or _head(node) is not node) and _needs(_head(node), names):
            if not (is_list and isinstance(node, ast.For | ast.comprehension)):
                return {"steers"}
            names = names | _stored(node.target)
        else:
            found |= _fate_in_call(node, names, calls, is_list)
    return found


def _fate_in_call(node: ast.AST, names: set[str], calls: Calls, is_list: bool) -> set[str]:
    """The same for a value that leaves its function, as a result or as an argument."""
    if isinstance(node, ast.Return) and node.value:
        parts = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
        return {"returned" for each in parts if _is_made_of(each, names)}
    if isinstance(node, ast.Call) and _needs(node, names) and (callee := calls.entered(node)):
        passed = {name for name, each in callee.given.items() if _is_made_of(each, names)}
        return _fate(passed, (0, 0), callee.definition, callee.calls, is_list) - {"returned"}
    return set()


def _head(node: ast.AST) -> ast.AST:
    """The test of a branch, what a loop goes over, or else `node`."""
    return getattr(node, "test", getattr(node, "iter", node))


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(_head(node), "lineno", 0), getattr(_head(node), "col_offset", 0)


def _stored(statement: ast.AST) -> set[str]:
    variables = (n for n in ast.walk(statement) if isinstance(n, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in variables if isinstance(each.ctx, ast.Store)}


def _is_made_of(value: ast.expr, names: set[str]) -> bool:
    """Mixed with other variables, a number most often goes into a tensor, and steers no more."""
    called = (each.func for each in ast.walk(value) if isinstance(each, ast.Call))
    functions = {each for call in called for each in references(call)}
    known = {n for each in ast.walk(value) if ast.unparse(each) in names for n in ast.walk(each)}
    others = (each for each in references(value) if each not in functions | known)
    return _needs(value, names) and all(_needs(each, names) for each in others)


def _needs(node: ast.AST, names: set[str]) -> bool:
    """Whether `node` needs the value or the size of one of the variables, and not just its sort."""
    match node:
        case ast.Name() | ast.Attribute() | ast.Call() | ast.Subscript() if (
            ast.unparse(node) in names
        ):
            return True
        case (
            ast.Compare(_, [ast.Is() | ast.IsNot()])
            | ast.Call(ast.Name("isinstance"))
            | ast.Attribute(_, "dtype" | "device" | "ndim" | "dim" | "requires_grad" | "is_cuda")
        ):
            return False
    return any(_needs(child, names) for child in ast.iter_child_nodes(node))
