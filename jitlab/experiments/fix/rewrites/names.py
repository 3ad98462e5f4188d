"""What statements read and bind, and whether moving them into a function changes their meaning."""

import ast
from collections.abc import Iterable, Iterator, Sequence

from jitlab.core.source.edits import Text
from jitlab.core.source.syntax import Spot

_VIEWS = {
    "view", "view_as", "reshape", "reshape_as", "t", "transpose", "permute", "squeeze", "unsqueeze",
    "flatten", "unflatten", "expand", "expand_as", "narrow", "contiguous", "to", "type_as", "float",
    "double", "half", "long", "detach", "movedim", "dropout", "cpu", "cuda",
}  # fmt: skip


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def read(*nodes: ast.AST) -> list[str]:
    found = (n.target if isinstance(n, ast.AugAssign) else n for n in _walk(nodes) if _reads(n))
    return list(dict.fromkeys(n.id for n in found if isinstance(n, ast.Name)))


def _reads(node: ast.AST) -> bool:
    return isinstance(node, ast.AugAssign) or isinstance(getattr(node, "ctx", None), ast.Load)


def words(*nodes: ast.AST) -> set[str]:
    """The variables and attributes that `nodes` mention."""
    return {getattr(n, "id", None) or getattr(n, "attr", "") for n in _walk(nodes)}


def bound(*nodes: ast.AST) -> list[str]:
    names = (n for n in _walk(nodes) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return list(dict.fromkeys(name.id for name in names))


def always_bound(statements: Sequence[ast.stmt]) -> set[str]:
    found: set[str] = set()
    for each in statements:
        if isinstance(each, ast.If):
            found |= always_bound(each.body) & always_bound(each.orelse)
        elif isinstance(each, ast.Assign | ast.AugAssign | ast.AnnAssign):
            found.update(bound(each))
    return found


def read_first(statements: Sequence[ast.AST]) -> set[str]:
    """The names that the statements may read before they have bound them."""
    found: set[str] = set()
    known: set[str] = set()
    for each in statements:
        found |= _read_first(each) - known
        known |= always_bound([each]) if isinstance(each, ast.stmt) else set()
    return found


def _read_first(node: ast.AST) -> set[str]:
    match node:
        case ast.If(test, body, orelse) | ast.While(test, body, orelse):
            return _read_first(test) | read_first(body) | read_first(orelse)
        case ast.For(target, items, body, orelse):
            return _read_first(items) | read_first(body) - set(bound(target)) | read_first(orelse)
        case ast.With(items, body):
            return read_first(items) | read_first(body) - set(bound(*items))
        case ast.Name(name, ast.Load()):
            return {name}
        case ast.AugAssign(ast.Name(name), _, value):
            return {name} | _read_first(value)
    inside = set[str]().union(*map(_read_first, ast.iter_child_nodes(node)))
    if loops := getattr(node, "generators", None):
        return inside - set(bound(*(each.target for each in loops))) | _read_first(loops[0].iter)
    return inside - parameters(node) if isinstance(node, ast.Lambda) else inside


def siblings(spot: Spot) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The statements before and after `spot` in its block."""
    for field in ("body", "orelse", "finalbody"):
        block = getattr(spot.ancestors[0], field, None)
        if isinstance(block, list) and spot.node in block:
            return block[: block.index(spot.node)], block[block.index(spot.node) + 1 :]
    return [], []


def parameters(function: ast.AST) -> set[str]:
    return {
        n.arg for n in ast.walk(getattr(function, "args", ast.Pass())) if isinstance(n, ast.arg)
    }


def bound_before(spot: Spot) -> set[str]:
    """The variables of its function that surely have a value when `spot` is reached."""
    found, chain = parameters(spot.scope), [spot.node, *spot.within_function]
    for depth, node in enumerate(chain):
        found |= always_bound(siblings(Spot(node, spot.ancestors[depth:]))[0])
        if isinstance(node, ast.For) and depth:
            found.update(bound(node.target))
    return found


def maybe_bound_before(spot: Spot) -> set[str]:
    """The names that may have a value when `spot` is reached, in a later step of a loop too."""
    assert isinstance(spot.node, ast.stmt)
    start = spot.node.lineno
    earlier = [n for n in ast.walk(spot.scope) if getattr(n, "lineno", start) < start]
    # Imports, definitions, handlers and `nonlocal` hold the names that they bind as strings.
    fields = (
        value for node in (*earlier, *_walk(spot.loops)) for _, value in ast.iter_fields(node)
    )
    parts = (part for each in fields for part in (each if isinstance(each, list) else [each]))
    return {part for part in parts if isinstance(part, str)} | parameters(spot.scope)


def read_after(spot: Spot) -> set[str]:
    """The names whose value may be read once `spot` has run, in a later step of a loop too."""
    found: set[str] = set()
    rebound: set[str] = set()
    for depth, node in enumerate([spot.node, *spot.within_function]):
        if depth and isinstance(node, ast.For | ast.While):
            again = read_first([node]) if isinstance(node, ast.While) else _in_next_step(node)
            # A `break` or a `continue` may have passed over what rebinds a name.
            rebound = set() if _has_jump(node) else rebound
            found |= again - rebound
        elif depth and isinstance(node, ast.Try):
            found |= read_first([*node.handlers, *node.orelse, *node.finalbody])
        rest = siblings(Spot(node, spot.ancestors[depth:]))[1]
        found |= read_first(rest) - rebound
        rebound |= always_bound(rest)
    inner = (n for n in ast.walk(spot.scope) if isinstance(n, ast.Lambda | ast.FunctionDef))
    return found.union(*(_read_first(each) for each in inner if each is not spot.scope))


def _in_next_step(loop: ast.For) -> set[str]:
    return read_first(loop.body) - set(bound(loop.target)) | read_first(loop.orelse)


def _has_jump(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node))


def always_returns(statements: Sequence[ast.stmt]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return always_returns(last.body) and always_returns(last.orelse)
    return isinstance(last, ast.Return) and last.value is not None


def is_new_tensor(value: ast.expr) -> bool:
    """Whether `value` surely shares no memory with its operands."""
    if isinstance(value, ast.Call):
        return callee_of(value) not in _VIEWS and not _is_in_place(value)
    is_signed = isinstance(value, ast.UnaryOp) and not isinstance(value.op, ast.UAdd)
    return is_signed or isinstance(value, ast.BinOp | ast.Compare | ast.Constant)


def as_result(name: str, body: Sequence[ast.stmt]) -> str:
    """`name` as the result of a traced body, which may not return what it was given."""
    last = next((each for each in reversed(body) if name in bound(each)), None)
    is_new = isinstance(last, ast.Assign) and is_new_tensor(last.value)
    return name if is_new or isinstance(last, ast.AugAssign) else f"{name}.clone()"


def callee_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _is_in_place(call: ast.Call) -> bool:
    name = callee_of(call)
    asks = any(each.arg in ("out", "inplace") for each in call.keywords)
    return asks or (name.endswith("_") and not name.endswith("__"))


def writes(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The parts of `nodes` that may change an object in place."""
    for node in _walk(nodes):
        is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if (
            isinstance(node, ast.AugAssign)
            or (is_store and isinstance(node, ast.Subscript | ast.Attribute))
            or (isinstance(node, ast.Call) and _is_in_place(node))
        ):
            yield node


def is_unshared(name: str, spot: Spot) -> bool:
    """Whether only `name` refers to its value at `spot`, so that `+=` is as `= ... +`."""
    assignments = [n for n in ast.walk(spot.scope) if isinstance(n, ast.Assign)]
    own = [each for each in assignments if name in bound(each)]
    shared = any(name in read(n.value) and not is_new_tensor(n.value) for n in assignments)
    escapes = any(isinstance(n, ast.Expr) and name in read(n) for n in ast.walk(spot.scope))
    is_made_here = name in always_bound(siblings(spot)[0])
    return is_made_here and all(is_new_tensor(n.value) for n in own) and not (shared or escapes)


def obstacle(statements: Sequence[ast.stmt], spot: Spot, text: Text, returns: bool = False) -> str:
    """What keeps `statements` from being the body of `torch.cond` or `torch.while_loop`."""
    allowed = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.If, ast.Pass, *[ast.Return][:returns])
    outer = {
        n for each in ast.walk(spot.scope) for n in getattr(each, "names", ()) if type(n) is str
    }
    for node in _walk(statements):
        leaves = isinstance(node, ast.stmt) and not isinstance(node, allowed)
        if (
            leaves
            or isinstance(node, ast.NamedExpr | ast.Yield)
            or (isinstance(node, ast.Name) and node.id in outer & {*bound(node)})
        ):
            return f"`{text.of(node).partition(chr(10))[0]}` does more than compute a value."
    for node in writes(*statements):
        target = getattr(node, "target", None)
        if not (isinstance(target, ast.Name) and is_unshared(target.id, spot)):
            return f"`{text.of(node)}` changes something in place."
    return ""


