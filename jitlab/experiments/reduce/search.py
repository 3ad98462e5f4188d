"""`jitlab.reduce`: from a call that fails when compiled to a short script that fails likewise."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from jitlab.core.measure.timing.bench import require_budget
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay.isolated import require_timeout
from jitlab.core.report.measurements import Check
from jitlab.core.report.reduction import KeptLine, Reduction
from jitlab.core.source.locations import culprit_of, locate, text_at
from jitlab.core.torch_api.options import backend_name
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.reduce import blame, issue_text
from jitlab.experiments.reduce.case import Case
from jitlab.experiments.reduce.first_case import FirstCase
from jitlab.experiments.reduce.original import Original
from jitlab.experiments.reduce.script import Script, write
from jitlab.experiments.reduce.shrink import Found, Shrinker
from jitlab.experiments.reduce.steps import Steps
from jitlab.experiments.reduce.symptoms import Symptom
from jitlab.experiments.reduce.trials import OutOfBudget, Trials, is_large

BUDGET_S = 600.0
TIMEOUT_S = 300.0
_MOST_OBSTACLES = 4
_START_S = 30.0
"""What a new process may need for its first compile, beyond what a warm one does."""
_COMPILED_WHOLE = (
    "The call runs no compiled code, so all of it was compiled as one function, with Inductor's "
    "defaults and fixed sizes. A fault that needs an option, or a recompile for a new size, shows "
    "only if the call uses your compiled function."
)


def reduce(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget_s: float = BUDGET_S,
    timeout: float = TIMEOUT_S,
    progress: OnProgress = no_progress,
) -> Reduction:
    """Shrink a call that crashes the compiler, or differs from eager, to a script that does too.

    The script imports only torch, and exits with an error while the bug stands. Compiled code runs
    in other processes, and everything here is left as it was. No trial is started after `budget_s`,
    and an interrupt keeps the smallest script so far. A compiled run that has not ended after
    `timeout` seconds counts as a hang.

    Example::

        result = jitlab.reduce(model, (x,))
        result.save("repro.py")
        print(result.issue)
    """
    require_budget(budget_s)
    require_timeout(timeout)
    with contextlib.closing(Subject(fn)) as subject, Trial(subject, args, kwargs) as trial:
        progress("Running eager", None)
        with silence():
            original = Original(trial, timeout)
        if error := original.forward.eager.error:
            raise trial.raised(error) from error
        result = Reduction(subject.name, call=trial.describe(), location=trial.location)
        gpu = trial.device.type == "cuda" or torch.cuda.is_initialized()
        generates_code = backend_name(subject.options) == "inductor"
        with (
            contextlib.closing(Trials(generates_code, gpu, budget_s, timeout)) as trials,
            silence(),
        ):
            result.versions = issue_text.versions(gpu)
            _Search(original, trials, result, timeout, progress).go()
            result.trials, result.seconds = trials.count, trials.spent_s
        result.notes = list(dict.fromkeys([*result.notes, *trial.state.caveats]))
    subject.attach(replace(result, values=b""))
    return result


class _Search:
    def __init__(
        self,
        original: Original,
        trials: Trials,
        result: Reduction,
        timeout_s: float,
        progress: OnProgress,
    ) -> None:
        self._original, self._trials, self._result = original, trials, result
        self._timeout_s, self._progress = timeout_s, progress

    def go(self) -> None:
        result, trials = self._result, self._trials
        if (symptom := self._failure()) is None:
            return
        trials.expects_hang = symptom.kind == "hang"
        first, shrinker = FirstCase(self._original, symptom, trials, self._progress), None
        with self._stoppable():
            if found := first.find():
                shrinker = Shrinker(trials, first.symptom, found, self._progress)
                shrinker.shrink()
        if shrinker is None:
            if self._original.is_hasty and symptom.kind == "mismatch" and not result.stopped_by:
                self._original.be_thorough()
                self._failure()
            result.notes += _why_not(first, result) if result.kind else []
            return
        result.ops_before = first.operations
        found, log = self._confirm(shrinker.history)
        if result.script is None:
            return
        findings = self._blame(found.case, symptom)
        result.issue = issue_text.write(result, log, findings)

    def _failure(self) -> Symptom | None:
        self._progress("Running it compiled", None)
        result, original = self._result, self._original
        verdict = original.verdict_in_a_copy(original.trial.subject.compiled, with_backward=True)
        if isinstance(verdict, Check):
            result.kind, result.failure, result.notes = None, "", list(verdict.caveats)
            result.notes += [] if original.trial.subject.parts else [_COMPILED_WHOLE]
            return None
        result.kind, result.failure = verdict.kind, verdict.text
        return verdict

    @contextlib.contextmanager
    def _stoppable(self) -> Iterator[None]:
        """A block that the budget or an interrupt may end. What it has found so far stands."""
        try:
            yield
        except OutOfBudget:
            self._result.stopped_by = self._result.stopped_by or "budget"
        except KeyboardInterrupt:
            self._result.stopped_by = "interrupt"

    def _confirm(self, history: list[Found]) -> tuple[Found, str]:
        """Offer the smallest case that fails in a new process, and return it with its errors."""
        result, last = self._result, len(history) - 1
        with self._stoppable():
            for index in dict.fromkeys([last, last // 2, 0]):
                self._progress("Running the script in a new process", None)
                case, outcome = history[index]
                if (
                    outcome.assertion
                    and is_large(case)
                    and self._trials.run(case, is_final=True).passes
                ):
                    continue
                script = self._offer(history[index])
                assert result.script
                path = self._trials.save(script, result.script)
                limit_s = self._timeout_s + 4 * _START_S
                status, errors = self._trials.worker.run_script(path, limit_s)
                if log := _log_if_same(history[index], status, errors):
                    result.confirmed = True
                    if index != last:
                        result.notes.append(
                            "A smaller script failed once, but not in a new process."
                        )
                    return history[index], log
            result.script, result.ops, result.lines, result.values = None, [], [], b""
            result.real_inputs, result.needs_values = [], False
            result.notes.append(
                "Some scripts failed in the same way, but not when they were run again in a new "
                "process. The difference may be rounding, or depend on what memory held before."
            )
            return history[last], ""
        self._offer(history[last])
        return history[last], result.script_failure

    def _offer(self, found: Found) -> Script:
        result, (case, outcome) = self._result, found
        script = write(case)
        assert outcome.symptom
        hang_s = self._trials.limit_s(case) + _START_S if outcome.symptom.kind == "hang" else 0
        result.script = script.text(outcome.assertion, hang_s)
        result.script_failure = issue_text.without_folders(outcome.symptom.text)
        result.made_from = "graph" if isinstance(case.function, Steps) else "source"
        result.ops, result.lines = case.function.operations(case.definitions), _lines(case)
        result.real_inputs, result.needs_values = script.real, bool(script.stored)
        file = io.BytesIO()
        if script.stored:
            torch.save(script.stored, file)
        result.values = file.getvalue()
        return script

    def _blame(self, case: Case, symptom: Symptom) -> list[str]:
        """Fill in what is at fault, and return what of that is about the script alone."""
        result, trials = self._result, self._trials
        packages = {each.package for each in write(case).definitions.values()}
        if others := sorted(packages - {"", "torch", *sys.stdlib_module_names}):
            result.notes.append(f"The script also needs {', '.join(f'`{p}`' for p in others)}.")
        if result.stopped_by:
            return []
        findings: list[str] = []
        with self._stoppable():
            self._progress("Looking for the part at fault", trials.fraction)
            blame.name_stage(result, case, trials)
            blame.name_needs(result, case, self._original.trial)
            part = blame.find_part(result, case, trials)
            findings = list(result.blame)
            if part and trials.fraction < 1:
                self._progress(f"Trying your call without `{part.name}`", trials.fraction)
                blame.try_on_call(result, part, self._original, symptom)
        return findings


def _log_if_same(found: Found, status: int | None, errors: str) -> str:
    """The end of a script's errors, if they show that it failed as it did in its trial."""
    symptom = found.outcome.symptom
    assert symptom
    if symptom.kind == "death":
        return symptom.text if any(status == each for each, _ in symptom.marks) else ""
    if status != 1:
        return ""
    if symptom.kind == "hang":
        return symptom.text if "Timeout (" in errors else ""
    if symptom.kind == "mismatch":
        _, raised, message = errors.rpartition("\nAssertionError")
        return f"{raised}{message}" if found.outcome.assertion in errors else ""
    is_same = all(name in errors for name, _, _ in symptom.marks) and "run(torch.compile(" in errors
    return symptom.traceback if is_same else ""


