"""Looks for a call that tells a changed program from the original."""

import contextlib
import dis
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from jitlab.core.capture.journal import report_of
from jitlab.core.errors import first_line
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.compare_values import comparable
from jitlab.core.measure.correctness.run_once import GENERATORS, Observation
from jitlab.core.measure.correctness.tolerance import distance, largest, magnitude
from jitlab.core.report.base import original_file
from jitlab.core.source.locations import Frame, is_jitlab, is_torch, place
from jitlab.core.torch_api.settings import patched
from jitlab.core.trials.effects.guard import EffectError
from jitlab.core.trials.modes import autocast_now
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.fix import traced_bodies
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.made_up import Watch
from jitlab.experiments.fix.printed import NUMBER, printing, unlike_lines
from jitlab.experiments.fix.probes import AUTOCAST, GIVEN, Probe
from jitlab.experiments.fix.programs import Program

Differences = dict[object, str]
"""For each thing that differs, words that go on from the probe's name."""

_ROOM_FOR_PROBES = {"torch._dynamo.config.recompile_limit": 32}
_SLIGHT, _SLIGHT_IN_HALVES = 1e-3, 5e-2
_UNTRIED = "Its effects are real, so it could not be tried on other inputs than the given ones."


@dataclass
class _Outcome:
    """The part of a run that an `Observation` lacks."""

    error: Exception | None = None
    printed: str = ""
    has_autocast: bool = False


class Attack:
    """Probes are compiled with no kernels, which is far quicker and changes no meaning."""

    def __init__(self, program: Program, trial: Trial) -> None:
        self._program, self._trial = program, trial
        self._outcome, self._watch = _Outcome(), Watch(trial)
        self._ran: set[tuple[str, int]] = set()
        """The lines of the edited files that the original has run in some probe."""

    def difference(self, old: Change, new: Change, probes: Sequence[Probe]) -> str:
        """One sentence on the first probe that tells `new` from `old`, if any does."""
        program = self._program
        is_edited = (old.texts, old.assignments) != (new.texts, new.assignments)
        with silence(), program.changed(old, program.subject.eager) as original:
            for call in program.unlike_calls():
                program.turn_to(call, self._trial)
                with self._noting_lines(new):
                    errors = self._errors(original, probes)
                fit = [probe for probe, error in zip(probes, errors, strict=True) if not error]
                if is_edited and fit == [GIVEN] and isinstance(errors[-1], EffectError):
                    return _UNTRIED
                told = self._in_eager(original, new, fit) if is_edited else ""
                if told := told or self._in_compiled(original, old, new, fit):
                    return told
        return ""

    def unseen(self, change: Change) -> str:
        """One sentence on an edited statement that no probe has reached, if there is one."""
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

    def _errors(self, original: Variant, probes: Sequence[Probe]) -> list[Exception | None]:
        """A probe is of no use if the original fails in it, unless it means to raise there."""
        errors: list[Exception | None] = []
        for probe in probes:
            with self._probing(probe, self._watch.over_run):
                try:
                    self._trial.run(original)
                finally:
                    self._trial.state.restore()
            error = self._outcome.error
            errors.append(None if error and _is_deliberate(error) else error)
        return errors

    def _in_eager(self, original: Variant, new: Change, probes: list[Probe]) -> str:
        with self._program.changed(new, self._program.subject.eager) as changed:
            for probe in probes:
                for words in self._differences(probe, original, changed).values():
                    return f"{probe.name}, {words}"
        return ""

    def _in_compiled(self, original: Variant, old: Change, new: Change, probes: list[Probe]) -> str:
        if self._program.is_export:
            return ""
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
            seen = comparer.observe(changed)
            second = self._outcome
            if first.error and second.error and probe.rows:
                return {}  # Code after the `raise` is traced too, and may not take these sizes.
            if found := _unlike_errors(first.error, second.error):
                return found
            found = _unlike_values(comparer, seen)
            if not changed.eager:
                limit = _SLIGHT_IN_HALVES if first.has_autocast else _SLIGHT
                found = {k: v for k, v in found.items() if _share_off(k, comparer, seen) > limit}
            if lines := [*unlike_lines(first.printed, second.printed)]:
                comparer.observe(original)
                if self._outcome.printed == first.printed:  # Otherwise it prints a time, say.
                    found["printed"] = f"it prints {lines[0][2][:60]!r} for {lines[0][1][:60]!r}."
        return found

    @contextlib.contextmanager
    def _probing(
        self, probe: Probe, within: Callable[[], Any] = contextlib.nullcontext
    ) -> Iterator[None]:
        """A block in which each run of the program makes `probe`'s call."""

        def around(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            outcome = self._outcome = _Outcome()
            outcome.has_autocast = bool(autocast_now()) != (probe is AUTOCAST)
            guard = contextlib.nullcontext() if probe is GIVEN else self._trial.effects_stopped()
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


def _unlike_errors(first: Exception | None, second: Exception | None) -> Differences:
    if second and not first:
        return {"error": f"it raises, and the original does not: {first_line(second)}"}
    if first and not second:
        return {"error": f"it does not raise {first_line(first)}"}
    said = [(type(each), NUMBER.sub("", first_line(each))) for each in (first, second) if each]
    if first and second and said[0] != said[1]:
        return {"error": f"it raises {first_line(second)}, and not {first_line(first)}"}
    return {}


def _unlike_values(comparer: RunComparer, seen: Observation) -> Differences:
    verdicts = comparer.verdicts(seen)
    verdicts.pop(GENERATORS, None)  # The compiler drops a draw that nothing uses.
    found: Differences = {}
    for key, each in verdicts.items():
        if each.agreement == "different":
            # The probe's result is a dict of what the user would call each value.
            text = re.sub(r"""result\[(['"])(.*?)\1\]""", r"\2", each.text)
            text = text.replace(" compiled", " with the change").replace("in eager", "without it")
            found[key] = text[0].lower() + text[1:]
    return found


def _share_off(key: Any, comparer: RunComparer, seen: Observation) -> float:
    """The largest difference over the largest value. A slight one may be rounding in a fused
    kernel, within which no sample can see. An edit is held to the full rule in eager."""
    pairs = comparer.pairs(comparer.eager, seen)
    eager, compiled = pairs[key]
    if not (comparable(eager, compiled) and eager.is_floating_point()):
        return math.inf
    is_gradient = "grad(" in key[1]
    peers = [pair[0] for k, pair in pairs.items() if k == key or (is_gradient and "grad(" in k[1])]
    tensors = [each for each in peers if isinstance(each, torch.Tensor)]
    # The gradients that are sent back are near one, and saturation leaves only their rounding.
    scale = max(0.05 * is_gradient, *(largest(magnitude(each)) for each in tensors))
    return float(distance(compiled, eager).max()) / scale if scale else math.inf
