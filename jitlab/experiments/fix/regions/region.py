"""The stretches of a function around a line at fault that could be a function of their own."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jitlab.core.source.edits import Splice, Text
from jitlab.core.source.syntax import Spot
from jitlab.experiments.fix.rewrites import names

_MOST_BEFORE, _MOST_AFTER = 4, 16
_WIDTH = 50
_IMMOVABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.Delete,
              ast.FunctionDef, ast.ClassDef, ast.NamedExpr)  # fmt: skip
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Region:
    text: Text
    first: Spot
    """The statement with which it starts, or in which it is."""
    nodes: tuple[ast.stmt, ...] | tuple[ast.expr]
    outputs: tuple[str, ...] | None = None
    """The variables that it sets for later code. It is None if it gives a value or returns."""
    reversed_test: str = ""
    """The code of a test that `body` reverses."""

    @property
    def statement(self) -> ast.stmt:
        assert isinstance(self.first.node, ast.stmt)
        return self.first.node

    @property
    def lines(self) -> int:
        return (self.nodes[-1].end_lineno or 0) - self.nodes[0].lineno + 1

    @property
    def quoted(self) -> str:
        code = ast.unparse(self.nodes[0]).partition("\n")[0]
        code = f"`{code}`" if len(code) <= _WIDTH else f"`{code[:_WIDTH]}...`"
        return code if self.lines == 1 else f"the {self.lines} lines from {code} on"

    def inputs(self) -> set[str]:
        return (names.read_first(self.nodes) | self._passed_on()) - self._unset()

    def _passed_on(self) -> set[str]:
        """The outputs that it may leave as they were."""
        statements = [each for each in self.nodes if isinstance(each, ast.stmt)]
        return set(self.outputs or ()) - names.always_bound(statements)

    def _unset(self) -> set[str]:
        """Its variables that have no value before it."""
        return set(names.bound(*self.nodes)) - names.maybe_bound_before(self.first)

    def body(self) -> list[ast.stmt]:
        """Its code as the body of a function. It shares no node with the text's tree."""
        code = "\n".join(map(ast.unparse, self.nodes))
        if isinstance(self.nodes[0], ast.expr):
            code = f"return {code}"
        if absent := sorted(self._passed_on() & self._unset()):
            code = f"{' = '.join(absent)} = None\n{code}"
        tree = ast.parse(f"{code}\nreturn {', '.join(self.outputs)}" if self.outputs else code)
        branches = (n for n in ast.walk(tree) if isinstance(n, ast.If | ast.IfExp | ast.Assert))
        if branch := next((n for n in branches if ast.unparse(n.test) == self.reversed_test), None):
            branch.test = ast.UnaryOp(ast.Not(), branch.test)
        owner = next((n.name for n in self.first.ancestors if isinstance(n, ast.ClassDef)), "")
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.Attribute)):
            if owner and node.attr.startswith("__") and not node.attr.endswith("__"):
                node.attr = f"_{owner.lstrip('_')}{node.attr}"  # Python does so within a class.
        return tree.body

    def becomes(self, call: str) -> Splice:
        if isinstance(self.nodes[0], ast.expr):
            return self.text.instead_of(self.nodes[0], call)
        lead = f"{', '.join(self.outputs)} = " if self.outputs else ""
        lead = "return " if self.outputs is None else lead
        return self.text.instead_of_block(self.nodes, lead + call)


def statement_at(text: Text, line: int) -> Spot | None:
    """The innermost statement of a function that covers `line`."""
    spots = (each for each in reversed(text.spots(line)) if isinstance(each.node, ast.stmt))
    spot = next(spots, None)
    return spot if spot and isinstance(spot.scope, ast.FunctionDef) else None


def expressions_in(text: Text, statement: Spot) -> Iterator[Region]:
    """Those of a statement's head that make a call, the outermost first."""
    heads = (n for n in ast.iter_child_nodes(statement.node) if not isinstance(n, ast.stmt))
    waiting = [] if isinstance(statement.node, ast.While) else [*heads]
    for node in waiting:
        parts = [*ast.walk(node)]
        is_value = isinstance(node, ast.expr) and not isinstance(node, ast.Starred | ast.Slice)
        is_value &= not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_value and any(isinstance(each, ast.Call) for each in parts) and _is_movable(parts):
            yield Region(text, statement, (node,))  # type: ignore[arg-type]
        if not isinstance(node, (*_SCOPES, ast.JoinedStr)):
            waiting += ast.iter_child_nodes(node)


def statements_around(text: Text, statement: Spot) -> list[Region]:
    """Those that hold `statement`, the shortest first."""
    found = []
    for depth, node in enumerate([statement.node, *statement.within_function]):
        ancestors = statement.ancestors[depth:]
        if not isinstance(node, ast.stmt):
            continue
        before, after = names.siblings(Spot(node, ancestors))
        block = [*before, node, *after]
        for start in range(max(0, len(before) - _MOST_BEFORE), len(before) + 1):
            for end in range(len(before) + 1, min(len(block), len(before) + _MOST_AFTER) + 1):
                found.append(_region(text, block, start, end, ancestors))
    return sorted(filter(None, found), key=lambda each: each.lines)


def _region(
    text: Text, block: list[ast.stmt], start: int, end: int, ancestors: tuple[ast.AST, ...]
) -> Region | None:
    nodes, first = tuple(block[start:end]), Spot(block[start], ancestors)
    parts = [part for each in nodes for part in ast.walk(each)]
    shares_a_line = len(text.indent_of(nodes[0])) != nodes[0].col_offset or any(
        each.lineno == nodes[-1].end_lineno for each in block[end:]
    )
    if shares_a_line or not _is_movable(parts) or any(map(_jumps_out, nodes)):
        return None
    if any(isinstance(each, ast.Return) for each in parts):
        ends_function = ancestors[0] is first.scope and end == len(block)
        return Region(text, first, nodes) if ends_function or names.always_returns(nodes) else None
    later = names.read_after(Spot(nodes[-1], ancestors))
    return Region(text, first, nodes, tuple(name for name in names.bound(*nodes) if name in later))


def _is_movable(parts: list[ast.AST]) -> bool:
    """These builtins look at the frame that calls them."""
    looks = (isinstance(n, ast.Name) and n.id in ("super", "locals", "vars", "eval") for n in parts)
    return not (any(looks) or any(isinstance(each, _IMMOVABLE) for each in parts))


def _jumps_out(node: ast.AST) -> bool:
    if isinstance(node, ast.For | ast.While):
        return any(map(_jumps_out, node.orelse))
    is_jump = isinstance(node, ast.Break | ast.Continue)
    return is_jump or any(map(_jumps_out, ast.iter_child_nodes(node)))
