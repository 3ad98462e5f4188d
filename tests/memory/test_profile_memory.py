"""A profile's memory, against the allocator's own count and against sizes worked out by hand."""

import dataclasses
import gc
import re
import weakref

import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.measure.memory import tracer
from jitlab.core.torch_api import allocator

from .models import inputs, random_function

SIDE = 256
BIG = 4 * SIDE * SIDE


def profiled(function, arguments, backend="aot_eager", backward=False):
    target = jitlab.jit(function, backend=backend)
    return target, jitlab.profile(target, arguments, backward=backward, budget_s=0.005)


def square(grad=False):
    return torch.randn(SIDE, SIDE, requires_grad=grad)


def allocators_peak(run, device):
    """The allocator's own running total, in a run with none of jitlab's instruments."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    def totals(events):
        for event in events:
            yield from totals(event.children)
            if hasattr(fields := event.extra_fields, "total_allocated"):
                yield event.start_time_ns, fields.total_allocated, fields.alloc_size

    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    found = sorted(totals(profile.profiler.kineto_results.experimental_event_tree()))
    return max(total for _, total, _ in found) - (found[0][1] - found[0][2])


@pytest.mark.parametrize(
    ("seed", "backend", "device"),
    [
        *((seed, "aot_eager", "cpu") for seed in range(30, 34)),
        (34, "eager", "cpu"),
        (35, "inductor", "cpu"),
        *(pytest.param(seed, "inductor", "cpu", marks=pytest.mark.slow) for seed in range(36, 42)),
        (42, "jitlab", "cpu"),
        *(pytest.param(seed, "jitlab", "cpu", marks=pytest.mark.slow) for seed in range(43, 49)),
        *(pytest.param(seed, "inductor", "cuda", marks=pytest.mark.cuda) for seed in (35, 36)),
    ],
)
def test_the_peak_is_the_allocators_and_all_of_it_is_named(seed, backend, device, tmp_path):
    function, arguments = random_function(seed, tmp_path, length=5), inputs(device)
    target, profile = profiled(function, arguments, backend, backward=True)
    memory = profile.memory
    for run, peak in ((function, memory.eager_peak_nbytes), (target, memory.peak_nbytes)):
        step = lambda: torch.autograd.grad(run(*arguments), arguments, allow_unused=True)  # noqa: B023, E731
        # The profile sees jitlab's kernels one by one. Joined into runs, they may take 16 KB more.
        slack = 1 << 14 if run is target and backend == "jitlab" else 0
        actual = allocators_peak(step, device)
        assert 0.95 * actual - slack <= peak <= 1.05 * actual
    assert sum(held.nbytes for held in memory.at_peak) == memory.peak_nbytes
    for trace in (memory.eager, memory.compiled):
        alive = [sum(h.nbytes for h in trace.alive_at(i)) for i in range(len(trace.points))]
        assert alive == [point.nbytes for point in trace.points]
        large = [held for held in trace.held if held.nbytes > 1024]
        assert {held.location.function for held in large} == {"model"}
        assert_in_the_users_words(large)


def assert_in_the_users_words(listed):
    for held in listed:
        assert not held.label.startswith(("buf", "aten::", "a buffer")), held
        assert held.library_line is None, held
        if local := re.fullmatch(r"in `.+`, in `(.+)`", held.why):
            assert local[1] == held.location.function, held


def attention(x, w, w2):
    probs = (x @ w).softmax(-1)
    mixed = probs @ x
    torch._dynamo.graph_break()
    out = mixed @ w2
    return out.sin().sum()


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", "jitlab", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_names_and_lines_are_the_users_under_every_backend_and_past_a_break(backend):
    arguments = tuple(torch.randn(32, 32, requires_grad=True) for _ in range(3))
    target, profile = profiled(attention, arguments, backend, backward=True)
    large = [held for held in profile.memory.compiled.held if held.nbytes > 1024]
    assert_in_the_users_words(large)
    report = jitlab.report(target)
    lines = {held.label: report.source_line(held.location).split()[0] for held in large}
    expected = {"probs": "probs", "mixed": "mixed", "w.grad": "probs", "w2.grad": "out"}
    assert {label: lines.get(label) for label in expected} == expected


def test_an_optimizers_temporaries_are_named_by_their_operators():
    def step(weight):
        target(weight).sum().backward()
        optimizer.step()

    weight, target = square(grad=True), jitlab.jit(lambda x: x * 2, backend="eager")
    optimizer = torch.optim.AdamW([weight], foreach=False)
    step(weight)
    held = jitlab.profile(step, (weight,), budget_s=0.005).memory.compiled.held
    assert {(h.label, h.why) for h in held if h.nbytes == BIG and "step()" in h.label} == {
        (f"{operator} in optimizer.step()", "working space of `optimizer.step()`")
        for operator in ("sqrt", "div")
    }


def test_bench_finds_the_same_peaks(tmp_path):
    target, profile = profiled(random_function(0, tmp_path), inputs(), backward=True)
    bench = jitlab.bench(target, inputs(), backward=True, budget_s=0.02)
    assert bench.baseline.peak_nbytes == profile.memory.eager_peak_nbytes
    assert bench.timings["aot_eager"].peak_nbytes == profile.memory.peak_nbytes


def chain(x, w):
    hidden = x @ w
    gate = hidden.sigmoid()
    scratch = (gate * 2).cumsum(0)
    del hidden
    return torch.cat([scratch, gate, x])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_what_is_alive_has_its_name_line_and_reason(backend):
    target, profile = profiled(chain, (square(), square(grad=True)), backend)
    report, memory = jitlab.report(target), profile.memory

    def described(trace):
        alive = (held for held in trace.alive_at(trace.peak) if held.nbytes >= BIG)
        return {
            h.label: (h.nbytes, report.source_line(h.location).split()[0], h.kind) for h in alive
        }

    expected = {
        "torch.cat([scratch, gate, x])": (3 * BIG, "return", "result"),
        "gate": (BIG, "gate", "saved"),
        "scratch": (BIG, "scratch", "variable"),
    }
    assert described(memory.eager) == expected
    assert described(memory.compiled) == expected | {"scratch": (BIG, "scratch", "buffer")}
    reasons = {held.label: held.why for held in memory.eager.held if held.nbytes >= BIG}
    assert reasons["gate"] == "saved for `SigmoidBackward0`, the backward of `gate`"
    assert reasons["scratch"] == "in `scratch`, in `chain`"
    assert reasons["gate * 2"] == "in use until `(gate * 2).cumsum(0)`"
    [hidden] = (
        held for held in memory.eager.held if held.label == "hidden" and held.kind == "variable"
    )
    assert hidden.end <= memory.eager.peak


def test_a_training_step_names_its_modules_gradients_and_state(shell):
    shell.jit(
        """
        net = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))
        x = torch.ones(32, 64)
        net(x)
        """
    )
    shell.run(
        """
        history = {}
        def step(x):
            net.zero_grad()
            loss = net(x).square().mean()
            loss.backward()
            history["x"] = x * 2
        profile = jitlab.profile(step, (x,), budget_s=0.005)
        """,
        may_fail=False,
    )
    memory = shell["profile"].memory
    for trace in (memory.eager, memory.compiled):
        left = {(h.label, h.kind) for h in trace.alive_at(len(trace.points) - 1)}
        assert {("net[0].weight.grad", "gradient"), ("history['x']", "variable")} <= left
        assert ("net[1]", 32 * 128 * 4) in {
            (h.module, h.nbytes) for h in trace.held if h.kind == "saved"
        }


def test_it_is_in_the_text_and_in_a_saved_report(tmp_path):
    target, profile = profiled(chain, (square(), square()))
    assert "Memory: compiled peaks at 1.31 MB, eager at 1.31 MB, beyond the 524 kB" in repr(profile)
    assert "returned as `result`" in repr(profile)
    jitlab.report(target).save(tmp_path / "run.json")
    assert jitlab.load(tmp_path / "run.json").profiles[0].memory == profile.memory


def test_recording_prints_nothing_compiles_nothing_and_keeps_no_tensor(capfd):
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return remember(y.cos())

    @torch.compiler.disable
    def remember(tensor):
        references.add(tensor)
        return tensor

    references = weakref.WeakSet()
    target = jitlab.jit(broken, backend="aot_eager")
    target(square())
    graphs = len(jitlab.report(target).graphs)
    capfd.readouterr()
    memory = jitlab.profile(target, (square(),), budget_s=0.005).memory
    gc.collect()
    assert memory.peak_nbytes == memory.eager_peak_nbytes == 2 * BIG
    assert (capfd.readouterr(), len(jitlab.report(target).graphs)) == (("", ""), graphs)
    assert not references


def test_a_long_call_is_thinned_and_keeps_its_peak():
    def loop(x):
        for step in range(200):
            x = target(x) + (torch.ones(1000).sum() if step == 133 else x)
        return x

    target = jitlab.jit(lambda x: x.sin(), backend="eager")
    memory = jitlab.profile(loop, (torch.ones(4),), budget_s=0.005).memory
    assert len(memory.compiled.points) <= 602 and memory.compiled.points[-1].nbytes == 16
    assert (memory.at_peak[0].label, memory.at_peak[0].nbytes) == ("torch.ones(1000)", 4000)


def test_a_call_with_too_much_python_says_so(monkeypatch):
    monkeypatch.setattr(tracer, "_MOST_STEPS", 5)
    _, profile = profiled(chain, (square(), square()), "eager")
    assert profile.memory is None and "too much Python" in repr(profile)


def test_a_gpus_two_records_are_joined_by_order():
    """The GPU's path, on the CPU: the profiler that it uses tells all but the addresses."""
    x, recorded = square(grad=True), []
    for addresses in (True, False):
        with allocator.recording(x.device, addresses) as events:
            allocator.mark(7)
            torch.autograd.grad(x.sin().sum(), x)
        # Each profiler numbers the autograd nodes of its own run.
        recorded.append([e.name if isinstance(e, allocator.Enter) else e for e in events])
    whole, bare = recorded
    history = [
        {"action": action, "addr": change.address}
        for change in whole
        if isinstance(change, allocator.Change)
        for action in (["alloc"] if change.nbytes > 0 else ["free_requested", "free_completed"])
    ]
    assert allocator.with_addresses(bare, history) == whole
    with pytest.raises(allocator.NoAddresses):
        allocator.with_addresses(bare, history[1:])


def test_a_wrapper_that_keeps_a_method_of_its_model_does_not_rename_the_model():
    @dataclasses.dataclass
    class Output:
        value: torch.Tensor

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.ModuleList([nn.Sequential(nn.Linear(256, 256), nn.Tanh())])
            self.shortcut = self.base[0].forward

        def forward(self, x):
            return Output(self.base[0](x)).value

    result = jitlab.profile(
        jitlab.jit(Wrapper(), backend="eager"), (torch.ones(64, 256),), budget_s=0.02
    )
    modules = {held.module for held in result.memory.eager.held}
    assert "Wrapper.base[0][0]" in modules and "<string>" not in repr(result)
