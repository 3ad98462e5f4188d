"""Runs candidate scripts, each in a copy of a warm process that has none of the user's code."""

import contextlib
import functools
import hashlib
import os
import re
import runpy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from jitlab.core.errors import first_line
from jitlab.core.measure.correctness.compare_runs import RunComparer, differing
from jitlab.core.replay.processes import Activity, Died, Job, Parent
from jitlab.core.replay.worker import Worker
from jitlab.core.source import locations
from jitlab.core.torch_api import compiler_parts, device_asserts, extensions
from jitlab.core.torch_api.compiler_parts import CompilerPart, PartUse
from jitlab.core.trials.effects.guard import EffectError, Guard
from jitlab.core.trials.effects.system_calls import system_calls_stopped
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial
from jitlab.experiments.reduce import quick_comparison, symptoms
from jitlab.experiments.reduce.case import Case
from jitlab.experiments.reduce.script import ASSERTIONS, Result, Script, write
from jitlab.experiments.reduce.symptoms import Difference, Symptom

Parts = Callable[[CompilerPart], bool]

_VARIABLES = {
    # These caches know nothing of a patched lowering, and would give one trial another's code.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    # On a busy machine, OpenMP's threads would spin away most of a trial's time.
    "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive"),
}
_COMPARING_S = 600.0
_HANG_S, _HANG_S_PER_OPERATION = 15.0, 0.5
"""While a hang is reduced, a trial is given this long, if that is less than the timeout."""


class OutOfBudget(Exception):
    """No more trials may be started."""


class TrialResult(NamedTuple):
    symptom: Symptom | None = None
    """None if the compiled run is right, or if the script is."""
    invalid: str = ""
    """Why the script shows nothing, as when it fails in eager too."""
    assertion: str = ""
    """For a mismatch, the loosest one that fails."""
    wrong: tuple[tuple[str, Difference], ...] = ()
    """The results that differ."""
    used: tuple[CompilerPart, ...] = ()
    effect_line: str = ""
    """The line of the script that was stopped before it could write, remove or connect."""

    @property
    def passes(self) -> bool:
        return self.symptom is None and not self.invalid


class Trials:
    def __init__(self, generates_code: bool, gpu: bool, budget_s: float, timeout_s: float) -> None:
        self.worker = Worker(functools.partial(_warm_up, generates_code, gpu), gpu, _VARIABLES)
        self.count = 0
        self.expects_hang = False
        self._budget_s, self._timeout_s, self._start = budget_s, timeout_s, time.monotonic()
        self._known: dict[bytes, TrialResult] = {}

    def close(self) -> None:
        self.worker.close()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._start

    @property
    def fraction(self) -> float:
        """The part of the budget that is spent."""
        return min(self.spent_s / self._budget_s, 1.0)

    def limit_s(self, case: Case) -> float:
        if not self.expects_hang:
            return self._timeout_s
        operations = len(case.function.operations(case.definitions))
        return min(self._timeout_s, _HANG_S + _HANG_S_PER_OPERATION * operations)

    def save(self, script: Script, text: str) -> Path:
        """Put a script and its values in the worker's folder."""
        path = self.worker.folder / "script" / "repro.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if script.stored:
            torch.save(script.stored, path.with_suffix(".pt"))
        return path

    def run(self, case: Case, without: Parts | None = None, is_final: bool = False) -> TrialResult:
        """`without` are parts to leave out. A final trial is never quick, and needs no budget."""
        script = write(case)
        key = hashlib.sha256((script.head + script.compiling).encode()).digest()
        is_known_by_text = without is None and not (script.stored or is_final)
        if is_known_by_text and key in self._known:
            return self._known[key]
        if self.fraction == 1 and not is_final:
            raise OutOfBudget
        path, limit_s = self.save(script, script.head), self.limit_s(case)
        is_quick = is_large(case) and not is_final
        job = functools.partial(
            _judge, str(path), script.compiling, script.results, without, limit_s, is_quick
        )
        self.count += 1
        try:
            outcome = self.worker.run(
                functools.partial(_guarded, job, path.parent), self._timeout_s
            )
        except Died as death:
            symptom = symptoms.of_death(death, limit_s)
            outcome = (
                TrialResult(symptom)
                if death.activity.on_trial
                else TrialResult(invalid=symptom.text)
            )
        if is_known_by_text:
            self._known[key] = outcome
        return outcome


def is_large(case: Case) -> bool:
    operands = case.operands(case.calls[-1]).values()
    return sum(each.tensor.numel() for each in operands) > quick_comparison.LARGE


