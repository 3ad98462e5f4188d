"""`jitlab.bench`: is the compiled call faster than the eager one?"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.errors import Interrupted, JitlabError, UsageError, unknown
from jitlab.core.measure.shipped.check import difference_at
from jitlab.core.measure.shipped.other_sizes import label
from jitlab.core.measure.shipped.subject import ShippedSubject, subject_for
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.machine import Crowding
from jitlab.core.measure.timing.rounds import (
    VariantTimer,
    block_length,
    break_even,
    let_steps_follow_each_other,
    run_rounds,
)
from jitlab.core.measure.timing.split import split_call
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.measure.timing.why_slow import reasons
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report.measurements import Bench, SizeTiming, SweepPoint, Timing
from jitlab.core.torch_api.options import backend_name, inductor_modes
from jitlab.core.trials.state.reach import Reach
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.core.trials.subject import Subject, Variant
from jitlab.core.trials.trial import Trial, silence

BUDGET_S = 2.0
Backend = str | Callable[..., Any]
SweepCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any] | None]


def bench(
    fn: Any,
    args: Sequence[Any] | Callable[[Any], Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    backends: Backend | Iterable[Backend] | None = None,
    *,
    sizes: Iterable[float] | None = None,
    against: Callable[..., Any] | None = None,
    budget_s: float = BUDGET_S,
    allow_effects: bool = False,
    progress: OnProgress = no_progress,
) -> Bench:
    """Time `fn(*args, **kwargs)` in eager mode and compiled, and leave everything as it was.

    The compiled code that the call reaches is timed as it stands, with the Python around it. A
    callable that reaches none is compiled in private, as it is for each of `backends`: backends,
    Inductor's modes, or both as in "inductor:max-autotune". With `sizes`, `args` is a function
    that makes the arguments for one size. `against` is another callable to time in eager's place.
    `budget_s` is the time to spend on timing, compiling aside.

    `fn` may also be an `ExportedProgram`, a package from AOTInductor, or the path of either, with
    its source as `against`. Then they are also timed at other sizes within the declared ranges.

    Examples::

        jitlab.bench(model, (x,), backward=True).speedup()
        jitlab.bench(f, lambda n: (torch.randn(n),), sizes=[10, 1000, 100_000])
    """
    if sizes is not None:
        if not callable(args):
            raise UsageError("With `sizes`, `args` is a function: `lambda n: (torch.randn(n),)`.")

        def make(size: Any) -> SweepCall:
            made = args(size)
            return fn, made if isinstance(made, tuple | list) else (made,), kwargs

        return sweep(make, sizes, backward, backends, against, budget_s, allow_effects, progress)
    require_budget(budget_s)
    with contextlib.closing(subject_for(fn, against, backward, allow_effects)) as subject:
        timing = BenchRun(subject, backends, backward, budget_s, progress)
        result = timing.run(args, kwargs)  # type: ignore[arg-type]
        if isinstance(subject, ShippedSubject) and result and not result.interrupted:
            try:
                _time_other_sizes(subject, result, (args, kwargs), budget_s, progress)
            except KeyboardInterrupt:
                result.interrupted = True
        return _conclude(subject, result)


def _time_other_sizes(
    subject: ShippedSubject, result: Bench, call: Any, budget_s: float, progress: OnProgress
) -> None:
    """They share one more `budget_s`."""
    plan = subject.shipped.plan(*call)
    if unlike := difference_at(subject, plan, plan.given, call):
        result.caveats.append(f"It does not give the results of its source. {unlike}")
    if obstacle := subject.shipped.unknown_source or plan.obstacle:
        result.caveats.append(f"No other sizes were timed. {obstacle}")
    points = plan.to_time()
    for values in points:
        sizes = label(values)
        timing = BenchRun(subject, None, False, budget_s / len(points), no_progress)
        progress(f"Timing at {sizes}", len(result.sizes) / len(points))
        try:
            call = plan.call_at(values)
            # One that differs from the start may be meant to, as a quantised model does.
            if not unlike and (wrong := difference_at(subject, plan, values, call)):
                result.caveats.append(f"It was not timed at `{sizes}`, where it is wrong. {wrong}")
                continue
            latest = timing.run(*call)
        except JitlabError as error:
            result.caveats.append(f"It was not timed at `{sizes}`. {error}")
            continue
        if latest is None or latest.interrupted:
            result.interrupted = True
            return
        result.sizes.append(SizeTiming(sizes, latest.baseline, latest.timings[subject.backend]))


def sweep(
    make: Callable[[Any], SweepCall],
    sizes: Iterable[float],
    backward: bool,
    backends: Backend | Iterable[Backend] | None,
    against: Callable[..., Any] | None,
    budget_s: float,
    allow_effects: bool,
    progress: OnProgress,
) -> Bench:
    """A benchmark at each size. Each is compiled afresh, so the user's caches gain nothing."""
    require_budget(budget_s)
    ordered = _sizes(sizes)
    points: list[SweepPoint] = []
    result: Bench | None = None
    generators = Snapshot(Reach([]))  # `make` may well draw random numbers.
    try:
        for index, size in enumerate(ordered):

            def advance(text: str, part: float | None, done: int = index) -> None:
                progress(f"Size {ordered[done]:,}: {text}", (done + (part or 0)) / len(ordered))

            fn, args, kwargs = make(size)
            with contextlib.closing(subject_for(fn, against, backward, allow_effects)) as subject:
                share_s = budget_s / len(ordered)
                timing = BenchRun(subject, backends, backward, share_s, advance, fresh=True)
                latest = timing.run(args, kwargs)
            if latest is None or latest.interrupted:
                break
            result = latest
            points.append(SweepPoint(size, result.baseline, result.timings))
    finally:
        generators.restore()
    if result:
        result.sweep, result.interrupted = points, len(points) < len(ordered)
        for name in result.timings:
            _count_the_real_compile(result, name, subject)
            ratios = [(p.size, ratio) for p in points if (ratio := p.timings[name].speedup)]
            won = result.timings[name].verdict == "faster"
            if won and (size_at := stats.crossover(ratios)):
                result.crossovers[name] = size_at
    return _conclude(subject, result)


