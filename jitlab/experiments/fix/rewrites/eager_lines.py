"""Lines that the compiler gets wrong go into a function that it does not look into."""

import ast
import itertools
from collections.abc import Iterator
from typing import get_args

from jitlab.core.report import Report
from jitlab.core.report.causes import BreakKind
from jitlab.core.source.edits import indented
from jitlab.experiments.fix.change import Candidate, Change
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.regions.helper import PREFIXES
from jitlab.experiments.fix.regions.region import Region, statement_at, statements_around
from jitlab.experiments.fix.rewrites import names

_MOST_CANDIDATES = 4


def between_graphs(problem: Problem) -> Iterator[Candidate]:
    """The fewest lines around the one at fault. It gives up one graph, so it is the last resort."""
    place, cause = problem.finding.location, problem.cause
    is_fault = problem.finding.code in ("mismatch", "compile-error")
    is_fault &= cause.kind not in get_args(BreakKind)  # It is a break that was raised.
    if not (is_fault and place) or (place.file, place.line) in problem.run.callers:
        return
    text = problem.text_of(place.file)
    statement = statement_at(text, place.line) if text else None
    if text and statement and not any(each in cause.expression for each in PREFIXES):
        yield from map(
            _moved, itertools.islice(statements_around(text, statement), _MOST_CANDIDATES)
        )


def _moved(region: Region) -> Candidate:
    text, name = region.text, names.of_helper(PREFIXES[1], region.first, region.text)
    scopes = [each for each in region.first.ancestors if isinstance(each, ast.FunctionDef)]
    local = {*names.bound(*scopes)}.union(*map(names.parameters, scopes))
    inner = (each for scope in scopes for each in ast.walk(scope) if each is not scopes[-1])
    local |= {each.name for each in inner if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    call = f"{name}({', '.join(sorted(region.inputs() & local))})"
    body = indented("\n".join(map(ast.unparse, region.body())))
    definition = f"@torch.compiler.disable\ndef {call}:\n{body}\n\n"
    splices = [region.becomes(call), text.before(text.outermost(region.statement), definition)]
    what = f"Run {region.quoted} eagerly, between two graphs"
    return Candidate(what, Change({text.file: text.edited(splices)}), alters_if=_leaves_nothing)


def _leaves_nothing(report: Report) -> str:
    return "" if report.graphs else "No tensor work is then left to compile."
