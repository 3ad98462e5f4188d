"""check, bench and profile leave everything as they found it."""

import collections
import copy
import dataclasses
import functools
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jitlab
from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.trials.state.arguments import Arguments
from tests.measure.snapshots import snapshot_of

TOOLS = {
    "check": jitlab.check,
    "bench": functools.partial(jitlab.bench, budget_s=0.02),
    "profile": functools.partial(jitlab.profile, budget_s=0.02),
}
every_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
jit = functools.partial(jitlab.jit, backend="aot_eager")
calls_so_far = 0


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@every_tool
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_training_step_does_not_train(tool, steps_before):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    x = torch.randn(8, 4)
    for _ in range(steps_before):
        step(x)

    def everything():
        gradients = [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()]
        moments = [s["momentum_buffer"].tolist() for s in optimizer.state.values()]
        weights = {name: value.tolist() for name, value in model.state_dict().items()}
        return weights, gradients, moments, list(losses), generators()

    before = everything()
    result = tool(jit(step), (x,))
    assert everything() == before
    assert getattr(result, "ok", True), result


@every_tool
def test_python_state_is_put_back(tool):
    @dataclasses.dataclass(slots=True)
    class Tally:
        total: torch.Tensor

    class Layer(nn.Module):
        uses = []

        def forward(self, x):
            self.last = x
            self.uses.append(1)
            return x + 1

    tally, layer, recent, turns = Tally(torch.zeros(2)), Layer(), collections.deque([0]), 0
    total = tally.total

    def f(x, seen):
        global calls_so_far
        nonlocal turns
        calls_so_far += 1
        turns += 1
        seen["x"] = x
        recent.append(1)
        tally.total = tally.total + x
        return layer(x)

    seen = {}
    tool(jit(f), (torch.ones(2), seen))
    assert (calls_so_far, turns, seen, list(recent), Layer.uses) == (0, 0, {}, [0], [])
    assert tally.total is total and not hasattr(layer, "last")


def test_every_kind_of_generator_and_array_is_put_back():
    own = [torch.Generator(), random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    array = np.zeros(3)

    def draw():
        array[0] += 1
        shared = torch.rand(1).item(), random.random(), np.random.rand()
        return array[0], shared, torch.rand(1, generator=own[0]), [g.random() for g in own[1:]]

    state = snapshot_of([("draw", draw)])
    first = draw()
    state.restore()
    assert draw() == first


@every_tool
def test_a_backward_that_the_user_has_yet_to_run_still_works(tool):
    w = torch.ones(3, requires_grad=True)
    hidden = w * 3
    pending = (hidden * hidden * w).sum()

    def f(h):
        h.mul_(2).sum().backward()
        with torch.no_grad():
            w.add_(1)

    tool(jit(f), (hidden,))
    assert w.grad is None
    pending.backward()
    assert w.grad.tolist() == [27.0] * 3


def test_layout_hooks_and_history_are_put_back():
    x, out, w = torch.arange(6.0).view(2, 3).clone(), torch.zeros(3), torch.ones(3).requires_grad_()
    state = snapshot_of([("x", x), ("out", out), ("w", w)])
    x.t_().unsqueeze_(0)
    out += w
    w.register_hook(lambda gradient: gradient * 5)
    w.data = w.data.double()
    state.restore()
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert out.tolist() == [0, 0, 0] and out.grad_fn is None and not out.requires_grad
    w.sum().backward()
    assert w.grad.tolist() == [1, 1, 1] and w.dtype == torch.float32


def test_unusual_tensors_are_put_back():
    with torch.inference_mode():
        frozen = torch.ones(2)
    sparse, wide, nan = torch.eye(2).to_sparse(), torch.ones(1).expand(9), torch.tensor(torch.nan)
    state = snapshot_of(
        [("all", [frozen, sparse, wide, nan, torch.empty(0), torch.ones(1).to("meta")])]
    )
    assert state.changes() == []
    with torch.inference_mode():
        frozen.zero_()
    sparse.mul_(2)
    wide[0] = 7
    state.restore()
    assert (frozen.sum(), sparse.sum(), wide.sum()) == (2, 2, 9)


windows = st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(0, 3))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(windows, windows, st.sampled_from(["plain", "leaf", "computed"]))
def test_stand_ins_keep_strides_and_overlaps(first, second, history):
    whole = torch.arange(16.0).requires_grad_(history != "plain")
    whole = whole * 1 if history == "computed" else whole
    views = [whole.as_strided((size,), (step,), start) for start, size, step in (first, second)]
    (left, nested), _ = Arguments(max, (views[0], {"right": [views[1]]}), None).fresh()
    for given_, used in zip(views, (left, nested["right"][0]), strict=True):
        assert used is not given_
        assert (used.data_ptr(), used.stride()) == (given_.data_ptr(), given_.stride())
        assert used.requires_grad == given_.requires_grad
    assert left._base is nested["right"][0]._base


@every_tool
def test_a_call_that_raises_changes_nothing(tool):
    def f(x):
        x.add_(torch.rand(1))
        raise KeyError("no such batch")

    x, before = torch.zeros(2), generators()
    with pytest.raises(JitlabError, match=r"eager mode.*test_state.py.*KeyError: 'no such batch'"):
        tool(jit(f), (x,))
    assert x.tolist() == [0, 0] and generators() == before


@every_tool
def test_arguments_that_cannot_be_copied_are_refused(tool):
    batches = (torch.ones(2) for _ in range(2))
    with pytest.raises(UsageError, match=r"`source` \(generator\) cannot be copied"):
        tool(lambda source: next(source), (batches,))
    assert len(list(batches)) == 2
    with pytest.raises(UsageError, match=r"`kit\['lock'\]` \(lock\) cannot be copied"):
        tool(lambda kit: 0, ({"lock": threading.Lock()},))
    with pytest.raises(UsageError, match="lazy parameter"):
        tool(nn.LazyLinear(2), (torch.ones(2),))
    with pytest.raises(UsageError, match=r"write `\(x,\)`"):
        tool(torch.relu, torch.ones(2))
    with pytest.raises(UsageError, match="not a Tensor"):
        tool(torch.ones(2), ())


@every_tool
def test_nothing_to_differentiate(tool):
    with pytest.raises(UsageError, match="nothing to differentiate: no output requires grad"):
        tool(jit(lambda x: x + 1), (torch.ones(2),), backward=True)
    with torch.no_grad(), pytest.raises(UsageError, match="gradients are off"):
        tool(nn.Linear(2, 2), (torch.ones(2),), backward=True)


@every_tool
def test_nothing_is_kept_alive_or_left_compiled(tool):
    model, x = jit(nn.Linear(2, 2)), torch.ones(2)
    pristine = copy.deepcopy(model.state_dict())
    result = tool(model, (x,), backward=True)
    torch.testing.assert_close(model.state_dict(), pristine)
    assert model.weight.grad is None
    references = weakref.ref(model), weakref.ref(x)
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None, None] and result.target


def test_a_private_compile_leaves_the_targets_history_of_sizes():
    target = jit(lambda x: x.sin())
    target(torch.ones(4, 5))
    TOOLS["bench"](target, (torch.ones(7, 5),), backends=["eager"])
    target(torch.ones(4, 9))
    assert [len(graph.symbols) for graph in jitlab.report(target).graphs] == [0, 1]


def test_things_are_named_as_the_user_writes_them():
    state = snapshot_of([("net", nn.Sequential(nn.BatchNorm1d(1)))])
    assert "net[0].weight" in dict(state.tensors) and "net[0].running_mean" in state.buffers
