"""The syntax around a place in the source."""

import ast
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Iterator, Mapping
from dis import Positions
from typing import NamedTuple

from jitlab.core.report import Location
from jitlab.core.source.cells import cell_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_REPORTING = re.compile(r"print|_?warnings\.warn|logging\.[\w.]+|transformers\.utils\.logging\.\w+")
_GRADIENTS = ("torch.autograd.grad", "torch.autograd.backward")
_PARTIAL = re.compile(
    r"(a|arg)?(max|min)|topk|kthvalue|gather|scatter\w*|index_\w+|take\w*|embedding|one_hot|"
    r"multinomial|cholesky|inv|inverse|solve|eigh?|svd|(binary_)?cross_entropy|nll_loss"
)
"""The operations that raise for some values, or for a tensor that is empty."""
_LONGEST = 70

Resolve = Callable[[ast.Call], str]
"""Gives the full name of the function that a call refers to. It is empty if that is not known."""


class Spot(NamedTuple):
    """A node, with those that it is part of."""

    node: ast.AST
    ancestors: tuple[ast.AST, ...]
    """Innermost first."""

    @property
    def within_function(self) -> list[ast.AST]:
        return list(itertools.takewhile(lambda n: not isinstance(n, _FUNCTIONS), self.ancestors))

    @property
    def scope(self) -> ast.AST:
        """The enclosing function, or else the whole file."""
        return next((n for n in self.ancestors if isinstance(n, _FUNCTIONS)), self.ancestors[-1])

    @property
    def owner(self) -> ast.ClassDef | None:
        return next((n for n in self.ancestors if isinstance(n, ast.ClassDef)), None)

    @property
    def loops(self) -> list[ast.stmt | ast.expr]:
        return [node for node in self.within_function if isinstance(node, _LOOPS)]


def tree_of(file: str) -> ast.Module | None:
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:  # It has been edited since it ran.
        return None


def spot_at(file: str, positions: Positions) -> Spot | None:
    """The smallest node that covers `positions`. For a branching statement, it is the test."""
    tree = tree_of(file)
    if tree is None or positions.lineno is None:
        return None
    start = (positions.lineno, positions.col_offset or 0)
    end = (positions.end_lineno or start[0], positions.end_col_offset or 0)
    if positions.col_offset is None:
        text = linecache.getline(file, start[0])
        start = end = (start[0], len(text) - len(text.lstrip()))
    path: list[ast.AST] = [tree]
    while inner := next((n for n in _placed_children(path[-1]) if _covers(n, start, end)), None):
        if start == end and isinstance(inner, ast.expr) and isinstance(path[-1], ast.stmt):
            break
        path.append(inner)
    if isinstance(path[-1], ast.If | ast.While | ast.IfExp | ast.Assert):
        path.append(path[-1].test)
    while _has_slice(path[-1]):
        path.pop()
    return Spot(path[-1], tuple(path[-2::-1])) if path[1:] else None


def _has_slice(index: ast.AST) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return any(isinstance(each, ast.Slice) for each in parts)


def spot_on(file: str, line: int) -> Spot | None:
    """The statement on a line."""
    spot = spot_at(file, Positions(line))
    if spot and isinstance(spot.node, ast.FunctionDef) and spot.node.body[0].lineno == line:
        return Spot(spot.node.body[0], (spot.node, *spot.ancestors))
    return spot


def spot_of(location: Location) -> Spot | None:
    """The statement at `location`, whose line in a cell is the gutter's."""
    lines = cell.lines if (cell := cell_of(location.file)) else ()
    line = lines.index(location.line) + 1 if location.line in lines else location.line
    return spot_on(location.file, line)


def statement_at(location: Location) -> str:
    """The text of the statement at `location`. It is empty if the source is not at hand."""
    spot = spot_of(location)
    return text_of(spot.node, location.file) if spot else ""


