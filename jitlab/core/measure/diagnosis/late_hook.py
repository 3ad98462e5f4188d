"""Finds the hook that a stale graph skips, where no report has the graph to compare with."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from jitlab.core.measure.correctness.compare_runs import RunComparer, differing
from jitlab.core.measure.correctness.run_once import Key, Observation
from jitlab.core.report import Location
from jitlab.core.source.locations import place, start_of
from jitlab.core.torch_api import tensor_internals

_MOST_TRIES = 6


class LateHook(NamedTuple):
    module: str
    location: Location
    """Where the hook is defined."""
    is_tested: bool


class _Entry(NamedTuple):
    number: int
    """Handles are numbered in the order in which their hooks were registered."""
    table: dict[int, Any]
    module: str
    code: Any


def late_hook(comparer: RunComparer, seen: Observation, wrong: set[Key]) -> LateHook | None:
    """The oldest of the newest hooks without which eager gives what the stale graph gave."""
    entries = sorted(_entries(comparer), key=lambda each: -each.number)
    eager, left_out = comparer.reference, list[_Entry]()

    def call(*args: Any, **kwargs: Any) -> Any:
        with _removed(left_out):
            return eager.fn(*args, **kwargs)

    unhooked = dataclasses.replace(eager, fn=call)
    for code in list(dict.fromkeys(each.code for each in entries))[:_MOST_TRIES]:
        # One function is often put on many modules at once.
        left_out.extend(alike := [each for each in entries if each.code is code])
        found = LateHook(alike[-1].module, place(start_of(code)), not comparer.random)
        if comparer.random:  # The graph's values cannot be held against eager's.
            return found
        other = RunComparer(comparer.trial, comparer.backward, reference=unhooked)
        if not (other.eager.error or differing(other.verdicts(seen, wrong))):
            return found
    return None


def _entries(comparer: RunComparer) -> Iterator[_Entry]:
    for name, module in comparer.trial.state.objects.values():
        tables = tensor_internals.hook_tables(module) if isinstance(module, torch.nn.Module) else []
        for table in tables:
            for number, hook in table.items():
                function = inspect.unwrap(getattr(hook, "func", hook))
                method = type(function).__call__
                if code := getattr(function, "__code__", getattr(method, "__code__", None)):
                    yield _Entry(number, table, name, code)


@contextlib.contextmanager
def _removed(entries: list[_Entry]) -> Iterator[None]:
    tables = [(each.table, dict(each.table)) for each in entries]
    try:
        for each in entries:
            del each.table[each.number]
        yield
    finally:
        for table, hooks in tables:
            table.clear()
            table.update(hooks)
