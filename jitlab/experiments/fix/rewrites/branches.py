"""A branch on a tensor, as `torch.where` if that is provably the same, and else as `torch.cond`.

`torch.where` computes both sides, and sends zeros back through the one that it does not take. Zero
times an infinite slope is NaN, and an index may be out of range. So it is used only where both
sides have a constant slope in one tensor. `torch.cond` runs one side alone, as the `if` did.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jitlab.core.report import Report
from jitlab.core.source import syntax
from jitlab.core.source.edits import Splice, Text, indented
from jitlab.experiments.fix import traced_bodies
from jitlab.experiments.fix.change import Candidate, Declined, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names
from jitlab.experiments.fix.rewrites.conditions import choices_at, is_scalar, predicate

_WHERE, _COND = "Use `torch.where`", "Use `torch.cond`"
_WIDTH = 100


@dataclass
class _Branch:
    text: Text
    spot: syntax.Spot
    test: str
    sides: tuple[list[ast.stmt], list[ast.stmt]]
    replaced: list[ast.stmt]
    """Empty for a conditional expression, whose sides are made into `return` statements."""
    outputs: list[str] | None
    """The variables that it sets for later code. None if both sides return."""
    gate: str = ""
    """A test on Python values that comes before the tensor's, as in `if self.training and ...`."""

    def values(self) -> list[ast.expr] | None:
        """One expression for each side, if that is all there is to them."""
        found: list[ast.expr] = []
        for side in self.sides:
            match side:
                case [ast.Return(ast.expr() as value)] if not isinstance(value, ast.Tuple):
                    found.append(value)
                case [ast.Assign([ast.Name(name)], value)] if self.outputs == [name]:
                    found.append(value)
                case [ast.AugAssign(ast.Name(name), op, value)] if self.outputs == [name]:
                    found.append(ast.BinOp(ast.Name(name, ast.Load()), op, value))
                case [] | [ast.Pass()] if self.outputs and len(self.outputs) == 1:
                    found.append(ast.Name(self.outputs[0], ast.Load()))
                case _:
                    return None
        return found

    def becomes(self, function: str, arguments: Sequence[str], above: str = "") -> Splice:
        node = self.spot.node
        assert isinstance(node, ast.If | ast.IfExp)
        call = f"{function}({', '.join(arguments)})"
        if isinstance(node, ast.IfExp):
            return self.text.instead_of(node, call)
        lead = "return " if self.outputs is None else f"{', '.join(self.outputs)} = "
        if len(self.text.indent_of(node) + lead + call) > _WIDTH:
            call = f"{function}(\n" + indented("".join(f"{each},\n" for each in arguments)) + ")"
        new = above + lead + call
        new = f"if {self.gate}:\n{indented(new)}" if self.gate else new
        return self.text.instead_of_block(self.replaced, new)


def _branches(problem: Problem, what: str) -> Iterator[_Branch]:
    for text, spot in choices_at(problem):
        node = spot.node
        if not isinstance(node, ast.If | ast.IfExp):
            return
        gate, test = _gated(node, problem, text)
        if test is None:
            raise Declined(what, "One part of the test may be there to guard another.")
        if isinstance(node, ast.IfExp):
            sides = [ast.Return(node.body)], [ast.Return(node.orelse)]
            branch = _Branch(text, spot, test, sides, [], None)  # type: ignore[arg-type]
        elif names.always_returns(node.body) and not gate:
            rest = [] if node.orelse else names.siblings(spot)[1]
            if not names.always_returns(node.orelse or rest):
                raise Declined(what, "One side returns, and the other goes on.")
            branch = _Branch(
                text, spot, test, (node.body, node.orelse or rest), [node, *rest], None
            )
        else:
            later = names.read_after(spot)
            outputs = [name for name in names.bound(*node.body, *node.orelse) if name in later]
            branch = _Branch(text, spot, test, (node.body, node.orelse), [node], outputs, gate)
        _require_safe(branch, what)
        yield branch


