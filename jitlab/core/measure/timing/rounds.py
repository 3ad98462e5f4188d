"""Times several sides of one call in interleaved rounds.

The garbage collector is off, and each turn starts with a few untimed calls, to win the caches back
from the other side. A round in which the compiler ran, or the code fell back to eager, is left out.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from jitlab.core.errors import first_line
from jitlab.core.measure.memory.levels import peak_nbytes
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.machine import Crowding, Waiting, page_fault_s
from jitlab.core.measure.timing.timed_call import Block, TimedCall
from jitlab.core.report.measurements import Timing
from jitlab.core.torch_api import compiled_calls, cuda_graphs
from jitlab.core.torch_api.graph_runs import GraphRecorder
from jitlab.core.trials.subject import Variant

_ROUNDS = 50
_WARM_UPS = 4
_LONG_CALL_S = 0.1
_LONGEST_PROFILED_S = 5.0
"""torch's profiler, which finds the peak memory, records every operator of one thread."""
_MOST_RECOMPILES = 10
_MOST_STEPS = 8
_WIDER = 1.1


class VariantTimer:
    """Times one side of a benchmark."""

    def __init__(self, timed: TimedCall, variant: Variant) -> None:
        self.timed, self.variant = timed, variant
        self.blocks: dict[int, Block] = {}
        """By round. Those in which the compiler ran, or the code fell back to eager, are absent."""
        self._waits: dict[int, Waiting] = {}
        self.calls = 1
        self.is_long = False
        self._lead_in = 0
        self.frames = 0
        """How many compiled frames a call runs."""
        self.misses = 0
        """How many frames of a call have graphs, fit none of them, and get no new one."""
        self.graphs: set[str] = set()
        """torch's ids for the graphs that a call runs."""
        self.compiles, self.compiling_s = 0, 0.0
        """The compiler's part in the warm-up."""
        self.cached_s = 0.0
        """The part of `compile_s` that the disk cache spared a private compile."""
        self.recompiles = self.fallbacks = 0
        self.compile_s: float | None = None
        self.peak_nbytes: int | None = None
        self.error: Exception | None = None

    def warm_up(self, block_s: float) -> None:
        """Compile, if need be, and find how many calls fill `block_s`."""
        timed, variant, call_s = self.timed, self.variant, 0.0
        for _ in range(_WARM_UPS):
            compiles = self.compiles
            try:
                call_s = self._run_watched()
            except RuntimeError as error:
                if not (timed.holds_outputs and cuda_graphs.is_about_held_outputs(error)):
                    raise
                timed.holds_outputs = False
            else:
                if self.compiles == compiles:
                    break
        if call_s < _LONGEST_PROFILED_S and not timed.trial.subject.uses_threads:
            self.peak_nbytes = peak_nbytes(timed, variant)
        self.is_long = call_s >= max(_LONG_CALL_S, block_s)
        while not self.is_long:
            # By the wall clock, since putting state back comes out of the budget too.
            start = time.perf_counter()
            call_s = timed.block(variant, self.calls).time_s
            if (wall_s := time.perf_counter() - start) >= block_s / 4:
                self.calls = max(1, round(self.calls * block_s / wall_s))
                break
            self.calls *= 4
        self._lead_in = 1 + self.calls // 4 if call_s < _LONG_CALL_S else 0
        self._find_compile_time()

    def _run_watched(self) -> float:
        """Make one call, note what ran and what was compiled, and return its time."""
        recorder = GraphRecorder(time.perf_counter)
        with (
            self.variant.stance(),
            recorder.recording(),
            compiled_calls.CompileCounter() as compiles,
            compiled_calls.cache_lookups() as hits,
        ):
            call_s = self.timed.once(self.variant)
        self.timed.learn()
        self.compiles += compiles.count
        self.compiling_s += compiles.seconds
        self.graphs = {run.graph.compile_id for run in recorder.runs}
        self.frames = max(sum(hits), compiles.count)
        self.misses = 0 if compiles.count else hits.count(False)
        return call_s

    def _find_compile_time(self) -> None:
        known = self.variant.graphs_by_torch_id()
        if self.graphs and self.graphs <= known.keys():
            self.compile_s = sum(known[each].compile_s for each in self.graphs)
        elif self.compiles:
            self.compile_s = self.compiling_s
        else:
            return
        private = (target for target in self.variant.targets if target.private)
        self.cached_s = sum(each.times.saved_s for t in private for each in t.journal.compiles)
        self.compile_s += self.cached_s

    def run(self, round_: int) -> None:
        with compiled_calls.CompileCounter() as compiles:
            if self._lead_in:  # The other side has just had the caches and the allocator.
                self.timed.block(self.variant, self._lead_in)
            crowding = Crowding()
            block = self.timed.block(self.variant, self.calls)
        waiting = Waiting(block.waited_s / (block.time_s or 1), crowding.others_waiting())
        self._waits[round_] = Waiting() if self.timed.clock.is_gpu else waiting
        # Past its limit, Dynamo falls back without a word. Looking costs a call, so it is done
        # where that is cheap or there is cause.
        look = self.frames and (self.calls >= 5 or self.recompiles)
        if compiles.count:
            self.recompiles += 1
        elif look and self.timed.misses_in_a_row(self.variant, 1) != [self.misses]:
            self.fallbacks += 1
        else:
            self.blocks[round_] = block

    def outgrows_its_graphs(self) -> bool:
        """Whether a second call, with nothing put back after the first, would miss a graph."""
        misses = self.timed.misses_in_a_row(self.variant, 2) if self.timed.dirty else None
        return misses is not None and misses[1] > misses[0]

    def timing(self, baseline: "VariantTimer") -> Timing:
        timing = Timing(self.variant.name, "failed", recompiles=self.recompiles)
        timing.private = self.variant.private
        if self.error:
            timing.error = first_line(self.error)
            return timing
        timing.compile_s, timing.peak_nbytes = self.compile_s, self.peak_nbytes
        rounds = [round_ for round_ in self.blocks if round_ in baseline.blocks]
        if len(rounds) < stats.FEWEST_ROUNDS:
            timing.error = "Nearly every round recompiled, or ran eagerly."
            return timing
        timing.samples_s = [self.blocks[round_].time_s for round_ in rounds]
        timing.median_s = statistics.median(timing.samples_s)
        timing.calls = self.calls * len(rounds)
        timing.page_faults = statistics.median(self.blocks[r].page_faults for r in rounds)
        if timing.page_faults >= 1 and not self.timed.clock.is_gpu:
            timing.page_fault_s = min(timing.page_faults * page_fault_s(), 0.9 * timing.median_s)
        if self is baseline:
            timing.verdict = "baseline"
            return timing
        eager = [baseline.blocks[round_].time_s for round_ in rounds]
        waits = [baseline._waits[r] for r in rounds], [self._waits[r] for r in rounds]
        timing.speedup, (low, high), timing.verdict = stats.speedup(eager, timing.samples_s, waits)
        _, (least, most), verdict = stats.speedup(eager, timing.samples_s)
        timing.interval = low, high
        timing.busy = verdict != timing.verdict or high / low > _WIDER * most / least
        if not (self.frames or self.variant.eager or self.timed.trial.subject.is_shipped):
            timing.verdict = "ran-eagerly"
        timing.break_even_calls = break_even(timing, statistics.median(eager))
        return timing


