"""What is kept of a model's weights from call to call: nothing, unless they are frozen."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import jitlab
from jitlab.kernels import backend, folded_weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16))
        self.norm = nn.BatchNorm2d(16).eval()
        self.head = nn.Parameter(torch.randn(16, 40))

    def forward(self, x):
        features = self.norm(self.stem(x)).relu().mean((2, 3))
        return features @ self.head.softmax(0).cumsum(1), self.norm.bias * 2


def compiled(model, freezing):
    return torch.compile(model, backend="jitlab", options={"freezing": freezing})


@pytest.fixture
def x():
    with torch.no_grad():
        yield torch.randn(4, 3, 9, 9)


@pytest.fixture
def programs(monkeypatch):
    seen, load = [], backend.load
    monkeypatch.setattr(backend, "load", lambda code: seen.append(load(code)) or seen[-1])
    return seen


def test_without_freezing_the_next_call_sees_any_change_to_a_weight(x):
    model = Net()
    run = compiled(model, freezing=False)
    for tensor in model.state_dict().values():
        run(x)
        tensor.data.numpy()[...] += 1
        torch.testing.assert_close(run(x), model(x))


def test_what_depends_on_the_weights_alone_runs_once(x, programs):
    model = Net()
    run = compiled(model, freezing=True)
    torch.testing.assert_close(run(x), model(x))
    programs[0].namespace["aten_cumsum_0"] = None  # A second call of it would raise.
    torch.testing.assert_close(run(x + 1), model(x + 1))


def test_a_costly_function_of_the_weights_is_not_fused_into_each_call(x, compilations):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rate = nn.Embedding(17, 3), nn.Parameter(torch.randn(4, 3, 9, 9))

        def forward(self, x):
            places = torch.arange(9)
            return x * self.rate.exp() + self.table(places[:, None] - places + 8).permute(2, 0, 1)

    model = Biased()
    torch.testing.assert_close(compiled(model, freezing=True)(x), model(x))
    program = compilations[0].stages["frozen"]
    (each_call,) = program.steps[program.folded :]
    assert {expr.op for expr in each_call.exprs} == {"load", "mul", "add"}


def test_a_frozen_program_follows_the_changes_that_torch_sees(x):
    model = Net()
    run = compiled(model, freezing=True)
    run(x)
    model.load_state_dict(Net().state_dict())
    torch.testing.assert_close(run(x), model(x))
    model.head.data = torch.randn(16, 40)
    torch.testing.assert_close(run(x), model(x))


def test_a_result_that_depends_on_the_weights_alone_is_the_callers_own(x):
    model = Net()
    run = compiled(model, freezing=True)
    run(x)[1].zero_()
    torch.testing.assert_close(run(x), model(x))


def test_models_that_share_a_graph_have_their_own_weights_which_die_with_them(x, programs):
    models = [Net(), Net()]
    run = compiled(lambda model, x: model(x), freezing=True)
    for model in models * 2:
        torch.testing.assert_close(run(model, x), model(x))
    (program,) = programs
    kept = [weakref.ref(entry.values[0]) for entry in program.namespace["folded"]._entries.values()]
    del model, models[1]
    gc.collect()
    assert [each() is None for each in kept] == [False, True]


def test_training_freezes_nothing():
    model, x = Net().train(), torch.randn(4, 3, 9, 9)
    twin = copy.deepcopy(model)
    run = compiled(model, freezing=True)
    for _ in range(2):
        torch.testing.assert_close(run(x), twin(x))
        for net in model, twin:
            net.head.data += 1


def test_a_buffer_that_the_graph_updates_is_not_frozen(x):
    model = Net().train()
    twin, run = copy.deepcopy(model), compiled(model, freezing=True)
    for _ in range(3):
        torch.testing.assert_close(run(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_new_passes_are_stages_and_check_agrees(x):
    model = jitlab.jit(Net(), backend="jitlab", options={"freezing": True})
    assert jitlab.check(model, (x,)).ok
    stages = jitlab.report(model).graphs[0].stages
    assert "Runs once for these weights" in stages["frozen forward"].code
    assert "from its panels" in stages["tiled forward"].code
    assert "It puts frozen weights into the panels" in stages["packed forward"].code
    assert all(node.location for node in stages["laid out forward"].nodes)


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(64, 64))

    def forward(self, x):
        return x @ self.w.cos()


def step_of_one_element(model, **options):
    """Only one element changes, and it is not among those that are compared at each call."""
    model.w.grad = torch.zeros_like(model.w)
    model.w.grad[0, 5] = 1
    torch.optim.SGD(model.parameters(), lr=1, **options).step()


def test_a_frozen_program_follows_a_fused_optimizer(x):
    model, x = Product(), torch.ones(2, 64)
    run = compiled(model, freezing=True)
    run(x)
    step_of_one_element(model, fused=True)
    torch.testing.assert_close(run(x), model(x))


def test_a_frozen_program_keeps_nothing_of_a_trial(x):
    def shift(by):
        model.w[0, 5] += by
        return run(x)

    model, x = Product(), torch.ones(2, 64)
    run = compiled(model, freezing=True)
    run(x)
    assert jitlab.check(shift, (1.0,)).ok
    torch.testing.assert_close(shift(2.0), model(x))


def test_a_frozen_program_follows_a_dense_write_that_torch_does_not_count(x):
    model = Net()
    run = compiled(model, freezing=True)
    run(x)
    model.head.data.mul_(2)
    torch.testing.assert_close(run(x), model(x))
    torch.batch_norm(model.stem(x), None, None, *[*model.norm.buffers()][:2], True, 0.5, 0, False)
    torch.testing.assert_close(run(x), model(x))


def test_the_first_frozen_call_may_be_a_trials(x):
    folded_weights._listen_for_uncounted_writes.cache_clear()
    model = jitlab.jit(Net(), backend="jitlab", options={"freezing": True})
    assert jitlab.check(model, (x,)).ok


def test_a_weight_that_is_replaced_at_the_same_address_is_seen(x):
    model, memory = Product(), bytearray(torch.randn(64, 64).numpy().tobytes())
    run, x = compiled(model, freezing=True), torch.randn(9, 64)
    for row in range(3):
        model.w.data = torch.frombuffer(memory, dtype=torch.float32).view(64, 64)
        model.w.data[1, 1 + row] += 1
        torch.testing.assert_close(run(x), model(x))


@torch.inference_mode()
def test_one_element_of_a_buffer_that_torch_does_not_count_is_seen():
    model, x = Product(), torch.randn(9, 64)
    del model.w
    model.w = torch.randn(64, 64)
    run = compiled(model, freezing=True)
    for _ in range(3):
        model.w[1, 1] += 1
        torch.testing.assert_close(run(x), model(x))


def test_frozen_weights_can_be_swapped(x):
    model, other, x = Product(), Product(), torch.randn(9, 64)
    run = compiled(model, freezing=True)
    run(x)
    torch.utils.swap_tensors(model.w, other.w)
    torch.testing.assert_close(run(x), model(x))


def test_threads_and_results_do_not_share_the_arena_that_is_kept(x):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Softmax(0)) for _ in range(4)))
    run, inputs = compiled(model, freezing=True), [torch.randn(200 + n, 64) for n in range(40)]
    for each in inputs[:2]:
        run(each)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(run), inputs))
    torch.testing.assert_close(results, [*map(model, inputs)])
