"""Plain Python around compiled code is measured as it runs, and a private compile says so."""

import copy
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

import jitlab
from jitlab.core.targets.target import find

jit = functools.partial(jitlab.jit, backend="aot_eager")
bench = functools.partial(jitlab.bench, budget_s=0.02)
profile = functools.partial(jitlab.profile, budget_s=0.02)
X = torch.ones(4, 2)


def wrong_when_compiled(x):
    return x + int(torch.compiler.is_compiling())


def first_line(result):
    return repr(result).splitlines()[0]


def graphs(target):
    return len(jitlab.report(target).graphs)


def split_of(result):
    (timing,) = result.timings.values()
    return timing.split


def test_a_hook_that_the_compiled_model_skips_fails_its_caller():
    model = jit(nn.Sequential(nn.Linear(2, 2)))
    model(X)
    model[0].register_forward_hook(lambda module, args, output: output * 0.1)
    result = jitlab.check(lambda x: model(x).sum(), (X,))
    assert result.outcome == "mismatch" and "guards passed" in result.culprit.text
    assert (result.backend, result.private, result.call.reached) == ("aot_eager", False, ["model"])
    assert jitlab.report(model).checks == [result] and graphs(model) == 1


@pytest.mark.parametrize("compile_", [jitlab.jit, torch.compile])
def test_of_several_parts_the_one_at_fault_is_named(compile_):
    right, wrong = jit(lambda x: x * 2), compile_(wrong_when_compiled, backend="eager")
    result = jitlab.check(lambda x: wrong(right(x)), (X,))
    assert result.backend == "aot_eager+eager" and result.culprit.stage == "dynamo"
    assert "only `wrong_when_compiled`" in result.culprit.text and graphs(right) == 1


def test_kernels_are_found_and_blamed_through_a_caller(monkeypatch):
    def ours(x):
        return x.sin() * 2

    target, theirs = jitlab.jit(ours), torch.compile(lambda x: (x @ x.T).relu())

    def caller(x):
        return target(theirs(x))

    result = profile(caller, (X,))
    rows = sorted((row.kind, bool(row.locations)) for row in result.kernels)
    assert rows == [("kernel", False), ("kernel", True), ("library", False)]
    assert (
        f"test_as_written.py:{ours.__code__.co_firstlineno + 1}" in repr(result).split("total")[0]
    )

    (program,) = find(target).programs()
    name = program.kernels[0].name
    real = program.namespace[name]
    monkeypatch.setitem(program.namespace, name, lambda *a: (real(*a), a[-1].add_(1)))
    assert jitlab.check(caller, (X,)).culprit.kernel == name


def test_each_way_into_torch_compile_is_seen():
    class Block(nn.Module):
        def forward(self, x):
            return x.cos()

        @torch.compile(backend="eager")
        def method(self, x):
            return x.sin()

    in_place, wrapped = Block(), torch.compile(nn.Linear(2, 2), backend="eager")
    in_place.compile(backend="eager")
    target = jitlab.jit(lambda x: x.tan(), backend="eager")

    def in_a_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(target, x).result()

    for fn in (nn.Sequential(in_place), lambda x: wrapped(x), Block().method, in_a_thread):
        result = jitlab.check(fn, (X,))
        assert (result.outcome, result.backend, result.private) == ("match", "eager", False)


