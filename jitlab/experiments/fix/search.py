"""`jitlab.fix`: tries the candidates for each problem, until nothing more helps."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report import Finding
from jitlab.core.report.experiments import Attempt, Repair
from jitlab.core.torch_api.exporting import requested_export
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix import rendering
from jitlab.experiments.fix.candidates import candidates_for
from jitlab.experiments.fix.change import Candidate, Change, Declined
from jitlab.experiments.fix.export_program import ExportProgram
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.programs import CallProgram, Program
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
            return repair(exporting, progress)
    program = CallProgram(fn, args, kwargs)
    result = repair(program, progress)
    program.subject.attach(result)
    return result


def repair(program: Program, progress: OnProgress, unasked: bool = False) -> Repair:
    """With `unasked`, a program that might leave a trace raises a `JitlabError` and is not run."""
    subject = program.subject
    with (
        contextlib.closing(subject),
        Trial(subject, program.args, program.kwargs, unasked) as trial,
    ):
        progress("Running eager", None)
        search = _Search(Runner(program, trial), progress)
        notes = list(trial.state.caveats)
        try:
            search.go_on()
        except KeyboardInterrupt:
            notes.append("Interrupted: this is what had been found so far.")
        if search.runs >= _MOST_RUNS:
            notes.append(f"The search stopped after {_MOST_RUNS} runs. Apply this, and try again.")
        result = rendering.repair_of(program, search.first, search.best)
    result.attempts, result.notes = search.attempts, notes + result.notes
    result.target, result.made_at = subject.name, time.time()
    return result


class _Search:
    def __init__(self, runner: Runner, progress: OnProgress) -> None:
        self._runner, self._progress = runner, progress
        self.attempts: list[Attempt] = []
        self.runs = 0
        progress("Running compiled", None)
        self.first = self.best = runner.run(Change())

    def go_on(self) -> None:
        tried: set[ProblemKey] = set()
        while key := next((each for each in self.best.problems if each not in tried), None):
            tried.add(key)
            if better := self._solve(self.best, key, self.best, depth=1):
                self.best = better
        self._drop_moved_breaks()
        for key in self.best.problems:
            self._offer(self.best, key)

    def _drop_moved_breaks(self) -> None:
        """Getting past one break is no repair if the next, which it hid, stops as much."""
        kept = [each for each in self.attempts if each.outcome == "kept"]
        if all(each.code == "graph-break" for each in kept) and _is_as_split(self.best, self.first):
            self.best = self.first
            for each in kept:
                each.outcome, each.reason = "failed", "It only moves the break."

    def _candidates(self, run: Run, key: ProblemKey) -> Iterator[Candidate]:
        for found in candidates_for(Problem(run.problems[key], run, self._runner)):
            if isinstance(found, Declined):
                self._note(found.what, "declined", found.reason, run, key)
            elif self.runs < _MOST_RUNS and run.change.then(found.change) != run.change:
                yield found

    def _try(self, candidate: Candidate, run: Run) -> Run:
        self._progress(f"Trying: {candidate.what.replace('`', '')}", None)
        self.runs += 1
        return self._runner.run(run.change.then(candidate.change))

    def _solve(self, run: Run, key: ProblemKey, sound: Run, depth: int) -> Run | None:
        """A run without this problem of `run`'s, that is no worse than `sound` in any way."""
        for candidate in (each for each in self._candidates(run, key) if not each.alters):
            new = self._try(candidate, run)
            reason, uncovered = _objection(new, key, sound)
            if not reason and (alters := candidate.alters_if(new.report) or _lost(new, sound)):
                self._note(candidate.what, "offered", alters, run, key, new)
                continue
            if alters := candidate.alters_if(new.report):
                self._note(candidate.what, "failed", alters, run, key)
                continue
            attempt = self._note(candidate.what, "failed", reason, run, key)
            better = None if reason else new
            if uncovered and depth < _DEEPEST:
                noted = len(self.attempts)
                better = self._solve(new, uncovered, sound, depth + 1)
                # Only now has all of its code been traced.
                if better and (alters := candidate.alters_if(better.report)):
                    del self.attempts[noted:]
                    attempt.outcome, attempt.reason = "offered", alters
                    attempt.patch = self._patch(run, better)
                    continue
                has_offer = any(each.outcome == "offered" for each in self.attempts)
                if not (better or has_offer) and new.problems[uncovered].code == "compile-error":
                    self._offer(new, uncovered)
            if better:
                attempt.outcome, attempt.reason = "kept", candidate.caveat
                return better
        return None

    def _offer(self, run: Run, key: ProblemKey) -> None:
        """Try the changes that alter behaviour, each by itself on top of `run`."""
        for candidate in (each for each in self._candidates(run, key) if each.alters):
            new = self._try(candidate, run)
            errors = [k for k, f in new.problems.items() if f.code == "compile-error" and k != key]
            if errors and key not in new.problems:
                # What cures an error that this one had hidden is part of the offer.
                noted = len(self.attempts)
                if better := self._solve(new, errors[0], self.best, depth=2):
                    del self.attempts[noted:]
                    new, errors = better, []
            if errors:
                reason = f"It fails: {new.problems[errors[0]].message}"
                self._note(candidate.what, "failed", reason, run, key)
            elif key in new.problems:
                self._note(candidate.what, "failed", "The finding stays.", run, key)
            else:
                self._note(candidate.what, "offered", candidate.alters, run, key, new)

    def _patch(self, old: Run, new: Run) -> str:
        return rendering.patch_between(self._runner.program, old.change, new.change)

    def _note(
        self,
        what: str,
        outcome: Any,
        reason: str,
        run: Run,
        key: ProblemKey,
        new: Run | None = None,
    ) -> Attempt:
        finding = run.problems[key]
        place = rendering.original_place(finding.location, run.change)
        attempt = Attempt(what, outcome, reason, finding.code, place)
        if new:
            attempt.patch = self._patch(self.best, new)
        offers = (each for each in self.attempts if each.outcome == outcome == "offered")
        if attempt not in self.attempts and all(each.patch != attempt.patch for each in offers):
            self.attempts.append(attempt)
        return attempt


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
