"""`jitlab.tune`: checks and times each way to compile a call, and then the best once more."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch

from jitlab.core.errors import Interrupted, JitlabError, UsageError, first_line, unknown
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.measure.timing.bench import require_budget
from jitlab.core.measure.timing.machine import Crowding
from jitlab.core.measure.timing.rounds import VariantTimer, block_length, run_rounds
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay import processes
from jitlab.core.report.experiments import Recipe, Tuning, TuningRow
from jitlab.core.report.measurements import Timing, trusted
from jitlab.core.targets.target import find
from jitlab.core.torch_api.entrances import entrance_of
from jitlab.core.torch_api.options import check_options
from jitlab.core.trials.describe_call import is_typed
from jitlab.core.trials.effects.guard import Stopped
from jitlab.core.trials.subject import Options, Subject, Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.spelling import code_of, flags_of
from jitlab.experiments.tune import choice, recipes
from jitlab.experiments.tune.bindings import bindings_of
from jitlab.experiments.tune.candidates import Candidate, Facts, candidates_for
from jitlab.experiments.tune.starts import Starts

_BUDGETS_S = {"time": 120.0, "memory": 120.0, "compile": 600.0}
"""For each goal. With the last, every candidate is compiled twice."""
_ROW_S, _AGAIN_S = 0.4, 1.5
"""The time spent on timing each row, and the best once more."""
_SHORTEST_PROBE_S = 30.0


def tune(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    goal: str = "time",
    budget_s: float | None = None,
    *,
    calls: Iterable[Sequence[Any]] = (),
    candidates: Iterable[Options] = (),
    pin: Options | None = None,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Tuning:
    """Search the ways to compile `fn(*args, **kwargs)`, and leave everything as it was.

    Each is compiled in private, checked against eager and timed. `goal` is "time", "memory" or
    "compile", which times the cold start and the second start in new processes. No candidate is
    started after `budget_s`: 120, or 600 for "compile". `calls` are more tuples of arguments, all
    of which make one measured call. `candidates` are more dicts of arguments for `jit`, and `pin`
    has those that every candidate gets.

    Example::

        with torch.no_grad():
            print(jitlab.tune(model, (x,)).code)
    """
    if goal not in _BUDGETS_S:
        raise unknown("goal", goal, _BUDGETS_S)
    budget_s = _BUDGETS_S[goal] if budget_s is None else budget_s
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
        self._tried: dict[str, Candidate] = {}
        """By the name of each one's row."""
        self._starts: Starts | None = None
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
        self._bindings = bindings_of(trial, self._fn)
        self._comparer = RunComparer(trial, result.backward)
        self._options = Candidate(self._pinned).over(self._subject.options)
        if result.goal == "compile":
            self._prepare_starts(added)
        facts = self._facts(self._measure(Candidate()))
        waiting = self._untried([*added, *filter(self._is_free, candidates_for(facts))])
        while waiting and self._left_s > 0:
            if (candidate := waiting.pop(0)).saved_as:
                self._measure_saved(candidate)
            else:
                self._measure(candidate)
            waiting = waiting or self._untried(self._joined())
        if waiting:
            names = ", ".join(f"`{each.name(self._bindings[0].name)}`" for each in waiting)
            result.notes.append(f"The budget of {self._budget_s:g} s ran out before {names}.")
        may_freeze = facts.has_parameters and not facts.has_backward and result.goal != "compile"
        if may_freeze and torch.is_grad_enabled():
            result.notes.append("Gradients are on. Under `torch.no_grad()`, freezing is tried too.")
        self._time_together()
        self._time_again()

    def _prepare_starts(self, added: list[Candidate]) -> None:
        self._progress("Recording the calls into compiled code", None)
        trial, starts = self._trial, Starts(self._progress)
        self._private.callback(starts.close)
        args, kwargs = trial.arguments.fresh()
        calls = [(each, kwargs) for each in ([args] if self._subject.fn is self._fn else args[0])]
        backends = (each.over(self._options).get("backend") for each in (Candidate(), *added))
        names = {code_of(each): each for each in backends if callable(each)}
        try:
            starts.record(trial, self._bindings, calls, self.result.backward, names)
            self._starts = starts
        except JitlabError as error:
            self._give_up_starts(error)

    def _give_up_starts(self, error: JitlabError) -> None:
        self._starts = None
        self.result.caveats.append(f"The compile times are this process's own. {error}")

    def _is_free(self, candidate: Candidate) -> bool:
        """Whether it can be measured, and leaves what is pinned as it is."""
        if candidate.saved_as and not (self._starts and self.result.rows[0].starts):
            return False
        options = candidate.over(self._options)
        return Candidate(self._pinned).over(options) == options

    def _untried(self, candidates: list[Candidate]) -> list[Candidate]:
        """The first of each that compile alike, unless one such has been tried."""
        seen, found = [each.effect(self._options) for each in self._tried.values()], []
        for each in candidates:
            if (effect := each.effect(self._options)) not in seen:
                seen.append(effect)
                found.append(each)
        return found

    def _joined(self) -> list[Candidate]:
        """The best candidate on each topic that helped, all together, for each kind of backend."""
        rows = choice.ranked(self.result.rows, self.result.goal)
        default = next((n for n, row in enumerate(rows) if row is self.result.rows[0]), len(rows))
        helped = [each for row in rows[:default] if (each := self._tried[row.name]).topic]
        of_torch = [each for each in helped if not each.needs_jitlab]
        of_any = [each for each in helped if each.topic in ("backend", "blocks", "sizes", "memory")]
        bests = ({each.topic: each for each in reversed(group)} for group in (of_torch, of_any))
        return [functools.reduce(Candidate.joined, best.values(), Candidate()) for best in bests]

    @property
    def _module(self) -> torch.nn.Module | None:
        """The one module that is compiled, if that is all."""
        only, *others = self._bindings
        return only.original if only.is_module and not others else None

    def _facts(self, default: Variant) -> Facts:
        trial = self._trial
        has_parameters = any(
            isinstance(each, torch.nn.Parameter) for _, each in trial.state.tensors
        )
        has_backward = self.result.backward or trial.runs_backward
        return Facts(
            self._options, default.graphs(), self._module, trial.device.type, has_backward,
            has_parameters, self.result.goal, len(self._bindings),
        )  # fmt: skip

    def _plan(self, options: Options) -> recipes.Plan:
        own = self._subject.options_for
        return [(b, own(b.part, options) if b.part else options) for b in self._bindings]

    def _blocks(self, candidate: Candidate) -> dict[str, Any]:
        if candidate.blocks is None:
            return {}
        assert self._module is not None
        # A target compiles a `Sequential` whole, and a list block by block.
        blocks = torch.nn.ModuleList(self._module.get_submodule(candidate.blocks).children())
        self._private.callback(lambda: blocks)  # The target does not keep it alive.
        return {recipes.path_of(self._bindings[0], candidate.blocks): blocks}

    def _variant(self, candidate: Candidate, options: Options) -> Variant:
        subject = self._subject
        if candidate.blocks is not None or subject.parts or subject.fn is self._fn:
            return subject.variant(options)
        # The calls' loop is jitlab's own, and must not be compiled with them.
        inner = self._private.enter_context(contextlib.closing(Subject(self._fn))).whole(options)
        return replace(inner, fn=_for_each(inner.fn))

    def _new_row(self, candidate: Candidate) -> TuningRow:
        name = candidate.name(self._bindings[0].name)
        while name in self._tried:  # Two backends of the user's may have one name.
            name += "'"
        self._progress(f"Trying {name}", min(1 - self._left_s / self._budget_s, 1))
        self._tried[name] = candidate
        row = TuningRow(name, candidate.over(self._options), gives_up=candidate.gives_up)
        if candidate.blocks is not None:
            row.blocks = recipes.path_of(self._bindings[0], candidate.blocks)
        return row

    def _measure(self, candidate: Candidate) -> Variant:
        """Add a row for `candidate`."""
        with self._subject.compiling_only(self._blocks(candidate)):
            return self._measure_row(self._new_row(candidate), candidate)

    def _measure_row(self, row: TuningRow, candidate: Candidate) -> Variant:
        variant = replace(self._variant(candidate, row.options), name=row.name)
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
        if row.outcome == "match":
            self._time_starts(row, candidate)
        return variant

    def _measure_saved(self, candidate: Candidate) -> None:
        row = self._new_row(candidate)
        row.outcome = "match"  # The default does, and its results are held against the default's.
        self._time_starts(row, candidate)
        row.outcome = row.outcome if row.starts else "error"
        self.result.rows.append(row)

    def _time_starts(self, row: TuningRow, candidate: Candidate) -> None:
        try:
            if self._starts:
                self._starts.measure(row, candidate, self._plan(row.options))
        except JitlabError as error:
            if row is self.result.rows[0]:
                self._give_up_starts(error)
            else:
                row.error = str(error)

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
        _run_afresh([self._baseline, timer], _ROW_S)
        _enter(row, timing := timer.timing(self._baseline))
        row.graphs, row.saved_s = len(variant.graphs()), timer.cached_s
        row.compile_s = sum(graph.compile_s for graph in variant.graphs())
        row.error = row.error or timing.error

    @property
    def _baseline(self) -> VariantTimer:
        """The default's timer. The first candidate that runs stands in for one that does not."""
        return next(iter(self._timers.values()))

    def _time_together(self) -> None:
        """The machine's speed drifts between the rows, so all are timed in one set of rounds."""
        self._progress("Timing all of them together", None)
        result, crowding = self.result, Crowding()
        eager = self._timers["eager"] = VariantTimer(self._timed, self._subject.eager)
        eager.warm_up(block_length(_ROW_S, 2))
        rows = [row for row in result.rows if row.median_s]
        rows.append(TuningRow("eager", outcome="match", is_eager=True))
        timers = [self._timers[row.name] for row in rows]
        _run_afresh(timers, _ROW_S * len(rows) / 2)
        timings = [timer.timing(timers[0]) for timer in timers]
        shown = trusted(timings[0], timings[1:])
        for row, timing in zip(rows, timings, strict=True):
            if timing.median_s:
                _enter(row, timing)
                row.withheld = timing not in shown
        result.rows.append(rows[-1])
        result.eager_s = rows[-1].median_s
        result.caveats += [] if self._trial.clock.is_gpu else crowding.caveats()

    def _time_again(self) -> None:
        """The best of many noisy timings is too good, so only a fresh one may be claimed."""
        result, default = self.result, self.result.rows[0]
        if (best := self._best()) is None:
            return
        self._progress("Timing the best again", None)
        eager, timer = self._timers["eager"], self._timers[best.name]
        _run_afresh([self._baseline, timer, eager], _AGAIN_S)
        if best is not default and default.outcome == "match":
            timing = timer.timing(self._baseline)
            if result.goal == "time" and timing.verdict != "faster":
                result.undecided = timing.is_withheld
                ending = "the machine was too busy to tell" if result.undecided else "it was not"
                result.notes.append(f"`{best.name}` looked faster. When timed again, {ending}.")
                best, timer = default, self._baseline
            else:
                result.speedup, result.interval = timing.speedup, timing.interval
                result.busy = timing.busy
        result.best = best
        if result.goal == "memory":
            peaks = eager.peak_nbytes or 0, best.peak_nbytes or 0
            result.eager_wins = eager.peak_nbytes is not None and choice.has_clear_lead(*peaks)
        else:
            result.eager_wins = eager.timing(timer).verdict == "faster"

    def _best(self) -> TuningRow | None:
        """Starts are compared by one clock: the CPU's, if the machine was busy during any."""
        starts = [each for row in self.result.rows for each in row.starts]
        is_busy = any(each.busy for each in starts)
        for each in starts:
            each.busy = is_busy
        return next(iter(choice.ranked(self.result.rows, self.result.goal)), None)

    def conclusion(self) -> Tuning:
        result, trial = self.result, self._trial
        result.best = result.best or self._best()
        choice.mark_trade_offs(result.rows)
        result.call, result.location = trial.describe(), trial.location
        only = self._bindings[0]
        if self._is_direct and not only.stands_for:
            result.target = only.name
        result.caveats += trial.timing_caveats()
        if self._pinned:
            result.notes.append(f"Every row has `{' '.join(flags_of(self._pinned))}`.")
        result.notes += [
            f"In the code, `{each.name}` stands for `{each.stands_for}` before it is compiled, "
            "since none of your variables leads to it."
            for each in self._bindings
            if each.stands_for
        ]
        if result.best:
            self._add_recipes(result.best)
        return result

    def _add_recipes(self, best: TuningRow) -> None:
        result, plan, blocks = self.result, self._plan(best.options), self._tried[best.name].blocks
        cell, result.code = recipes.jit_cell(plan, blocks), recipes.torch_code(plan, blocks)
        result.line = cell.partition("\n")[0]
        eager = recipes.eager_code(self._bindings) if result.eager_wins else ""
        ways = {
            "to run eagerly": eager,
            "to compile with jitlab, as a cell of its own": cell,
            "to compile with torch's own functions": result.code,
        }
        for way, code in ways.items():
            if code:
                label = f"Or, {way}" if result.recipes else way[0].upper() + way[1:]
                result.recipes.append(Recipe(label, code))
        for row in result.rows:
            if row.outcome == "match" and row.starts and best.starts:
                result.recipes += self._saving(row, *(each.trusted_s for each in best.starts))

    def _saving(self, row: TuningRow, cold_s: float, second_s: float) -> list[Recipe]:
        """The code for a row that writes a file, if that shortens one of the best's starts."""
        assert row.second is not None and self._starts is not None and self.result.call is not None
        saved_as, own_s = self._tried[row.name].saved_as, row.second.trusted_s
        if saved_as == "cache artifacts" and choice.has_clear_lead(own_s, cold_s):
            row.is_trade_off = True
            return recipes.with_artifacts()
        if saved_as == "precompiled" and choice.has_clear_lead(own_s, second_s):
            row.is_trade_off = True
            call = self.result.call.text if self._is_direct and is_typed() else ""
            return recipes.with_precompiled(*self._plan(row.options)[0], call, self._starts.modes)
        return []

    @property
    def _is_direct(self) -> bool:
        """Whether what was given to `tune` is itself the one thing that is compiled."""
        if self._subject.parts:
            return bool(find(self._fn) or entrance_of(self._fn))
        return not self._bindings[0].statement


def _run_afresh(timers: list[VariantTimer], budget_s: float) -> None:
    for timer in timers:
        timer.blocks.clear()
    run_rounds(list(dict.fromkeys(timers)), budget_s, lambda _: None)


def _enter(row: TuningRow, timing: Timing) -> None:
    row.median_s, row.peak_nbytes = timing.median_s or None, timing.peak_nbytes
    row.speedup = timing.speedup or (None if timing.error else 1.0)
    row.interval, row.busy, row.withheld = timing.interval, timing.busy, timing.is_withheld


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