def _lines(case: Case) -> list[KeptLine]:
    """The user's innermost line for each operation, or else the library's."""
    function, lines = case.function, dict[object, KeptLine]()
    pairs = zip(
        function.operations(case.definitions), function.stacks(case.definitions), strict=True
    )
    for name, stack in pairs:
        for location in dict.fromkeys(filter(None, [locate(stack), culprit_of(stack)])):
            key = location.file, location.line
            lines.setdefault(key, KeptLine(location, text_at(location).strip())).ops.append(name)
    return list(lines.values())


def _why_not(first: FirstCase, result: Reduction) -> list[str]:
    if result.stopped_by:
        return ["No script had failed in the same way by then."]
    if first.is_in_tracing:
        result.stage = "dynamo"
        lead = (
            "The fault lies in tracing, so there is no graph to shrink, and the function's source "
            "could not be made into a script that fails in the same way."
        )
    else:
        lead = "Neither a graph of the call nor its source fails in the same way in a new process."
    if result.kind == "hang":
        lead += " If the compile is only slow, give a longer `timeout`."
    doubt = (
        "The fault may need state that a script does not have, such as an earlier call that is not "
        "in the code given, or a change to torch that jitlab cannot see."
    )
    return [
        lead,
        *(
            map(issue_text.without_folders, first.obstacles[:_MOST_OBSTACLES])
            if first.obstacles
            else [doubt]
        ),
    ]
