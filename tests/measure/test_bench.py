"""The verdicts and their reasons. Wherever a test needs a gap, it plants one with a sleep."""

import functools
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.measure.timing import stats
from jitlab.core.measure.timing.machine import Waiting
from jitlab.core.measure.timing.why_slow import page_faults
from jitlab.core.report.measurements import Timing
from jitlab.core.targets.target import find

jit = functools.partial(jitlab.jit, backend="aot_eager")
bench = functools.partial(jitlab.bench, budget_s=0.1)


def causes(timing):
    return {reason.cause for reason in timing.reasons}


def slow_in_eager(x):
    if not torch.compiler.is_compiling():
        time.sleep(len(x) * 1e-5)
    return x + 1


def test_equal_sides_are_seldom_called_different_and_unequal_ones_are():
    generator = np.random.default_rng(0)

    def verdict(factor, rounds):
        spells = generator.lognormal(0, 0.2, rounds)
        a, b = generator.lognormal(0, 0.1, (2, rounds)) * spells
        return stats.speedup(a, b * factor)[2]

    for rounds in (6, 50):
        assert sum(verdict(1, rounds) == "no-difference" for _ in range(100)) >= 95
    assert {verdict(1.3, 50) for _ in range(20)} == {"slower"}
    assert {verdict(0.3, 6) for _ in range(20)} == {"faster"}


def test_waiting_for_a_core_widens_the_interval_or_withholds_the_verdict():
    def judge(eager, compiled):
        return stats.speedup([8.6] * 9, [1.0] * 9, ([eager] * 9, [compiled] * 9))[1:]

    assert judge(Waiting(), Waiting()) == ((8.6, 8.6), "faster")
    assert judge(Waiting(0.5), Waiting(0.5)) == ((8.6, 8.6), "faster")
    (low, high), verdict = judge(Waiting(0.3, 0.4), Waiting())
    assert low < 3 and high == 8.6 and verdict == "faster"
    assert judge(Waiting(0.5, 0.5), Waiting())[1] == "no-difference"


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(10, 0.5), (1000, 2)], 100),
        ([(1, 2), (10, 0.25), (10_000, 2), (1e5, 3)], 1000),
        ([(10, 2), (100, 3)], None),
        ([(10, 0.5), (100, 2), (1000, 0.9)], None),
    ],
)
def test_crossover(points, expected):
    assert stats.crossover(points) == pytest.approx(expected)


def test_compile_time_stands_apart_with_the_calls_that_repay_it():
    target = jit(slow_in_eager)
    result = bench(target, (torch.ones(500),))
    timing = result.timings["aot_eager"]
    assert timing.verdict == "faster" and result.baseline.median_s >= 5e-3
    assert result.speedup("aot_eager") == result.baseline.median_s / timing.median_s
    assert timing.interval[0] <= timing.speedup <= timing.interval[1]
    saved_s = result.baseline.median_s - timing.median_s
    assert timing.break_even_calls == pytest.approx(timing.compile_s / saved_s, abs=1)
    report = jitlab.report(target)
    assert timing.compile_s == report.graphs[0].compile_s and len(report.graphs) == 1
    assert report.benches == [result] and [f.code for f in report.findings] == ["timed"]


def test_peak_memory_is_that_of_one_call():
    result = bench(jit(lambda x: x.sin().cos().sum()), (torch.ones(1000),))
    assert result.baseline.peak_nbytes == 8000


def test_several_backends_with_backward_leave_the_target_alone():
    def broken(graph, inputs):
        raise RuntimeError("cannot lower")

    model = jit(nn.Linear(4, 4))
    result = bench(model, (torch.ones(4),), backward=True, backends=["eager", broken])
    assert list(result.timings) == ["eager", "broken"] and result.speedup("eager") > 0
    assert jitlab.report(model).graphs == []
    with pytest.raises(JitlabError, match="cannot lower"):
        result.speedup("broken")
    with pytest.raises(JitlabError, match=r"raises with broken.*cannot lower"):
        bench(model, (torch.ones(4),), backends=[broken])


