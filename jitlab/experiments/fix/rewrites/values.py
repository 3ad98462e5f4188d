"""Rewrites of one expression, which then has the same value in a form that compiles better."""

import ast
import re
from collections.abc import Iterator

import torch

from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names

_REAL_PRODUCT = """\
def {name}(a, b):
    \"\"\"The product of complex numbers that are pairs in the last dimension.\"\"\"
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    return torch.stack([a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real], -1)
"""


def plain_number(problem: Problem) -> Iterator[Candidate]:
    """A NumPy scalar, converted where it is made."""
    for operand in (each for each in problem.cause.operands if each.kind == "numpy-scalar"):
        plain = next((kind for kind in ("int", "bool") if kind in operand.dtype), "float")
        text, spots = problem.at(operand.location) or (None, [])
        if text is None and (text := problem.home):
            spots = [each for each in text.spots() if operand.name in names.bound(each.node)]
        made = [each.node for each in spots if isinstance(each.node, ast.Assign)]
        if text and len(made) == 1 and not isinstance(made[0].targets[0], ast.Tuple):
            splice = text.instead_of(made[0].value, f"{plain}({text.of(made[0].value)})")
            live = {operand.name: f"{plain}({operand.name})"}
            what = f"Make `{operand.name}` a Python {plain}"
            yield Candidate(what, edit(text, [splice], assignments=live))


def bound_as_int(problem: Problem) -> Iterator[Candidate]:
    """A tensor that bounds a slice, read as a number within the graph."""
    scalars = {each.name for each in problem.cause.operands if each.shape in ((), (1,))}
    text, spots = problem.at(problem.finding.culprit) or (None, [])
    slices = [each.node for each in spots if isinstance(each.node, ast.Slice)]
    ends = [end for each in slices for end in (each.lower, each.upper) if end]
    if text and (ends := [end for end in ends if scalars & set(names.read(end))]):
        splices = [text.instead_of(end, f"{names.operand(end, text)}.item()") for end in ends]
        options = {"settings": {"capture_scalar_outputs": True}}
        yield Candidate("Read the bound with `.item()`", edit(text, splices, options=options))


def tensor_learning_rate(problem: Problem) -> Iterator[Candidate]:
    if (text := problem.home) is None:
        return
    calls = (each.node for each in text.spots() if isinstance(each.node, ast.Call))
    made = (
        call
        for call in calls
        if re.search(r"optim\.[A-Z]\w*$|^(SGD|Adam\w*)$", ast.unparse(call.func))
    )
    rates = [keyword.value for call in made for keyword in call.keywords if keyword.arg == "lr"]
    if rates:
        # With float64 it is the very number that it was, and a scheduler's steps are too.
        splices = [
            text.instead_of(each, f"torch.tensor({text.of(each)}, dtype=torch.float64)")
            for each in rates
        ]
        live = {
            rate: f"lasting_scalar({rate!r}).fill_({rate})"
            for name, each in problem.runner.trial.state.objects.values()
            if isinstance(each, torch.optim.Optimizer)
            for rate in (f"{name}.param_groups[{n}]['lr']" for n in range(len(each.param_groups)))
        }
        yield Candidate("Make the learning rate a tensor", edit(text, splices, assignments=live))


def arange(problem: Problem) -> Iterator[Candidate]:
    text, spots = problem.at(problem.finding.culprit) or (None, [])
    for node, _ in spots:
        match node:
            case ast.Call(
                ast.Attribute(ast.Name("torch"), "tensor" | "as_tensor"), [items], keywords
            ):
                if text and (bounds := _range_in(items)):
                    arguments = ", ".join(map(text.of, [*bounds, *keywords]))
                    splice = text.instead_of(node, f"torch.arange({arguments})")
                    yield Candidate("Use `torch.arange`", edit(text, [splice]))


def _range_in(items: ast.expr) -> list[ast.expr]:
    match items:
        case ast.Call(ast.Name("range"), [_] as bounds):
            return bounds
        case ast.Call(ast.Name("list" | "tuple"), [inner]) | ast.List([ast.Starred(inner)]):
            return _range_in(inner)
        case ast.ListComp(ast.Name(item), [ast.comprehension(ast.Name(same), inner, [])]):
            return _range_in(inner) if item == same else []
    return []


def reshape(problem: Problem) -> Iterator[Candidate]:
    """`reshape` gives the same view where there is one. A write to its copy would be lost."""
    text, spots = problem.at(problem.finding.location) or (None, [])
    views = [
        each.node
        for each in spots
        if isinstance(each.node, ast.Attribute) and each.node.attr == "view"
    ]
    if text and views and not any(names.writes(spots[-1].scope)):
        splice = text.instead_of(views[0], f"{text.of(views[0]).removesuffix('view')}reshape")
        yield Candidate("Use `reshape`", edit(text, [splice]))


def real_product(problem: Problem) -> Iterator[Candidate]:
    """`view_as_real(view_as_complex(a) * b)`, as rotary embeddings have it, in real arithmetic."""
    text, spots = problem.at(problem.finding.location) or (None, [])
    if text is None or not isinstance(scope := spots[-1].scope if spots else None, ast.FunctionDef):
        return
    helper, splices = names.unused("_complex_product", text), []
    for outer in (each for each in ast.walk(scope) if _is_call_of(each, "view_as_real")):
        assert isinstance(outer, ast.Call)
        product = _source_of(outer.args[0], scope)
        if not (isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult)):
            return
        pairs = _source_of(product.left, scope)
        if not (isinstance(pairs, ast.Call) and _is_call_of(pairs, "view_as_complex")):
            return
        left = text.of(pairs.args[0]) if pairs is product.left else text.of(product.left)
        new = f"{helper}({left}, torch.view_as_real({text.of(product.right)}))"
        if pairs is not product.left:
            splices.append(text.instead_of(pairs, text.of(pairs.args[0])))
        if product is outer.args[0]:
            splices.append(text.instead_of(outer, new))
        else:
            splices += [
                text.instead_of(product, new),
                text.instead_of(outer, text.of(outer.args[0])),
            ]
    if splices:
        splices.append(text.before(text.outermost(scope), _REAL_PRODUCT.format(name=helper)))
        yield Candidate("Multiply the real and imaginary parts", edit(text, splices))


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and names.callee_of(node) == name and len(node.args) == 1


def _source_of(value: ast.expr, scope: ast.AST) -> ast.expr:
    """`value`, or the expression behind a variable that is bound once and read once."""
    uses = [
        n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == getattr(value, "id", "")
    ]
    made = (n for n in ast.walk(scope) if isinstance(n, ast.Assign) and n.targets[0] in uses)
    return next((each.value for each in made), value) if len(uses) == 2 else value
