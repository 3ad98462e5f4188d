"""`check` over many calls in a row: at which step does compiled code first leave eager?

The compiled side runs on from step to step. Eager takes each step from the same state, so an error
of one step is never carried into the next, and chaos explains nothing.

Rounding is sampled at steps 1, 8, 64 and so on, and at any other whose errors are larger than
`drift` allows. With random ops under Inductor, the course is that of the compile that draws eager's
numbers, and at each step the user's graph is also held to a fresh one. Where Python uses a graph's
output at a break, every step gets the whole check.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.errors import UsageError
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.drift import Precedent
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.correctness.run_once import flatten, live_run, run_on
from jitlab.core.progress import OnProgress
from jitlab.core.report.measurements import Check, Losses
from jitlab.core.report.numbers_in_text import two_digits
from jitlab.core.torch_api import compiled_calls
from jitlab.core.trials.subject import Subject, Variant
from jitlab.core.trials.trial import Trial, silence

Arguments = Sequence[Any] | Callable[[int], Any]
CheckCall = Callable[[Trial], tuple[Check, Examination]]
"""The whole check of the call that a trial stands at."""

_SAMPLED_EVERY = 8
"""Rounding is sampled anew at the powers of this, since errors shrink as training goes on."""
_EAGERS_NUMBERS = "The steps were taken by a compile that draws eager's random numbers."


def check_steps(
    subject: Subject,
    args: Arguments,
    kwargs: Mapping[str, Any] | None,
    steps: int,
    check_call: CheckCall,
    progress: OnProgress,
) -> Check:
    if type(steps) is not int or steps < 1:
        raise UsageError(f"`steps` is a number of calls, 1 or more, and not {steps!r}.")
    first, also = ((), [("args", args)]) if callable(args) else (args, [])
    with Trial(subject, first, kwargs, also=also) as trial, silence():

        def go_to(step: int, repeats: bool) -> None:
            made = args(step) if callable(args) else args
            trial.go_on(made if isinstance(made, tuple | list) else (made,), kwargs, repeats)

        course = _Course(trial, check_call, steps)
        for step in range(1, steps + 1):
            progress(f"Step {step:,} of {steps:,}", 0.85 * (step - 1) / steps)
            if step > 1 or callable(args):
                go_to(step, repeats=True)
            if not course.take(step):
                break
        trial.start_over()
        eager = _Loss()
        for step in range(1, steps + 1) if course.loss.values else ():
            progress("Running eager by itself", 0.85 + 0.15 * (step - 1) / steps)
            go_to(step, repeats=False)
            with trial.blaming(f"at step {step} of a run in eager alone"):
                trial.run(eager.noted(subject.reference))
        return course.conclusion(Losses(eager.values, course.loss.values))


class _Course:
    """The compiled side's steps, each held against eager."""

    def __init__(self, trial: Trial, check_call: CheckCall, steps: int) -> None:
        self._trial, self._check_call, self._steps = trial, check_call, steps
        self._precedent, self.loss = Precedent(), _Loss()
        self._drift: list[float] = []
        self._checks: dict[int, Check] = {}
        """Of the steps that have had the whole check."""
        self._first_bad: int | None = None
        self._next_sampled = 1
        self._variant: Variant | None = None
        self._has_other_numbers = self._backward = False
        self._needs_care = True
        """Whether only the whole check can judge the next step."""
        self._notes: list[str] = []

    def take(self, step: int) -> bool:
        """Judge the step, and leave the state as compiled code does. False ends the course."""
        trial = self._trial
        staleness = self._staleness()
        if not self._first_bad and (self._needs_care or staleness > 1):
            return self._take_carefully(step, staleness)
        assert self._variant is not None
        comparer = RunComparer(trial, self._backward, float64_first=False)
        if comparer.eager.error:
            if not self._first_bad:
                raise trial.raised(comparer.eager.error, trial.subject.against)
            return False
        seen = run_on(trial, self.loss.noted(self._variant), comparer.backward)
        errors = self._precedent.errors(comparer, seen)
        doubtful = {key for key, error in errors.items() if error > 1}
        is_due = step >= self._next_sampled
        if self._first_bad or not (doubtful or is_due):
            self._drift.append(max([staleness, *errors.values()]))
            return not seen.error
        seen = seen.copied()
        trial.state.restore()
        del self.loss.values[step - 1 :]
        verdicts = comparer.verdicts(seen, () if is_due else doubtful)
        if any(
            key in comparer.lost or each.agreement == "different" for key, each in verdicts.items()
        ):
            del comparer, seen
            return self._take_carefully(step)
        self._learn(step, comparer)
        self._drift.append(min(max(self._precedent.errors(comparer, seen).values()), 1.0))
        return self._advance()

    def _staleness(self) -> float:
        """How far the user's own graphs are from fresh ones, where others stand in for them."""
        trial, subject = self._trial, self._trial.subject
        if not (self._has_other_numbers and subject.parts):
            return 0.0
        fresh = RunComparer(trial, self._backward, reference=subject.variant(subject.options))
        with live_run(trial, subject.compiled(), fresh.backward) as seen:
            return max(self._precedent.errors(fresh, seen).values(), default=0.0)

    def _take_carefully(self, step: int, staleness: float = 0.0) -> bool:
        check, examination = self._check_call(self._trial)
        subject, comparer = self._trial.subject, examination.comparer
        self._checks[step], self._needs_care = check, examination.has_loose_ends
        if step == 1:
            self._backward = any(each.subject.startswith("grad(") for each in check.comparisons)
        if examination.on_eagers_numbers and not self._has_other_numbers:
            self._variant, self._has_other_numbers = subject.variant(examination.options), True
            self._notes.append(_EAGERS_NUMBERS)
        self._variant = self._variant or subject.compiled()
        self._learn(step, comparer)
        errors = self._precedent.errors(comparer, examination.seen)
        error = max([staleness, *errors.values()])
        if check.outcome == "mismatch":
            self._first_bad = step
        self._drift.append(max(error, 1.0) if self._first_bad else min(error, 1.0))
        del examination, comparer
        return self._advance()

    def _learn(self, step: int, comparer: RunComparer) -> None:
        self._precedent.learn(comparer)
        if step >= self._next_sampled:
            self._next_sampled *= _SAMPLED_EVERY

    def _advance(self) -> bool:
        assert self._variant is not None
        return not run_on(self._trial, self.loss.noted(self._variant), backward=False).error

    def conclusion(self, losses: Losses) -> Check:
        """The check of the first bad step, or else of the first that is unjudged, or of step 1."""
        unjudged = [step for step, each in self._checks.items() if each.outcome == "inconclusive"]
        step = self._first_bad or next(iter(unjudged), 1)
        result = self._checks[step]
        if result.outcome == "inconclusive":
            others = f" and {len(unjudged) - 1} more" if unjudged[1:] else ""
            result.caveats[0] = f"At step {step}{others}: {result.caveats[0]}"
        elif result.ok and len(self._drift) < self._steps:
            result.ok, result.outcome = False, "inconclusive"
            why = f"Step {len(self._drift)} matched once, and raised when it was taken again."
            result.caveats.insert(0, why)
        result.first_bad_step, result.drift = self._first_bad, [*map(two_digits, self._drift)]
        result.losses = losses if losses.compiled else None
        result.notes += self._notes
        return result


class _Loss:
    """Each step's loss: the first float that it returns, or else what it runs backward from."""

    def __init__(self) -> None:
        self.values: list[float] = []

    def noted(self, variant: Variant) -> Variant:
        def call(*args: Any, **kwargs: Any) -> Any:
            with compiled_calls.backward_passes() as roots:
                result = variant.fn(*args, **kwargs)
            parts = (part for _, part in flatten("result", result, {}))
            losses = filter(_is_one_float, (*parts, *roots))
            if (loss := next(losses, None)) is not None:
                self.values.append(float(loss.detach() if torch.is_tensor(loss) else loss))
            return result

        return dataclasses.replace(variant, fn=call)


def _is_one_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.numel() == 1 and not value.is_meta
    return isinstance(value, float)