def has_handler(location: Location) -> bool:
    """Whether `location` is in a `try` of its function that has an `except`."""
    spot = spot_of(location)
    chain = [spot.node, *spot.within_function] if spot else []
    in_function = spot is not None and isinstance(spot.scope, _FUNCTIONS)
    pairs = itertools.pairwise(chain)
    return in_function and any(
        isinstance(p, ast.Try) and p.handlers and c in p.body for c, p in pairs
    )


def _placed_children(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for child in ast.iter_child_nodes(node):
        # Before Python 3.12, each part of an f-string claims the place of the whole.
        if isinstance(child, ast.stmt | ast.expr) and not isinstance(node, ast.JoinedStr):
            yield child
        else:
            yield from _placed_children(child)


def _covers(node: ast.stmt | ast.expr, start: tuple[int, int], end: tuple[int, int]) -> bool:
    last = (node.end_lineno or node.lineno, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= start and end <= last


def text_of(node: ast.AST, file: str) -> str:
    """The node on one line. A call that is too long loses its arguments, and a block its body."""
    text = ast.unparse(node).partition("\n")[0].removesuffix(":")
    if isinstance(node, ast.expr | ast.stmt) and node.lineno == node.end_lineno:
        line = linecache.getline(file, node.lineno).encode()
        text = line[node.col_offset : node.end_col_offset].decode()
    if len(text) > _LONGEST and isinstance(node, ast.Call):
        text = f"{ast.unparse(node.func)}(...)"
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def references(node: ast.AST) -> Iterator[ast.expr]:
    """The variables in `node`, each with all the attributes and constant items taken of it."""
    if isinstance(node, ast.expr) and is_reference(node):
        yield node
        return
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from references(child)


def is_reference(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_reference(node.value)
    return (
        is_reference(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
    )


def assignment(reference: ast.expr, spot: Spot) -> ast.Assign | ast.AugAssign | None:
    """The last one before `spot`. That of an attribute may be in another method of the class."""
    wanted, line = ast.unparse(reference), getattr(spot.node, "lineno", 0)
    found = [each for each in _assignments(spot.scope).get(wanted, ()) if each.lineno < line]
    if not found and spot.owner and isinstance(reference, ast.Attribute):
        found = list(_assignments(spot.owner).get(wanted, ()))[:1]
    return found[-1] if found else None


@functools.lru_cache(maxsize=64)
def _assignments(scope: ast.AST) -> Mapping[str, list[ast.Assign | ast.AugAssign]]:
    found: dict[str, list[ast.Assign | ast.AugAssign]] = {}
    statements = (n for n in ast.walk(scope) if isinstance(n, ast.Assign | ast.AugAssign))
    for statement in sorted(statements, key=lambda each: each.lineno):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        for target in targets:
            for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                found.setdefault(ast.unparse(part), []).append(statement)
    return found


def roles(spot: Spot, resolve: Resolve = lambda call: "") -> list[str]:
    """What the node is part of, in the words of `Cause.syntax`."""
    found, child = [], spot.node
    if isinstance(child, ast.BoolOp) or isinstance(spot.ancestors[0], ast.BoolOp):
        found.append("logic")
    written = [child, *getattr(child, "targets", ()), getattr(child, "target", None)]
    if any(isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store) for each in written):
        found.append("store")
    for parent in spot.within_function:
        if getattr(parent, "test", None) is child:
            found += _branch_roles(parent, resolve) + ["optional"] * _may_give_none(parent, spot)
            found += ["guard"] * any(map(_may_raise, _guarded_by(parent, spot)))
        elif isinstance(parent, _LOOPS) and child is not getattr(parent, "iter", None):
            found.append("loop")
        elif isinstance(parent, ast.Try | ast.With) and isinstance(child, ast.stmt):
            found.append(type(parent).__name__.lower())
        elif isinstance(parent, ast.Call) and (role := _argument_role(parent, resolve)):
            found.append(role)
        elif isinstance(parent, ast.Subscript) and child is parent.slice and not _has_slice(child):
            found.append("key")
        elif isinstance(parent, ast.Assign) and _steers(parent, spot.scope, resolve):
            found.append("steers")
        child = parent
    if isinstance(spot.scope, _FUNCTIONS) and _uses_gradients(spot.scope, resolve):
        found.append("autograd")
    return list(dict.fromkeys(found))


def _uses_gradients(scope: ast.AST, resolve: Resolve) -> bool:
    return any(
        (isinstance(node, ast.Call) and resolve(node) in _GRADIENTS)
        or (isinstance(node, ast.Attribute) and node.attr in ("grad", "backward"))
        for node in ast.walk(scope)
    )


def _branch_roles(branch: ast.AST, resolve: Resolve) -> list[str]:
    if isinstance(branch, ast.While):
        return ["while", "loop"]
    if isinstance(branch, ast.Assert):
        return ["assert"]
    if isinstance(branch, ast.If) and not branch.orelse:
        only_reports = all(_only_reports(each, resolve) for each in branch.body)
        if isinstance(branch.body[-1], ast.Raise) or only_reports:
            return ["if", "check", *["reports"] * only_reports]
        if isinstance(branch.body[-1], ast.Break):
            return ["if", "exit"]
    has_effects = any(map(_is_effect, ast.walk(branch)))
    divides = any(isinstance(each, ast.Div) for each in ast.walk(branch))
    return ["if", *["effects"] * has_effects, *["division"] * divides]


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


def _may_raise(node: ast.AST) -> bool:
    match node:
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


def _only_reports(statement: ast.stmt, resolve: Resolve) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and _argument_role(call, resolve) == "message"


def _argument_role(call: ast.Call, resolve: Resolve) -> str:
    name = resolve(call)
    if _REPORTING.fullmatch(name):
        return "message"
    return "range" if name == "range" else ""


def _steers(made: ast.Assign, scope: ast.AST, resolve: Resolve) -> bool:
    """Whether a later line of `scope` branches or loops on a value that comes from `made`."""
    names, end = _stored(made), (made.end_lineno or made.lineno, made.end_col_offset or 0)
    later = (each for each in ast.walk(scope) if _start(each) > end)
    for node in sorted(later, key=_start):
        is_range = isinstance(node, ast.Call) and _argument_role(node, resolve) == "range"
        if isinstance(node, ast.Assign | ast.AugAssign) and _is_made_of(node.value, names):
            names |= _stored(node)
        elif (is_range or _head(node) is not node) and _needs(_head(node), names):
            return True
    return False


def _head(node: ast.AST) -> ast.AST:
    """The test of a branch, what a loop goes over, or else `node`."""
    return getattr(node, "test", getattr(node, "iter", node))


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(_head(node), "lineno", 0), getattr(_head(node), "col_offset", 0)


def _stored(statement: ast.Assign | ast.AugAssign) -> set[str]:
    variables = (n for n in ast.walk(statement) if isinstance(n, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in variables if isinstance(each.ctx, ast.Store)}


def _is_made_of(value: ast.expr, names: set[str]) -> bool:
    """Mixed with other variables, a number most often goes into a tensor, and steers no more."""
    called = (each.func for each in ast.walk(value) if isinstance(each, ast.Call))
    functions = {each for call in called for each in references(call)}
    others = (each for each in references(value) if each not in functions)
    return _needs(value, names) and all(_needs(each, names) for each in others)


def _needs(node: ast.AST, names: set[str]) -> bool:
    """Whether `node` needs the value or the size of one of the variables, and not just its sort."""
    match node:
        case ast.Name() | ast.Attribute() if ast.unparse(node) in names:
            return True
        case (
            ast.Compare(_, [ast.Is() | ast.IsNot()])
            | ast.Call(ast.Name("isinstance"))
            | ast.Attribute(_, "dtype" | "device" | "ndim" | "dim" | "requires_grad" | "is_cuda")
        ):
            return False
    return any(_needs(child, names) for child in ast.iter_child_nodes(node))
