"""A loop with a bound of its own, which a test of a tensor may end sooner."""

import ast
from collections.abc import Iterator

from jitlab.core.findings._breaks.branches import ALL_STEPS
from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names
from jitlab.experiments.fix.rewrites.conditions import tests_at


def dropped(problem: Problem) -> Iterator[Candidate]:
    for text, spot in tests_at(problem):
        match spot.node, spot.loops:
            case ast.If(_, [ast.Break()], []) as exit_, [
                ast.For(iter=ast.Call(ast.Name("range"))),
                *_,
            ]:
                splice = text.instead_of_block([exit_], "" if any(names.siblings(spot)) else "pass")
                yield Candidate("Drop the early exit", edit(text, [splice]), ALL_STEPS)