def _gated(node: ast.If | ast.IfExp, problem: Problem, text: Text) -> tuple[str, str | None]:
    test = node.test
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) and not node.orelse:
        *first, last = test.values
        tensors = {each.name for each in problem.cause.operands if each.shape is not None}
        if not tensors.intersection(names.read(*first)):
            return " and ".join(
                names.operand(each, text) if isinstance(each, ast.BoolOp) else text.of(each)
                for each in first
            ), predicate(last, text)
    return "", predicate(test, text)


def _require_safe(branch: _Branch, what: str) -> None:
    spot, statements = branch.spot, [*branch.sides[0], *branch.sides[1]]
    if obstacle := names.obstacle(statements, spot, branch.text, returns=branch.outputs is None):
        raise Declined(what, f"It would run only as a part of a graph, and {obstacle}")
    if branch.outputs == []:
        raise Declined(what, "The branch computes nothing that later code uses.")
    always = names.always_bound(branch.sides[0]) & names.always_bound(branch.sides[1])
    for name in branch.outputs or ():
        if name not in always | names.bound_before(spot):
            raise Declined(what, f"`{name}` has no value on one of the sides.")
        inside = {id(each) for each in ast.walk(spot.node)}
        changed = (n for n in names.writes(spot.scope) if id(n) not in inside)
        if any(
            name in names.read(getattr(n, "target", n)) for n in changed
        ) and not names.is_unshared(name, spot):
            raise Declined(what, f"`{name}` would be a copy, and is changed in place elsewhere.")


def where(problem: Problem) -> Iterator[Candidate]:
    for branch in _branches(problem, _COND):
        values = branch.values()
        bases = {_linear_in(value) for value in values or ()}
        if values is None or len(bases) > 1 or None in bases:
            reason = "It runs both sides, and the one not taken could raise or give NaN gradients."
            raise Declined(_WHERE, reason)
        # It would broadcast with any other test, and promote sides of two dtypes.
        assert isinstance(branch.spot.node, ast.If | ast.IfExp)
        test = branch.spot.node.test
        test = test.values[-1] if branch.gate and isinstance(test, ast.BoolOp) else test
        if is_scalar(test, branch.spot.scope) and len(set(map(_makes_float, values))) == 1:
            sides = [
                branch.text.of(value) if hasattr(value, "lineno") else ast.unparse(value)
                for value in values
            ]
            splice = branch.becomes("torch.where", [branch.test, *sides])
            given = names.parameters(branch.spot.scope)
            copied = [v.id for v in values if isinstance(v, ast.Name) and v.id in given]
            alters = functools.partial(_where_differs, copied)
            yield Candidate(_WHERE, edit(branch.text, [splice]), alters_if=alters)


def _where_differs(copied: list[str], report: Report) -> str:
    if copied and not any(graph.export for graph in report.graphs):
        return f"It gives a copy of `{copied[0]}` where the original gave that tensor itself."
    stages = (graph.stages["dynamo"] for graph in report.graphs if "dynamo" in graph.stages)
    chosen = (node for stage in stages for node in stage.nodes if node.target.endswith("where"))
    if any(node.shape == () and len(node.inputs) == 1 for node in chosen):
        return "It makes a float32 tensor of what was a Python number."
    return ""


def _linear_in(value: ast.expr) -> str | None:
    """The one tensor of which `value` is an elementwise function with a bounded, constant slope."""
    match value:
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), inner) | ast.Call(ast.Attribute(inner, "relu"), []):
            return _linear_in(inner)
        case ast.Call(ast.Attribute(ast.Name("torch" | "F"), "relu"), [inner], []):
            return _linear_in(inner)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right) if (
            _number(left) is not None
        ):
            return _linear_in(right)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right) if (
            _number(right) is not None
        ):
            return _linear_in(left)
        case ast.BinOp(left, ast.Div(), right) if _number(right):
            return _linear_in(left)
    return None