def _count_the_real_compile(result: Bench, name: str, subject: Subject) -> None:
    """A sweep's compiles find the compiler warm from those before them, so the longest counts."""
    latest = result.timings[name]
    if latest.compile_s is None:
        return
    times = [point.timings[name].compile_s or 0.0 for point in result.sweep]
    if not latest.private or name == subject.backend:
        first_versions = {graph.frame: graph for graph in reversed(subject.as_written().graphs())}
        times.append(sum(graph.compile_s for graph in first_versions.values()))
    if (longest_s := max(times)) > 1.1 * latest.compile_s:
        result.notes.append(
            f"The compile time of {name} is the longest that was seen for this code. The sweep's "
            "last compile was quicker, since it found the compiler's caches warm."
        )
    for point in result.sweep:
        if (timing := point.timings[name]).compile_s is not None:
            timing.compile_s = longest_s
            timing.break_even_calls = break_even(timing, point.baseline.median_s)


def require_budget(budget_s: float) -> None:
    if not (isinstance(budget_s, int | float) and 0 < budget_s < math.inf):
        raise UsageError(f"The time budget must be a positive number of seconds, not {budget_s!r}.")


class BenchRun:
    """Eager against each backend, on one set of arguments. `fresh` compiles everything again."""

    def __init__(
        self,
        subject: Subject,
        backends: Backend | Iterable[Backend] | None,
        backward: bool,
        budget_s: float,
        progress: OnProgress,
        fresh: bool = False,
    ) -> None:
        self._subject, self._backward, self._fresh = subject, backward, fresh
        self._budget_s, self._progress = budget_s, progress
        self._named = None if backends is None else _named(subject, backends)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Bench | None:
        """After an interrupt, the result so far, or None."""
        with Trial(self._subject, args, kwargs) as trial:
            return self.run_in(trial)

    def run_in(self, trial: Trial) -> Bench | None:
        timers: list[VariantTimer] = []
        with silence(), trial.blaming("when repeated"):
            try:
                timed = TimedCall(trial, self._backward)
                variants = [self._baseline(), *self._variants_to_time()]
                timers = [VariantTimer(timed, variant) for variant in variants]
                self._warm_up(timers)
                running = [timer for timer in timers if timer.error is None]
                let_steps_follow_each_other(running)
                crowding = Crowding()
                run_rounds(running, self._budget_s, lambda done: self._progress("Timing", done))
                result = self._result(trial, timers)
                result.caveats += [] if trial.clock.is_gpu else crowding.caveats()
                for timer in running[1:]:
                    timing = result.timings[timer.variant.name]
                    self._explain(timer, timing, result.baseline)
            except KeyboardInterrupt:
                trial.stop_button.acknowledge()
                if not timers or len(timers[0].blocks) <= stats.FEWEST_ROUNDS:
                    return None
                result = self._result(trial, timers)
                result.interrupted = True
        return result

    def _baseline(self) -> Variant:
        against = self._subject.against
        if against and against.parts and self._fresh:
            return dataclasses.replace(against.variant(against.options), name=against.name)
        return self._subject.baseline()

    def _variants_to_time(self) -> Iterable[Variant]:
        subject = self._subject
        for name, options in (self._named or {subject.backend: None}).items():
            if options is not None:
                variant = subject.whole(options)
            else:
                variant = subject.variant(subject.options) if self._fresh else subject.compiled()
            yield dataclasses.replace(variant, name=name)

    def _explain(self, timer: VariantTimer, timing: Timing, baseline: Timing) -> None:
        if self._subject.is_shipped:  # Its kernels cannot be timed apart.
            return
        budget_s = self._budget_s / 20
        if not (self._subject.is_compiled or timing.private):
            self._progress("Timing each graph", None)
            timing.split = split_call(timer, budget_s, timing.median_s)
        timing.reasons = reasons(timer, timing, baseline, budget_s)

    def _warm_up(self, timers: list[VariantTimer]) -> None:
        block_s = block_length(self._budget_s, len(timers))
        for timer in timers[1:]:
            self._progress(f"Warming up {timer.variant.name}", None)
            try:
                timer.warm_up(block_s)
            except Exception as error:  # One broken backend must not cost the others' results.
                timer.error = error
        errors = [timer.error for timer in timers if timer.error]
        if len(errors) == len(timers) - 1:
            with timers[1].timed.trial.blaming(f"with {timers[1].variant.name}"):
                raise errors[0]
        timers[0].warm_up(block_s)

    def _result(self, trial: Trial, timers: list[VariantTimer]) -> Bench:
        eager, notes = timers[0], list(timers[0].timed.notes)
        if eager.timed.dirty:
            names = list(dict.fromkeys(piece.name for piece in eager.timed.dirty))
            more = f" and {len(names) - 3} more" if names[3:] else ""
            listed = ", ".join(f"`{name}`" for name in names[:3]) + more
            steps = eager.timed.in_a_row
            when = "before each call" if steps == 1 else f"after every {steps} steps"
            notes.append(f"The call changes {listed}. That is undone {when}, off the clock.")
        if any(timer.cached_s for timer in timers):
            notes.append(
                "A private compile came from Inductor's disk cache. Its compile time includes what "
                "the cached kernels took when they were built."
            )
        return Bench(
            target=self._subject.name,
            device=str(trial.device),
            baseline=eager.timing(eager),
            timings={timer.variant.name: timer.timing(eager) for timer in timers[1:]},
            backward=eager.timed.backward,
            threads=torch.get_num_threads(),
            notes=notes,
            caveats=trial.timing_caveats(),
            location=trial.location,
            call=trial.describe(),
        )


