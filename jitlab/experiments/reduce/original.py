"""Finds how the user's own call fails, where a crash or a hang cannot take their process along."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.correctness.run_once import Observation
from jitlab.core.replay import processes
from jitlab.core.replay.processes import Activity, Died, Parent
from jitlab.core.report.measurements import Check
from jitlab.core.torch_api import compiler_parts
from jitlab.core.trials.effects.guard import Guard
from jitlab.core.trials.subject import Options, Variant
from jitlab.core.trials.trial import Trial
from jitlab.experiments.reduce import quick_comparison, symptoms
from jitlab.experiments.reduce.symptoms import Difference, Symptom
from jitlab.experiments.reduce.trials import Parts

Verdict = Symptom | Check
"""How a call fails, or else the check that it did not fail."""

_FORWARD, _BACKWARD = "Running it compiled", "Running its backward compiled"


class Original:
    """The user's call. Making this runs it once in eager, which shows what it reaches."""

    def __init__(self, trial: Trial, limit_s: float) -> None:
        self.trial, self._limit_s = trial, limit_s
        self.is_quick = (
            sum(tensor.numel() for _, tensor in trial.state.tensors) > quick_comparison.LARGE
        )
        self.forward = self._comparer(backward=False)

    def _comparer(self, backward: bool) -> RunComparer:
        return quick_comparison.comparer(self.trial, backward, self.is_quick)

    def _comparers(self, backward: bool) -> Iterator[RunComparer]:
        """The usual comparer, and after a quick one a thorough one, which is made only if asked."""
        yield self._comparer(backward=True) if backward else self.forward
        if self.is_quick:
            yield RunComparer(self.trial, backward)

    def be_thorough(self) -> None:
        self.is_quick = False
        self.forward = self._comparer(backward=False)

    def verdict_in_a_copy(
        self, variant: Callable[[], Variant], with_backward: bool, without: Parts | None = None
    ) -> Verdict:
        """Backward is compiled only if forward is right. With parts left out, it is rough."""

        def job(tell: Callable[[Activity], object]) -> Verdict:
            with compiler_parts.without(without, {}) if without else contextlib.nullcontext():
                compiled = variant()
                found = self.verdict(compiled, False, tell, is_rough=bool(without))
                if isinstance(found, Check) and with_backward and self.forward.eager.differentiable:
                    found = self.verdict(compiled, True, tell, is_rough=bool(without))
            return found

        def in_copy(parent: Parent) -> Verdict:
            def tell(doing: Activity) -> None:
                parent.tell(doing, self._limit_s if doing.on_trial else math.inf)

            # The copy never leaves the trial, so it needs a guard of its own to report an effect.
            is_allowed = self.trial.subject.allow_effects
            with contextlib.nullcontext() if is_allowed else Guard().covering():
                return job(tell)

        try:
            found = processes.run_in_copy(in_copy, self._limit_s) if processes.can_copy() else None
        except Died as death:
            if not death.activity.on_trial:
                raise
            symptom = symptoms.of_death(death, self._limit_s)
            return replace(symptom, in_backward=death.activity.text == _BACKWARD)
        if found is None or (isinstance(found, Symptom) and processes.NO_BACKWARD in found.text):
            return job(lambda _: None)
        return found

    def verdict(
        self,
        variant: Variant,
        backward: bool,
        tell: Callable[[Activity], object] = lambda _: None,
        options: Options | None = None,
        is_rough: bool = False,
    ) -> Verdict:
        """A rough one may be a `Check` that is a mismatch, if all its differences are slight."""
        for comparer in self._comparers(backward):
            tell(Activity(_BACKWARD if backward else _FORWARD, on_trial=True))
            examination = Examination(
                comparer, variant, options, lambda: tell(Activity("Comparing"))
            )
            seen = examination.seen
            if error := seen.error or seen.backward_error:
                return replace(symptoms.of_error(error), in_backward=backward)
            check = examination.conclude()
            is_slight = self.is_quick and all(map(quick_comparison.is_slight, check.differences))
            if check.outcome != "mismatch" or (is_rough and is_slight):
                return check
            if any(map(quick_comparison.is_gross, check.differences)):
                break
        marks = _differences(comparer, seen, check)
        return Symptom("mismatch", marks, _without_values(check), in_backward=backward)


def _without_values(check: Check) -> str:
    """What differs first. A reduction is made to be passed on, so it quotes no element."""
    first, *others = check.differences
    more = f", and so do {len(others):,} more" if others[1:] else ", and so does 1 more"
    if first.max_error is None and first.aspect not in ("output", "state"):
        return first.text
    return f"`{first.subject}` differs from eager{more if others else ''}."


def _differences(comparer: RunComparer, seen: Observation, check: Check) -> frozenset[Difference]:
    changed, state = [*comparer.eager.changes, *seen.changes], comparer.trial.state
    eager, compiled = (each.including(changed, state) for each in (comparer.eager, seen))
    found = set()
    for each in check.differences:
        key = (each.aspect, each.subject)
        natures = symptoms.natures(eager.get(key), compiled.get(key))
        for nature in ["aliasing"] if each.aspect == "aliasing" else natures:
            found.add(Difference(each.aspect == "gradient", nature))
            if comparer.trial.runs_backward:  # Its optimizer passes a wrong gradient on.
                found.add(Difference(True, nature))
    return frozenset(found)
