"""Counts the tensor work that a call does outside its graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from jitlab.core.capture.live.tensor_work import work_of
from jitlab.core.torch_api import graph_runs, operator_log
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.repairs import containment


class CompiledShare:
    """The part of a call's work that is done within graphs, where that can be counted."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def of(self, variant: Variant) -> float | None:
        if self._trial.runs_backward or not operator_log.can_start() or not self._whole:
            return None
        return max(0.0, 1 - self._work_of(variant) / self._whole)

    @functools.cached_property
    def _whole(self) -> float:
        return self._work_of(self._trial.subject.eager)

    def _work_of(self, variant: Variant) -> float:
        args, kwargs = self._trial.arguments.fresh()
        try:
            with variant.stance(), silence():
                return _eager_work(lambda: variant.fn(*args, **kwargs))
        finally:
            self._trial.state.restore()


def _eager_work(call: Callable[[], object]) -> float:
    """`call` must compile nothing and run no backward. Contained lines count as eager."""
    total, is_counting = 0.0, False

    def switch(on: bool) -> None:
        nonlocal total, is_counting
        if is_counting and not on:
            total += sum(work_of(*each) for each in operator_log.stop())
        elif on and not is_counting:
            operator_log.start()
        is_counting = on

    @contextlib.contextmanager
    def counting(on: bool) -> Iterator[None]:
        earlier = is_counting
        switch(on)
        try:
            yield
        finally:
            switch(earlier)

    def in_graph(graph: object, run: Callable[[], Any], inputs: object) -> Any:
        with counting(False):
            return run()

    lines = counting(True)(containment.run_lines)
    with graph_runs.wrapped(in_graph), mock.patch.object(containment, "run_lines", lines):
        counting(True)(call)()
    return total
