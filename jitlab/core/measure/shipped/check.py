"""Whether what will ship does what its source does, at the given sizes and at others."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from jitlab.core.errors import first_line
from jitlab.core.findings._words import quoted
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.correctness.fingerprint import fingerprint
from jitlab.core.measure.shipped.other_sizes import SizePlan, Values, label
from jitlab.core.measure.shipped.subject import ShippedSubject
from jitlab.core.progress import OnProgress
from jitlab.core.report.measurements import Check, Culprit, SizeCheck
from jitlab.core.torch_api.device_asserts import AssertsOnHost
from jitlab.core.trials.trial import Trial, silence


def check_shipped(
    subject: ShippedSubject,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    progress: OnProgress,
) -> Check:
    shipped, against = subject.shipped, subject.against
    assert against is not None
    progress("Running both", None)
    with Trial(subject, args, kwargs) as trial, silence():
        comparer = RunComparer(trial, backward=False)
        if error := comparer.eager.error:
            raise trial.raised(error, against) from error
        result = Examination(comparer, subject.compiled()).conclude()
        result.fingerprint = fingerprint(trial)
    has_state = _changes_buffers(comparer)
    plan = shipped.plan(args, kwargs)
    if outside := plan.outside():
        result.notes.append(f"The given call has `{outside[0]}` outside of the package's range.")
    if has_state and shipped.is_package and not shipped.path and plan.to_check():
        _leave_unjudged(
            result,
            f"`{against.name}` changes its buffers. A loaded package has copies of its own, which "
            "cannot be put back, so no other sizes were tried. Give its path.",
        )
    elif obstacle := shipped.unknown_source or plan.obstacle:
        _leave_unjudged(result, f"No other sizes were tried. {obstacle}")
    elif result.outcome == "mismatch":
        result.culprit = _broken_condition(subject, plan, [plan.given])
    else:
        _check_other_sizes(subject, plan, result, has_state, progress)
    return result


def difference_at(subject: ShippedSubject, plan: SizePlan, values: Values, call: Any) -> str:
    """How a call at the sizes `values` differs from its source's, if it does."""
    if culprit := _broken_condition(subject, plan, [values]):
        return culprit.text
    with Trial(subject, *call) as trial, silence():
        with AssertsOnHost():
            comparer = RunComparer(trial, backward=False)
        if error := comparer.eager.error:
            raise trial.raised(error, subject.against) from error
        # A package has buffers of its own, which each call moves further from the model's.
        if subject.shipped.is_package and _changes_buffers(comparer):
            return ""
        check = Examination(comparer, subject.compiled()).conclude()
    return check.differences[0].text if check.outcome == "mismatch" else ""


def _changes_buffers(comparer: RunComparer) -> bool:
    changed = (key for values in comparer.eager.changes.values() for key in values)
    return any(aspect == "buffer" for aspect, _ in changed)


def _check_other_sizes(
    subject: ShippedSubject, plan: SizePlan, result: Check, has_state: bool, progress: OnProgress
) -> None:
    points, wrong = plan.to_check(), []
    for index, values in enumerate(points):
        progress(f"Checking at {label(values)}", index / len(points))
        if has_state:
            subject.shipped.start_afresh()
            subject.fn = subject.shipped.run
        found, check = _check_at(subject, plan, values)
        result.sizes.append(found)
        if check and found.outcome == "mismatch":
            wrong.append(values)
            result.comparisons += [
                replace(each, text=f"At `{found.sizes}`: {each.text}") for each in check.differences
            ]
    if wrong:
        result.ok, result.outcome = False, "mismatch"
        only_at_one = all(1 in values.values() for values in wrong)
        result.culprit = _broken_condition(subject, plan, wrong) or (
            _size_one(subject) if only_at_one else None
        )
    for outcome, text in (
        ("source-raises", "The model itself raises at {}, so the result was not compared there."),
        ("refused", "The program refuses {}, where one of its guards fails."),
        ("inconclusive", "The check is inconclusive at {}."),
    ):
        if not (sizes := [each for each in result.sizes if each.outcome == outcome]):
            continue
        caveat = text.format(" and at ".join(f"`{each.sizes}`" for each in sizes[:3]))
        if outcome == "source-raises":  # Where the model has no answer, there is nothing to judge.
            result.caveats.append(caveat)
        else:
            why = f" {sizes[0].text}" if outcome == "inconclusive" else ""
            _leave_unjudged(result, caveat + why)


def _leave_unjudged(result: Check, why: str) -> None:
    """Part of the declared range has no verdict, so the whole has not passed."""
    result.caveats.insert(0 if result.ok else len(result.caveats), why)
    if result.ok:
        result.ok, result.outcome = False, "inconclusive"


def _check_at(
    subject: ShippedSubject, plan: SizePlan, values: Values
) -> tuple[SizeCheck, Check | None]:
    sizes = label(values)
    with Trial(subject, *plan.call_at(values)) as trial, silence():
        with AssertsOnHost():
            comparer = RunComparer(trial, backward=False)
        # Where the model raises, a package may read out of bounds.
        if error := comparer.eager.error:
            return SizeCheck(sizes, "source-raises", first_line(error)), None
        examination = Examination(comparer, subject.compiled())
        if (error := examination.seen.error) and str(error).startswith("Guard failed"):
            return SizeCheck(sizes, "refused", first_line(error)), None
        check = examination.conclude()
    gaps = [each.max_error for each in check.comparisons if each.max_error is not None]
    text = next(iter([*(each.text for each in check.differences), *check.caveats]), "")
    return SizeCheck(sizes, check.outcome, text, max(gaps, default=None)), check


def _size_one(subject: ShippedSubject) -> Culprit:
    step, made = ("build", "package") if subject.shipped.is_package else ("export", "program")
    return Culprit(
        "dynamo",
        "It differs only where a size is 1. Export traces every open size as if it were at least "
        "2, so the likely cause is code that acts otherwise on 1, such as `squeeze()` or a test "
        "for it.",
        f"Make the code the same for 1, as `squeeze(dim)` does. Or declare `min=2`, and {step} "
        f"within `jitlab.record()`, since a {made} does not store a minimum of 2.",
    )


def _broken_condition(
    subject: ShippedSubject, plan: SizePlan, wrong: list[Values]
) -> Culprit | None:
    """The branch on a size that every wrong call takes the other side of, if there is one."""
    report = subject.shipped.report
    broken = [[each for each in plan.broken(values) if each.by == "branch"] for values in wrong]
    shared = [each for each in broken[0] if all(each in others for others in broken)]
    if report is None or not shared:
        return None
    line = quoted(report.source_line(shared[0].culprit).rstrip(":"))
    return Culprit(
        "dynamo",
        f"{line} was traced where `{shared[0].text}`, and only that side of it was exported. That "
        "condition is false at the sizes that differ.",
        "Keep both sides with `torch.cond`, or declare a range within which it holds.",
        locations=list(filter(None, [shared[0].location])),
    )
