"""Code that a trainer or the user's own `torch.compile` has compiled, and not jitlab."""

import gc
import weakref

import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.capture.listener import listener
from jitlab.kernels import workbench

TRAINER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
    def forward(self, x):
        return self.norm(self.fc(x)).cos()

graphs, steps = [], []
def counting(graph, inputs):
    graphs.append(None)
    return graph.forward

def wrong_in_training(graph, inputs):
    error = 1.0 if torch.is_grad_enabled() else 0.0
    return lambda *args: [each + error for each in graph(*args)]

class Trainer:
    def __init__(self, backend):
        self.model = Net()
        self.wrapped = torch.compile(self.model, backend=backend)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
    def train(self, sizes=(3, 3, 5, 6)):
        self.model.train()
        for size in sizes:
            steps.append(size)
            self.wrapped(torch.randn(size, 4)).sum().backward()
            self.optimizer.step()
        self.model.eval()
        with torch.no_grad():
            self.wrapped(torch.randn(2, 4))
"""


@pytest.fixture(autouse=True)
def nothing_cached():
    torch.compiler.reset()


@pytest.fixture
def shell(shell):
    yield shell
    torch.compiler.reset()  # torch deletes a graph's globals, which must still be there.
    gc.collect()


def messages(report, code):
    return [finding.message for finding in report.findings if finding.code == code]


def test_a_cell_reports_what_its_trainer_compiles_and_follows_it_later(shell):
    shell.run(f"{TRAINER}\ntrainer = Trainer(counting)", may_fail=False)
    ran = shell.run("%%jit\ntrainer.train()", may_fail=False)
    report = jitlab.report()
    assert (ran.stderr, report.title, report.gaps) == ("", "Net", [])
    assert (len(report.graphs), len(report.recompiles)) == (len(shell["graphs"]), 2) == (3, 2)
    assert "`x.shape[0]` changed from 3 to 5" in ran.shown

    shell.run("trainer.train([1 + 1]); trainer.wrapped(torch.ones(1, 4))", may_fail=False)
    for subject in None, shell["trainer"].wrapped, shell["trainer"].model:
        assert len(jitlab.report(subject).graphs) == len(shell["graphs"]) > 3
    again = shell.run("%%jit --dynamic\ntrainer.train()", may_fail=False)
    assert "`Net` comes from `torch.compile`, and has the options of that call" in again.stderr


def test_check_and_bench_leave_the_training_as_it_would_have_been(shell):
    shell.run(TRAINER, may_fail=False)
    states = []
    for header in "", "%%jit --check --bench\n":
        torch.compiler.reset()
        shell.run("torch.manual_seed(0); steps.clear(); trainer = Trainer('aot_eager')")
        shell.run(f"{header}trainer.train()", may_fail=False)
        model = shell["trainer"].model
        states.append((model.state_dict(), model.fc.weight.grad, torch.get_rng_state()))
        assert (shell["steps"], model.training) == ([3, 3, 5, 6], False)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    report = jitlab.report()
    assert [(check.outcome, check.calls) for check in report.checks] == [("match", 5)]
    assert any(each.aspect == "gradient" for each in report.checks[0].comparisons)
    assert [(bench.backward, *bench.timings) for bench in report.benches] == [
        (True, "aot_eager"),
        (False, "aot_eager"),
    ]
    assert len(report.graphs) == 3


def test_check_finds_a_fault_in_a_mode_that_the_model_has_since_left(shell):
    shell.run(f"{TRAINER}\ntrainer = Trainer(wrong_in_training); trainer.train()", may_fail=False)
    shell.run("%%jit --check\ntrainer.train()", may_fail=False)
    (message,) = messages(jitlab.report(), "mismatch")
    assert message.startswith("`Net` differs from eager")


def test_a_model_of_the_same_cell_is_left_to_its_trainer_under_mixed_precision(shell):
    shell.run(
        f"""{TRAINER}
