"""`jitlab.tune`. No test here depends on which row is fastest."""

import os
import re
import signal

import pytest
import torch
from torch import nn

import jitlab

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
    assert len(tuning.rows) == 1 and "freezing=True" in tuning.notes[0]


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


def test_a_goal_that_does_not_exist_is_named():
    with pytest.raises(jitlab.JitlabError, match="Did you mean 'memory'"):
        jitlab.tune(torch.sin, (torch.ones(1),), goal="memroy")


def test_the_row_for_freezing_does_freeze():
    def stop_after_freezing(text, fraction):
        if "jitlab" in text:
            raise KeyboardInterrupt

    net, x = nn.Linear(4, 4), torch.ones(2, 4)
    with torch.no_grad():
        row = stopped_tuning(net, (x,), progress=stop_after_freezing).rows[1]
        assert row.outcome == "match" and "ignore later updates" in row.gives_up
        jitlab.jit(net, **row.options)(x)
    [graph] = jitlab.report(net).graphs
    assert "frozen_param" in graph.programs["forward"]
