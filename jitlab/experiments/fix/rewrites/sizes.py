"""Rewrites that keep a size a symbol, where export has fixed it or needs its value."""

import ast
import re
from collections.abc import Iterator

from jitlab.core.source.edits import Text
from jitlab.core.source.syntax import Spot
from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names


def _line_at_fault(problem: Problem, kind: str) -> tuple[Text | None, list[Spot]]:
    found = problem.at(problem.finding.culprit) if problem.cause.kind == kind else None
    return found or (None, [])


def from_shape(problem: Problem) -> Iterator[Candidate]:
    """`len` and `int` must give a Python int, and a size read from the shape need not be one."""
    text, spots = _line_at_fault(problem, "fixed-dim")
    for node, _ in spots if text else ():
        assert text is not None
        match node:
            case ast.Call(ast.Name("len"), [value], []):
                new = f"{names.operand(value, text)}.shape[0]"
            case ast.Call(
                ast.Name("int"),
                [
                    ast.Subscript(ast.Attribute(_, "shape"))
                    | ast.Call(ast.Attribute(_, "size")) as size
                ],
                [],
            ):
                new = text.of(size)
            case _:
                continue
        yield Candidate(f"Use `{new}`", edit(text, [text.instead_of(node, new)]))


def from_item(problem: Problem) -> Iterator[Candidate]:
    """`int` of a tensor needs its value while tracing, and `item` does not."""
    text, spots = _line_at_fault(problem, "data-dependent-size")
    for node, _ in spots:
        match node:
            case ast.Call(
                ast.Name("int"), [ast.Call(ast.Attribute(tensor, "item"), []) | tensor], []
            ) if text:
                new = f"{names.operand(tensor, text)}.long().item()"
                yield Candidate(f"Use `{new}`", edit(text, [text.instead_of(node, new)]))


def inferred(problem: Problem) -> Iterator[Candidate]:
    """Where the number worked, `-1` gives the same. If that is taken, the input's size may."""
    text, spots = _line_at_fault(problem, "fixed-dim")
    own = re.findall(r"`(\w+\.shape\[\d+\])`", problem.cause.callee)
    for node, _ in spots:
        match node:
            case ast.Call(
                ast.Attribute(_, "view" | "reshape"), [ast.Tuple(sizes) | ast.List(sizes)], []
            ) | ast.Call(ast.Attribute(_, "view" | "reshape"), sizes, []):
                written = [each for each in sizes if ast.unparse(each) == problem.cause.detail]
                # Of two equal numbers, the call at hand could not tell which is the open one.
                if text and len(written) == 1:
                    for new in own if "-1" in map(ast.unparse, sizes) else ["-1"]:
                        what = f"Use `{new}` for {problem.cause.detail}"
                        yield Candidate(what, edit(text, [text.instead_of(written[0], new)]))
