"""`jitlab.fix`: tries the candidates for each problem, until nothing more helps."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace as replace_fields
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from jitlab.core.errors import Interrupted, JitlabError
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report import Finding, Report
from jitlab.core.report.experiments import Attempt, Repair
from jitlab.core.source.edits import Text
from jitlab.core.torch_api.exporting import requested_export
from jitlab.core.trials.recording.recorder import CallRecorder
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix import rendering
from jitlab.experiments.fix.candidates import candidates_for
from jitlab.experiments.fix.change import Candidate, Declined
from jitlab.experiments.fix.export_program import ExportProgram
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.programs import Program
from jitlab.experiments.fix.recorded_program import RecordedProgram, name_of
from jitlab.experiments.fix.runs import ProblemKey, Run, Runner

_DEEPEST = 4
"""The most changes in a row that may each leave a problem which the one before had hidden."""
_MOST_RUNS = 40
_LEAST_GAIN = 1.05
"""With no fewer breaks, a change must trace this many times the operations to count."""
_OF_A_PROGRAM = ("fixed-size", "size-assumed", "training-mode")
"""These cannot show until an export has succeeded."""


def fix(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Repair:
    """Try fixes for the graph breaks, recompiles, errors and wrong results of one call.

    Each is tried in private. It is kept if its finding goes, no new one comes, and results,
    gradients, state and printed output equal the original code's in eager. Nothing of yours is
    changed: the result has the `patch`, and all that was tried. With `torch.export.export` as
    `fn`, it is the export that is repaired.

    Example::

        print(jitlab.fix(step, (x,)).patch)
    """
    if export := requested_export(fn, args, kwargs):
        exporting = ExportProgram(export, dict(kwargs or {}))
        with torch.no_grad():  # An exported program is judged by its results alone.
            return _repair(exporting, allow_effects, progress)
    program = Program(fn, args, kwargs)
    result = _repair(program, allow_effects, progress)
    program.subject.attach(result)
    return result


def fix_recorded(
    own: Text,
    namespace: dict[str, Any],
    recorder: CallRecorder,
    report: Report,
    allow_effects: bool,
    progress: OnProgress,
) -> Repair:
    """Try fixes on the calls of a cell or script that has run. A refusal is in the result."""
    calls, notes = recorder.replayable()
    result = Repair(target=name_of(own), made_at=time.time())
    try:
        if calls:
            result = _repair(
                RecordedProgram(own, namespace, calls, report), allow_effects, progress
            )
    except JitlabError as refusal:
        notes.append(str(refusal))
    if any(failure.is_of_export for failure in report.failures):
        notes.append("To repair an export, use `%jit_fix torch.export.export(...)`.")
    elif not calls and notes:
        notes.append("`%jit_fix` and `jitlab.fix` take a call that you give them, of any size.")
    elif not calls:
        notes.append("No call into its compiled code has been made yet.")
    result.notes += notes
    return result


def _repair(program: Program, allow_effects: bool, progress: OnProgress) -> Repair:
    subject, was_stopped = program.subject, False
    subject.allow_effects = allow_effects
    with contextlib.closing(subject), Trial(subject, program.args, program.kwargs) as trial:
        progress("Running eager", None)
        search = _Search(Runner(program, trial), progress)
        notes = [*trial.state.caveats, *program.notes]
        try:
            search.go_on()
        except KeyboardInterrupt:
            trial.stop_button.acknowledge()
            notes.append("Interrupted: this is what had been found so far.")
            was_stopped = True
        if len(search.runs) > _MOST_RUNS:
            notes.append(f"The search stopped after {_MOST_RUNS} runs. Apply this, and try again.")
        result = rendering.repair_of(program, search.first, search.kept.run)
    result.attempts, result.notes = search.attempts(), notes + result.notes
    result.target, result.made_at = subject.name, time.time()
    if was_stopped:
        raise Interrupted("The search", result)
    return result


class _Plan(NamedTuple):
    """Changes that build on each other, and the run that has them all."""

    run: Run
    steps: tuple[Attempt, ...] = ()


class _Search:
    """Finds two plans: the best that changes nothing, and on top of it, one that may."""

    def __init__(self, runner: Runner, progress: OnProgress) -> None:
        self._runner, self._progress = runner, progress
        self._rejected: list[Attempt] = []
        progress("Running compiled", None)
        self.first = runner.first_run()
        self.runs = [self.first]
        self.kept, self._offered = _Plan(self.first), _Plan(self.first)

    def go_on(self) -> None:
        self.kept = self._improve(self.first, may_alter=False)
        self._offered = self._improve(self.kept.run, may_alter=True)

    def attempts(self) -> list[Attempt]:
        planned = [*self.kept.steps, *self._offered.steps]
        taken = {(each.change, each.location) for each in planned}
        rest = [each for each in self._rejected if (each.change, each.location) not in taken]
        return [*self.kept.steps, *self._offer(), *rest]

    def _offer(self) -> Iterator[Attempt]:
        """The second plan as one attempt, since each of its changes may need the others."""
        run, steps = self._offered
        if steps:
            first, *more = dict.fromkeys(each.change for each in steps)
            change = ", and ".join([first, *(each[0].lower() + each[1:] for each in more)])
            reasons = dict.fromkeys(each.reason for each in steps if each.outcome == "offered")
            patch = rendering.patch_between(self._runner.program, self.kept.run.change, run.change)
            reason = " ".join(reasons) or "It helps only together with a change that was dropped."
            edited = rendering.edited_files(self._runner.program, run.change)
            yield Attempt(
                change, "offered", reason, steps[0].code, steps[0].location, patch, edited
            )

    def _improve(self, start: Run, may_alter: bool) -> _Plan:
        plan, tried = _Plan(start), set[ProblemKey]()
        while key := next((each for each in plan.run.problems if each not in tried), None):
            tried.add(key)
            if better := self._solve(plan, key, plan.run, 1, may_alter):
                plan = better
        # Getting past one break is no repair if the next, which it hid, stops as much.
        if all(each.code == "graph-break" for each in plan.steps) and _is_as_split(plan.run, start):
            for each in plan.steps:
                self._reject(replace(each, outcome="failed", reason="It only moves the break."))
            return _Plan(start)
        return plan

    def _solve(
        self, plan: _Plan, key: ProblemKey, sound: Run, depth: int, may_alter: bool
    ) -> _Plan | None:
        """`plan`, with changes that remove this problem and leave it no worse than `sound`."""
        run, finding = plan.run, plan.run.problems[key]
        place = rendering.original_place(finding.location, run.change)
        for candidate in candidates_for(Problem(finding, run, self._runner)):
            step = Attempt(candidate.what, "kept", "", finding.code, place)
            if isinstance(candidate, Declined):
                self._reject(replace(step, outcome="declined", reason=candidate.reason))
                continue
            if (candidate.alters and not may_alter) or not (new := self._try(candidate, run)):
                continue
            reason, uncovered = _objection(new, key, sound)
            further = _Plan(new, (*plan.steps, step))
            better = None if reason else further
            if uncovered and depth < _DEEPEST:
                better = self._solve(further, uncovered, sound, depth + 1, may_alter)
            if better is None:
                self._reject(replace(step, outcome="failed", reason=reason))
                continue
            # Only now has all of its code been traced.
            final = better.run
            step.reason = (
                candidate.alters or candidate.alters_if(final.report) or _lost(final, sound)
            )
            step.outcome = "offered" if step.reason else "kept"
            if may_alter or not step.reason:
                return better
        return None

    def _try(self, candidate: Candidate, run: Run) -> Run | None:
        """The run with one more change. It is None if that adds nothing, or no runs are left."""
        change = run.change.then(replace_fields(candidate.change, alters=bool(candidate.alters)))
        if known := next((each for each in self.runs if each.change == change), None):
            return None if known is run else known
        if len(self.runs) > _MOST_RUNS:
            return None
        self._progress(f"Trying: {candidate.what.replace('`', '')}", None)
        self.runs.append(self._runner.run(change))
        return self.runs[-1]

    def _reject(self, attempt: Attempt) -> None:
        same = (attempt.change, attempt.location, attempt.code)
        self._rejected = [e for e in self._rejected if (e.change, e.location, e.code) != same]
        self._rejected.append(attempt)


def _objection(new: Run, key: ProblemKey, sound: Run) -> tuple[str, ProblemKey | None]:
    """Why `new` cannot be kept as it is, and the problem whose fix might change that."""
    if new.report.gaps:
        return f"It cannot be judged, as the report lacks {new.report.gaps[0]}.", None
    if key in new.problems:
        return new.fault if key[0] == "mismatch" else "The finding stays.", None
    if _split_on_purpose(new) > _split_on_purpose(sound):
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


def _is_as_split(new: Run, old: Run) -> bool:
    now, before = new.tally(), old.tally()
    return now.breaks >= before.breaks and now.operations <= _LEAST_GAIN * before.operations + 1


def _lost(new: Run, sound: Run) -> str:
    now, before = new.tally().operations, sound.tally().operations
    if now >= before or new.change.names == sound.change.names:
        return ""
    return f"It compiles less: {now} operations, where there were {before}."
