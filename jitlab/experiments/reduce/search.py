"""`jitlab.reduce`: from a call that fails when compiled to a short script that fails likewise."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from jitlab.core.errors import Interrupted, first_line
from jitlab.core.measure.timing.bench import require_budget
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay import processes
from jitlab.core.report.measurements import Check
from jitlab.core.report.reduction import KeptLine, Reduction
from jitlab.core.source.locations import culprit_of, locate, text_at
from jitlab.core.torch_api import device_asserts
from jitlab.core.torch_api.options import backend_name
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.reduce import blame, issue_text
from jitlab.experiments.reduce.carried_values import CarriedValues
from jitlab.experiments.reduce.case import Case
from jitlab.experiments.reduce.first_case import FirstCase
from jitlab.experiments.reduce.original import Original
from jitlab.experiments.reduce.script import Script, write
from jitlab.experiments.reduce.shrink import Found, Shrinker
from jitlab.experiments.reduce.source_cases import Statements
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

_DEVICE_LOST = (
    "No script of its graphs failed, so the call itself was run, in this process. Its fault has "
    "ended the GPU context, and nothing on the GPU could be put back. Restart Python."
)


def reduce(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget_s: float = BUDGET_S,
    timeout: float = TIMEOUT_S,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Reduction:
    """Shrink a call that crashes the compiler, or differs from eager, to a script that does too.

    The script imports only torch, and exits with an error while the bug stands. Compiled code runs
    in other processes, and everything here is left as it was. No trial is started after `budget_s`.
    Stop raises a `KeyboardInterrupt` whose `result` has the smallest script so far. A compiled run
    that has not ended after `timeout` seconds counts as a hang. `allow_effects` lets each run of
    the call repeat its writes, which no script does.

    Example::

        result = jitlab.reduce(model, (x,))
        result.save("repro.py")
        print(result.issue)
    """
    require_budget(budget_s)
    processes.require_timeout(timeout)
    with contextlib.closing(Subject(fn, allow_effects=allow_effects)) as subject:
        trial = Trial(subject, args, kwargs)
        result = Reduction(subject.name, location=trial.location)
        try:
            with trial:
                _reduce(trial, result, budget_s, timeout, progress)
        except KeyboardInterrupt:
            result.stopped_by = "interrupt"
        except torch.AcceleratorError as error:
            if result.call is None:  # It is the eager call that fails.
                raise
            result.kind, result.failure = "exception", result.failure or first_line(error)
            result.notes += [_DEVICE_LOST] if device_asserts.is_device_lost() else []
    result.notes = list(dict.fromkeys(result.notes))
    if result.kind or result.stopped_by != "interrupt":
        subject.attach(replace(result, values=b""))
    if result.stopped_by == "interrupt":
        raise Interrupted("The search", result)
    return result


def _reduce(
    trial: Trial, result: Reduction, budget_s: float, timeout_s: float, progress: OnProgress
) -> None:
    progress("Running eager", None)
    with silence():
        original = Original(trial, timeout_s)
    if error := original.forward.eager.error:
        raise trial.raised(error) from error
    gpu = trial.device.type == "cuda" or torch.cuda.is_initialized()
    result.call, result.versions = trial.describe(), issue_text.versions(gpu)
    generates_code = backend_name(trial.subject.options) == "inductor"
    with contextlib.closing(Trials(generates_code, gpu, budget_s, timeout_s)) as trials, silence():
        try:
            _Search(original, trials, result, timeout_s, progress).go()
        finally:
            result.trials, result.seconds = trials.count, trials.spent_s
            result.notes += trial.state.caveats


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
        if (symptom := self._fatal_failure() or self._failure()) is None:
            return
        if device_asserts.is_device_lost():
            result.notes.append(_DEVICE_LOST)
            return
        trials.expects_hang = symptom.kind == "hang"
        first, shrinker = FirstCase(self._original, symptom, trials, self._progress), None
        try:
            with self._within_budget():
                if found := first.find():
                    result.ops_before = first.operations
                    shrinker = Shrinker(trials, first.symptom, found, self._progress)
                    shrinker.shrink()
        finally:  # After Stop too, this is what has been found.
            if shrinker and shrinker.history:
                self._offer(shrinker.history[-1])
        if shrinker is None or not shrinker.history:
            if self._original.is_quick and symptom.kind == "mismatch" and not result.stopped_by:
                self._original.be_thorough()
                self._failure()
            result.notes += _why_not(first, result) if result.kind else []
            return
        found, log = self._confirm(shrinker.history)
        if result.script is None:
            return
        findings = self._blame(found.case, symptom)
        result.issue = issue_text.write(result, log, findings)

    def _fatal_failure(self) -> Symptom | None:
        """Where the process cannot be copied, scripts go first, since the call could end it."""
        original, result = self._original, self._result
        if processes.can_copy():
            return None
        for backward in (False, True) if original.forward.eager.differentiable else (False,):
            self._progress("Trying its graphs in another process", None)
            unknown = Symptom("exception", frozenset(), "", in_backward=backward)
            with self._within_budget():
                first = FirstCase(original, unknown, self._trials, self._progress)
                if symptom := first.fatal_symptom():
                    result.kind, result.failure = symptom.kind, symptom.text
                    result.notes.append(
                        "A script of one of its graphs failed in that way, so the call itself was "
                        "not run compiled: this process would not have survived it."
                    )
                    return symptom
        return None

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
    def _within_budget(self) -> Iterator[None]:
        """A block that the budget may end. What it has found so far stands."""
        try:
            yield
        except OutOfBudget:
            self._result.stopped_by = "budget"

    def _confirm(self, history: list[Found]) -> tuple[Found, str]:
        """Offer the smallest case that fails in a new process, and return it with its errors."""
        result, last = self._result, len(history) - 1
        for index in dict.fromkeys([last, last // 2, 0]):
            self._progress("Running the script in a new process", None)
            case, outcome = found = history[index]
            is_unsure = outcome.assertion and is_large(case)
            if is_unsure and self._trials.run(case, is_final=True).passes:
                continue
            script = self._offer(found)
            assert result.script
            path = self._trials.save(script, result.script)
            status, errors = self._trials.worker.run_script(path, self._timeout_s + 4 * _START_S)
            if log := _log_if_same(found, status, errors):
                result.confirmed, result.issue = True, issue_text.write(result, log, [])
                if index != last:
                    result.notes.append("A smaller script failed once, but not in a new process.")
                return found, log
        result.script, result.ops, result.lines, result.values = None, [], [], b""
        result.real_inputs, result.needs_values, result.issue = [], False, ""
        result.own_source, result.own_strings = [], []
        result.notes.append(
            "Some scripts failed in the same way, but not when they were run again in a new "
            "process. The difference may be rounding, or depend on what memory held before."
        )
        return history[last], ""

    def _offer(self, found: Found) -> Script:
        result, (case, outcome) = self._result, found
        script = write(case)
        assert outcome.symptom
        hang_s = self._trials.limit_s(case) + _START_S if outcome.symptom.kind == "hang" else 0
        waits = outcome.symptom.loses_device and "cuda" in result.versions
        result.script = script.text(outcome.assertion, hang_s, waits)
        result.script_failure = issue_text.without_folders(outcome.symptom.text)
        result.made_from = "graph" if isinstance(case.function, Steps) else "source"
        result.ops, result.lines = case.function.operations(case.definitions), _lines(case)
        result.real_inputs, result.needs_values = script.real, bool(script.stored)
        own = dict(script.definitions)
        if isinstance(case.function, Statements):
            own["f"] = case.function.definition
        result.own_source = sorted(name for name, each in own.items() if each.file or each.operator)
        result.own_strings = CarriedValues(case).strings()
        file = io.BytesIO()
        if script.stored:
            torch.save(script.stored, file)
        result.values = file.getvalue()
        result.issue = issue_text.write(result, result.script_failure, [])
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
        with self._within_budget():
            self._progress("Looking for the part at fault", trials.fraction)
            blame.name_stage(result, case, trials)
            blame.name_needs(result, case, self._original.trial)
            part = blame.find_part(result, case, trials)
            findings = list(result.blame)
            if part and trials.fraction < 1 and (processes.can_copy() or not symptom.is_fatal):
                self._progress(f"Trying your call without `{part.name}`", trials.fraction)
                blame.try_on_call(result, part, self._original, symptom)
        return findings


def _log_if_same(found: Found, status: int, errors: str) -> str:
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
    is_compiled = "run(torch.compile(" in errors or symptom.loses_device
    is_same = is_compiled and all(name in errors for name, _, _ in symptom.marks)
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
        return [
            "By then there was no script that failed in the same way and held only the values "
            "that it needs."
        ]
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
