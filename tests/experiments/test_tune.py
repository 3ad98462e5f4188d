"""`jitlab.tune`. No test here depends on which row is fastest."""

import gc
import os
import re
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.measure.timing import rounds, stats
from jitlab.core.measure.timing.machine import Waiting
from jitlab.core.trials.modes import Modes
from jitlab.experiments.tune.bindings import Binding
from jitlab.experiments.tune.recipes import jit_cell, torch_code, with_artifacts, with_precompiled
from jitlab.experiments.tune.starts import Starts
from jitlab.widgets import charts

NO_TIME = 1e-3


def wrong(graph, inputs):
    return lambda *args: [each + 1 for each in graph(*args)]


def raising(graph, inputs):
    raise ValueError("no such lowering")


def crashing(graph, inputs):
    os.kill(os.getpid(), signal.SIGKILL)


def stop_at_inductor(text, fraction):
    if "jitlab" in text or "inductor" in text:
        raise KeyboardInterrupt


def stopped_tuning(*args, **kwargs):
    with pytest.raises(KeyboardInterrupt) as stop:
        jitlab.tune(*args, **kwargs)
    return stop.value.result


def test_a_wrong_or_crashing_candidate_is_a_row_and_never_the_best(tmp_path):
    net, x = jitlab.jit(nn.Linear(4, 4), backend="eager"), torch.ones(2, 4)
    added = [{"backend": each} for each in (wrong, raising, crashing)]
    tuning = stopped_tuning(net, (x,), candidates=added, progress=stop_at_inductor)
    assert [row.outcome for row in tuning.rows] == ["match", "mismatch", "error", "error"]
    assert "no such lowering" in tuning.rows[2].error and "SIGKILL" in tuning.rows[3].error
    assert tuning.best is tuning.rows[0] and not any(row.is_trade_off for row in tuning.rows[1:])
    report = jitlab.report(net)
    assert report.graphs == []
    report.save(tmp_path / "run.json")
    # A saved report leaves out the elements that the mismatch quotes.
    without_elements = re.sub(r"\d\.\d+(?= compiled| in eager)", "…", repr(tuning))
    assert repr(jitlab.load(tmp_path / "run.json").tunings[0]) == without_elements


def test_the_budget_is_kept_and_what_it_left_out_is_named():
    with torch.no_grad():
        net = jitlab.jit(nn.Linear(4, 4), backend="eager")
        tuning = jitlab.tune(net, (torch.ones(2, 4),), budget_s=NO_TIME)
    assert [row.name for row in tuning.rows] == ["default", "eager"]
    left_out = re.findall(r"`(.*?)`", tuning.notes[0])
    assert any("freezing=True" in name for name in left_out)
    needs_jitlab = ["jitlab" in name for name in left_out]
    assert needs_jitlab == sorted(needs_jitlab) and any(needs_jitlab)


def test_an_interrupt_keeps_the_rows_so_far():
    tuning = stopped_tuning(
        jitlab.jit(torch.sin, backend="eager"), (torch.ones(2),), progress=stop_at_inductor
    )
    assert tuning.interrupted and [row.name for row in tuning.rows] == ["default"]


def test_the_memory_goal_finds_a_budget_and_its_code_needs_no_jitlab(shell):
    shell.run("net = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.GELU())))")
    shell.run("x = torch.ones(4096, 64)")
    pin = "--pin='--backend aot_eager_decomp_partition'"
    shell.run(f"tuning = %jit_tune --backward --goal memory {pin} net(x)", may_fail=False)
    tuning = shell["tuning"]
    assert tuning.best.peak_nbytes < tuning.rows[0].peak_nbytes
    assert "--set activation_memory_budget=" in tuning.line and "jitlab" not in tuning.code
    with torch._functorch.config.patch(activation_memory_budget=1.0):
        shell.run(tuning.code, may_fail=False)
        timing = jitlab.bench(shell["net"], (shell["x"],), backward=True, budget_s=NO_TIME).timings
    assert [each.peak_nbytes for each in timing.values()] == [tuning.best.peak_nbytes]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).relu()
        return x


