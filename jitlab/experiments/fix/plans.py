"""Finds two plans: the best that changes nothing, and on top of it, one that may."""

import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitlab.core.progress import OnProgress
from jitlab.core.report import Location
from jitlab.core.report.experiments import Attempt
from jitlab.experiments.fix import rendering
from jitlab.experiments.fix.attack import UNFINISHED, Attack
from jitlab.experiments.fix.candidates import candidates_for, easings_for
from jitlab.experiments.fix.change import Candidate, Change, Declined
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.runs import ProblemKey, Run, Runner
from jitlab.experiments.fix.verdicts import is_gain, loss, objection

_DEEPEST = 8
"""The most changes in a row that may each leave a problem which the one before had hidden."""
_OF_TRACING = {"graph-break", "not-compiled", "recompile", "recompile-limit"}
"""The findings that no backend has a part in."""
_FOR_CHANGES = 2 / 3
"""The part of the budget in which new changes are tried. The rest is left for attacking them."""
_NO_GAIN = "It leaves as many graphs and breaks, and compiles no more of the work."


StepKey = tuple[str, Location | None]
"""What a change does, and where the finding is that it is for."""


class Step(NamedTuple):
    candidate: Candidate
    code: str
    """That of the finding which it is for."""
    place: Location | None
    after: Run
    alters: str = ""

    @property
    def key(self) -> StepKey:
        return self.candidate.what, self.place

    def attempt(self, outcome: str, reason: str = "") -> Attempt:
        return Attempt(self.candidate.what, outcome, reason, self.code, self.place)  # type: ignore[arg-type]


class Plan(NamedTuple):
    """Changes that build on each other, and the run that has them all."""

    run: Run
    steps: tuple[Step, ...] = ()


