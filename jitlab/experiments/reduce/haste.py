"""Spares large tensors the dozen float64 runs with which a check samples rounding error.

A difference counts without them only if it is gross. The script that is offered has had them all.
"""

from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.report.measurements import Comparison
from jitlab.core.trials.trial import Trial

LARGE = 200_000
"""Elements, in all the inputs together."""
_GROSS, SLIGHT = 1000, 10
"""Times eager's own distance from float64."""


def comparer(trial: Trial, backward: bool, is_hasty: bool) -> RunComparer:
    return RunComparer(trial, backward, samples=()) if is_hasty else RunComparer(trial, backward)


def is_gross(difference: Comparison) -> bool:
    own = difference.eager_error
    return bool(own and (difference.compiled_error or 0) > _GROSS * own)


def is_slight(difference: Comparison) -> bool:
    own = difference.eager_error
    return bool(own and 0 < (difference.compiled_error or 0) <= SLIGHT * own)
