"""What a check adds when it compares the call with another callable.

The other callable is taken to be right in eager, and the check is inconclusive if its compiled form
disagrees with that. A stage of the compiler is blamed only if the two agree in eager.
"""

from jitlab.core.measure.correctness.compare_runs import RunComparer, differing
from jitlab.core.measure.correctness.run_once import Observation
from jitlab.core.report.measurements import Check


def run_own_eager_form(comparer: RunComparer) -> Observation | None:
    """The subject's own eager run, unless that is what `comparer` holds already."""
    subject = comparer.trial.subject
    if subject.against is None or comparer.eager.error:
        return None
    own = comparer.observe(subject.eager)
    if own.error:
        raise comparer.trial.raised(own.error) from own.error
    return own


def compiler_may_be_at_fault(comparer: RunComparer, own: Observation, result: Check) -> bool:
    """Whether the subject agrees with the other callable eagerly. If not, `result` says so."""
    if result.outcome != "mismatch" or not differing(comparer.verdicts(own)):
        return True
    assert result.call is not None
    result.notes.append(
        f"`{result.target}` differs from `{result.call.against}` even with no compiler involved."
    )
    return False


def qualify(comparer: RunComparer, result: Check) -> None:
    """Say what was compared. The reference ran eagerly, which its compiled form may not match."""
    other = comparer.trial.subject.against
    if other is None:
        return
    result.notes.append(
        f"Only the results, the arguments and the state that both `{result.target}` and "
        f"`{other.name}` reach were compared."
    )
    if other.parts and differing(comparer.verdicts(comparer.observe(other.as_written()))):
        result.caveats.insert(
            0,
            f"`{other.name}` ran eagerly here. Compiled, it gives other results: check it too.",
        )
        if result.ok:
            result.ok, result.outcome = False, "inconclusive"
