"""A custom operator whose declaration is wrong, as `opcheck` finds it."""

import ast
from collections.abc import Iterator

from jitlab.core.measure.diagnosis.narrow import faulty_operator
from jitlab.core.source.edits import Splice, Text
from jitlab.core.trials.trial import silence
from jitlab.experiments.fix.change import Candidate, edit
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names


def corrected(problem: Problem) -> Iterator[Candidate]:
    with silence():
        suspect = faulty_operator(problem.runner.trial, [])
    if suspect is None or not (found := problem.at(suspect.cause.related)):
        return
    cause, text = suspect.cause, found[0]
    for kernel in (each for each in ast.walk(text.tree) if isinstance(each, ast.FunctionDef)):
        for made in (each for each in kernel.decorator_list if cause.callee in text.of(each)):
            declared = [
                each.value for each in getattr(made, "keywords", ()) if each.arg == "mutates_args"
            ]
            if cause.kind == "undeclared-mutation" and declared:
                listed = [*map(text.of, getattr(declared[0], "elts", ())), f'"{cause.detail}"']
                new = f"({', '.join(listed)}{'' if listed[1:] else ','})"
                splice = text.instead_of(declared[0], new)
                live = {kernel.name: f"redeclared({kernel.name}, {new})"}
                change = edit(text, [splice], assignments=live)
                yield Candidate(f"Declare that it writes to `{cause.detail}`", change)
            elif cause.kind == "undeclared-alias":
                yield Candidate("Return a copy", edit(text, _returning(kernel, "clone", text)))
            elif cause.detail.startswith("strides"):
                splices = _returning(kernel, "contiguous", text)
                yield Candidate(
                    "Return the layout that the fake kernel promises", edit(text, splices)
                )


def _returning(kernel: ast.FunctionDef, method: str, text: Text) -> list[Splice]:
    returned = (
        each.value for each in ast.walk(kernel) if isinstance(each, ast.Return) and each.value
    )
    values = (
        part for each in returned for part in (each.elts if isinstance(each, ast.Tuple) else [each])
    )
    return [text.instead_of(each, f"{names.operand(each, text)}.{method}()") for each in values]
