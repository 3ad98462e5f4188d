"""`jitlab.tune`: checks and times each way to compile a call, and then the best once more."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch

from jitlab.core.errors import Interrupted, UsageError, first_line, unknown
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.timing.bench import require_budget
from jitlab.core.measure.timing.rounds import VariantTimer, block_length, run_rounds
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay import processes
from jitlab.core.report.experiments import Tuning, TuningRow
from jitlab.core.report.measurements import Timing
from jitlab.core.targets.call_wrappers import is_stock
from jitlab.core.torch_api.options import check_options
from jitlab.core.trials.effects.guard import Stopped
from jitlab.core.trials.subject import Options, Subject, Variant, variable_name
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.spelling import code_of, flags_of
from jitlab.experiments.tune import choice
from jitlab.experiments.tune.candidates import Candidate, Facts, candidates_for

BUDGET_S = 120.0
_GOALS = ("time", "memory", "compile")
_ROW_S, _AGAIN_S = 0.4, 1.5
"""The time spent on timing each row, and the best once more."""
_SHORTEST_PROBE_S = 30.0


def tune(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    goal: str = "time",
    budget_s: float = BUDGET_S,
    *,
    calls: Iterable[Sequence[Any]] = (),
    candidates: Iterable[Options] = (),
    pin: Options | None = None,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Tuning:
    """Search the ways to compile `fn(*args, **kwargs)`, and leave everything as it was.

    Each is compiled in private, checked against eager and timed. `goal` is "time", "memory" or
    "compile". No candidate is started after `budget_s`. `calls` are more tuples of arguments, all
    of which make one measured call. `candidates` are more dicts of arguments for `jit`, and `pin`
    has those that every candidate gets.

    Example::

        with torch.no_grad():
            print(jitlab.tune(model, (x,)).code)
    """
    if goal not in _GOALS:
        raise unknown("goal", goal, _GOALS)
    require_budget(budget_s)
    added, pinned = [dict(each) for each in candidates], dict(pin or {})
    for options in (pinned, *added):
        check_options(options)
        if Candidate(pinned).over(Candidate(options).over(pinned)) != Candidate(options).over(
            pinned
        ):
            raise UsageError(
                f"The candidate `{' '.join(flags_of(options))}` changes what is pinned."
            )
    subject = single = Subject(fn, allow_effects=allow_effects)
    if more := list(calls):
        if not all(isinstance(each, tuple | list) for each in more):
            raise UsageError("Each of `calls` is a tuple of arguments, such as `(x,)`.")
        subject, args = (
            Subject(_for_each(fn), allow_effects=allow_effects),
            ([*([args] if args else []), *more],),
        )
        subject.name, subject.roots = single.name, [(single.name, fn)]
    with contextlib.closing(subject), Trial(subject, args, kwargs) as trial:
        search = _Search(trial, fn, pinned, Tuning(subject.name, goal), budget_s, progress)  # type: ignore[arg-type]
        with contextlib.closing(search), silence(), trial.blaming("when repeated"):
            try:
                search.go(backward, [Candidate(each, is_users=True) for each in added])
            except KeyboardInterrupt:
                if not search.result.rows:
                    raise
                trial.stop_button.acknowledge()
                search.result.interrupted = True
            result = search.conclusion()
    subject.attach(_as_data(result))
    if result.interrupted:
        raise Interrupted("The search", result)
    return result


def _for_each(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call_each(calls: list[Sequence[Any]], **kwargs: Any) -> list[Any]:
        return [fn(*args, **kwargs) for args in calls]

    return call_each


def _as_data(result: Tuning) -> Tuning:
    """A report holds no function, such as a backend of the user's."""
    return msgspec.convert(msgspec.to_builtins(result, enc_hook=code_of), Tuning)


