"""What a repair is tried on: one call, whose compiled code is replaced by private copies."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitlab.core.capture.journal import Journal, report_of
from jitlab.core.report import Report
from jitlab.core.source.edits import Text
from jitlab.core.targets.target import Target, find
from jitlab.core.trials.subject import Subject, Variant
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix import live_code
from jitlab.experiments.fix.change import Change
from jitlab.experiments.spelling import merged

_REPEATS = 5
"""A call is made this often where it has recompiled before, since one call cannot show that."""


class Program:
    own: Text | None = None
    """The cell or script that makes the compiled code, if the repair is of one."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        self.subject, self.args, self.kwargs = Subject(fn), args, kwargs
        self.repeats = 1
        self.notes: list[str] = []
        if (target := find(fn)) and target.report().recompiles:
            self.subject, self.repeats = Subject(_repeating(fn)), _REPEATS
            self.subject.name, self.subject.roots = target.name, [(target.name, fn)]

    def calls(self) -> list[str]:
        """The name of each call that is judged by itself. A program of one call needs none."""
        return [""]

    def turn_to(self, call: str, trial: Trial) -> None:
        """Have the subject make that call from now on."""

    @property
    def targets(self) -> list[Target]:
        return [part.target for part in self.subject.outer_parts if part.target]

    @property
    def scope(self) -> collections.ChainMap[str, Any]:
        """The names by which findings speak of the user's objects."""
        subjects = {t.name: t.subject for t in self.targets if t.name.isidentifier()}
        entered = (getattr(t.entered, "__globals__", {}) for t in self.targets)
        return collections.ChainMap(subjects, *entered)

    def real_report(self) -> Report | None:
        """That of the user's own compiles, if all of them have one."""
        known = self.subject.parts and all(part.target for part in self.subject.parts)
        return report_of([target.journal for target in self.targets]) if known else None

    @contextlib.contextmanager
    def compiled(self, change: Change) -> Iterator[tuple[Variant, list[Journal]]]:
        """A block in which the program has `change`. Yields its variant and its journals."""
        with contextlib.ExitStack() as stack:
            for text in change.texts.values():
                stack.enter_context(live_code.swapped(text))
            stack.callback(self.subject.close)
            variant, journals = self._variant(change)
            yield replace(variant, fn=functools.partial(self._call, variant.fn, change)), journals

    def _variant(self, change: Change) -> tuple[Variant, list[Journal]]:
        subject, options = self.subject, merged(self.subject.options, change.options)
        modules = {name: eval(name, {}, self.scope) for name in change.names}
        variant = subject.of_modules(modules, options) if modules else subject.variant(options)
        return variant, [target.journal for target in variant.targets]

    def _call(self, fn: Callable[..., Any], change: Change, /, *args: Any, **kwargs: Any) -> Any:
        with live_code.assigned(change.assignments, self.scope):
            return fn(*args, **kwargs)


def _repeating(fn: Callable[..., Any]) -> Callable[..., Any]:
    def repeat(*args: Any, **kwargs: Any) -> list[Any]:
        return [fn(*args, **kwargs) for _ in range(_REPEATS)]

    vars(repeat)["__signature__"] = inspect.signature(getattr(fn, "forward", fn))
    return repeat