def _warm_up(generates_code: bool, gpu: bool) -> None:
    """Import and set up all that any compile needs, so that each copy of the process has it."""
    if gpu:  # A compile would start its driver, which the copies could then not use.
        extensions.load_compiler()
        return
    # Tracing gives a build for CUDA a pretend device. If autograd started after that, it would
    # start a thread for the device, and then refuse to run in any copy.
    torch.ones((), requires_grad=True).backward()
    backend = "inductor" if generates_code else "aot_eager"
    # If this machine cannot compile at all, each trial will say so.
    with contextlib.suppress(RuntimeError):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2, requires_grad=True))
    extensions.forget_warm_up()


class _ScriptGuard(Guard):
    line = ""

    def stop(self, action: str) -> NoReturn:
        place = locations.locate(locations.current_stack())
        self.line = self.line or (locations.text_at(place).strip() if place else "")
        super().stop(action)


def _guarded(job: Job[TrialResult], folder: Path, parent: Parent) -> TrialResult:
    """A script is edited code, so its effects are never the ones that the user has allowed."""
    os.chdir(folder)
    guard = _ScriptGuard()
    try:
        with system_calls_stopped(), guard.covering():
            return job(parent)
    except EffectError:
        why = f"`{guard.line}` would have an effect outside the process."
        return TrialResult(invalid=why, effect_line=guard.line)


def _judge(
    path: str,
    compiling: str,
    results: list[Result],
    without: Parts | None,
    limit_s: float,
    is_quick: bool,
    parent: Parent,
) -> TrialResult:
    """Do as the script's last lines would."""
    try:
        names = runpy.run_path(path, run_name="repro")["run"].__globals__
        run, f = names["run"], names["f"]
        expected = run(f)
        device_asserts.raise_late_errors()
    except Exception as error:
        return TrialResult(invalid=first_line(error))
    used: dict[CompilerPart, PartUse] = {}
    parent.tell(Activity("Running it compiled", on_trial=True), limit_s)
    try:
        with compiler_parts.without(without, used) if without else contextlib.nullcontext():
            compiled = eval(compiling, names)
            actual = run(compiled)
            device_asserts.raise_late_errors()
    except Exception as error:
        return TrialResult(symptoms.of_error(error), used=tuple(used))
    parent.tell(Activity("Comparing"), _COMPARING_S)
    failed = [each for each in ASSERTIONS if _verdict(each, actual, expected) is False]
    if not failed:
        return TrialResult(used=tuple(used))
    again = run(f)
    assertion = next((each for each in failed if _verdict(each, again, expected)), None)
    if assertion is None:
        return TrialResult(invalid="Two eager runs of it disagree.")
    wrong = list(_beyond_rounding(run, compiled, results, is_quick))
    if not wrong:
        return TrialResult(used=tuple(used))
    marks = frozenset(difference for _, difference, _ in wrong)
    pairs = tuple((code, difference) for code, difference, _ in wrong)
    return TrialResult(Symptom("mismatch", marks, wrong[0][2]), "", assertion, pairs, tuple(used))


def _verdict(assertion: str, actual: Any, expected: Any) -> bool | None:
    """Whether an assertion holds. None if it cannot compare such values."""
    try:
        exec(assertion, {"torch": torch, "actual": actual, "expected": expected})
    except AssertionError:
        return False
    except (TypeError, RuntimeError):
        return None
    return True


def _beyond_rounding(
    run: Callable[..., Any], compiled: Any, results: list[Result], is_quick: bool
) -> Iterator[tuple[str, Difference, str]]:
    """The results that `check` calls different, so that no bug shrinks to a rounding error."""
    subject = Subject(lambda: run(compiled), allow_effects=True)  # `_guarded` stops them.
    with Trial(subject, (), None) as trial:
        comparer = quick_comparison.comparer(trial, False, is_quick)
        seen = comparer.observe(subject.as_written())
        verdicts = comparer.verdicts(seen)
        wrong = [verdicts[key] for key in differing(verdicts)]
        if is_quick and wrong and not any(map(quick_comparison.is_gross, wrong)):
            verdicts = RunComparer(trial, backward=False).verdicts(seen)
    for key in (key for key in verdicts if key in differing(verdicts) and key[0] == "output"):
        found = re.search(r"result\[(\d+)\]" if results[1:] else "result", key[1])
        if found is None or not results:
            continue
        code, aspect = results[int(found[1]) if results[1:] else 0]
        text = verdicts[key].text.replace(found[0], code, 1)
        natures = symptoms.natures(comparer.eager.values.get(key), seen.values.get(key))
        for nature in ["aliasing"] if aspect == "aliasing" else natures:
            yield code, Difference(aspect == "gradient", nature), text