def test_a_tiny_op_is_slower_for_its_overhead():
    target = jit(lambda x: x + 1)
    timing = bench(target, (torch.ones(16),), budget_s=0.5).timings["aot_eager"]
    assert timing.verdict == "slower" and causes(timing) == {"overhead"}
    assert [f.code for f in jitlab.report(target).findings] == ["slower"]


def test_breaks_are_given_as_a_reason():
    def f(x):
        x = x + 1
        print(end="")
        return x * 2

    (reason, *_) = bench(jit(f), (torch.ones(4),)).timings["aot_eager"].reasons
    assert reason.cause == "breaks" and reason.location.line == f.__code__.co_firstlineno + 2
    assert "Remove the breaks" in reason.fix


def test_deliberate_breaks_are_not_to_be_removed():
    def step(x):
        x.sin().sum().backward()
        return x.grad * 2

    target, x = jit(step), torch.ones(4, requires_grad=True)
    result = bench(target, (x,))
    jitlab.profile(target, (x,), budget_s=0.02)
    assert len(jitlab.report(target).breaks) == 1, "Dynamo must not trace jitlab's instruments."
    assert "all deliberate" in repr(result) and "Remove" not in repr(result)


@pytest.mark.parametrize("cause", ["kernel", "library"])
def test_the_slow_part_of_a_program_is_given_as_a_reason(cause, monkeypatch):
    def f(x):
        h = x @ x
        return h.relu()

    target, x = jitlab.jit(f), torch.ones(4, 4)
    target(x)
    (program,) = find(target).programs()
    owner, name = program.namespace, program.kernels[1].name
    if cause == "library":
        owner, name = vars(program.namespace["extern_kernels"]), "mm"
    real = owner[name]
    monkeypatch.setitem(owner, name, lambda *a, **k: (time.sleep(0.02), real(*a, **k))[1])
    (reason,) = bench(target, (x,)).timings["inductor"].reasons
    line = f.__code__.co_firstlineno + (2 if cause == "kernel" else 1)
    assert (reason.cause, reason.location.line) == (cause, line)


def test_a_call_that_would_recompile_the_next_is_reported():
    state = {"name": "a"}

    def f(x):
        state["name"] += "a"
        return x * len(state["name"])

    target = jit(f)
    timing = bench(target, (torch.ones(2),)).timings["aot_eager"]
    assert "recompile" in causes(timing) and len(jitlab.report(target).graphs) == 1


def test_recompiles_and_the_fallback_after_them_are_never_averaged_in():
    ticks = itertools.count()

    @torch.compiler.disable
    def next_name():
        return str(max(next(ticks) - 400, 0))

    def f(x):
        name = next_name()
        return x * len(name)

    def slow_compiler(graph, inputs):
        time.sleep(0.05)
        return graph

    target = jitlab.jit(f, backend=slow_compiler)
    result = bench(target, (torch.ones(2),), budget_s=0.5, allow_effects=True)
    assert "`ticks` (count) is not put back" in result.caveats[0]
    (timing,) = result.timings.values()
    assert timing.recompiles and {"recompile", "fallback"} <= causes(timing)
    assert len(timing.samples_s) < len(result.baseline.samples_s)


def test_a_target_past_its_limit_is_not_called_as_fast_as_eager():
    target = jit(lambda x, name: x * len(name))
    for length in range(9):
        target(torch.ones(2), "a" * length)
    timing = bench(target, (torch.ones(2), "another name")).timings["aot_eager"]
    assert timing.verdict == "ran-eagerly" and "recompile limit" in timing.reasons[0].text


@pytest.mark.skipif(sys.platform != "linux", reason="counts glibc's page faults")
def test_page_faults_are_measured():
    result = bench(jit(lambda x: x.expand(40_000_000).clone()), (torch.ones(1, dtype=torch.uint8),))
    assert result.baseline.page_faults >= 19 and result.baseline.page_fault_s > 0


