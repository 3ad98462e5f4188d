"""What a GPU does differently, as far as the CPU can be made to do the same."""

import _thread
import functools
import queue
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import cudagraph_trees
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

import jitlab
from jitlab.core.measure.correctness import compare_runs
from jitlab.core.measure.correctness.float64_reference import Float64Reference
from jitlab.core.measure.correctness.rounding_samples import SAMPLES, Rerounding
from jitlab.core.trials.clock import Clock, device_among
from jitlab.core.trials.trial import silence


def test_attention_with_no_float64_form_is_not_blamed_for_rounding(monkeypatch):
    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def plain(q, k, v, scale=32**-0.5):
        return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)

    def as_under_cuda(self, op, *rest, usual=Float64Reference._run):
        return None if "attention" in op.__name__ else usual(self, op, *rest)

    monkeypatch.setattr(Float64Reference, "_run", as_under_cuda)
    args = [torch.randn(2, 4, 64, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    right = jitlab.jit(plain, backend="eager")
    wrong = jitlab.jit(lambda *args: plain(*args, scale=0.2), backend="eager")
    monkeypatch.setattr(compare_runs, "has_float64_attention", lambda device: False)
    assert jitlab.check(right, args, against=fused).outcome == "match"
    assert jitlab.check(wrong, args, against=fused).outcome == "mismatch"


class Pool:
    """torch's manager of CUDA graphs, but for the replay: that writes over the last result."""

    def __init__(self, monkeypatch):
        self.manager = object.__new__(cudagraph_trees.CUDAGraphTreeManager)
        self.is_held, self.replays, self.result = False, 0, torch.zeros(8)
        vars(self.manager).update(
            graph=object(),
            id_to_mode={0: cudagraph_trees.CompilationMode.FORWARD},
            id_to_compile_id={0: None},
            running_forwards_with_pending_backwards=False,
            _current_node=SimpleNamespace(all_outputs_are_dead=lambda: not self.is_held),
        )
        monkeypatch.setattr(cudagraph_trees.CUDAGraphTreeManager, "_run", self._replay)
        container = SimpleNamespace(tree_manager=self.manager)
        monkeypatch.setitem(cudagraph_trees.local.tree_manager_containers, 0, container)

    def _replay(self, inputs, function_id):
        self.replays += 1
        return [self.result.copy_(inputs[0].sin())]

    def backend(self, graph, inputs):
        def inner(*args, **kwargs):
            compiled = compile_fx_inner(*args, **kwargs)
            self.manager.ids_to_funcs = {0: SimpleNamespace(model=compiled)}
            return replay

        replay = functools.partial(self.manager.run, function_id=0)
        replay._boxed_call = True
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner)


@pytest.fixture
def pool(monkeypatch):
    return Pool(monkeypatch)


def test_measuring_leaves_the_results_of_cuda_graphs_that_are_held(pool):
    target = jitlab.jit(lambda x: x.sin(), backend=pool.backend)
    held = target(torch.ones(8))
    pool.is_held, pool.manager.running_forwards_with_pending_backwards = True, False
    assert jitlab.check(target, (torch.zeros(8),)).ok
    timed = jitlab.bench(target, (torch.zeros(8),), budget_s=0.05)
    assert "CUDA graphs were not replayed" in timed.caveats[0]
    assert (pool.replays, held.tolist()) == (1, torch.ones(8).sin().tolist())
    assert not pool.manager.running_forwards_with_pending_backwards


def test_cuda_graphs_are_timed_as_replayed_and_profiled_by_kernel(pool):
    target = jitlab.jit(lambda x: x.sin(), backend=pool.backend)
    timed = jitlab.bench(target, (torch.zeros(8),), budget_s=0.05)
    assert pool.replays > 5
    assert not any("CUDA graphs" in caveat for caveat in timed.caveats)
    profile = jitlab.profile(target, (torch.zeros(8),), budget_s=0.05)
    assert [row.name for row in profile.rows if row.kind == "kernel"] == ["cpp_fused_sin_0"]
    assert any("launched one by one" in note for note in profile.notes)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_accelerators_are_waited_for(kind, monkeypatch):
    device, events = torch.device(kind, 0), []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    Clock(device_among([torch.device("cpu"), device])).time(lambda: events.append("work"))
    at = events.index("work")
    assert events[at - 1] == events[at + 1] == device
    with pytest.raises(jitlab.JitlabError, match="cannot measure on `xla:0`"):
        device_among([torch.device("xla", 0)])


def test_a_call_that_makes_its_own_tensors_is_timed_on_their_device(monkeypatch):
    """The clock is told that `meta` is an accelerator."""
    rows = jitlab.jit(lambda n: len(torch.ones(n, n, device="meta").sin()), backend="eager")
    rows(8)
    waits = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    monkeypatch.setattr(
        "jitlab.core.trials.trial.device_among",
        lambda found: torch.device("xpu" if any(each.type == "meta" for each in found) else "cpu"),
    )
    assert jitlab.bench(rows, (8,), budget_s=0.05).device == "xpu" and waits


def test_a_hook_is_silenced_on_autograds_own_thread(capsys):
    def backward():
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: print("in a hook"))
        x.sum().backward()
        print("outside backward")
        done.put(None)

    done = queue.Queue()
    with silence():
        _thread.start_new_thread(backward, ())
        done.get(timeout=60)
    assert capsys.readouterr().out == "outside backward\n"


def test_a_check_replays_the_forward_graph_and_not_the_backward(monkeypatch):
    manager, modes = Pool(monkeypatch).manager, []
    manager.id_to_mode[1] = cudagraph_trees.CompilationMode.BACKWARD
    manager.id_to_compile_id[1] = None
    manager.ids_to_funcs = {1: SimpleNamespace(model=lambda inputs: modes.append("bypassed"))}

    class Graph(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return manager.run([x], 0)[0].clone()

        @staticmethod
        def backward(ctx, gradient):
            manager.run([gradient], 1)
            return gradient * ctx.saved_tensors[0].cos()

    target = jitlab.jit(lambda x: x.sin(), backend=lambda *_: lambda x: [Graph.apply(x)])
    target(x := torch.ones(8, requires_grad=True))
    assert jitlab.check(target, (x,)).ok
    assert set(modes) == {"bypassed"} and not manager.running_forwards_with_pending_backwards


def cut_to_tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize(
    ("precision", "factor", "outcome"),
    [("ieee", 1, "mismatch"), ("tf32", 1, "match"), ("tf32", 1.05, "mismatch")],
)
def test_tf32_is_rounding_only_where_it_is_allowed(precision, factor, outcome, request):
    def product(a, b):
        if torch.compiler.is_compiling():
            return cut_to_tf32(a) @ cut_to_tf32(b) * factor
        return a @ b

    switch = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, switch, "fp32_precision", switch.fp32_precision)
    )
    switch.fp32_precision = precision
    args = torch.rand(32, 256), torch.rand(256, 16)
    result = jitlab.check(jitlab.jit(product, backend="eager"), args)
    assert result.outcome == outcome and result.ok == any("TF32" in each for each in result.notes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_sample_gives_an_operator_a_probability_above_one(dtype):
    """On the CPU the operator raises, where on CUDA it would end the process's context."""
    logits = torch.randn(64, 50).to(dtype) * 8
    for mode in (Float64Reference(), *map(Rerounding, SAMPLES)):
        with mode:
            nearly_one = logits.softmax(-1).sum(-1)
            F.binary_cross_entropy(logits.sigmoid(), torch.ones_like(logits))
            assert F.binary_cross_entropy(nearly_one, torch.ones_like(nearly_one)) < 0.1