class Planner:
    """It searches with no kernels where it can, and then puts only whole plans to the test."""

    def __init__(self, runner: Runner, progress: OnProgress, budget_s: float) -> None:
        self._runner, self._progress = runner, progress
        progress("Running compiled", None)
        self.first = runner.first_run()
        self.kept = self._offered = Plan(self.first)
        self.ran_out, self._deadline = False, time.monotonic() + _FOR_CHANGES * budget_s
        self._attack = Attack(runner.program, runner.trial, time.monotonic() + budget_s)
        self._is_quick = runner.program.makes_kernels and all(
            finding.code in _OF_TRACING for finding in self.first.problems.values()
        )
        self._runs = [self.first]
        self._found: dict[tuple[int, ProblemKey], Iterator[Candidate | Declined]] = {}
        self._rejected: dict[StepKey, Attempt] = {}
        self._refuted: dict[StepKey, Attempt] = {}
        """The steps at which a whole plan has failed a test. One that is "offered" does work."""

    def search(self) -> None:
        # An attack takes as long as several tries, so the offer must not wait for one.
        self._improved(self._improved(Plan(self.first), may_alter=False), may_alter=True)
        self.kept = start = self._tested(Plan(self.first), may_alter=False)
        self._offered = self._tested(start, may_alter=True)
        self.kept = self._eased(start)
        if self.kept is not start and not is_gain(self._offered.run, self.kept.run):
            self._offered = start

    def judge(self, candidate: Candidate) -> None:
        """Give the user's own change a verdict, by the rules for any other."""
        new = self._runner.run(candidate.change)
        step = Step(candidate, next(iter(self.first.tally().problems), ""), None, new)
        reason = objection(new, None, self.first)[0]
        if reason := reason or ("" if is_gain(new, self.first) else _NO_GAIN):
            self._rejected[step.key] = step.attempt("failed", reason)
            return
        if alters := self._alters(step, new, self.first) or self._attack.on_any_edit(new):
            self._offered = Plan(new, (step._replace(alters=alters),))
        else:
            self.kept = Plan(new, (step,))

    def attempts(self) -> list[Attempt]:
        planned = {step.key for step in (*self.kept.steps, *self._offered.steps)}
        rest = [each for key, each in self._rejected.items() if key not in planned]
        return [*(step.attempt("kept") for step in self.kept.steps), *self._offer(), *rest]

    def _offer(self) -> Iterator[Attempt]:
        """The second plan as one attempt, since each of its changes may need the others."""
        run, program = self._offered.run, self._runner.program
        kept = {step.key for step in self.kept.steps}
        if steps := [step for step in self._offered.steps if step.key not in kept]:
            first, *more = dict.fromkeys(step.candidate.what for step in steps)
            yield Attempt(
                ", and ".join([first, *(each[0].lower() + each[1:] for each in more)]),
                "offered",
                " ".join(dict.fromkeys(step.alters for step in steps if step.alters)),
                steps[0].code,
                steps[0].place,
                rendering.patch_between(program, self.kept.run.change, run.change),
                rendering.edited_files(program, run.change),
                run.tally(),
            )

    def _tested(self, start: Plan, may_alter: bool) -> Plan:
        """The best plan from `start` on. A step that fails a test is set aside for the next try."""
        while (plan := self._improved(start, may_alter)) is not start:
            if tested := self._passed(plan, start):
                return tested
        return start

    def _passed(self, plan: Plan, start: Plan) -> Plan | None:
        steps = plan.steps[len(start.steps) :]
        if not any(step.alters for step in steps) and (found := self._first_inexact(plan, steps)):
            self._refuted[found[0].key] = found[0].attempt("offered", found[1])
            return None
        if not plan.run.is_quick:
            return plan
        self._progress("Compiling the changed program", None)
        real = self._run(plan.run.change, quick=False)
        if not (reason := objection(real, None, plan.run)[0]):
            return plan._replace(run=real)
        step = next(
            (
                each
                for each in steps[:-1]
                if self._run(each.after.change, quick=False).fault and not each.after.fault
            ),
            steps[-1],
        )
        self._refuted[step.key] = self._rejected[step.key] = step.attempt("failed", reason)
        return None

    def _first_inexact(self, plan: Plan, steps: tuple[Step, ...]) -> tuple[Step, str] | None:
        if not any(step.candidate.change.texts or step.code == "graph-break" for step in steps):
            return None  # These are options of the compiler, which trace the same code.
        self._progress("Looking for a call that tells the change", None)
        if told := self._attack.on(plan.run):
            whole = (each for each in steps if not each.after.fault)
            earlier = ((each, self._attack.on(each.after)) for each in whole)
            return next((e for e in earlier if e[1] not in ("", UNFINISHED)), (steps[-1], told))
        for step in steps:
            for old, new in step.candidate.other_sides() if step.candidate.other_sides else ():
                if told := self._attack.on_other_side(old, new):
                    return step, told
        return None

    def _eased(self, plan: Plan) -> Plan:
        """`plan`, with a change under which the breaks that are left cost less, if one helps."""
        finding = next((f for f in plan.run.problems.values() if f.code == "graph-break"), None)
        for candidate in easings_for(Problem(finding, plan.run, self._runner)) if finding else ():
            if (new := self._try(candidate, plan.run)) and not objection(new, None, plan.run)[0]:
                step = Step(candidate, "graph-break", None, new)
                is_better = new.time_s and is_gain(new, plan.run) and not loss(new, plan.run)
                if is_better and (eased := self._passed(Plan(new, (*plan.steps, step)), plan)):
                    return eased
        return plan

    def _improved(self, start: Plan, may_alter: bool) -> Plan:
        plans, tried = [start], set[ProblemKey]()
        while key := next((each for each in plans[-1].run.problems if each not in tried), None):
            tried.add(key)
            if better := self._solve(plans[-1], key, plans[-1].run, 1, may_alter):
                plans.append(better)
        # Getting past one break is no repair if the next, which it hid, stops as much.
        best = start
        for plan in plans[1:]:
            best = plan if is_gain(plan.run, best.run) else best
        for step in plans[-1].steps[len(best.steps) :]:
            self._rejected[step.key] = step.attempt("failed", _NO_GAIN)
        return best

    def _solve(
        self, plan: Plan, key: ProblemKey, sound: Run, depth: int, may_alter: bool
    ) -> Plan | None:
        """`plan`, with changes that remove this problem and leave it no worse than `sound`."""
        run, finding = plan.run, plan.run.problems[key]
        place = rendering.original_place(finding.location, run.change)
        for candidate in self._candidates(run, key):
            name = candidate.what, place
            if isinstance(candidate, Declined):
                attempt = Attempt(candidate.what, "declined", candidate.reason, finding.code, place)
                self._rejected[name] = attempt
                continue
            if name in self._refuted and self._refuted[name].outcome == "failed":
                continue
            if (alters := self._known_to_alter(candidate, name)) and not may_alter:
                self._rejected[name] = Attempt(
                    candidate.what, "declined", alters, finding.code, place
                )
                continue
            if (new := self._try(candidate, run)) is None:
                continue
            step = Step(candidate, finding.code, place, new)
            reason, uncovered = objection(new, key, sound)
            further = Plan(new, (*plan.steps, step))
            better = None if reason else further
            if uncovered and depth < _DEEPEST:
                better = self._solve(further, uncovered, sound, depth + 1, may_alter)
            if better is None:
                self._rejected[name] = step.attempt("failed", reason)
                continue
            # Only now has all of its code been traced.
            step = step._replace(alters=self._alters(step, better.run, sound))
            if may_alter or not step.alters:
                later = better.steps[len(further.steps) :]
                return self._without_needless(plan, Plan(better.run, (step, *later)))
            self._rejected[name] = step.attempt("failed", step.alters)
        return None

    def _without_needless(self, plan: Plan, more: Plan) -> Plan:
        """`plan` and `more`, less a first setting that only led on to the edits which work."""
        first, *rest = more.steps
        if rest and first.candidate.change.options and not first.candidate.change.texts:
            changes = (each.candidate.marked() for each in rest)
            less = self._run(
                functools.reduce(Change.then, changes, plan.run.change), self._is_quick
            )
            if not (objection(less, None, more.run)[0] or is_gain(more.run, less)):
                more = Plan(less, (*rest[:-1], rest[-1]._replace(after=less)))
        return Plan(more.run, (*plan.steps, *more.steps))

    def _alters(self, step: Step, final: Run, sound: Run) -> str:
        known = self._known_to_alter(step.candidate, step.key)
        lost = loss(final, sound) if step.code == "graph-break" else ""
        return known or step.candidate.alters_if(final.report) or lost

    def _known_to_alter(self, candidate: Candidate, key: StepKey) -> str:
        refuted = self._refuted[key].reason if key in self._refuted else ""
        return candidate.alters or candidate.inexact or refuted

    def _candidates(self, run: Run, key: ProblemKey) -> Iterable[Candidate | Declined]:
        """They are made once, and only as far as they are asked for."""
        place, problem = (id(run), key), Problem(run.problems[key], run, self._runner)
        made = self._found.get(place) or candidates_for(problem)
        self._found[place], again = itertools.tee(made)
        return again

    def _try(self, candidate: Candidate, run: Run) -> Run | None:
        """The run with one more change. It is None if that adds nothing, or no time is left."""
        change = run.change.then(candidate.marked())
        if change == run.change:
            return None
        if all(each.change != change for each in self._runs):
            if time.monotonic() > self._deadline:
                self.ran_out = True
                return None
            self._progress(f"Trying: {candidate.what.replace('`', '')}", None)
        return self._run(change, self._is_quick)

    def _run(self, change: Change, quick: bool) -> Run:
        known = (each for each in self._runs if each.change == change and each.is_quick <= quick)
        if (run := next(known, None)) is None:
            self._runs.append(run := self._runner.run(change, quick))
        return run