def prepare(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return torch.compile(model, backend=counting)"""
    )
    report = shell.jit("net = Net()\nprepare(net)(torch.randn(3, 4))", "--check")
    assert (report.targets, [each.name for each in report.left_alone]) == ([], ["net"])
    assert [graph.backend for graph in report.graphs] == ["counting"]
    assert [check.outcome for check in report.checks] == ["match"]


def test_a_call_with_a_collective_is_not_made_again(shell):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        shell.run(
            "def step(x):\n    torch.distributed.all_reduce(y := x + 1)\n    return y\n"
            "step = torch.compile(step, backend='eager')"
        )
        report = shell.jit("step(torch.ones(2))", "--check --bench")
    finally:
        torch.distributed.destroy_process_group()
    assert ["runs the collective" in each for each in messages(report, "not-measured")] == [
        True
    ] * 2


def test_fix_edits_the_function_that_a_helper_compiles(shell):
    shell.run(
        "def step(x):\n    y = x.sin()\n    if y.sum() > 0:\n        y = y * 2\n    return y\n"
        "def train():\n    torch.compile(step, backend='eager')(torch.ones(3))"
    )
    shell.run("%%jit --fix\ntrain()", may_fail=False)
    assert "torch.where" in jitlab.report().repair.patch
    assert jitlab.report().repair.after.graphs == 1


def test_a_cell_keeps_neither_the_model_nor_the_listener(shell):
    held = list(listener.held)
    shell.run(f"{TRAINER}\ntrainer = Trainer('eager')", may_fail=False)
    shell.run("%%jit\ntrainer.train()", may_fail=False)
    model = weakref.ref(shell["trainer"].model)
    shell.run("del trainer")
    gc.collect()
    assert model() is None
    assert set(listener.held) <= set(held)


class Scaled(nn.Module):
    def forward(self, x, scale=2):
        return x * scale


def in_place(module, **options):
    module.compile(**options)
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda **how: torch.compile(lambda x: x * 2, **how),
        lambda **how: torch.compile(Scaled(), **how),
        lambda **how: torch.compile(Scaled().forward, **how),
        lambda **how: torch.compile(nn.Sequential(nn.ReLU()), **how),
        lambda **how: torch.compile(torch.sin, **how),
        lambda **how: in_place(Scaled(), **how),
    ],
)
def test_why_foretells_each_call_of_code_that_was_compiled_unheard(make):
    compiles = []
    make(backend="eager", dynamic=False)(torch.ones(5))  # Another backend's graph is no hit.
    compiled = make(backend=lambda graph, _: compiles.append(1) or graph, dynamic=False)
    compiled(torch.ones(4))
    assert "from 4 to 5" in jitlab.why(compiled, (torch.ones(5),)).failures[0].text
    for x in torch.ones(4), torch.ones(5), torch.ones(5), torch.ones(4).double():
        answer, before = jitlab.why(compiled, (x,)), len(compiles)
        compiled(x)
        assert answer.hit == (len(compiles) == before)
    report = jitlab.report(compiled)
    assert ["dynamo" in graph.stages for graph in report.graphs] == [False, True, True]
    assert all(graph.guards for graph in report.graphs)
    assert "before jitlab listened" in messages(report, "capture-incomplete")[0]

    torch.compiler.reset()
    compiled(torch.ones(4))
    report = jitlab.report(compiled)
    assert (len(report.graphs), report.gaps) == (1, [])


def test_the_tools_take_it_after_a_recording():
    compiled, x = torch.compile(lambda x: x.sin() + 1, backend="jitlab"), torch.ones(8)
    with jitlab.record() as recorded:
        compiled(x)
    assert jitlab.check(compiled, (x,)).ok
    report = jitlab.report(compiled)
    assert (report.graphs, len(report.checks)) == (recorded.graphs, 1)
    assert workbench.kernel_source(compiled)[1] == report.kernels[0].code
    assert "<lambda>" in repr(jitlab.inspect(compiled))


WRAPPED = """
class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.ModuleDict({"model": nn.Sequential(nn.Linear(2, 2), nn.Tanh())})
    def forward(self, x):
        return self.base["model"](x)
    def generate(self, x):
        return [x := self.base["model"](x) for _ in range(3)]
model, x = Adapter(), torch.ones(2)
model.requires_grad_(False)
"""


def test_a_target_that_is_passed_by_offers_the_module_that_did_the_work(shell):
    shell.run(WRAPPED, may_fail=False)
    (finding,) = shell.jit("model.generate(x)", "model").findings
    assert "`model.generate` calls `model.base.model` directly" in finding.message
    offered = finding.fix.split("`")[1]
    shell.run(f"{offered} --backend eager\nmodel.generate(x)", may_fail=False)
    assert (len(jitlab.report().graphs), jitlab.report().findings) == (1, [])


def test_a_later_cell_is_told_too_and_nothing_stays_on_the_modules(shell):
    shell.run(WRAPPED, may_fail=False)
    assert shell.jit("pass", "model").findings == []
    assert shell.run("%jit_check model.generate(x)").shown.count("directly") == 0
    assert "`%%jit model.base.model`" in shell.run("model.generate(x);").shown
    assert shell.run("model.generate(x);").shown == ""
    assert not any("_compiled_call_impl" in vars(each) for each in shell["model"].base.modules())
    shell.run("model(x)")
    assert jitlab.report().findings == []


def test_an_error_in_a_plain_graph_is_explained_at_its_call(shell):
    shell.run("table = torch.compile(nn.Embedding(3, 2), backend='aot_eager')")
    ran = shell.run("%%jit\ntable(torch.tensor([1]))\ntable(torch.tensor([7]))")
    (failure,) = jitlab.report().failures
    assert (failure.fault, failure.location.line) == ("code", 3)
    assert "has 3 rows" in ran.shown


def test_a_check_in_a_cell_replays_each_call_with_its_own_state(shell):
    shell.run("""
        steps = [0]
        @torch.compiler.assume_constant_result
        def now():
            return steps[0]
        f = torch.compile(lambda x: x + now(), backend="eager")
    """)
    report = shell.jit("for steps[0] in 0, 1, 0:\n    f(torch.ones(2))", "--check")
    assert "mismatch" in [each.outcome for each in report.checks]
