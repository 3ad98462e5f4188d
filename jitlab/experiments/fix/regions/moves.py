"""The two moves that need to know nothing of what a line does."""

import ast
import builtins
import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from jitlab.core.measure.correctness.compare_values import differs
from jitlab.core.report import Location
from jitlab.core.source.edits import Text
from jitlab.core.source.syntax import Spot
from jitlab.core.torch_api.tensor_internals import has_plain_storage
from jitlab.core.trials.state.reach import Reach
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.experiments.fix.change import Candidate, Change, Declined
from jitlab.experiments.fix.printed import printing
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.regions import declaration
from jitlab.experiments.fix.regions.helper import PREFIXES, Helper, Unfit, is_plain, leaves
from jitlab.experiments.fix.regions.region import (
    Region,
    expressions_in,
    statement_at,
    statements_around,
)
from jitlab.experiments.fix.regions.samples import Sample, Sampler
from jitlab.experiments.fix.regions.visits import Visits, visited
from jitlab.experiments.fix.rewrites import names
from jitlab.experiments.fix.rewrites.conditions import reversed_tests, tests_at
from jitlab.repairs.operands import has_rnn

_MOST_FRAMES, _MOST_CANDIDATES, _MOST_SAMPLED = 3, 2, 24
_OPEN_SIZES, _INTS = "capture_dynamic_output_shape_ops", "capture_scalar_outputs"
_PURE = ("math", "cmath", "numpy", "scipy", "torch", "itertools", "functools", "operator", "re",
         "fractions", "statistics", "bisect", "copy", "collections", "builtins")  # fmt: skip
"""The packages whose functions read nothing but their arguments and a random generator."""
_OF_THE_WORLD = (open, input, id, __import__, globals, eval, exec)
_READ_FILES = ("load", "loadtxt", "loadmat", "genfromtxt", "fromfile", "from_file")
_IMPURE = "It is computed once for each graph, so a later change to what it reads goes unseen."


def made_constant(problem: Problem) -> Iterator[Candidate]:
    """An expression that reads no tensor's data, at the line at fault or one that leads to it."""
    if problem.found_break is None and not problem.cause.fullgraph:
        return
    # What Dynamo has traced is worth computing ahead only if it has lost sight of its values.
    values = [*problem.cause.operands, *problem.cause.arguments]
    is_fed = any(each.origin == "constants" or each.kind.startswith("numpy") for each in values)
    earlier = [each.location for each in problem.cause.excerpts[1:]] if is_fed else []
    places = [problem.finding.culprit, *earlier, problem.finding.location]
    for text, statement in _statements(problem, places):
        inner = [*expressions_in(text, statement)]
        at_fault = [each for each in inner if _holds(each, _part(problem))]
        with _visited(problem, text, statement) as visits:
            regions = [
                *(inner if is_fed else at_fault or inner),
                *statements_around(text, statement),
            ]
            found = [*itertools.islice(_each(_constant, regions, visits, problem, []), 1)]
        yield from found


def contained(problem: Problem) -> Iterator[Candidate]:
    """The fewest lines around the one at fault, in its own function or else in a caller."""
    is_moved = _is_helper(problem.cause.expression)
    is_wanted = problem.finding.code in ("graph-break", "compile-error") or problem.cause.fullgraph
    if is_moved or not is_wanted:
        return
    reasons, with_ints = list[str](), list[Candidate]()
    places = [problem.finding.culprit, *_callers(problem)]
    for text, statement in itertools.islice(_statements(problem, places), _MOST_FRAMES):
        inner = [each for each in expressions_in(text, statement) if _holds(each, _part(problem))]
        # An operator's result is a tensor too, so that what needs its value must be within it.
        inner = [each for each in inner if not _is_tested(each)]
        regions = [*reversed(inner), *statements_around(text, statement)]
        with _visited(problem, text, statement) as visits:
            regions.sort(key=functools.partial(_leaves_an_object, visits))
            found = _best(_each(_operator, regions, visits, problem, reasons))
        # The next line mostly branches on such an int, so a caller's lines are the better bet.
        with_ints += [each for each in found if _INTS in _needs(each)]
        yield from (each for each in found if _INTS not in _needs(each))
    yield from with_ints
    if reasons:
        raise Declined("Run the lines as one operator", reasons[0])


def _is_helper(code: str) -> bool:
    return code.startswith(PREFIXES)


def _leaves_an_object(visits: Visits, region: Region) -> bool:
    """Whether the next statement finds, among its outputs, what no operator could give."""
    end = region.nodes[-1].end_lineno or 0
    later = [line for line, found in visits.items() if found and line > end]
    variables = visits[min(later)][0].variables if later else {}
    given = leaves([variables.get(name) for name in region.outputs or ()])
    return not all(each is None or isinstance(each, torch.Tensor | float | int) for each in given)


