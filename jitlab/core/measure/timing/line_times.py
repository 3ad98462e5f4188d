"""Time per line of the user's source, in eager mode and compiled.

A fused kernel's time is split among its lines in proportion to their eager times.
"""

import bisect
import collections
import itertools
import linecache
import statistics
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.timed_call import TimedCall, streak
from jitlab.core.report.measurements import LineTime, ProfileRow
from jitlab.core.source import locations
from jitlab.core.torch_api import tensor_internals
from jitlab.core.torch_api.frames import first_argument
from jitlab.core.torch_api.tensor_internals import tree_leaves
from jitlab.core.trials.state.reach import autograd_nodes

_BACKWARDS = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
_TRACER = locations.Frame(__file__, 0, "")
"""Marks the time that the tracer itself takes to hook a backward."""


class EagerTimes:
    """The eager call's time, and each line's share of it. A tracer slows the call, so it gives
    the shares alone."""

    def __init__(self, timed: TimedCall, is_long: bool) -> None:
        self._timed, self._is_long = timed, is_long
        self._plain: list[float] = []
        self._traced: list[dict[locations.Frame | None, float]] = []

    def sample(self) -> None:
        timed, eager = self._timed, self._timed.trial.subject.eager
        with eager.stance():
            self._plain += streak(lambda: timed.once(eager), self._is_long)
            self._traced += streak(lambda: _Tracer(timed).run(), self._is_long)

    @property
    def total_s(self) -> float:
        return statistics.median(self._plain)

    def lines(self, rows: Sequence[ProfileRow]) -> list[LineTime]:
        """Each line's time in eager mode, beside its part of the compiled `rows`."""
        runs = stats.middle_half(self._traced, key=lambda run: sum(run.values()))
        scale = self.total_s / sum(sum(run.values()) for run in runs)
        lines: dict[tuple[str, int], LineTime] = {}
        for frame in dict.fromkeys(frame for run in runs for frame in run if frame):
            location = locations.place(frame)
            blank = LineTime(location, linecache.getline(frame.file, frame.line).strip(), 0, 0)
            line = lines.setdefault((location.file, location.line), blank)
            line.eager_s += scale * sum(run.get(frame, 0.0) for run in runs)
        _add_compiled_times(list(lines.values()), rows)
        return [lines[key] for key in sorted(lines)]


def _add_compiled_times(lines: list[LineTime], rows: Sequence[ProfileRow]) -> None:
    for row in rows:
        own = lines_of(row, lines)
        eager_s = sum(line.eager_s for line in own)
        for line in own:
            line.compiled_s += row.time_s * (line.eager_s / eager_s if eager_s else 1 / len(own))


def lines_of(row: ProfileRow, lines: Sequence[LineTime]) -> list[LineTime]:
    own = {(location.file, location.line) for location in row.locations}
    return [line for line in lines if (line.location.file, line.location.line) in own]


class _Tracer:
    """Marks the clock at each line of one eager call, and at each node of its backward."""

    def __init__(self, timed: TimedCall) -> None:
        self._timed, self._mark = timed, timed.clock.mark
        self._stack: list[locations.Frame | None] = [None]
        self._marks: list[tuple[locations.Frame | None, Any]] = []
        self._first_nodes: list[int] = []
        self._makers: list[locations.Frame | None] = []
        """The line that made the autograd nodes from each of `_first_nodes` on."""
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def run(self) -> dict[locations.Frame | None, float]:
        """The time on each line, and under None the time on no line. It needs eager's stance."""
        clock, earlier = self._timed.clock, sys.gettrace()
        work = self._timed.prepare(self._timed.trial.subject.eager)
        clock.settle()
        self._marks.append((None, self._mark()))
        sys.settrace(self._called)
        try:
            work()
        finally:
            sys.settrace(earlier)
            self._marks.append((None, self._mark()))
            for hook in self._hooks:
                hook.remove()
        clock.settle()
        times: dict[locations.Frame | None, float] = collections.defaultdict(float)
        for (frame, start), (_, end) in itertools.pairwise(self._marks):
            if frame is not _TRACER:
                times[frame] += clock.between(start, end)
        return times

    def _called(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if code in _BACKWARDS:
            self._marks.append((_TRACER, self._mark()))
            self._hook(tree_leaves(first_argument(frame)))
            self._marks.append((self._stack[-1], self._mark()))
        # A dataclass makes its methods from a string, whose lines nobody can read.
        if locations.is_library(code.co_filename) or "__create_fn__" in code.co_qualname:
            return None
        self._stack.append(None)
        return self._stepped

    def _stepped(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            code = frame.f_code
            self._stack[-1] = locations.Frame(code.co_filename, frame.f_lineno, code.co_name)
        elif event == "return":
            self._stack.pop()
        self._first_nodes.append(tensor_internals.next_autograd_node())
        self._makers.append(self._stack[-1])
        self._marks.append((self._stack[-1], self._mark()))
        return self._stepped

    def _hook(self, roots: list[Any]) -> None:
        end = tensor_internals.next_autograd_node()
        for node in autograd_nodes(root for root in roots if isinstance(root, torch.Tensor)):
            number = tensor_internals.autograd_node_number(node)
            index = bisect.bisect_right(self._first_nodes, number) - 1
            if index >= 0 and number < end:
                maker = self._makers[index]
                hook = node.register_prehook(
                    lambda _, m=maker: self._marks.append((m, self._mark()))
                )
                self._hooks.append(hook)
