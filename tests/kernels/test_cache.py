"""The cache of programs: what a second start is served, and what it must never be served."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jitlab
from jitlab.core.capture import backend_api
from jitlab.kernels import compiler
from jitlab.kernels.cache import fingerprint
from jitlab.kernels.emit.c import build, emit
from jitlab.kernels.rules import RULES

from .oracle import Oracle
from .support import random_program


@pytest.fixture(autouse=True)
def fresh(tmp_path, tmp_path_factory, monkeypatch):
    """The folder's own fixture patches the generator, so it turns the cache off."""
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernel-cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


@pytest.fixture
def unrecorded(monkeypatch):
    """An earlier test may have turned recording on, which puts a first call's sizes in the key."""
    monkeypatch.setattr(backend_api, "listener", SimpleNamespace(current=lambda: None))


def start(function, **options):
    """`function` as a new process would compile it, with nothing but the disk."""
    torch.compiler.reset()
    counters.clear()
    return torch.compile(function, backend="jitlab", fullgraph=True, **options)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def is_served(function, *inputs, **options):
    assert_close(start(function, **options)(*inputs), function(*inputs))
    return bool(hits())


def double(x):
    return x * 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return (x * self.weight.cumsum(0)).sin() + torch.tensor([1.0, 2.0]).repeat(4)


def gradient(run, model, x, **options):
    return torch.autograd.grad(run(x).sum(), model.weight, **options)


SCRIPT = """
import os, torch
from torch._dynamo.utils import counters
total = torch.compile(lambda x: x * 2, backend="jitlab")(torch.ones(9)).sum().item()
print(total, counters["aot_autograd"]["autograd_cache_hit"], flush=True)
os._exit(0)
"""