def test_a_private_compile_says_so_and_adds_to_nothing():
    def inner(x):
        return x.cos()

    model, foreign = jit(nn.Linear(2, 2)), torch.compile(inner, backend="aot_eager")

    def caller(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # In a loop, so Dynamo skips this frame.
            x = foreign(model(x))
        return x

    result = bench(caller, (X,), backends=["eager"])
    assert "private compile" in first_line(result) and result.timings["eager"].private
    assert result.timings["eager"].verdict != "ran-eagerly"
    assert jitlab.report(model).targets[0].status == "waiting"
    swept = bench(caller, lambda n: (torch.ones(n, 2),), sizes=[3, 5])
    assert "private" not in first_line(swept) and list(swept.timings) == ["aot_eager"]
    assert graphs(model) == 0 and not _debug_get_cache_entry_list(inner.__code__)
    caller(X)
    assert not jitlab.report(model).graphs[0].symbols


def test_a_callable_that_reaches_nothing_compiled_is_compiled_in_private():
    def f(x):
        return torch.cond(x.sum() > 0, torch.clone, torch.neg, (x,))

    assert bench(f, (X,), backends="eager").call.reached == []
    for result in jitlab.check(torch.clone, (X,)), profile(torch.clone, (X,)):
        assert result.private and "inductor, in a private compile" in first_line(result)


@pytest.mark.parametrize("finish", [lambda loss: loss, torch.Tensor.item])
def test_backward_on_a_step_that_runs_its_own(finish):
    model = jit(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    optimizer, before = torch.optim.Adam(model.parameters()), model[0].weight.clone()

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return finish(loss)

    results = [tool(step, (X,), backward=True) for tool in (jitlab.check, bench, profile)]
    assert all("runs its own backward" in repr(result) for result in results)
    assert results[0].ok and not (results[1].backward or results[2].backward)
    (graph,) = split_of(results[1]).graphs
    assert graph.runs == 1 and graph.forward_s > 0 and graph.backward_s > 0
    assert torch.equal(model[0].weight, before) and not optimizer.state


def test_a_loop_is_split_among_its_graphs():
    def slow_graphs(graph, inputs):
        return lambda *args: (time.sleep(0.002), graph(*args))[1]

    step = jitlab.jit(lambda tokens: tokens[-1:] + 1, backend=slow_graphs)

    def generate(tokens):
        for _ in range(4):
            tokens = step(tokens)

    result = bench(generate, (torch.ones(5),))
    split = split_of(result)
    assert [(g.inputs, g.runs) for g in split.graphs] == [(["tokens [5]"], 1), (["tokens [1]"], 3)]
    assert (split.recompiling, split.warm_up_compiles, split.compiling_s) == ("stopped", 2, 0)
    assert split.total_s == pytest.approx(result.timings["slow_graphs"].median_s)
    assert "Recompiling has stopped" in repr(result) and "breaks" not in repr(result)
    assert profile(generate, (torch.ones(5),)).split.warm_up_compiles == 0


@pytest.mark.parametrize("expected", ["every-step", "at-limit", "next-call", "continues"])
def test_recompiling_that_has_not_stopped(expected):
    step, state = jitlab.jit(lambda x: x + 1, backend="eager", dynamic=False), {"size": 2}

    def loop():
        if expected == "continues":
            return jitlab.jit(lambda x: x + 2, backend="eager")(X)
        for _ in range({"every-step": 3, "at-limit": 9, "next-call": 1}[expected]):
            step(torch.ones(state["size"]))
            state["size"] += 1

    assert split_of(bench(loop)).recompiling == expected


@pytest.mark.slow
def test_prefill_and_decode_stand_apart():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=40, eos_token_id=0)
    model = jitlab.jit(transformers.GPT2LMHeadModel(config).eval(), backend="eager")
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    prefill, *decode = split_of(bench(model.generate, (torch.ones(1, 6).long(),), settings)).graphs
    assert (prefill.inputs[0], prefill.runs) == ("input_ids [1, 6]", 1)
    assert {g.inputs[0] for g in decode} == {"input_ids [1, 1]"} and sum(
        g.runs for g in decode
    ) == 4


def test_against_another_callable():
    reference, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    model = jit(copy.deepcopy(reference))
    same = jitlab.check(model, (x,), against=reference)
    assert "matches `reference`: 1 output, 1 gradient." in first_line(same)
    other = jitlab.check(model, (x,), against=torch.neg)
    assert other.outcome == "mismatch" and other.culprit is None and "no compiler" in repr(other)
    assert "differs from `neg`" in jitlab.report(model).findings[0].message

    wrong = jit(wrong_when_compiled)
    assert jitlab.check(wrong, (x,), against=torch.clone).culprit.stage == "dynamo"
    assert jitlab.check(jit(lambda x: x + 0), (x,), against=wrong).outcome == "inconclusive"

    rival = jitlab.jit(reference, backend="eager")
    result = bench(model, (x,), backward=True, against=rival)
    assert result.baseline.name == "reference" and "`reference`" in first_line(result)
    assert graphs(rival) == 1 and jitlab.report(rival).benches == [result]