def _best(made: Iterator[Candidate]) -> list[Candidate]:
    """Any later code can take results of known sizes, so those come first.

    Then comes the first with open sizes, with ints, and with both.
    """
    known, others = list[Candidate](), dict[frozenset[str], Candidate]()
    while len(known) < _MOST_CANDIDATES and (candidate := next(made, None)):
        if needs := _needs(candidate):
            others.setdefault(needs, candidate)
        else:
            known.append(candidate)
    return [*known, *others.values()]


def _needs(candidate: Candidate) -> frozenset[str]:
    return frozenset(candidate.change.options.get("settings", ())) & {_OPEN_SIZES, _INTS}


def _callers(problem: Problem) -> list[Location | None]:
    """The lines through which the one at fault was reached, the innermost first."""
    found = problem.found_break
    return [*reversed(found.stack if found else [])] or [problem.finding.location]


def _statements(problem: Problem, places: list[Location | None]) -> Iterator[tuple[Text, Spot]]:
    for file, line in dict.fromkeys((each.file, each.line) for each in places if each):
        text = None if (file, line) in problem.run.callers else problem.text_of(file)
        if text and (statement := statement_at(text, line)):
            yield text, statement


def _visited(problem: Problem, text: Text, statement: Spot) -> Any:
    assert isinstance(statement.scope, ast.FunctionDef)
    return visited(problem, text, statement.scope)


def _holds(region: Region, part: str | None) -> bool:
    """Whether it has the expression at fault, and is less than a whole statement."""
    is_alone = isinstance(region.statement, ast.Expr) and region.statement.value is region.nodes[0]
    return not is_alone and part in [*map(ast.unparse, ast.walk(region.nodes[0]))]


def _is_tested(region: Region) -> bool:
    tests = (each.test for each in ast.walk(region.statement) if hasattr(each, "test"))
    return any(region.nodes[0] in ast.walk(each) for each in tests)


def _each(
    move: Callable[[Region, Visits, Problem], Candidate],
    regions: list[Region],
    visits: Visits,
    problem: Problem,
    reasons: list[str],
) -> Iterator[Candidate]:
    for region in [each for each in regions if visits[each.statement.lineno]][:_MOST_SAMPLED]:
        try:
            yield move(region, visits, problem)
        except Unfit as unfit:
            reasons.append(str(unfit))


def _operator(region: Region, visits: Visits, problem: Problem) -> Candidate:
    trial = problem.runner.trial
    whole = getattr(region.nodes[0], "value", region.nodes[0])
    if not region.nodes[1:] and isinstance(whole, ast.Call) and _is_helper(ast.unparse(whole)):
        raise Unfit("They are one operator already.")

    def is_lasting(value: object) -> bool:
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        return id(value) in trial.state.objects and hasattr(value, "__weakref__") and not is_array

    def helper_of(region: Region) -> Helper:
        compiled = {_test_of(region, problem): "condition"} | _operands_of(region, problem)
        return Helper(region, visits[region.statement.lineno], is_lasting, compiled)

    helper = helper_of(region)
    sampler, parameters = Sampler(helper, trial), [*helper.arguments]
    samples, sides = list[Sample](), []
    for more in (sampler.real, sampler.made_up, sampler.of_other_forms):
        samples += more()
        decorator = declaration.decorator(parameters, samples)  # It raises before more is sampled.
    settings = {_OPEN_SIZES: True} if declaration.open_sizes(parameters, samples) else {}
    settings |= {_INTS: True} if samples[0].ints else {}
    given = (each for visit in helper.visits for each in leaves(helper.given(visit)))
    if has_rnn([*given]):
        settings["allow_rnn"] = True  # Dynamo would not even hand it on.
    options = {"settings": settings} if settings else {}
    for old, test in reversed_tests(problem):
        if any(test in ast.walk(each) for each in region.nodes):
            other = helper_of(replace(region, reversed_test=ast.unparse(test))).written(decorator)
            texts = {other.file: other.with_preamble("import torch")}
            sides.append((old, old.then(Change(texts, options))))
    return Candidate(
        f"Run {region.quoted} as one operator within the graph",
        Change({region.text.file: helper.written(decorator)}, options),
        inexact=_caught(region, problem)
        or _unseen_write(helper, samples)
        or declaration.unsteadiness(parameters, samples),
        other_sides=lambda: sides,
    )


def _caught(region: Region, problem: Problem) -> str:
    """Dynamo settles each `try` while it traces, and the operator raises only when it runs."""
    callers = (spot for _, spot in _statements(problem, _callers(problem)))
    around = (node for spot in (region.first, *callers) for node in spot.within_function)
    inside = {id(node) for each in region.nodes for node in ast.walk(each)}
    is_caught = any(getattr(node, "handlers", None) and id(node) not in inside for node in around)
    return "The `except` around them then misses their errors." if is_caught else ""


