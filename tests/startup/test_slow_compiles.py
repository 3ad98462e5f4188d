import re
import time

import pytest
import torch

import jitlab

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(4), nn.Linear(4, 4)
    def forward(self, x):
        return x + self.fc(self.norm(x)).relu().sin()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(9)), nn.Linear(4, 2)
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)
net, x = Net(), torch.ones(2, 4, requires_grad=True)
"""


@pytest.fixture(autouse=True)
def every_compile_is_long(monkeypatch):
    monkeypatch.setenv("JITLAB_SLOW_COMPILE", "0")


def slow(report):
    [finding] = [each for each in report.findings if each.code == "slow-compile"]
    return finding


def test_repeated_blocks_live_and_in_a_log_and_the_remedy_as_it_is_shown(program, logged):
    reports = []
    job = f"{MODEL}torch.compile(net, backend='eager')(x)"
    log = logged(lambda: reports.append(program.start(job)))
    for report, name in (reports[0], "net"), (jitlab.load(log), "self"):
        [graph] = report.graphs
        blocks, head = graph.time_by_module
        assert (blocks.name, blocks.repeats, blocks.operations) == (f"{name}.blocks", 9, 45)
        assert (head.name, graph.time_by_line[0].location.line) == (f"{name}.head", 6)
        assert blocks.seconds + head.seconds <= graph.compile_s * 1.001
        assert f"9 repeated blocks of `{name}.blocks`" in slow(report).message
        assert "unrolled" not in slow(report).fix
    code = re.search("`(for block.*)`", slow(reports[0]).fix)[1]
    with torch.compiler.set_stance(force_backend="eager"):
        [graph] = program.start(f"{MODEL}{code}\nnet(x)").graphs
    assert sum(node.op.startswith("call") for node in graph.stages["dynamo"].nodes) == 5


def test_blocks_that_would_not_share_a_graph_are_not_offered(program):
    model = MODEL.replace(".sin()", ".sin() * self.index")
    model += "for index, block in enumerate(net.blocks):\n    block.index = index\n"
    finding = slow(program.start(f"{model}torch.compile(net, backend='eager')(x)"))
    assert "9 repeated blocks" in finding.message and "for block" not in finding.fix


def test_an_unrolled_loop(program, logged):
    job = """
    def step(x):
        y = x.exp()
        for _ in range(20):
            y = y.sin() + x
        return y
    torch.compile(step, backend="eager")(torch.ones(2))
    """
    reports = []
    log = logged(lambda: reports.append(program.start(job)))
    for report in reports[0], jitlab.load(log):
        assert "`y = y.sin() + x` at job.py:4 is traced 20 times" in slow(report).fix


def test_recompiles_bring_their_own_remedy(program):
    job = """
    step = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    for size in range(2, 8):
        step(torch.ones(size))
    """
    program.start(job)  # The first compile of a process is much the longest.
    report = program.start(job)
    [own] = [each.remedies[0] for each in report.findings if each.code == "recompile"]
    assert re.search(rf"Recompiles take \S+ s\. {re.escape(own.text)}", slow(report).fix)


def test_only_a_long_compile_is_told_of_with_the_phase_that_took_the_time(monkeypatch):
    def backend(graph, inputs):
        time.sleep(0.5)
        return graph

    for limit, count in ("0.4", 1), ("1000", 0):
        monkeypatch.setenv("JITLAB_SLOW_COMPILE", limit)
        with jitlab.record() as report:
            torch._dynamo.reset()
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        assert ["backend" in finding.message for finding in report.findings] == [True] * count


@pytest.mark.slow
def test_autotuning(program):
    report = program.start("""
    net = nn.Linear(64, 64)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.compile(lambda x: net(x), mode="max-autotune")(torch.ones(8, 64))
    """)
    assert report.graphs[0].phases["autotuning"] > 0 and "Autotuning takes" in slow(report).fix