def break_even(timing: Timing, baseline_s: float) -> int | None:
    """How many calls repay the compile, if the call is faster."""
    saved_s = baseline_s - timing.median_s
    if timing.verdict != "faster" or timing.compile_s is None or saved_s <= 0:
        return None
    return math.ceil(timing.compile_s / saved_s)


def let_steps_follow_each_other(timers: Sequence[VariantTimer]) -> None:
    """Putting state back cools the caches, which a short training step then pays for.

    Such a step is meant to be repeated, so a few run in a row, if that needs no new graph.
    """
    timed, steps = timers[0].timed, min(_MOST_STEPS, *(timer.calls for timer in timers))
    if steps == 1 or not timed.trains():
        return
    if all(timed.misses_in_a_row(t.variant, steps) == [t.misses] * steps for t in timers):
        timed.in_a_row = steps
        for timer in timers:
            timer.calls = round(timer.calls / steps) * steps


def block_length(budget_s: float, timers: int) -> float:
    return budget_s / (_ROUNDS * timers)


def run_rounds(
    timers: Sequence[VariantTimer], budget_s: float, advance: Callable[[float], None]
) -> None:
    """Run rounds until `budget_s` is spent. The order turns, so that no side always goes first."""
    rounds_s: list[float] = []
    while True:
        # By the typical round, so that one stall of the machine cannot use the budget up.
        round_, spent = len(rounds_s), len(rounds_s) * statistics.median(rounds_s or [0.0])
        running = [timer for timer in timers if timer.recompiles < _MOST_RECOMPILES]
        enough = all(
            len(timer.blocks) + timer.fallbacks >= stats.FEWEST_ROUNDS for timer in running
        )
        if enough and spent >= budget_s:
            return
        advance(min(spent / budget_s, round_ / stats.FEWEST_ROUNDS, 1.0))
        turn, round_s = round_ % len(running), 0.0
        for timer in running[turn:] + running[:turn]:
            start, recompiles = time.perf_counter(), timer.recompiles
            timer.run(round_)
            if timer.recompiles == recompiles:
                round_s += time.perf_counter() - start
        rounds_s.append(round_s)