def out_of_place(statements: Sequence[ast.stmt], text: Text) -> str:
    """The text of `statements`, with `x += y` written as `x = x + y`."""
    block = text.block(statements)
    for node in (each for each in _walk(statements) if isinstance(each, ast.AugAssign)):
        value = ast.BinOp(ast.Name(ast.unparse(node.target), ast.Load()), node.op, node.value)
        block = block.replace(
            text.of(node), f"{ast.unparse(node.target)} = {ast.unparse(value)}", 1
        )
    return block


def unused(name: str, text: Text) -> str:
    """`name`, with a number if `text` has it already."""
    taken = {
        getattr(n, "id", None) or getattr(n, "name", None) or getattr(n, "arg", None)
        for n in ast.walk(text.tree)
    }
    return next(
        each for n in range(1, 999) if (each := f"{name}_{n}" if n > 1 else name) not in taken
    )


def of_helper(prefix: str, spot: Spot, text: Text) -> str:
    """A top-level name for a part of `spot`'s function. A helper of another cell has another."""
    owners = (each for each in spot.ancestors if isinstance(each, ast.FunctionDef | ast.ClassDef))
    return unused("_".join([prefix, *reversed([each.name.strip("_") for each in owners])]), text)


def operand(node: ast.expr, text: Text) -> str:
    """The text of `node`, in brackets unless a method or an operator can follow it as it is."""
    is_primary = isinstance(node, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
    return text.of(node) if is_primary else f"({text.of(node)})"
