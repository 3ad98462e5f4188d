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
from jitlab.experiments.fix.assignments import assigned
from jitlab.experiments.fix.change import Change
from jitlab.experiments.spelling import merged
from jitlab.repairs import live_code

_REPEATS = 5
"""A call is made this often where it has recompiled before, since one call cannot show that."""

Around = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
"""It makes the user's call, given the function and its arguments."""


class Program:
    own: Text | None = None
    """The cell or script that makes the compiled code, if the repair is of one."""
    is_export = False

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        self.subject, self.args, self.kwargs = Subject(fn), args, kwargs
        self.repeats = 1
        self.around: Around = lambda fn, args, kwargs: fn(*args, **kwargs)
        self.notes: list[str] = []
        self._loaded_text = functools.cache(live_code.loaded_text)
        self._live_functions = functools.cache(live_code.live_functions)
        if (target := find(fn)) and target.report().recompiles:
            self.subject, self.repeats = Subject(_repeating(fn)), _REPEATS
            self.subject.name, self.subject.roots = target.name, [(target.name, fn)]

    def calls(self) -> list[str]:
        """The name of each call that is judged by itself. A program of one call needs none."""
        return [""]

    def unlike_calls(self) -> list[str]:
        """The first of `calls` of each function."""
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

    def text_of(self, file: str) -> Text:
        return self.own if self.own and self.own.file == file else self._loaded_text(file)

    def real_report(self) -> Report | None:
        """That of the user's own compiles, if all of them have one."""
        known = self.subject.parts and all(part.target for part in self.subject.parts)
        return report_of([target.journal for target in self.targets]) if known else None

    @contextlib.contextmanager
    def compiled(
        self, change: Change, quick: bool = False
    ) -> Iterator[tuple[Variant, list[Journal]]]:
        """Yields a private compile of `change` and its journals. `quick` makes no kernels."""
        with contextlib.closing(self.subject):
            variant, journals = self._variant(change, quick and self.makes_kernels)
            with self.changed(change, variant) as changed:
                yield changed, journals

    @contextlib.contextmanager
    def changed(self, change: Change, variant: Variant) -> Iterator[Variant]:
        """Yields `variant` with the change's edits, which are in place only within its stance."""
        with contextlib.ExitStack() as stack:
            swaps = [
                stack.enter_context(
                    live_code.prepared(text, self._loaded_text(file), self._live_functions(file))
                )
                for file, text in change.texts.items()
            ]

            @contextlib.contextmanager
            def stance() -> Iterator[None]:
                with contextlib.ExitStack() as entered:
                    for each in (*(swap.in_place() for swap in swaps), variant.stance()):
                        entered.enter_context(each)
                    yield

            fn = functools.partial(self._call, variant.fn, change)
            yield replace(variant, fn=fn, stance=stance)

    @property
    def makes_kernels(self) -> bool:
        return not self.is_export and self.subject.backend not in ("eager", "aot_eager")

    def _variant(self, change: Change, quick: bool) -> tuple[Variant, list[Journal]]:
        subject = self.subject
        given = subject.with_backend("aot_eager") if quick else subject.options
        options = merged(given, change.options)
        modules = {name: eval(name, {}, self.scope) for name in change.names}
        variant = subject.of_modules(modules, options) if modules else subject.variant(options)
        return variant, [target.journal for target in variant.targets]

    def _call(self, fn: Callable[..., Any], change: Change, /, *args: Any, **kwargs: Any) -> Any:
        with assigned(change.assignments, self.scope):
            return self.around(fn, args, kwargs)


def _repeating(fn: Callable[..., Any]) -> Callable[..., Any]:
    def repeat(*args: Any, **kwargs: Any) -> list[Any]:
        return [fn(*args, **kwargs) for _ in range(_REPEATS)]

    vars(repeat)["__signature__"] = inspect.signature(getattr(fn, "forward", fn))
    return repeat