class _Search:
    def __init__(
        self,
        trial: Trial,
        fn: Any,
        pinned: Options,
        result: Tuning,
        budget_s: float,
        progress: OnProgress,
    ) -> None:
        self._trial, self._subject, self._fn, self._pinned = trial, trial.subject, fn, pinned
        self.result, self._progress = result, progress
        self._budget_s, self._start = budget_s, time.monotonic()
        self._timers: dict[str, VariantTimer] = {}
        self._private = contextlib.ExitStack()

    def close(self) -> None:
        self._private.close()

    @property
    def _left_s(self) -> float:
        return self._budget_s - (time.monotonic() - self._start)

    def go(self, backward: bool, added: list[Candidate]) -> None:
        trial, result = self._trial, self.result
        self._progress("Running eager", 0)
        self._timed = TimedCall(trial, backward)
        result.backward = self._timed.backward
        trial.state.restore()
        self._comparer = RunComparer(trial, result.backward)
        self._options = Candidate(self._pinned).over(self._subject.options)
        default = self._measure(Candidate())
        waiting = [
            *added,
            *(each for each in candidates_for(self._facts(default)) if self._is_free(each)),
        ]
        tried: list[tuple[Candidate, TuningRow]] = []
        while waiting and self._left_s > 0:
            self._measure(candidate := waiting.pop(0))
            tried.append((candidate, result.rows[-1]))
            if not waiting and (joined := self._joined(tried)):
                waiting.append(joined)
        if waiting:
            names = ", ".join(f"`{each.name(self._module_name)}`" for each in waiting)
            result.notes.append(f"The budget of {self._budget_s:g} s ran out before {names}.")
        if (
            self._facts(default).has_parameters
            and torch.is_grad_enabled()
            and not (result.backward or trial.runs_backward)
        ):
            result.notes.append("Gradients are on. Under `torch.no_grad()`, freezing is tried too.")
        self._time_together()
        self._time_again()

    def _is_free(self, candidate: Candidate) -> bool:
        """Whether it leaves what is pinned as it is, and is not the default again."""
        options = candidate.over(self._options)
        return Candidate(self._pinned).over(options) == options

    def _joined(self, tried: list[tuple[Candidate, TuningRow]]) -> Candidate | None:
        """The best candidate on each topic that helped, all together."""
        rows = choice.ranked(self.result.rows, self.result.goal)
        default = next((n for n, row in enumerate(rows) if row is self.result.rows[0]), len(rows))
        helped = [c for row in rows[:default] for c, own in tried if own is row and c.topic]
        best = list({each.topic: each for each in reversed(helped)}.values())[::-1]
        best = [each for each in best if each.changes.get("backend") != "jitlab"]
        joined = functools.reduce(Candidate.joined, best, Candidate())
        return joined if best[1:] and all(joined != each for each, _ in tried) else None

    @property
    def _module(self) -> torch.nn.Module | None:
        """The one module that is compiled, if that is all."""
        compiled = [part.target and part.target.subject for part in self._subject.outer_parts]
        only, *others = compiled or [self._fn]
        return only if isinstance(only, torch.nn.Module) and not others else None

    @property
    def _module_name(self) -> str:
        return self._names()[0]

    def _names(self) -> list[str]:
        return [part.name for part in self._subject.outer_parts] or [
            variable_name(self._fn) or ("model" if self._module else self._subject.name)
        ]

    def _facts(self, default: Variant) -> Facts:
        trial = self._trial
        has_parameters = any(
            isinstance(each, torch.nn.Parameter) for _, each in trial.state.tensors
        )
        has_backward = self.result.backward or trial.runs_backward
        return Facts(
            self._options, default.graphs(), self._module, trial.device.type, has_backward,
            has_parameters, self.result.goal,
        )  # fmt: skip

    def _variant(self, candidate: Candidate, options: Options) -> Variant:
        subject = self._subject
        if not (candidate.blocks or subject.parts or subject.fn is self._fn):
            # The calls' loop is jitlab's own, and must not be compiled with them.
            inner = self._private.enter_context(contextlib.closing(Subject(self._fn))).whole(
                options
            )
            return replace(inner, fn=_for_each(inner.fn))
        if not candidate.blocks:
            return subject.variant(options)
        assert self._module is not None
        blocks = self._module.get_submodule(candidate.blocks)
        return subject.of_modules({f"{self._module_name}.{candidate.blocks}": blocks}, options)

    def _measure(self, candidate: Candidate) -> Variant:
        """Add a row for `candidate`."""
        options = candidate.over(self._options)
        name = candidate.name(self._module_name) or "default"
        self._progress(f"Trying {name}", min(1 - self._left_s / self._budget_s, 1))
        row = TuningRow(name, options, gives_up=candidate.gives_up)
        row.blocks = candidate.blocks and f"{self._module_name}.{candidate.blocks}"
        variant = replace(self._variant(candidate, options), name=name)
        if candidate.is_users:
            run = functools.partial(self._comparer.observe, variant)
            row.error = _death_of(run, max(self._left_s, _SHORTEST_PROBE_S))
        try:
            if not row.error:
                self._fill(row, variant)
        except Exception as error:  # One broken candidate must not cost the others' rows.
            row.outcome, row.error = "error", first_line(error)
        finally:
            self._trial.state.restore()
        self.result.rows.append(row)
        return variant

    def _fill(self, row: TuningRow, variant: Variant) -> None:
        examination = Examination(self._comparer, variant, row.options)
        if error := examination.seen.error or examination.seen.backward_error:
            raise error
        check = examination.conclude()
        row.outcome = check.outcome
        reasons = [f"`{each.subject}` differs from eager." for each in check.differences]
        row.error = next(iter(reasons or ([] if check.ok else check.caveats)), "")
        timer = self._timers[row.name] = VariantTimer(self._timed, variant)
        timer.warm_up(block_length(_ROW_S, 2))
        timing = self._beside_default(timer, _ROW_S)
        row.median_s, row.speedup = (
            timing.median_s or None,
            timing.speedup or (None if timing.error else 1.0),
        )
        row.peak_nbytes, row.graphs = timing.peak_nbytes, len(variant.graphs())
        row.compile_s = sum(graph.compile_s for graph in variant.graphs()) + timer.cached_s
        row.error = row.error or timing.error

    def _beside_default(self, timer: VariantTimer, budget_s: float) -> Timing:
        """The first candidate that runs stands in for a default that does not."""
        baseline = next(iter(self._timers.values()))
        timers = list(dict.fromkeys([baseline, timer]))
        for each in timers:
            each.blocks.clear()
        run_rounds(timers, budget_s, lambda _: None)
        return timer.timing(baseline)

    def _time_together(self) -> None:
        """The machine's speed drifts between the rows, so all are timed in one set of rounds."""
        self._progress("Timing all of them together", None)
        eager = VariantTimer(self._timed, self._subject.eager)
        eager.warm_up(block_length(_ROW_S, 2))
        timed = [(row, self._timers[row.name]) for row in self.result.rows if row.median_s]
        for _, timer in timed:
            timer.blocks.clear()
        run_rounds(
            [eager, *(timer for _, timer in timed)], _ROW_S * (1 + len(timed)) / 2, lambda _: None
        )
        self.result.eager_s = eager.timing(eager).median_s
        for row, timer in timed:
            timing = timer.timing(timed[0][1])
            row.median_s, row.speedup = (
                timing.median_s or row.median_s,
                timing.speedup or row.speedup,
            )

    def _time_again(self) -> None:
        """The best of many noisy timings is too good, so only a fresh one may be claimed."""
        result = self.result
        best = next(iter(choice.ranked(result.rows, result.goal)), None)
        self._progress("Timing the best again", None)
        if best is None or best is result.rows[0] or result.rows[0].outcome != "match":
            return
        timing = self._beside_default(self._timers[best.name], _AGAIN_S)
        if result.goal == "time" and timing.verdict != "faster":
            result.notes.append(f"`{best.name}` looked faster, but not when it was timed again.")
            result.best = result.rows[0]
        else:
            result.speedup, result.interval = timing.speedup, timing.interval

    def conclusion(self) -> Tuning:
        result, trial = self.result, self._trial
        choice.mark_trade_offs(result.rows)
        result.best = best = result.best or next(
            iter(choice.ranked(result.rows, result.goal)), None
        )
        result.call, result.location = trial.describe(), trial.location
        result.target = result.target if self._subject.parts else self._names()[0]
        result.notes += trial.timing_caveats()
        if self._pinned:
            result.notes.append(f"Every row has `{' '.join(flags_of(self._pinned))}`.")
        if best:
            names = self._names()
            path = best.blocks.removeprefix(f"{names[0]}.")
            are_stock = bool(path and self._module and is_stock(self._module.get_submodule(path)))
            result.line = choice.jit_line([best.blocks] if best.blocks else names, best.options)
            result.code = choice.torch_code(names, best.blocks, are_stock, best.options)
        return result


def _death_of(run: Callable[[], object], timeout_s: float) -> str:
    """How `run` kills or hangs a copy of the process. It is empty if it does neither."""

    def in_copy(_: object) -> None:
        with contextlib.suppress(Exception, Stopped):  # The real run will raise it again.
            run()

    try:
        if processes.can_copy():
            processes.run_in_copy(in_copy, timeout_s)
    except processes.Died as death:
        if death.timed_out:
            return f"It had not finished after {timeout_s:.0f} s."
        return f"It ends the process with {death.cause}."
    return ""