def _number(node: ast.expr) -> float | None:
    """The value of a literal that no dtype, float16 included, rounds to zero or infinity."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return _number(node.operand)
    value = node.value if isinstance(node, ast.Constant) else None
    return (
        value if isinstance(value, int | float) and (value == 0 or 1e-4 <= value <= 1e4) else None
    )


def _makes_float(value: ast.expr) -> bool:
    return any(
        isinstance(n, ast.Div) or isinstance(getattr(n, "value", 0), float) for n in ast.walk(value)
    )


def cond(problem: Problem) -> Iterator[Candidate]:
    for branch in _branches(problem, _COND):
        text, values = branch.text, branch.values()
        if values and any(isinstance(value, ast.Constant) for value in values):
            return  # A side of `torch.cond` must give tensors.
        if values:
            splice = branch.becomes(
                "torch.cond", [branch.test, *(f"lambda: {_own(v, text)}" for v in values)]
            )
        else:
            splice = _with_functions(branch)
        yield Candidate(_COND, edit(text, [splice]), alters_if=traced_bodies.difference)


def _own(value: ast.expr, text: Text) -> str:
    """`value` as a tensor of its own, since a side may not return what it was given."""
    if isinstance(value, ast.Tuple):
        return ", ".join(_own(each, text) for each in value.elts)
    if not hasattr(value, "lineno"):
        return ast.unparse(value) + ("" if names.is_new_tensor(value) else ".clone()")
    code = text.of(value) if names.is_new_tensor(value) else f"{names.operand(value, text)}.clone()"
    return f"({code})" if "\n" in code else code


def _with_functions(branch: _Branch) -> Splice:
    text, outputs, statements = branch.text, branch.outputs, [*branch.sides[0], *branch.sides[1]]
    needed = set[str]().union(*map(names.read_first, branch.sides))
    for side in branch.sides:
        needed |= set(outputs or ()) - names.always_bound(side)
    known = names.bound_before(branch.spot)
    operands = [name for name in names.bound(*statements) if name in needed & known]
    functions, above = [names.unused(name, text) for name in ("when_true", "when_false")], ""
    for function, side in zip(functions, branch.sides, strict=True):
        body = names.out_of_place(side, text) if side else ""
        if outputs is None:
            body = _returning_copies(body, side, text)
        else:
            results = (names.as_result(name, side) for name in outputs)
            body = f"{body}\nreturn {', '.join(results)}".lstrip("\n")
        above += f"def {function}({', '.join(operands)}):\n{indented(body)}\n\n"
    given = [f"({', '.join(operands)}{',' if len(operands) == 1 else ''})"] if operands else []
    return branch.becomes("torch.cond", [branch.test, *functions, *given], above)


def _returning_copies(body: str, side: Sequence[ast.stmt], text: Text) -> str:
    for node in (each for statement in side for each in ast.walk(statement)):
        if isinstance(node, ast.Return) and node.value:
            old = re.compile(rf"{re.escape(text.of(node))}(?= *(#|$))", re.MULTILINE)
            body = f"return {_own(node.value, text)}".join(old.split(body, 1)[::2])
    return body


def cond_over_the_rest(problem: Problem) -> Iterator[Candidate]:
    """A branch that picks a Python constant takes the rest of its function into both sides."""
    for branch in _branches(problem, _COND):
        text, spot, values = branch.text, branch.spot, branch.values()
        if isinstance(assignment := spot.ancestors[0], ast.Assign):
            spot = syntax.Spot(assignment, spot.ancestors[1:])
        chosen, rest = names.bound(spot.node), names.siblings(spot)[1]
        picks = (
            values
            and len(chosen) == 1
            and not branch.gate
            and any(isinstance(v, ast.Constant) for v in values)
        )
        statement = spot.node
        if not (
            values and picks and names.always_returns(rest) and isinstance(statement, ast.stmt)
        ):
            return
        if obstacle := names.obstacle(rest, spot, text, returns=True):
            raise Declined(
                _COND, f"The rest of the function would be in both sides, and {obstacle}"
            )
        carried = [n for n in names.bound(*rest) if n in names.read_first(rest) and n not in chosen]
        function = names.unused("the_rest", text)
        calls = (f"lambda: {function}({', '.join([ast.unparse(v), *carried])})" for v in values)
        new = f"def {function}({', '.join([*chosen, *carried])}):\n"
        new += f"{indented(names.out_of_place(rest, text))}\n\n"
        new += f"return torch.cond({branch.test}, {', '.join(calls)})"
        splice = text.instead_of_block([statement, *rest], new)
        yield Candidate(_COND, edit(text, [splice]), alters_if=traced_bodies.difference)