def test_several_calls_bring_in_the_sizes_and_a_module_list_its_blocks():
    net = jitlab.jit(Stack(), backend="eager")
    calls = [(torch.ones(rows, 4),) for rows in (2, 3, 5)]
    rows = {row.name: row for row in jitlab.tune(net, calls=calls, pin={"backend": "eager"}).rows}
    graphs = {name: rows[name].graphs for name in ("default", "--dynamic", "--no-dynamic")}
    assert graphs == {"default": 2, "--dynamic": 1, "--no-dynamic": 3}
    assert rows["net.blocks"].outcome == "match"
    assert all(block._compiled_call_impl is None for block in net.blocks)


def test_blocks_are_checked_against_a_trace_of_the_blocks():
    """With no gradients, nothing ties a block's output to the result."""
    net = Stack()
    with torch.no_grad():
        tuning = jitlab.tune(net, (torch.ones(2, 4),), pin={"backend": "aot_eager"})
    assert {row.name: row.outcome for row in tuning.rows}["net.blocks"] == "match"


def test_a_goal_that_does_not_exist_is_named():
    with pytest.raises(jitlab.JitlabError, match="Did you mean 'memory'"):
        jitlab.tune(torch.sin, (torch.ones(1),), goal="memroy")


def test_the_row_for_freezing_does_freeze():
    def stop_after_freezing(text, fraction):
        if "cpp_wrapper" in text:
            raise KeyboardInterrupt

    net, x = nn.Linear(4, 4), torch.ones(2, 4)
    with torch.no_grad():
        row = stopped_tuning(net, (x,), progress=stop_after_freezing).rows[1]
        assert row.outcome == "match" and "ignore later updates" in row.gives_up
        jitlab.jit(net, **row.options)(x)
    [graph] = jitlab.report(net).graphs
    assert "frozen_param" in graph.programs["forward"]


def test_no_candidate_is_listed_twice():
    net = jitlab.jit(nn.Linear(4, 4), backend="eager")
    added = [{"backend": "jitlab"}, {"backend": "jitlab", "options": {}}, {"backend": "eager"}]
    tuning = jitlab.tune(net, (torch.ones(2, 4),), budget_s=NO_TIME, candidates=added)
    assert tuning.notes[0].count("jitlab") == 1 and "eager" not in tuning.notes[0]


def test_a_machine_too_busy_for_a_verdict_gives_no_figure_and_no_chart(monkeypatch):
    monkeypatch.setattr(rounds, "Waiting", lambda *_: Waiting(0.0, 1.0))
    # Eager can be over 20 times as fast on so small a call, which no real waiting would explain.
    monkeypatch.setattr(stats, "_LEAST_WORK", 1e-6)
    f, x = jitlab.jit(lambda x: x.sin(), backend="eager"), torch.ones(2)
    tuning = jitlab.tune(f, (x,), budget_s=NO_TIME)
    assert all(row.withheld for row in tuning.rows) and not tuning.eager_wins
    for result in (tuning, jitlab.bench(f, (x,), budget_s=0.05)):
        rows = [line for line in repr(result).splitlines() if "  too busy" in line]
        assert len(rows) == 2 and not re.search(r"µs|\dx", "".join(rows))
        assert charts.figures(result) == []


def test_the_headline_says_when_eager_wins_and_the_chart_names_each_point(shell):
    shell.run("""
        import time
        def sleepy(graph, inputs):
            return lambda *args: (time.sleep(0.1), graph(*args))[1]
        f, x = torch.compile(lambda x: x.sin(), backend=sleepy), torch.ones(2)
        tuning = %jit_tune --budget 0.001 f(x)
    """)
    tuning = shell["tuning"]
    assert repr(tuning).startswith("Eager wins: `f`")
    assert {each.text for each in charts.figures(tuning)[0].layout.annotations} == {
        "default",
        "eager",
    }
    shell.run(tuning.recipes[0].code, may_fail=False)
    assert not hasattr(shell["f"], "get_compiler_config")


