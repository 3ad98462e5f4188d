"""Whether a run is better than an earlier one."""

from jitlab.core.report import Finding
from jitlab.core.report.experiments import Tally
from jitlab.experiments.fix.runs import ProblemKey, Run

_LEAST_GAIN, _MOST_LOSS = 0.05, 0.25
"""Of the call's work: the least that counts as more compiled, and the most that may be given up
for fewer graphs."""
_OF_A_PROGRAM = ("fixed-size", "size-assumed", "training-mode")
"""These cannot show until an export has succeeded."""


def objection(new: Run, key: ProblemKey | None, sound: Run) -> tuple[str, ProblemKey | None]:
    """Why `new` cannot be kept as it is, and the problem whose fix might change that.

    `key` is the problem that it is meant to remove.
    """
    if new.report.gaps:
        return f"It cannot be judged, as the report lacks {new.report.gaps[0]}.", None
    if key and key in new.problems:
        return new.fault if key[0] == "mismatch" else "The finding stays.", None
    if (
        key
        and key[0] == "recompile"
        and _recompiles_for(key, new) >= _recompiles_for(key, sound) > 0
    ):
        return "The same change still recompiles it.", None
    if not sound.fault and _split_on_purpose(new) > _split_on_purpose(sound):
        return "The graph is still split there, only now on purpose.", None
    was_hidden = bool(sound.report.eager or sound.fault)
    fresh = {k: f for k, f in new.problems.items() if k not in sound.problems}
    # A break in code that was never traced before is no new one.
    harmful = [k for k, f in fresh.items() if not (was_hidden and _is_in_old_code(f, sound))]
    harmful += [k for k, f in new.problems.items() if new.fault and f.severity == "error"]
    if not harmful:
        return new.fault, None
    finding = new.problems[harmful[0]]
    if finding.code == "mismatch":
        return finding.message, harmful[0] if harmful[0] in sound.problems else None
    return f"It leads to this: {finding.message}", harmful[0]


def _recompiles_for(key: ProblemKey, run: Run) -> int:
    return sum(each.failures[0].source == key[2] for each in run.report.recompiles)


def _is_in_old_code(finding: Finding, sound: Run) -> bool:
    if finding.code in _OF_A_PROGRAM:
        return not sound.report.graphs
    if finding.code != "graph-break":
        return False
    sources = sound.report.sources.values()
    lines = (line.strip() for source in sources for line in source.lines.values())
    return finding.culprit != finding.location or finding.culprit_source in lines


def _split_on_purpose(run: Run) -> int:
    """How many graphs come after a break that the code asks for."""
    sites = {found.site for found in run.report.breaks if found.cause.kind == "asked-for"}
    return sum(graph.follows in sites for graph in run.report.graphs)


def is_gain(new: Run, old: Run) -> bool:
    """Whether there are fewer graphs or breaks, more of the work is compiled, or a fault goes."""
    now, before = new.tally(), old.tally()
    others = [sum(code != "graph-break" for code in each.problems) for each in (now, before)]
    if others[0] < others[1]:
        return True
    if now.compiled_share is not None and now.compiled_share < _LEAST_GAIN and not old.fault:
        return False
    is_less_split = now.breaks < before.breaks and now.graphs <= max(before.graphs, 1)
    is_less_split |= now.graphs < before.graphs and now.breaks <= before.breaks
    return is_less_split or _more_compiled(now, before) > _LEAST_GAIN


def loss(new: Run, old: Run) -> str:
    """What `new` gives up, if that is too much to be kept."""
    now, before = new.tally(), old.tally()
    if old.fault or _more_compiled(now, before) > -_MOST_LOSS:
        return ""
    if now.compiled_share is None or before.compiled_share is None:
        return f"It compiles less: {now.operations} operations for {before.operations}."
    shares = f"{now.compiled_share:.0%} of the work, where it was {before.compiled_share:.0%}"
    return f"It compiles less: {shares}."


def _more_compiled(now: Tally, before: Tally) -> float:
    if now.compiled_share is not None and before.compiled_share is not None:
        return now.compiled_share - before.compiled_share
    # One operation more or less says nothing in a small graph.
    return (now.operations - before.operations) / (max(now.operations, before.operations) + 20)
