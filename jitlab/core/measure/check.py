"""`jitlab.check`: does the compiled call do what the eager one does?"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jitlab.core.capture.export_reports import is_shipped
from jitlab.core.errors import UsageError
from jitlab.core.measure.correctness import against as other_callable
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.correctness.fingerprint import fingerprint
from jitlab.core.measure.diagnosis.bisect_stage import culprit_of
from jitlab.core.measure.shipped.check import check_shipped
from jitlab.core.measure.shipped.subject import Shipped, ShippedSubject
from jitlab.core.measure.steps import Arguments, check_steps
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report.measurements import (
    Check,
)
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial, silence


def check(
    fn: Any,
    args: Arguments = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool | None = None,
    against: Callable[..., Any] | None = None,
    steps: int | None = None,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Check:
    """Compare `fn(*args, **kwargs)` compiled with the same call in eager mode.

    Outputs, gradients, changes to inputs, buffers and Python state, and aliasing are all compared,
    and afterwards everything is as it was. The compiled code that the call reaches runs as it
    stands; a callable that reaches none is compiled with Inductor in private. `against` is another
    callable to compare with, in the place of `fn`'s eager form.

    `fn` may also be an `ExportedProgram`, a package from AOTInductor, or the path of either, with
    its source as `against`. Then they are also compared at other sizes within the declared ranges.

    Gradients are compared whenever there are any;
    `backward=True` insists on some, and `backward=False` leaves them out. The `outcome` is
    "match", "mismatch", or "inconclusive" if a fault could not have shown.

    With `steps`, that many calls are made in a row, each from the state that the last left, and
    each is compared. `args` may then be a function that makes the arguments of a step, counted
    from 1. It is called twice for each: for the compiled side, and for eager's own course.

    Examples::

        result = jitlab.check(model, (x,))
        assert result.ok, result
        jitlab.check(train_step, lambda step: batches[step - 1], steps=100).first_bad_step
    """
    if steps is not None and is_shipped(fn):
        raise UsageError("`steps` is for compiled Python code, and not for a package or a program.")
    if steps is not None:
        with contextlib.closing(Subject(fn, against, allow_effects)) as subject:
            check_call = functools.partial(check_in_trial, backward=backward, progress=no_progress)
            subject.attach(
                result := check_steps(subject, args, kwargs, steps, check_call, progress)
            )
        return result
    if callable(args):
        raise UsageError("`args` is a tuple of arguments. It may be a function only with `steps`.")
    if is_shipped(fn):
        with contextlib.closing(
            ShippedSubject(Shipped(fn), against, bool(backward), allow_effects)
        ) as shipped:
            return check_shipped(shipped, args, kwargs, progress)
    with (
        contextlib.closing(Subject(fn, against, allow_effects)) as subject,
        Trial(subject, args, kwargs) as trial,
    ):
        result, _ = check_in_trial(trial, backward, progress)
    subject.attach(result)
    return result


def check_in_trial(
    trial: Trial, backward: bool | None, progress: OnProgress
) -> tuple[Check, Examination]:
    subject, notes = trial.subject, list[str]()
    progress("Running eager", None)
    with silence():
        comparer = RunComparer(trial, backward is not False)
        own = other_callable.run_own_eager_form(comparer)
    no_more = comparer.eager.backward_error or not comparer.eager.differentiable
    if backward and no_more and trial.runs_backward:
        backward, notes = None, [trial.own_backward_note()]
    if error := comparer.eager.error or (backward and comparer.eager.backward_error):
        raise trial.raised(error, subject.against) from error
    if backward and not comparer.eager.differentiable:
        raise trial.nothing_to_differentiate()
    progress("Running compiled", None)
    examination = Examination(comparer, comparer.compiled())
    if examination.differs:
        progress("Looking into a difference", None)
    with silence():
        result = examination.conclude()
        if own is None or other_callable.compiler_may_be_at_fault(comparer, own, result):
            result.culprit = culprit_of(examination)
        other_callable.qualify(comparer, result)
    result.notes += notes
    examination.look_for_awaited_gradients(result)
    result.fingerprint = fingerprint(trial)
    return result, examination
