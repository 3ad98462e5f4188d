"""For each problem, the changes that may remove it, the best first."""

import ast
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePath

import torch

from jitlab.core.findings._export_causes import OF_A_SIZE
from jitlab.core.findings._library_advice import clean_modules
from jitlab.core.measure.correctness.chance import EAGERS_NUMBERS
from jitlab.core.measure.diagnosis.narrow import REMEDIES
from jitlab.core.source.edits import Text
from jitlab.core.source.locations import is_library
from jitlab.core.torch_api import tensor_internals
from jitlab.core.torch_api.settings import ONEDNN
from jitlab.experiments.fix import remedies
from jitlab.experiments.fix.change import Candidate, Change, Declined
from jitlab.experiments.fix.export_program import EXPORT_OPTIONS, ExportProgram
from jitlab.experiments.fix.plain_compiles import in_its_terms
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.regions import moves
from jitlab.experiments.fix.regions.assumptions import assumed
from jitlab.experiments.fix.remedies import with_options, with_settings
from jitlab.experiments.fix.rewrites import (
    branches,
    eager_lines,
    names,
    operators,
    shortcuts,
    sizes,
    spellings,
    values,
)
from jitlab.experiments.fix.rewrites.conditions import reversed_tests

Source = Callable[[Problem], Iterator[Candidate]]


def _suggested_by_graphs(problem: Problem) -> Iterator[Candidate]:
    """The switches that may cure a crash or a wrong result which has no diagnosis yet."""
    graphs = [graph for graph in problem.report.graphs if "dynamo" in graph.stages]
    code = "".join(graph.stages["dynamo"].code for graph in graphs)
    states = (each.settings for graph in graphs for each in graph.guards)
    if "autocast" in code or any(each.get("autocast", "off") != "off" for each in states):
        yield from with_settings({"backward_pass_autocast": "off"})
    if re.search(r"\blstm\(", code):
        yield from with_settings({ONEDNN: False})  # Its LSTM has no backward that can be traced.
    if problem.runner.is_retyped:
        yield from with_settings(EAGERS_NUMBERS)
    if problem.finding.code == "mismatch" and _has_module_hooks(problem):
        yield with_options(guard_hooks=True)
    if any(graph.symbols for graph in graphs) or (graphs and problem.report.failures):
        yield with_options(dynamic=False)
    for _, pattern, settings in REMEDIES:
        is_inductors = any("_inductor" in name for name in settings)
        applies = not is_inductors or any(graph.backend == "inductor" for graph in graphs)
        if applies and re.search(pattern, code):
            yield from with_settings(settings)


def _has_module_hooks(problem: Problem) -> bool:
    reached = (value for _, value in problem.runner.trial.state.objects.values())
    modules = (each for each in reached if isinstance(each, torch.nn.Module))
    tables = (t for each in modules for name, t in vars(each).items() if name.endswith("_hooks"))
    return any(tables) or any(tensor_internals.global_hook_tables().values())


def _export_arguments(problem: Problem) -> Iterator[Candidate]:
    program = problem.runner.program
    if isinstance(program, ExportProgram) and problem.finding.code == "compile-error":
        yield from program.other_arguments(problem.run.change, problem.cause.kind in OF_A_SIZE)


def _sources(problem: Problem) -> Iterator[Source]:
    """Each gives nothing for a problem that is not of its kind."""
    yield spellings.modernised
    yield from (functools.partial(remedies.followed, r) for r in remedies.remedies_of(problem))
    yield from (shortcuts.dropped, branches.where, branches.cond, branches.cond_over_the_rest)
    yield from (values.arange, sizes.from_item, sizes.from_shape, sizes.inferred)
    if problem.finding.code in ("mismatch", "compile-error"):
        yield from (operators.corrected, _suggested_by_graphs)
    if problem.runner.program.is_export:
        yield _export_arguments
    else:
        yield from (remedies.named_by_torch, moves.made_constant, moves.contained, assumed)
        yield eager_lines.between_graphs


def candidates_for(problem: Problem) -> Iterator[Candidate | Declined]:
    seen: list[Change] = []
    problem = remedies.diagnosed(problem)
    for source in _sources(problem):
        try:
            for candidate in _completed(source, problem):
                if candidate.change not in seen:
                    seen.append(candidate.change)
                    sides = functools.partial(_other_sides, source, problem, candidate)
                    yield replace(candidate, other_sides=candidate.other_sides or sides)
        except Declined as declined:
            yield declined


def _completed(source: Source, problem: Problem) -> Iterator[Candidate]:
    for given in source(problem):
        candidate = in_its_terms(given, problem.runner.program)
        change, what = candidate.change, candidate.what
        if problem.runner.program.is_export and not change.options.keys() <= set(EXPORT_OPTIONS):
            continue
        for file in filter(is_library, change.texts):
            what += f", in an override of {PurePath(file).name}"
        texts = {file: _with_torch(text, problem) for file, text in change.texts.items()}
        yield replace(candidate, what=what, change=replace(change, texts=texts))


def _other_sides(
    source: Source, problem: Problem, candidate: Candidate
) -> Iterator[tuple[Change, Change]]:
    """The same rewrite is made again, of a program in which the test at fault is reversed."""
    for old, _ in reversed_tests(problem) if candidate.change.texts else ():
        other = replace(problem, run=replace(problem.run, change=old))
        with contextlib.suppress(Declined):  # That leaves the probes of values to reach the side.
            alike = (each for each in _completed(source, other) if each.what == candidate.what)
            yield from ((old, old.then(each.change)) for each in itertools.islice(alike, 1))


def easings_for(problem: Problem) -> Iterator[Candidate]:
    """Changes that leave the breaks in the code, and make them cost less."""
    program, finding = problem.runner.program, problem.finding
    if any(found.stack[1:] for found in problem.report.breaks):
        yield from (in_its_terms(c, program) for c in with_settings({"nested_graph_breaks": True}))
    is_in_a_part = problem.cause.module and finding.culprit != finding.location
    if program.own and program.own.cell and is_in_a_part:
        parts = [part.removesuffix("[i]") for part in clean_modules(problem.report)]
        if chosen := [part for part in dict.fromkeys(parts) if "[" not in part]:
            yield Candidate(f"Compile only `{' '.join(chosen)}`", Change(names=chosen))


def _with_torch(text: Text, problem: Problem) -> Text:
    """`text`, with the import that a rewrite's `torch.cond` or the like needs."""
    imports = (each for each in text.tree.body if isinstance(each, ast.Import))
    aliases = (alias for each in imports for alias in each.names)
    has_it = any(each.name.partition(".")[0] == "torch" and not each.asname for each in aliases)
    has_it |= bool(text.cell and "torch" in problem.runner.program.scope)
    needs_it = not has_it and "torch" in names.read(text.tree)
    return text.with_preamble("import torch") if needs_it else text