def _unseen_write(helper: Helper, samples: list[Sample]) -> str:
    """The operator raises if it writes an argument that no sample has written."""
    written = set[int]().union(*(each.writes for each in samples))
    given = enumerate(zip(helper.arguments, samples[0].args, strict=True))
    unwritten = {name for n, (name, each) in given if torch.is_tensor(each) and n not in written}
    for node in names.writes(*helper.body):
        target = node.func if isinstance(node, ast.Call) else getattr(node, "target", node)
        name = ast.unparse(getattr(target, "value", target))
        if name in unwritten - set(names.bound(*helper.body)):
            return f"It raises if it comes to write `{name}`, which no call that was tried does."
    return ""


def _test_of(region: Region, problem: Problem) -> str:
    """The tensor on which the region's first statement branches. That can stay compiled."""
    for _, spot in tests_at(problem):
        if spot.node is region.nodes[0] and isinstance(spot.node, ast.If | ast.Assert):
            test = spot.node.test
            while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test = test.operand
            is_branch = problem.cause.kind in ("branch", "value-check", "random-branch")
            if is_branch and not any(isinstance(n, ast.BoolOp | ast.IfExp) for n in ast.walk(test)):
                return ast.unparse(test)
    return ""


def _operands_of(region: Region, problem: Problem) -> dict[str, str]:
    """The computed arguments of the call at fault, if the region starts with that call.

    Dynamo has traced them before it came to the call, so they can stay compiled.
    """
    first = region.nodes[0]
    call = first.value if isinstance(first, ast.Assign | ast.Expr | ast.Return) else first
    if not (isinstance(call, ast.Call) and ast.unparse(call) == _part(problem)):
        return {}
    parts = [
        ast.unparse(n) for each in region.nodes for n in ast.walk(each) if isinstance(n, ast.expr)
    ]
    computed = [ast.unparse(each) for each in call.args if isinstance(each, ast.Call | ast.BinOp)]
    return {code: "operand" for code in computed if parts.count(code) == 1}


def _part(problem: Problem) -> str | None:
    """The expression at fault."""
    return next((each.part for each in problem.cause.excerpts), None)


def _constant(region: Region, visits: Visits, problem: Problem) -> Candidate:
    if not any(isinstance(part, ast.Call) for each in region.nodes for part in ast.walk(each)):
        raise Unfit("It calls nothing.")
    helper = Helper(region, visits[region.statement.lineno], None)
    traced = (each for each in problem.cause.operands if each.kind in ("data-dependent", "tensor"))
    if any(each.name in helper.arguments.values() for each in traced):
        raise Unfit("It reads a number that comes from a tensor.")
    compute, args = helper.function(), helper.given(helper.visits[0])
    state = Snapshot(Reach([(helper.name, compute), ("the arguments", args)]))
    try:
        with problem.runner.trial.effects_stopped(), printing() as printed:
            first, second = ([*leaves(compute(*args))] for _ in range(2))
        acts = printed.getvalue() or state.changes() or any(s.changed() for s in state.streams)
    except Exception as error:
        raise Unfit("It cannot be computed on its own.") from error
    finally:
        state.restore()
    if acts or first == [None] or not all(map(_is_constant, first)):
        raise Unfit("It does more than compute a plain value.")
    is_operand = ast.unparse(region.nodes[0]) in (_part(problem) or "")[1:]
    if is_operand and all(map(torch.is_tensor, first)):
        raise Unfit("It has been traced as it is.")
    if len(first) != len(second) or any(map(differs, first, second)):
        raise Unfit("It gives another value each time.")
    text = helper.written("jitlab.repairs.constant")
    inexact = "" if _is_pure(compute, set()) else _IMPURE
    what = f"Compute {region.quoted} while tracing"
    return Candidate(what, Change({text.file: text}), inexact=inexact, other_sides=tuple)


def _is_constant(value: Any) -> bool:
    if has_plain_storage(value):
        return not value.requires_grad
    return is_plain(value) or isinstance(value, np.number | np.bool_)


def _is_pure(value: Any, seen: set[int]) -> bool:
    """Whether all that it can read, besides its arguments, is code that reads nothing else."""
    if any(value is each for each in _OF_THE_WORLD):
        return False
    is_module = isinstance(value, types.ModuleType)
    owner = value if hasattr(value, "__module__") else type(value)
    home = value.__name__ if is_module else str(owner.__module__)
    if home.partition(".")[0] in _PURE and (is_module or callable(value)):
        return True
    if not isinstance(value, types.FunctionType) or value.__closure__:
        return False
    if id(value) in seen:
        return True
    scope, codes = vars(builtins) | value.__globals__, [value.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    if any(name in _READ_FILES for code in codes for name in code.co_names):
        return False
    loads = (each for code in codes for each in dis.get_instructions(code))
    read = {each.argval for each in loads if each.opname in ("LOAD_GLOBAL", "IMPORT_NAME")}
    return all(name in scope and _is_pure(scope[name], seen | {id(value)}) for name in read)