PROGRAM = """
    import collections
    ran = collections.Counter()
    def backend(name):
        def compile_graph(graph, inputs):
            return lambda *args: (ran.update([name]), graph(*args))[1]
        compile_graph.__name__ = compile_graph.__qualname__ = name
        return compile_graph
    old, new = backend("old"), backend("new")
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(4, 4)
        def forward(self, x):
            return self.a(x).relu()
    def f(x):
        return x.sin()
    x = torch.ones(2, 4)
"""
COMPILED = {
    "wrapped module": ("net = torch.compile(Net(), backend=old)", "net(x)", 2),
    "module in place": ("net = Net(); net.compile(backend=old)", "net(x)", 1),
    "target module": ("%%jit --backend old\nnet = Net()", "net(x).sum()", 2),
    "stock target": ("%%jit --backend old\nnet = nn.Linear(4, 4)", "net(x)", 2),
    "target function": ("%%jit f --backend old\npass", "f(x)", 2),
    "function": ("g = torch.compile(f, backend=old)", "g(x)", 2),
    "method": ("Net.forward = torch.compile(Net.forward, backend=old); net = Net()", "net(x)", 1),
    "member": ("nets = {'a': torch.compile(Net(), backend=old)}", "nets['a'](x)", 1),
    "eager module": ("net = Net()", "net(x)", 2),
}


@pytest.mark.parametrize(
    ("made", "call", "way"),
    [
        pytest.param(made, call, way, id=f"{name}-{way}")
        for name, (made, call, ways) in COMPILED.items()
        for way in ("torch's own", "jitlab")[:ways]
    ],
)
def test_each_alternative_runs_as_shown_and_changes_the_backend(
    shell, monkeypatch, made, call, way
):
    monkeypatch.setattr("jitlab.experiments.tune.search._ROW_S", NO_TIME)
    monkeypatch.setattr("jitlab.experiments.tune.search._AGAIN_S", NO_TIME)
    for cell in (
        PROGRAM,
        made,
        call,
        f"tuning = %jit_tune --budget .001 --pin '--backend new' {call}",
    ):
        shell.run(cell, may_fail=False)
    [code] = [each.code for each in shell["tuning"].recipes if way in each.label]
    shell.run(code, may_fail=False)
    shell.run(f"ran.clear(); {call}", may_fail=False)
    assert shell["ran"] == {"new": 1}


@pytest.mark.parametrize(
    ("made", "state", "write"),
    [
        ("jitlab.jit(Deep(nn.ModuleList, Net), backend=old)", "target", jit_cell),
        ("jitlab.jit(Deep(nn.Sequential, Net), backend=old)", "target", torch_code),
        ("torch.compile(Deep(nn.ModuleList, Net), backend=old)", "wrapped", jit_cell),
        ("torch.compile(Deep(nn.ModuleList, nn.ReLU), backend=old)", "wrapped", torch_code),
    ],
)
def test_the_code_for_blocks_undoes_the_whole_compile(shell, made, state, write):
    shell.run(PROGRAM)
    shell.run(f"""
        class Deep(nn.Module):
            def __init__(self, container, block):
                super().__init__()
                self.blocks = container().extend(block() for _ in range(3))
            def forward(self, x):
                for block in self.blocks:
                    x = block(x)
                return x
        net = {made}
    """)
    binding = Binding("net", getattr(shell["net"], "_orig_mod", shell["net"]), state)
    shell.run(write([(binding, {"backend": shell["new"]})], "blocks"), may_fail=False)
    shell.run("net(x)", may_fail=False)
    assert shell["ran"] == {"new": 3}