def test_another_process_is_served():
    """This fails if a global of the generator differs from one process to the next."""
    printed = [subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) for _ in range(2)]
    assert printed == ["18.0 0\n", "18.0 1\n"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_is_served_and_may_then_retain_its_graph(dynamic, unrecorded):
    for served in False, True:
        model, x = Net(), torch.randn(5 + 2 * (served and dynamic), 8)
        run = start(model, dynamic=dynamic)
        assert_close(gradient(run, model, x, retain_graph=served), gradient(model, model, x))
        assert hits() == served


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_is_right_when_it_is_served(seed):
    function, inputs, _ = random_program(seed)
    for served in False, True:
        Oracle(function, inputs).check(start(function, dynamic=bool(seed % 2)))
        assert bool(hits()) == served


def test_a_frozen_program_is_served_without_the_weights_of_the_first_start():
    with torch.no_grad():
        for served in False, True:
            assert is_served(Net(), torch.randn(5, 8), options={"freezing": True}) == served


def test_a_hit_keeps_the_guards_that_autograd_added(unrecorded):
    def f(x):
        return x[:8].sum(0)  # Only the tracing of the slice asks whether there are 8 rows.

    assert not is_served(f, torch.randn(12), dynamic=True)
    run, long, short = start(f, dynamic=True), torch.randn(20), torch.randn(20)[:3].clone()
    assert_close(run(long), f(long))
    assert hits()
    assert_close(run(short), f(short))


def test_a_float_that_varies_is_never_taken_from_the_first_start():
    def f(x, scale, slope):
        return F.leaky_relu(x * scale, slope)

    for numbers in (0.5, 0.1), (0.25, 0.3):
        run = start(f, dynamic=True)
        for each in numbers, (3.0, numbers[1]):
            assert_close(run(-torch.ones(9), *each), f(-torch.ones(9), *each))


def test_the_inspector_has_the_same_stages_and_kernels_on_a_hit():
    def recorded():
        torch.compiler.reset()
        model = jitlab.jit(Net(), backend="jitlab")
        model(torch.randn(5, 8)).sum().backward()
        assert not jitlab.report(model).gaps
        return model, jitlab.report(model).graphs[0]

    def lines(graph):
        stages = graph.stages.items()
        return {name: [(node.name, node.location) for node in s.nodes] for name, s in stages}

    (_, first), (model, second) = recorded(), recorded()
    assert (first.cached, second.cached) == (False, True)
    assert "fused backward" in lines(second) and lines(second) == lines(first)
    assert second.programs == first.programs
    for kernel in first.kernels:
        kernel.graph = second.id
    assert second.kernels == first.kernels
    assert jitlab.check(model, (torch.randn(5, 8),)).ok


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def test_whatever_changes_the_code_is_a_miss():
    changes = {
        "threads": threads(torch.get_num_threads() + 1),
        "compiler": mock.patch.dict(os.environ, CC="cc -O1"),
        "processor": mock.patch("torch.backends.cpu.get_cpu_capability", lambda: "DEFAULT"),
        "torch": mock.patch("jitlab.core.torch_api.autograd_cache.torch_key", lambda: b"other"),
        "a setting": torch._functorch.config.patch(activation_memory_budget=0.5),
        "a tag": torch.compiler.config.patch(cache_key_tag="other"),
        "attention": sdpa_kernel(SDPBackend.MATH),
        "a constant": mock.patch.object(emit, "_WORK_PER_THREAD", 7),
        "the passes": mock.patch.object(compiler, "PASSES", compiler.PASSES[:-1]),
        "a rule": mock.patch.dict(RULES, sin=RULES["cos"]),
        "reloaded code": mock.patch.object(build.cache.note_use, "__defaults__", (None,)),
    }
    x = torch.randn(9)
    assert not is_served(double, x)
    for name, change in changes.items():
        with change:
            assert not is_served(double, x), name
    assert not is_served(double, x, options={"freezing": True})
    assert not is_served(double, torch.randn(18)[::2])
    assert not is_served(lambda x: x * 2.0, x)
    assert is_served(double, x)


def test_an_edited_header_is_a_miss(monkeypatch):
    before, read = fingerprint.of_files.__wrapped__(), build.Path.read_bytes
    monkeypatch.setattr(build.Path, "read_bytes", lambda p: read(p) + b" " * (p.suffix == ".h"))
    assert fingerprint.of_files.__wrapped__() != before


def test_a_generator_that_runs_other_code_is_not_cached(monkeypatch):
    seen = []
    monkeypatch.setattr(compiler, "PASSES", [*compiler.PASSES, ("", lambda p: seen.append(1) or p)])
    for _ in range(2):
        assert not is_served(double, torch.randn(9))
    assert len(seen) == 2


def test_a_custom_operators_new_rules_are_used_even_inside_a_checkpoint():
    @torch.library.custom_op("jitlab_cache_test::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    for factor in 2.0, 3.0:
        same.register_autograd(lambda _, grad, factor=factor: grad * factor)
        x = torch.ones(9, requires_grad=True)
        start(lambda x: checkpoint(lambda y: same(y), x, use_reentrant=False))(x).sum().backward()
        assert x.grad.unique().tolist() == [factor]


def test_a_constant_tensor_is_never_taken_from_the_first_start():
    for value in 2.0, 3.0:
        table = torch.compiler.assume_constant_result(lambda v=value: torch.full((9,), v))
        is_served(lambda x, table=table: x + table(), torch.randn(9))


def test_inputs_that_share_memory_are_not_served_a_program_for_those_that_do_not():
    def f(a, b):
        a.add_(1)
        return b * 2

    start(f)(torch.zeros(9), torch.zeros(9))
    whole = torch.zeros(9)
    assert start(f)(whole[:], whole[:]).unique().tolist() == [2]


@pytest.mark.parametrize("place", [0.9, None])
def test_a_damaged_entry_is_replaced(tmp_path, place):
    x = torch.randn(9)
    is_served(double, x)
    (entry,) = tmp_path.glob("aotautograd/*/*")
    content = bytearray(entry.read_bytes())
    if place:
        content[int(place * len(content))] ^= 1
    entry.write_bytes(content if place else content[:-9])
    assert not is_served(double, x)
    assert is_served(double, x)
    assert len(list(entry.parent.iterdir())) == 1


def test_a_hit_builds_its_kernels_again_if_they_are_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(tmp_path))
    is_served(double, torch.randn(9))
    (library,) = tmp_path.glob("kernels/*.so")
    library.unlink()
    assert is_served(double, torch.randn(9))


def test_torchs_switch_turns_it_off_and_inductor_keeps_its_own_key():
    from torch._functorch._aot_autograd import autograd_cache

    before = autograd_cache.autograd_cache_key, torch._functorch.config.get_config_copy()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert not is_served(double, torch.randn(9)) and not is_served(double, torch.randn(9))
    gradient(start(model := Net()), model, torch.randn(5, 8))
    assert before == (autograd_cache.autograd_cache_key, torch._functorch.config.get_config_copy())
