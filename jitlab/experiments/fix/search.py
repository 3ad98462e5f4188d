"""`jitlab.fix`, and the same for a cell or a script that has run."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.errors import Interrupted, JitlabError, UsageError
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report import Report
from jitlab.core.report.experiments import Attempt, Repair
from jitlab.core.source.edits import Text
from jitlab.core.torch_api.exporting import requested_export
from jitlab.core.trials.recording.recorder import CallRecorder
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix import rendering
from jitlab.experiments.fix.change import Declined
from jitlab.experiments.fix.export_program import ExportProgram
from jitlab.experiments.fix.given_patch import candidate_of
from jitlab.experiments.fix.plans import Planner
from jitlab.experiments.fix.programs import Program
from jitlab.experiments.fix.recorded_program import RecordedProgram, name_of
from jitlab.experiments.fix.runs import Runner

BUDGET_S = 120.0


def fix(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    patch: str | None = None,
    budget_s: float = BUDGET_S,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Repair:
    """Try fixes for the graph breaks, recompiles, errors and wrong results of one call.

    Each is tried in private. It is kept if you gain by it, and neither the given call nor any
    that jitlab makes up can tell it from the original code in eager. Nothing of yours is changed:
    the result has the `patch`, and all that was tried. It ends after about `budget_s`.

    Given a `patch`, which is a unified diff, it judges that alone by the same rules. With
    `torch.export.export` as `fn`, it is the export that is repaired.

    Example::

        print(jitlab.fix(step, (x,)).patch)
    """
    if not budget_s > 0:
        raise UsageError(f"`budget_s` is a number of seconds above zero, not {budget_s!r}.")
    if export := requested_export(fn, args, kwargs):
        exporting = ExportProgram(export, dict(kwargs or {}))
        with torch.no_grad():  # An exported program is judged by its results alone.
            return _repair(exporting, allow_effects, progress, patch, budget_s)
    program = Program(fn, args, kwargs)
    result = _repair(program, allow_effects, progress, patch, budget_s)
    program.subject.attach(result)
    return result


def fix_recorded(
    own: Text,
    namespace: dict[str, Any],
    recorder: CallRecorder,
    report: Report,
    allow_effects: bool,
    progress: OnProgress,
    patch: str | None = None,
) -> Repair:
    """Try fixes on the calls of a cell or script that has run. A refusal is in the result."""
    calls, notes = recorder.replayable()
    result = Repair(target=name_of(own), made_at=time.time())
    try:
        if calls:
            program = RecordedProgram(own, namespace, calls, report)
            result = _repair(program, allow_effects, progress, patch, BUDGET_S)
    except JitlabError as refusal:
        notes.append(str(refusal))
    errors = [each for each in report.findings if each.severity == "error"] or [
        each for each in report.findings if (each.code, each.severity) == ("recompile", "warning")
    ]
    if result.before and not result.before.problems and errors:
        result.before.problems = [each.code for each in errors]
        notes += [f"The recorded calls do not show this again: {each.message}" for each in errors]
    if any(failure.is_of_export for failure in report.failures):
        notes.append("To repair an export, use `%jit_fix torch.export.export(...)`.")
    elif not calls and notes:
        notes.append("`%jit_fix` and `jitlab.fix` take a call that you give them, of any size.")
    elif not calls:
        notes.append("No call into its compiled code has been made yet.")
    result.notes += notes
    return result


def _repair(
    program: Program, allow_effects: bool, progress: OnProgress, patch: str | None, budget_s: float
) -> Repair:
    subject, was_stopped = program.subject, False
    subject.allow_effects = allow_effects
    try:
        given = None if patch is None else candidate_of(patch, program)
    except Declined as declined:
        attempt = Attempt(declined.what, "declined", declined.reason)
        return Repair([attempt], target=subject.name, made_at=time.time())
    with contextlib.closing(subject), Trial(subject, program.args, program.kwargs) as trial:
        progress("Running eager", None)
        try:
            planner = Planner(Runner(program, trial), progress, budget_s)
        except KeyboardInterrupt:
            trial.stop_button.acknowledge()
            nothing = Repair(notes=["It was interrupted first."], target=subject.name)
            raise Interrupted("The search", nothing) from None
        notes = [*trial.state.caveats, *program.notes]
        try:
            planner.judge(given) if given else planner.search()
        except KeyboardInterrupt:
            trial.stop_button.acknowledge()
            notes.append("Interrupted: this is what had been found so far.")
            was_stopped = True
        if planner.ran_out:
            notes.append(f"The search ended at its budget of {budget_s:g} s, with more to try.")
        result = rendering.repair_of(program, planner.first, planner.kept.run)
    result.attempts, result.notes = planner.attempts(), notes + result.notes
    result.target, result.made_at = subject.name, time.time()
    if was_stopped:
        raise Interrupted("The search", result)
    return result
