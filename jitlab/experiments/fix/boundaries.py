"""Finds the inputs at which the tests of a function turn, since an edit may have moved one.

No fixed set of inputs lies between two thresholds that are close. So the original's tests are
watched, and the way from an input on one side to an input on the other is halved again and again.
"""

import ast
import collections
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jitlab.core.source.edits import Splice, Text
from jitlab.experiments.fix.change import Change, edit
from jitlab.experiments.fix.probes import Probe

_HALVINGS = 40
_DISTANCES = (2**-5, 2**-10, 2**-15, 2**-20, 0)
"""How far from the boundary the probes are, as parts of the whole way. At the boundary itself a
difference passes for rounding, and far from it there is none."""

Outcomes = dict[int, list[tuple[bool, ...]]]
"""For each test by its number, the truth of each element each time that it was made."""
_outcomes = contextvars.ContextVar[Outcomes]("outcomes")


class _Test(NamedTuple):
    code: str
    is_edited: bool
    may_have_moved: bool
    """It compares by size, and the new text does not have it as it was."""


def noted(number: int, value: Any) -> Any:
    """The watched text calls this with the value of each test."""
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    truths = (value != 0).flatten().tolist() if is_array else [bool(value)]
    _outcomes.get()[number].append(tuple(truths))
    return value


class Boundaries:
    """The tests of the functions that a change edits."""

    def __init__(self, change: Change, text_of: Callable[[str], Text]) -> None:
        self._tests: list[_Test] = []
        texts = {file: self._watched(text_of(file), new) for file, new in change.texts.items()}
        self.watched = Change(texts)
        """The original program, with a note taken of each of those tests."""
        self._sides: dict[int, set[bool]] = collections.defaultdict(set)
        self._approached: set[int] = set()

    def _watched(self, old: Text, new: Text) -> Text:
        edited, splices = old.statements_edited_in(new), []
        own = {id(each) for statement in edited for each in _head_of(statement)}
        remaining = {ast.dump(each) for each in ast.walk(new.tree) if _is_by_size(each)}
        functions = {spot.scope for spot in old.spots() if spot.node in edited}
        for node in dict.fromkeys(test for each in functions for test in _tests_in(each)):
            whole = old.instead_of(node, "")
            call = f"{__name__}.noted({len(self._tests)}, ("
            splices += [Splice(whole.start, whole.start, call), Splice(whole.end, whole.end, "))")]
            is_respelt = _is_by_size(node) and ast.dump(node) not in remaining
            self._tests.append(_Test(old.of(node), id(node) in own, is_respelt))
        # Of two tests that start together, the outer is first in the list and must open first.
        return old.edited(reversed(splices)).with_preamble(f"import {__name__}")

    def probes(self, known: Sequence[Probe], run: Callable[[Probe], object]) -> Iterator[Probe]:
        """Those around each boundary between two `known` ones. `run` runs the watched program."""
        seen = [(probe, self._outcomes_in(probe, run)) for probe in known]
        ends = [(probe, outcomes) for probe, outcomes in seen if probe.can_be_blended]
        for number, test in enumerate(self._tests):
            reached = [(probe, outcomes[number]) for probe, outcomes in ends if outcomes[number]]
            pairs = (
                pair for pair in itertools.combinations(reached, 2) if pair[0][1] != pair[1][1]
            )
            for (near, outcome), (far, _) in itertools.islice(pairs, 1):
                between = functools.partial(_between, f"Near where `{test.code}` turns", near, far)
                low, high = 0.0, 1.0
                for _ in range(_HALVINGS):
                    middle = (low + high) / 2
                    is_near = self._outcomes_in(between(middle), run)[number] == outcome
                    low, high = (middle, high) if is_near else (low, middle)
                self._approached.add(number)
                for distance in _DISTANCES:
                    yield from map(between, (max(low - distance, 0), min(high + distance, 1)))

    def _outcomes_in(self, probe: Probe, run: Callable[[Probe], object]) -> Outcomes:
        outcomes: Outcomes = collections.defaultdict(list)
        token = _outcomes.set(outcomes)
        try:
            run(probe)
        finally:
            _outcomes.reset(token)
        for number, times in outcomes.items():
            self._sides[number].update(*times)
        return outcomes

    def doubt(self) -> str:
        """One sentence on an edited test that the probes so far have not settled, if any."""
        for number, test in enumerate(self._tests):
            if test.is_edited and len(sides := self._sides[number]) == 1:
                return f"It edits `{test.code}`, which is {min(sides)} in each call tried."
            if test.is_edited and test.may_have_moved and number not in self._approached:
                return f"It edits `{test.code}`, and no call that was tried is near where it turns."
        return ""


def dropped_numbers(change: Change, text_of: Callable[[str], Text]) -> Iterator[tuple[str, Change]]:
    """Each number that an edit takes out of a function, and the original with twice that number.

    Zero and one are left out, since they come and go with any new spelling.
    """
    for file, new in change.texts.items():
        old = text_of(file)
        left = collections.Counter(map(_number_in, ast.walk(new.tree)))
        gone = collections.Counter(map(_number_in, ast.walk(old.tree))) - left
        edited = dict.fromkeys(old.statements_edited_in(new))
        for node in (each for statement in edited for each in _head_of(statement)):
            if (number := _number_in(node)) in gone and number not in (0, 1):
                assert isinstance(node, ast.expr)
                yield old.of(node), edit(old, [old.instead_of(node, repr(2 * number))])


def _number_in(node: ast.AST) -> float:
    value = node.value if isinstance(node, ast.Constant) else None
    return value if isinstance(value, int | float) else 0


def _head_of(node: ast.AST) -> Iterator[ast.AST]:
    """Its parts, less the statements within it."""
    for child in (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)):
        yield from (child, *_head_of(child))


def _is_by_size(node: ast.AST) -> bool:
    return any(
        isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for op in getattr(node, "ops", ())
    )


def _tests_in(function: ast.AST) -> Iterator[ast.expr]:
    """What each branch and loop asks, and each other comparison by size, the outermost first."""
    in_text = {n for f in ast.walk(function) if isinstance(f, ast.JoinedStr) for n in ast.walk(f)}
    for node in (each for each in ast.walk(function) if each not in in_text):
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
            yield from _questions(node.test)
        elif isinstance(node, ast.Compare) and _is_by_size(node):
            yield node


def _questions(test: ast.expr) -> Iterator[ast.expr]:
    match test:
        case ast.BoolOp(_, parts):
            yield from (each for part in parts for each in _questions(part))
        case ast.UnaryOp(ast.Not(), inner):
            yield from _questions(inner)
        case _:
            yield test


def _between(name: str, near: Probe, far: Probe, share: float) -> Probe:
    def value(number: int, tensor: torch.Tensor) -> torch.Tensor:
        start, end = (each.varied(number, tensor.clone()) for each in (near, far))
        if tensor.dtype == torch.bool:
            places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
            return end.where(places < share * tensor.numel(), start)
        if tensor.is_complex():
            return start.lerp(end, share)
        blend = start.double().lerp(end.double(), share)
        return (blend if tensor.is_floating_point() else blend.round()).to(tensor.dtype)

    return Probe(name, value, in_compiled=False)
