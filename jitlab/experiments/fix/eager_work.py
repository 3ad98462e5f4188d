"""Counts the tensor work that a call does outside its graphs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from jitlab.core.capture.live.tensor_work import work_of
from jitlab.core.torch_api import graph_runs, operator_log
from jitlab.repairs import containment


def eager_work(call: Callable[[], object]) -> float:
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