def test_a_setting_takes_effect_though_torch_has_a_graph_for_the_same_backend(shell):
    shell.run(PROGRAM + "    net = torch.compile(Net(), backend='aot_eager'); net(x)")
    shell.run("tuning = %jit_tune --budget .001 --pin '--set specialize_float=true' net(x)")
    with torch._dynamo.config.patch(specialize_float=False):
        shell.run(shell["tuning"].code, may_fail=False)
        with jitlab.record() as report:
            shell["net"](shell["x"])
    assert len(report.graphs) == 1


def test_emptying_the_namespace_after_a_search_raises_nothing(shell, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)
    shell.run(PROGRAM + "    net = torch.compile(Net(), backend='eager'); net(x);")
    shell.run("%jit_tune --budget .001 net(x)", may_fail=False)
    for name in [name for name in shell.names if name.startswith("__builtins_dict")]:
        del shell.names[name]
    torch.compiler.reset()
    gc.collect()
    assert errors == []


MODEL_FILE = """
import pathlib
import torch
from torch import nn

with pathlib.Path(__file__).with_name("runs").open("a") as runs:
    runs.write("once")
SCALE = 2

def act(x):
    return x.relu() * SCALE

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
    def forward(self, x):
        return act(self.a(x))
"""


@pytest.fixture
def notebook_with_a_file(shell, tmp_path, monkeypatch):
    (tmp_path / "my_blocks.py").write_text(MODEL_FILE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    shell.run("""
        import my_blocks
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.Sequential(*(my_blocks.Block() for _ in range(3)))
            def forward(self, x):
                return self.blocks(x) + my_blocks.SCALE
        x = torch.ones(2, 4)
    """)
    yield shell
    del sys.modules["my_blocks"]


def test_starts_are_timed_in_new_processes_that_run_none_of_the_users_files(
    notebook_with_a_file, tmp_path, monkeypatch
):
    answers, start = [], Starts._start
    monkeypatch.setattr(Starts, "_start", lambda *a: answers.append(start(*a)) or answers[-1])
    notebook_with_a_file.run(
        """
        net = jitlab.jit(Net(), backend="aot_eager")
        def step(x):
            net(x).sum().backward()
        tuning = %jit_tune --goal compile --budget 0.001 step(x)
    """,
        may_fail=False,
    )
    default = notebook_with_a_file["tuning"].rows[0]
    assert len(default.starts) == 2, notebook_with_a_file["tuning"].caveats
    assert (tmp_path / "runs").read_text() == "once"
    net, x = notebook_with_a_file["net"], notebook_with_a_file["x"]
    (output := net.forward(x)).sum().backward()
    expected = [output, *(each.grad.norm() for each in net.parameters())]
    torch.testing.assert_close([each.results for each in answers], [expected, expected])


def test_a_call_that_cannot_be_sent_says_so_and_has_no_starts():
    net = jitlab.jit(nn.Linear(4, 4), backend="eager")
    net.lock = threading.Lock()
    tuning = jitlab.tune(net, (torch.ones(2, 4),), goal="compile", budget_s=NO_TIME)
    assert not tuning.rows[0].starts and "cannot be pickled" in tuning.caveats[0]


@pytest.mark.slow
def test_the_compile_goal_tries_each_choice_and_its_files_load_as_shown(notebook_with_a_file):
    shell = notebook_with_a_file
    shell.run("net = torch.compile(Net()); expected = net._orig_mod(x)")
    shell.run("tuning = %jit_tune --goal compile --backward net(x)", may_fail=False)
    rows = {row.name: row for row in shell["tuning"].rows if row.starts and row.outcome == "match"}
    assert {"default", "net.blocks", "precompiled", "cache artifacts", "--dynamic"} <= rows.keys()
    assert rows["default"].second.cpu_s < rows["default"].cold.cpu_s
    shell.run("net(x)")
    plan = Binding("net", shell["net"]._orig_mod, "wrapped"), {}
    for recipe in (*with_artifacts(), *with_precompiled(*plan, "net(x)", Modes.now())):
        shell.run(recipe.code, may_fail=False)
    assert shell["net"].forward.func is shell["precompiled"]
    shell.run("torch.testing.assert_close(net(x), expected)", may_fail=False)
