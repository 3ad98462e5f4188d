"""The variables with which an eager run reaches each statement of a function."""

import ast
import collections
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from jitlab.core.report.base import original_file
from jitlab.core.source.edits import Text
from jitlab.core.trials.modes import Modes
from jitlab.core.trials.trial import silence
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.problem import Problem

_FIRST_VISITS, _MOST_VISITS = 2, 6
"""After the first ones, a visit is kept only if a tensor has a new shape in it."""


class Visit(NamedTuple):
    variables: dict[str, Any]
    globals: dict[str, Any]
    modes: Modes


Visits = dict[int, list[Visit]]
"""By the line at which a statement starts."""


@contextlib.contextmanager
def visited(problem: Problem, text: Text, function: ast.FunctionDef) -> Iterator[Visits]:
    """A block in which the program has its changes so far, and the state that its calls left."""
    program, trial = problem.runner.program, problem.runner.trial
    change = problem.run.change.then(Change({text.file: text}))
    tracer, earlier = _Tracer(text, function), sys.gettrace()
    with silence(), program.changed(change, program.subject.eager) as variant:
        try:
            for call in program.calls():
                program.turn_to(call, trial)
                trial.state.restore()
                sys.settrace(tracer.enter)
                try:
                    # The visits up to an error are good too, and the search reports the error.
                    with contextlib.suppress(Exception):
                        trial.run(variant)
                finally:
                    sys.settrace(earlier)
            with variant.stance():
                yield tracer.visits
        finally:
            trial.state.restore()


class _Tracer:
    def __init__(self, text: Text, function: ast.FunctionDef) -> None:
        self._file = text.file
        self._first = min([function.lineno, *(each.lineno for each in function.decorator_list)])
        statements = [each for each in ast.walk(function) if isinstance(each, ast.stmt)]
        self._ends = {each.lineno: each.end_lineno or 0 for each in reversed(statements)}
        self._shapes: set[tuple[int, str]] = set()
        self.visits: Visits = collections.defaultdict(list)

    def enter(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if code.co_firstlineno != self._first or original_file(code.co_filename) != self._file:
            return None
        inside: set[int] = set()

        def step(frame: FrameType, event: str, _: object) -> Any:
            nonlocal inside
            if event == "line":
                now = {n for n, end in self._ends.items() if n <= frame.f_lineno <= end}
                for line in now - inside:
                    self._note(line, frame)
                inside = now
            return step

        return step

    def _note(self, line: int, frame: FrameType) -> None:
        found, variables = self.visits[line], dict(frame.f_locals)
        shapes = line, str([t.shape for t in variables.values() if type(t) is torch.Tensor])
        if len(found) < _FIRST_VISITS or (shapes not in self._shapes and len(found) < _MOST_VISITS):
            self._shapes.add(shapes)
            kept = {k: v.copy() if type(v) in (list, dict) else v for k, v in variables.items()}
            found.append(Visit(kept, frame.f_globals, Modes.now()))
