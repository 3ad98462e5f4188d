"""Looks for a call that tells a changed program from the original."""

import contextlib
import dis
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from jitlab.core.capture.journal import report_of
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.diagnosis.experiments import OutOfTime
from jitlab.core.report.base import original_file
from jitlab.core.source.locations import Frame, is_jitlab, is_torch, place
from jitlab.core.torch_api.settings import patched
from jitlab.core.torch_api.tensor_internals import tree_leaves
from jitlab.core.trials.effects.guard import EffectError
from jitlab.core.trials.modes import autocast_now
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.fix import differences, traced_bodies
from jitlab.experiments.fix.boundaries import Boundaries, dropped_numbers
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.differences import Differences
from jitlab.experiments.fix.made_up import Watch
from jitlab.experiments.fix.printed import printing, unlike_lines
from jitlab.experiments.fix.probes import (
    AUTOCAST,
    GIVEN,
    OF_VALUES,
    ON_THE_OTHER_SIDE,
    Probe,
    all_probes,
)
from jitlab.experiments.fix.programs import Program
from jitlab.experiments.fix.runs import Run

_ROOM_FOR_PROBES = {"torch._dynamo.config.recompile_limit": 32}
_SLIGHT, _SLIGHT_IN_HALVES = 1e-3, 5e-2
"""So much of a compiled value may be rounding in a fused operator, within which no sample can
see. An edit is held to the full rule in eager."""
UNFINISHED = "The budget ended before it had been tried on all other inputs."
_UNTRIED = "Its effects are real, so it could not be tried on other inputs than the given ones."


@dataclass
class _Outcome:
    """The part of a run that an `Observation` lacks."""

    error: Exception | None = None
    printed: str = ""
    has_autocast: bool = False