def _conclude(subject: Subject, result: Bench | None) -> Bench:
    if result:
        subject.attach(result)
    if result is None or result.interrupted:
        raise Interrupted("The benchmark", result)
    return result


def _named(
    subject: Subject, backends: Backend | Iterable[Backend]
) -> dict[str, dict[str, Any] | None]:
    """The arguments of `torch.compile` for each backend, by the name that it was asked for by.

    A compiled callable's own backend has None, since it needs no other compile.
    """
    entries: dict[str, dict[str, Any] | None] = {}
    for each in [backends] if isinstance(backends, str) or callable(backends) else backends:
        if subject.is_compiled and each in (subject.backend, subject.options.get("backend")):
            entries[subject.backend] = None
        elif callable(each):
            entries[backend_name({"backend": each})] = subject.with_backend(each)
        else:
            entries[each] = _options(subject, str(each))
    if not entries:
        raise UsageError("`backends` is empty. Name at least one, or leave it out.")
    return entries


def _options(subject: Subject, text: str) -> dict[str, Any]:
    modes, known = inductor_modes(), torch.compiler.list_backends(exclude_tags=())
    backend, _, mode = ("inductor", "", text) if text in modes else text.partition(":")
    if backend not in known:
        raise unknown("backend", backend, [*known, *modes])
    if mode and backend == "inductor" and mode not in modes:
        raise unknown("mode", mode, modes)
    return subject.with_backend(backend, **({"mode": mode} if mode else {}))


def _sizes(sizes: Iterable[float]) -> list[float]:
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    plain = [size.item() if hasattr(size, "item") else size for size in given]
    if not all(isinstance(size, int | float) and 0 < size < math.inf for size in plain):
        raise UsageError(f"A sweep's sizes must be positive numbers, not {given!r}.")
    if len(set(plain)) < 2:
        raise UsageError("A sweep needs at least two different sizes.")
    return sorted(set(plain))
