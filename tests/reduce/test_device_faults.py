"""Faults that would end a CUDA context, on the CPU. None of this has run on a GPU."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jitlab
from jitlab.core.replay import processes
from jitlab.core.replay.worker import Worker
from jitlab.core.torch_api.device_asserts import AssertsOnHost, WouldAssert
from jitlab.experiments.reduce import setup
from jitlab.experiments.reduce.carry import Carrier
from jitlab.kernels.workbench import edit_kernel, kernel_source, try_edit

TABLE = torch.arange(20.0).view(5, 4)


def one(number):
    return torch.tensor([number])


LOOKUPS = {
    "embedding": lambda n: F.embedding(one(n), TABLE),
    "embedding_bag": lambda n: F.embedding_bag(one(n)[None], TABLE),
    "index": lambda n: TABLE[:, one(n)],
    "index after a mask": lambda n: TABLE[torch.arange(5) == 1, one(n)],
    "index_put": lambda n: TABLE.clone().index_put_((one(n),), torch.zeros(4)),
    "index_select": lambda n: TABLE.index_select(-1, one(n)),
    "index_add": lambda n: TABLE.index_add(0, one(n), torch.ones(1, 4)),
    "index_fill": lambda n: TABLE.index_fill(0, one(n), 0),
    "gather": lambda n: TABLE.gather(1, one(n)[None]),
    "scatter": lambda n: TABLE.scatter(0, one(n)[None], 1.0),
    "take": lambda n: TABLE.take(one(4 * n)),
    "cross_entropy": lambda n: F.cross_entropy(TABLE[:2], torch.tensor([n, -100])),
    "binary_cross_entropy": lambda n: F.binary_cross_entropy(one(n / 4), one(1.0)),
    "bernoulli": lambda n: torch.bernoulli(one(n / 4)) + TABLE.clone().bernoulli_(),
    "multinomial": lambda n: torch.multinomial(one(float(n)), 1),
    "assert": lambda n: torch._assert_async(one(n) > 0),
    "repeat_interleave": lambda n: one(1).repeat_interleave(one(n), output_size=2),
    "masked_scatter": lambda n: TABLE[0].masked_scatter(torch.arange(4) < n, torch.ones(2)),
}


def raised_by(call):
    try:
        call()
    except (RuntimeError, IndexError) as error:
        return error
    return None


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_host_refuses_just_what_the_cpu_kernel_refuses(name):
    calls = [functools.partial(LOOKUPS[name], n) for n in range(-7, 8)]
    refused = [raised_by(call) is not None for call in calls]
    with AssertsOnHost():
        assert [isinstance(raised_by(call), WouldAssert) for call in calls] == refused
    assert len(set(refused)) == 2


def test_other_sizes_of_an_export_make_no_lookup_out_of_range():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(16, 2)

        def forward(self, x):
            return x + self.table(torch.arange(x.shape[0]))

    model, x = Positions().eval(), torch.ones(8, 2)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    (largest,) = (s for s in jitlab.check(program, (x,), against=model).sizes if s.text)
    assert largest.outcome == "source-raises"
    assert "`embedding` would get an index that is not in [0, 15]" in largest.text


def lose_the_device():
    """From now on reading a value raises, as it does after a CUDA kernel's fault."""

    def read(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    torch.Tensor.item = torch.equal = read


def faults_late(graph, inputs):
    def launch(*args):
        results = graph(*args)
        lose_the_device()
        return results

    return launch


def test_a_late_fault_is_found_by_a_script_and_spares_this_process(monkeypatch):
    def stop_at_the_first_script(text, _):
        if text.startswith("Shrinking operations"):
            raise KeyboardInterrupt

    monkeypatch.setattr(processes, "can_copy", lambda: False)
    compiled = torch.compile(lambda x: x.sin() + 1, backend=faults_late)
    with pytest.raises(KeyboardInterrupt) as stop:
        jitlab.reduce(compiled, (torch.ones(4),), progress=stop_at_the_first_script)
    reduction = stop.value.result
    assert reduction.kind == "exception" and "illegal memory access" in reduction.script_failure
    assert torch.ones(()).item() == 1


@pytest.mark.slow
def test_a_late_fault_that_no_script_has_still_gives_a_result(monkeypatch):
    monkeypatch.setattr(processes, "can_copy", lambda: False)
    names = {"faults_late": faults_late}
    compiled = torch.compile(torch.sin, backend=eval("lambda *args: faults_late(*args)", names))
    with mock.patch.object(torch.Tensor, "item", torch.Tensor.item):
        monkeypatch.setattr(torch, "equal", torch.equal)
        reduction = jitlab.reduce(compiled, (torch.ones(4),))
    assert reduction.kind == "exception" and "Restart Python" in repr(reduction)


@pytest.mark.slow
def test_the_workbench_starts_again_after_made_up_indices_have_lost_the_device(monkeypatch):
    def as_on_a_gpu(job, parent):
        usual = try_edit._EditTrial._run

        def run(*args):
            try:
                return usual(*args)
            except RuntimeError:
                lose_the_device()
                raise

        try_edit._EditTrial._run = run
        return job(parent)

    def run(worker, job, *rest):
        starts.append(job)
        return usual_run(worker, functools.partial(as_on_a_gpu, job), *rest)

    starts, usual_run = [], Worker.run
    monkeypatch.setattr(Worker, "run", run)
    f = jitlab.jit(lambda table, ids: table[ids] * 3)
    f(torch.randn(50, 16), torch.randint(50, (8,)))
    assert edit_kernel(f, *kernel_source(f)).outcome == "accepted" and len(starts) == 2


def test_tf32_is_carried_however_it_was_switched_on():
    def codes_after(switch):
        def job(_):
            exec(switch)
            return [each.code for each in setup.of_process(Carrier(), {})]

        return [code for code in processes.run_in_copy(job, 60) if "precision" in code]

    old = "torch.set_float32_matmul_precision('high')"
    new = "torch.backends.cuda.matmul.fp32_precision = 'tf32'"
    assert [codes_after(each) for each in ("", old, new)] == [[], [old], [new]]