class Attack:
    """Probes are compiled with no kernels, which is far quicker and changes no meaning."""

    def __init__(self, program: Program, trial: Trial, deadline: float) -> None:
        """No probe is begun after `deadline`, and a change that has not had them all fails."""
        self._program, self._trial, self._deadline = program, trial, deadline
        self._outcome, self._watch = _Outcome(), Watch(trial)
        self._ran: set[tuple[str, int]] = set()
        """The lines of the edited files that the original has run in some probe."""
        self._told: list[tuple[Change, str]] = []

    def on(self, run: Run) -> str:
        """One sentence on the first probe that tells `run`'s change, if any does."""
        told = next((words for change, words in self._told if change == run.change), None)
        if told is None:
            told = self._difference(Change(), run.change, self._probes_for(run))
            self._told.append((run.change, told))
        return told

    def on_other_side(self, old: Change, new: Change) -> str:
        """The same for two programs in which one test has been reversed."""
        most = 1 if self._program.is_export else None
        return self._difference(old, new, ON_THE_OTHER_SIDE[:most])

    def on_any_edit(self, run: Run) -> str:
        """The same for the user's own edit, which may have touched any line or test."""
        return (
            self.on(run)
            or self._unseen(run.change)
            or self._at_boundaries(run)
            or self._unfelt(run)
        )

    def _probes_for(self, run: Run) -> list[Probe]:
        if self._program.is_export:
            return OF_VALUES
        given = tree_leaves([each for _, each in self._trial.arguments.named])
        tensors = sum(isinstance(each, torch.Tensor) for each in given)
        return [*all_probes(tensors, bool(traced_bodies.bodies_in(run.report)))]

    def _difference(
        self, old: Change, new: Change, probes: Sequence[Probe], in_compiled: bool = True
    ) -> str:
        program = self._program
        is_edited = (old.texts, old.assignments) != (new.texts, new.assignments)
        with self._in_time(old) as original:
            for call in program.unlike_calls():
                program.turn_to(call, self._trial)
                with self._noting_lines(new):
                    errors = [self._accident(original, each) for each in probes]
                fit = [probe for probe, error in zip(probes, errors, strict=True) if not error]
                if is_edited and fit == [GIVEN] and isinstance(errors[-1], EffectError):
                    return _UNTRIED
                told = self._in_eager(original, new, fit) if is_edited else ""
                if in_compiled and not program.is_export:
                    told = told or self._in_compiled(original, old, new, fit)
                if told:
                    return told
            return ""
        return UNFINISHED

    def _at_boundaries(self, run: Run) -> str:
        program, boundaries = self._program, Boundaries(run.change, self._program.text_of)
        with self._in_time(Change()) as original:
            for call in program.unlike_calls():
                program.turn_to(call, self._trial)
                with program.changed(boundaries.watched, program.subject.eager) as watched:
                    watch = functools.partial(self._accident, watched)
                    near = [*boundaries.probes(self._probes_for(run), watch)]
                fit = [each for each in near if not self._accident(original, each)]
                if told := self._in_eager(original, run.change, fit):
                    return told
            return boundaries.doubt()
        return UNFINISHED

    def _unfelt(self, run: Run) -> str:
        """A limit that no probe reaches could have been given any value."""
        for number, other in dropped_numbers(run.change, self._program.text_of):
            told = self._difference(Change(), other, self._probes_for(run), in_compiled=False)
            if told in ("", UNFINISHED):
                return told or f"It drops `{number}`, on which no call that was tried depends."
        return ""

    @contextlib.contextmanager
    def _in_time(self, change: Change) -> Iterator[Variant]:
        """Yields the program in eager, for a block that ends when the time is up."""
        eager = self._program.subject.eager
        with contextlib.suppress(OutOfTime), silence(), self._program.changed(change, eager) as it:
            yield it

    def _unseen(self, change: Change) -> str:
        for file, new in change.texts.items():
            old = self._program.text_of(file)
            for statement in old.statements_edited_in(new):
                lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
                if self._ran.isdisjoint((file, each) for each in lines):
                    code = old.of(statement).partition("\n")[0]
                    return f"It edits `{code}`, which no call that was tried reaches."
        return ""

    @contextlib.contextmanager
    def _noting_lines(self, change: Change) -> Iterator[None]:
        def note(frame: FrameType, *_: object) -> Any:
            file = original_file(frame.f_code.co_filename)
            if file not in change.texts:
                return None
            self._ran.add((file, place(Frame(file, frame.f_lineno, "")).line))
            return note

        earlier = sys.gettrace()
        sys.settrace(note if change.texts else earlier)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _accident(self, original: Variant, probe: Probe) -> Exception | None:
        """A probe is of no use if the original fails in it, unless it means to raise there."""
        with self._probing(probe, self._watch.over_run):
            try:
                self._trial.run(original)
            finally:
                self._trial.state.restore()
        error = self._outcome.error
        return None if error and _is_deliberate(error) else error

    def _in_eager(self, original: Variant, new: Change, probes: list[Probe]) -> str:
        with self._program.changed(new, self._program.subject.eager) as changed:
            for probe in probes:
                for words in self._differences(probe, original, changed).values():
                    return f"{probe.name}, {words}"
        return ""

    def _in_compiled(self, original: Variant, old: Change, new: Change, probes: list[Probe]) -> str:
        probes = [each for each in probes if each.in_compiled]
        found = [each for each in self._all_compiled(original, new, probes) if each[1]]
        # What differs with no change too is the compiler's doing.
        before = self._all_compiled(original, old, [probe for probe, _ in found])
        for (probe, now), (_, earlier) in zip(found, before, strict=True):
            for key in (each for each in now if each not in earlier):
                return now[key] if key == "bodies" else f"{probe.name}, {now[key]}"
        return ""

    def _all_compiled(
        self, original: Variant, change: Change, probes: list[Probe]
    ) -> list[tuple[Probe, Differences]]:
        if not probes:
            return []
        with patched(_ROOM_FOR_PROBES), self._program.compiled(change, quick=True) as made:
            variant, journals = made
            found = [(each, self._differences(each, original, variant)) for each in probes]
            # A probe may have had code traced that the given call does not reach.
            if told := change.texts and traced_bodies.difference(report_of(journals)):
                found[-1][1].setdefault("bodies", told)
            return found

    def _differences(self, probe: Probe, original: Variant, changed: Variant) -> Differences:
        with self._probing(probe):
            comparer = RunComparer(self._trial, False, reference=original, float64_first=False)
            first = self._outcome
            with self._probing(probe, self._watch.over_run) if changed.eager else nullcontext():
                seen = comparer.observe(changed)
            second = self._outcome
            if first.error and second.error and probe.rows:
                return {}  # Code after the `raise` is traced too, and may not take these sizes.
            if found := differences.of_errors(first.error, second.error):
                return found
            slight = _SLIGHT_IN_HALVES if first.has_autocast else _SLIGHT
            found = differences.of_values(comparer, seen, 0 if changed.eager else slight)
            if lines := [*unlike_lines(first.printed, second.printed)]:
                comparer.observe(original)
                if self._outcome.printed == first.printed:  # Otherwise it prints a time, say.
                    found["printed"] = f"it prints {lines[0][2][:60]!r} for {lines[0][1][:60]!r}."
        return found

    @contextlib.contextmanager
    def _probing(self, probe: Probe, within: Callable[[], Any] = nullcontext) -> Iterator[None]:
        """A block in which each run of the program makes `probe`'s call."""
        if time.monotonic() > self._deadline:
            raise OutOfTime

        def around(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            outcome = self._outcome = _Outcome()
            outcome.has_autocast = bool(autocast_now()) != (probe is AUTOCAST)
            guard = nullcontext() if probe is GIVEN else self._trial.effects_stopped()
            with printing() as printed:
                try:
                    with guard, within():
                        return probe.call(self._trial, fn, args, kwargs)
                except Exception as error:
                    outcome.error = error
                finally:
                    outcome.printed = printed.getvalue()

        plain, self._program.around = self._program.around, around
        try:
            yield
        finally:
            self._program.around = plain


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or an `assert` outside torch and jitlab has raised it."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_own = not (is_torch(code.co_filename) or is_jitlab(code.co_filename))
    return is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
