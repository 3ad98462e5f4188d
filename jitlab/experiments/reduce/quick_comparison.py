"""A quick comparison spares large tensors the runs that sample rounding error.

A difference counts without them only if it is gross. The script that is offered has had them all.
"""

from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.report.measurements import Comparison
from jitlab.core.trials.trial import Trial

LARGE = 200_000
"""A comparison is quick if its inputs together have more elements than this."""
_GROSS, SLIGHT = 1000, 10
"""A gross difference is at least this many times eager's rounding error, a slight one at most."""


def comparer(trial: Trial, backward: bool, is_quick: bool) -> RunComparer:
    return RunComparer(trial, backward, samples=()) if is_quick else RunComparer(trial, backward)


def is_gross(difference: Comparison) -> bool:
    own = difference.eager_error
    return bool(own and (difference.compiled_error or 0) > _GROSS * own)


def is_slight(difference: Comparison) -> bool:
    own = difference.eager_error
    return bool(own and 0 < (difference.compiled_error or 0) <= SLIGHT * own)