def test_page_faults_are_a_reason_only_where_they_explain_the_gap():
    compiled = Timing("inductor", "faster", 1.8e-3)
    faulting = Timing("eager", "baseline", 2.1e-3, page_faults=2000, page_fault_s=1.2e-3)
    assert "about 0.50x" in page_faults(compiled, faulting).text
    noisy = Timing("inductor", "no-difference", 1.8e-3)
    assert page_faults(noisy, Timing("eager", "baseline", 1e-3)) is None
    faulting.median_s = 9e-3
    assert page_faults(compiled, faulting) is None


def test_a_sweep_finds_the_crossover_in_private():
    def flat(graph, inputs):
        return lambda *args: (time.sleep(4e-3), graph(*args))[1]

    target, before = jitlab.jit(slow_in_eager, backend=flat), torch.get_rng_state()
    result = bench(target, lambda n: (torch.randn(n),), sizes=[3000, 1])
    assert [point.size for point in result.sweep] == [1, 3000]
    assert 1 < result.crossovers["flat"] < 3000 and "overtakes eager" in repr(result)
    assert jitlab.report(target).graphs == [] and torch.equal(torch.get_rng_state(), before)


def test_a_sweep_counts_the_compile_that_the_user_paid_for():
    compiles = []

    def slow_at_first(graph, inputs):
        time.sleep(0 if compiles else 1)
        compiles.append(graph)
        return graph

    target = jitlab.jit(slow_in_eager, backend=slow_at_first)
    target(torch.ones(2))
    result = bench(target, lambda n: (torch.ones(n),), sizes=[2, 3000])
    (timing,) = result.timings.values()
    assert timing.compile_s >= jitlab.report(target).graphs[0].compile_s
    saved_s = result.baseline.median_s - timing.median_s
    assert timing.break_even_calls == pytest.approx(timing.compile_s / saved_s, abs=1)


@pytest.mark.parametrize("rounds", [0, 10])
def test_an_interrupt_is_clean_and_keeps_the_rounds_so_far(rounds):
    steps = itertools.count()

    def progress(text, fraction):
        if text == "Timing" and next(steps) == rounds:
            raise KeyboardInterrupt

    target, x = jit(lambda x: x.mul_(2)), torch.ones(2)
    with pytest.raises(KeyboardInterrupt) as caught:
        bench(target, (x,), budget_s=2, progress=progress)
    assert x.tolist() == [1, 1]
    assert [b.interrupted for b in jitlab.report(target).benches] == [True] * bool(rounds)
    assert bool(caught.value.result) == bool(rounds)
    assert jitlab.check(target, (x,)).caveats == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": ["inductr"]}, "Did you mean 'inductor'"),
        ({"backends": ["inductor:fastest"]}, "Unknown mode"),
        ({"backends": []}, "empty"),
        ({"budget_s": 0}, "positive number"),
        ({"sizes": [1, 2]}, "is a function"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        jitlab.bench(torch.relu, (torch.ones(2),), **options)


def test_what_only_the_first_call_builds_is_not_timed():
    tables = {}

    def f(x):
        if "scale" not in tables:
            time.sleep(0.2)
            tables["scale"] = torch.ones(2)
        return x * tables["scale"]

    result = bench(jit(f), (torch.ones(2),))
    assert "A later one is timed" in result.notes[0] and result.baseline.median_s < 0.2
    assert tables == {}


def test_a_call_that_empties_its_input_gets_it_back_each_time():
    queue = {"next": torch.ones(2)}
    result = bench(jit(lambda: queue.pop("next") + 1), ())
    assert result.speedup() > 0 and list(queue) == ["next"]


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler")
def test_a_busy_machine_is_reported():
    target, cores = jit(lambda x: x + 1), os.sched_getaffinity(0)
    target(torch.ones(2))
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            result = bench(target, (torch.ones(2),), budget_s=0.3)
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    assert "machine was busy" in result.caveats[0]
