"""Whether two values agree, as a `Comparison` that says how."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from jitlab.core.measure.correctness.doubt import Doubt
from jitlab.core.measure.correctness.rounding_error import Standing
from jitlab.core.measure.correctness.tolerance import RESULT, chunks, distance, largest, spread
from jitlab.core.report.measurements import Aspect, Comparison


def compare(
    subject: str,
    aspect: Aspect,
    eager: Any,
    compiled: Any,
    other: str = "eager",
    worded: bool = True,
) -> Comparison:
    """`other` is what the text calls the first value. Finding the worst element to word it takes
    one more pass, which is wasted where rounding may yet clear the difference."""
    verdict = functools.partial(Comparison, subject, aspect)
    if not comparable(eager, compiled):
        same = not any(isinstance(v, torch.Tensor) for v in (eager, compiled)) and eager == compiled
        text = f"`{subject}` is {_describe(compiled)} compiled, but {_describe(eager)} in {other}."
        return verdict("equal") if same else verdict("different", text)
    most, is_outside = 0.0, False
    for largest_gap, is_outside in _gaps(eager, compiled):  # noqa: B007
        most = max(most, largest_gap)
    found = verdict("different" if is_outside else "close" if most else "equal", max_error=most)
    if is_outside and worded:
        explain(found, eager, compiled, other=other)
    return found


def differs(eager: Any, compiled: Any) -> bool:
    """Whether `compare` would call them different. It stops at the first element that does."""
    if not comparable(eager, compiled):
        return compare("", "output", eager, compiled).agreement == "different"
    return any(is_outside for _, is_outside in _gaps(eager, compiled))


def _gaps(eager: torch.Tensor, compiled: torch.Tensor) -> Iterator[tuple[float, bool]]:
    """Each chunk's largest finite gap, and whether any gap so far is outside the tolerance."""
    rtol, typical, is_outside = RESULT.relative(eager.dtype), None, False
    for _, (ours, theirs) in chunks(eager, compiled):
        gap = distance(theirs, ours)
        most = largest(gap)
        if not is_outside and (most or gap.amax()):
            typical = RESULT.typical(spread(eager)) if typical is None else typical
            is_outside = bool(gap.sub_(RESULT.allowance(ours, rtol, typical)).amax() > 0)
        yield most, is_outside


def explain(
    comparison: Comparison,
    eager: torch.Tensor,
    compiled: torch.Tensor,
    at_fault: torch.Tensor | None = None,
    other: str = "eager",
) -> None:
    """Gives `comparison` a sentence on the worst of the elements that differ, or are `at_fault`."""
    rtol, typical = RESULT.relative(eager.dtype), RESULT.typical(spread(eager))
    count = nans = 0
    most, worst = -1.0, 0
    for start, (ours, theirs) in chunks(eager, compiled):
        gap = distance(theirs, ours)
        wrong = gap > RESULT.allowance(ours, rtol, typical) if at_fault is None else at_fault
        count += int(wrong.count_nonzero())
        nans += int((theirs.isnan() & ours.isfinite()).count_nonzero())
        if (gap := gap.where(wrong, 0)).amax() > most:
            most, worst = float(gap.amax()), start + int(gap.argmax())
    subject, total = f"`{comparison.subject}`", eager.numel()
    if nans:
        where = f"all {total:,}" if nans == total else f"{nans:,} of {total:,}"
        comparison.text = (
            f"{subject} is NaN compiled, but finite in {other}"
            f"{f', in {where} elements' if total > 1 else ''}."
        )
        return
    values = _numbers(*(each.reshape(-1)[worst].item() for each in (compiled, eager)))
    if total == 1:
        comparison.text = f"{subject} is {values[0]} compiled, but {values[1]} in {other}."
        return
    index = [int(i) for i in torch.unravel_index(torch.tensor(worst), eager.shape)]
    comparison.text = (
        f"{subject} differs in {count:,} of {total:,} elements: "
        f"at {index} it is {values[0]} compiled, but {values[1]} in {other}."
    )


def comparable(eager: Any, other: Any) -> bool:
    """Whether both are tensors, and differ in nothing but their values."""
    tensors = isinstance(eager, torch.Tensor) and isinstance(other, torch.Tensor)
    return tensors and (eager.dtype, eager.shape) == (other.dtype, other.shape)


def allow_for_rounding(
    comparison: Comparison,
    standing: Standing,
    doubt: Doubt,
    eager: torch.Tensor,
    compiled: torch.Tensor,
) -> None:
    """Put into `comparison` how `doubt` has just judged `compiled`."""
    comparison.compiled_error, comparison.eager_error = doubt.compiled_error, doubt.eager_error
    subject = f"`{comparison.subject}`"
    if standing == "beyond" or doubt.error is None:
        explain(comparison, eager, compiled, doubt.unexplained())
        return
    figures = (
        f"the difference is at most {comparison.max_error:.2g}, and rounding alone moves eager by "
        f"{doubt.error.worst:.2g}"
        if doubt.eager_error is None
        else (
            f"against float64, the error is {doubt.compiled_error:.2g} compiled and "
            f"{doubt.eager_error:.2g} in eager"
        )
    )
    comparison.agreement = "rounding"
    if standing == "within":
        comparison.text = f"{subject} differs by rounding only: {figures}."
    elif standing == "zero":
        comparison.text = f"{subject} is zero on both sides, apart from rounding: {figures}."
    elif standing == "stepped-by-noise":
        comparison.text = (
            f"{subject} is updated from a gradient that is pure rounding error, as it is in "
            f"eager: {figures}."
        )
    else:
        if not distance(doubt.kept(compiled), doubt.kept(eager)).isfinite().all():
            figures = "eager has NaN or infinities in it, and rounding decides where"
        excuse(comparison, f"it is lost in rounding error ({figures})")


def excuse(comparison: Comparison, why: str) -> None:
    comparison.agreement = "not-comparable"
    comparison.text = f"`{comparison.subject}` cannot be compared: {why}."


def _numbers(a: complex, b: complex) -> tuple[str, str]:
    """Both as text, with enough digits to tell them apart."""
    short = f"{a:.7g}", f"{b:.7g}"
    return (str(a), str(b)) if isinstance(a, int) or short[0] == short[1] else short


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    return f"a {str(value.dtype).removeprefix('torch.')}{list(value.shape)} tensor"
