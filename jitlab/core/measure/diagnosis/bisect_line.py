"""Finds the line that brings a fault on, by having Dynamo trace fewer and fewer lines."""

import ast
import bisect
import contextlib

from jitlab.core.measure.diagnosis.experiments import Experiments, OutOfTime
from jitlab.core.report import Location
from jitlab.core.source import syntax
from jitlab.core.source.locations import Frame, is_library, place
from jitlab.core.torch_api.partial_traces import tracing_only
from jitlab.core.trials.subject import Options

_UNBROKEN = (ast.For, ast.While, ast.With, ast.Try)
"""No graph can end within these, so their lines cannot be told apart."""


def first_bad_line(experiments: Experiments, options: Options) -> Location | None:
    """The first of the user's statements that cannot be traced without the fault showing."""
    options, order = options | {"fullgraph": False}, dict[Location, int]()

    def shows_with(count: float) -> bool:
        def is_traced(file: str, line: int, function: str) -> bool:
            start = None if is_library(file) else _statement(Frame(file, line, function))
            return start is None or order.setdefault(start, len(order)) < count

        return not experiments.is_cured(options, tracing_only(is_traced))

    with contextlib.suppress(OutOfTime):
        if shows_with(float("inf")):
            lines = list(order)
            count = bisect.bisect_left(range(len(lines)), True, key=shows_with)
            spot = syntax.spot_of(lines[count - 1]) if count else None
            if spot and not any(isinstance(each, _UNBROKEN) for each in spot.within_function):
                return lines[count - 1]
    return None


def _statement(frame: Frame) -> Location | None:
    """Where the statement on that line starts. The head of a function is none."""
    spot = syntax.spot_on(frame.file, frame.line)
    nodes = (spot.node, *spot.ancestors) if spot else ()
    statement = next((each for each in nodes if isinstance(each, ast.stmt)), None)
    if statement is None or isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return None
    return place(frame._replace(line=statement.lineno))
