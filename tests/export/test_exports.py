"""`torch.export` with no build: what is captured, and what stands in its way."""

import contextlib
import gc
import logging
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import jitlab
from jitlab.cli import main
from jitlab.core.capture import record_block
from jitlab.core.feed import feed_of
from jitlab.core.measure.diagnosis.export_draft import DRAFTING_OBSERVERS
from jitlab.core.torch_api.trace_records import TRACE_LOGGER
from tests.export.forwards import BATCH, module

both_modes = pytest.mark.parametrize("strict", [False, True])


def recorded(model, *args, **keywords):
    with jitlab.record() as report, contextlib.suppress(Exception):
        export(model, args, **keywords)
    assert report.gaps == []
    return report


def drafted(model, *args, **keywords):
    """With the draft that `fix` makes of an export."""
    with record_block.recording(DRAFTING_OBSERVERS) as report, contextlib.suppress(Exception):
        export(model, args, **keywords)
    assert report.gaps == []
    return report


def errors(report):
    found = (each for each in report.findings if each.severity == "error")
    return [(each.cause.kind, each.culprit_source) for each in found]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, batch, y):
        h = self.fc(batch["x"]) + self.shift
        return h * y.view(5).sum()


def pooled_call():
    shapes = {"batch": {"x": {0: Dim("rows", max=64), 1: Dim.AUTO}}, "y": {0: Dim.AUTO}}
    return ({"x": torch.randn(3, 8)}, torch.randn(5)), shapes


@both_modes
def test_it_says_which_sizes_ended_up_fixed_and_by_which_line(strict):
    net, (args, shapes) = Pooled(), pooled_call()
    report = recorded(net, *args, dynamic_shapes=shapes, strict=strict)
    [graph] = report.graphs
    assert graph.export.mode == ("strict" if strict else "non-strict")
    assert [
        (d.name, d.declared, d.size, d.high, report.source_line(d.location))
        for d in graph.export.dimensions
    ] == [
        ("batch['x'].shape[0]", "rows", "rows", 64, ""),
        ("batch['x'].shape[1]", "Dim.AUTO", 8, None, 'h = self.fc(batch["x"]) + self.shift'),
        ("y.shape[0]", "Dim.AUTO", 5, None, "return h * y.view(5).sum()"),
    ]
    assert [(p.name, p.kind, p.shape) for p in graph.export.signature] == [
        ("fc.weight", "parameter", (4, 8)), ("fc.bias", "parameter", (4,)),
        ("shift", "buffer", (4,)), ("batch['x']", "input", ("rows", 8)), ("y", "input", (5,)),
        ("output 0", "output", ("rows", 4)),
    ]  # fmt: skip
    assert [f.culprit_source for f in report.findings if f.severity == "warning"] == [
        "return h * y.view(5).sum()"
    ]
    assert "model.fc" in {node.module for node in graph.stages["dynamo"].nodes}


@both_modes
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_sizes_that_are_equal_are_fixed_by_one_line(strict, order):
    def forward(self, x, y, z):
        first, second, third = [(x, y, z)[place] for place in order]
        h = first * second * third
        return h.view(2, 5)

    inputs = (torch.ones(10) for _ in range(3))
    report = recorded(module(forward), *inputs, dynamic_shapes=[{0: Dim.AUTO}] * 3, strict=strict)
    (fixed,) = (each for each in report.findings if each.code == "fixed-size")
    assert fixed.culprit_source == "return h.view(2, 5)"


def test_a_saved_program_is_unpickled_only_on_request(shell, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    program, path = export(Pooled(), pooled_call()[0]), tmp_path / "pooled.pt2"
    program._example_inputs = (Marker(),), {}
    torch.export.save(program, path)
    for call in (jitlab.report, jitlab.inspect, lambda each: jitlab.diff(each, each)):
        with pytest.raises(jitlab.JitlabError, match="trust=True"):
            call(path)
    assert "--trust" in str(shell.run(f"%jit_inspect {path}").error)
    assert main(["diff", str(path), str(path)]) == 2 and not (tmp_path / "ran").exists()
    main(["diff", "--trust", str(path), str(path)])
    assert (tmp_path / "ran").exists()
    torch.export.save(export(Pooled(), pooled_call()[0]), path)
    assert "1 graph" in shell.run(f"%jit_inspect --trust {path}", may_fail=False).shown


def test_a_program_that_was_not_recorded_or_was_saved(tmp_path):
    args, shapes = pooled_call()
    program = export(Pooled(), args, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "pooled.pt2")
    for subject in (program, tmp_path / "pooled.pt2"):
        report = jitlab.report(subject, trust=True)
        [graph] = report.graphs
        assert (report.gaps, graph.function, graph.export.was_watched) == ([], "Pooled", False)
        assert [(d.is_fixed, d.high) for d in graph.export.dimensions] == [
            (False, 64), (True, None), (True, None),
        ]  # fmt: skip
        assert report.source_line(graph.export.signature[-1].location).startswith("return h")
        result = jitlab.check(subject, args, against=program.module())
        assert result.ok and len(result.sizes) == 4


def test_a_strict_export_that_raises_has_its_line():
    def forward(self, x):
        return x.missing if torch.compiler.is_exporting() else x

    with jitlab.record() as report, pytest.raises(Exception, match="missing"):
        export(module(forward), (torch.ones(3),), strict=True)
    [finding] = report.findings
    assert "x.missing" in finding.culprit_source and "`%jit_fix`" in finding.fix


def test_diff_tells_of_a_changed_range():
    net, x = module(lambda self, x: x + 1), torch.ones(3)
    wide, narrow = (export(net, (x,), dynamic_shapes=({0: Dim("n", max=n)},)) for n in (64, 8))
    assert "up to 64 → up to 8" in repr(jitlab.diff(wide, narrow))


@torch.library.custom_op("jitlab_export_test::no_fake", mutates_args=())
def no_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


CALLS = []


def obstacles(self, x):
    CALLS.append(1)
    x = no_fake(x)
    if x.sum() > 0:
        x = x + torch.rand(())
    while x.mean() < 3:
        x = x.abs() * 2
    return x


def late_constraint(self, x):
    if x.sum() > 0:
        x = x + 1
    return x.view(3, 8)


@both_modes
def test_all_the_obstacles_show_at_once(strict):
    report = drafted(module(late_constraint), torch.ones(3, 8), dynamic_shapes=BATCH, strict=strict)
    assert errors(report) == [("branch", "if x.sum() > 0:"), ("fixed-dim", "return x.view(3, 8)")]


def test_a_strict_export_is_told_which_obstacles_only_the_draft_has():
    def forward(self, x):
        torch._dynamo.graph_break()
        return x / len(x)

    report = drafted(module(forward), torch.ones(3), dynamic_shapes=BATCH, strict=True)
    assert ["may accept it" in each.message for each in report.findings] == [False, True]


def test_a_failed_export_runs_the_model_once():
    CALLS.clear()
    report = recorded(module(obstacles), torch.ones(3, 8))
    assert errors(report) == [("no-fake-kernel", "x = no_fake(x)")] and len(CALLS) == 1


def test_the_draft_of_fix_finds_every_obstacle_and_leaves_no_trace(trace):
    net, seed = module(obstacles), torch.get_rng_state()
    CALLS.clear()
    with trace as log:
        handlers = list(logging.getLogger(TRACE_LOGGER).handlers)
        repair = jitlab.fix(export, (net, (torch.ones(3, 8),)))
        assert logging.getLogger(TRACE_LOGGER).handlers == handlers
    assert repair.before.problems == ["compile-error"] * 3
    assert all(each in repr(repair) for each in ("no_fake", "x.sum() > 0", "x.mean() < 3"))
    assert CALLS == [] and torch.equal(torch.get_rng_state(), seed)
    assert "propagate_real_tensors" not in log.read_text()


def limited(self, x):
    if x.shape[0] > 16:
        return x
    return x * 2


class Box:
    pass


@both_modes
@pytest.mark.parametrize(
    ("forward", "args", "shapes", "kind", "words"),
    [
        (limited, [(3,)], BATCH, "dim-range", "`x.shape[0] > 16` needs"),
        (limited, [(3,)], BATCH, "dim-range", "`batch = Dim('batch', max=16)`"),
        (lambda self, x: x + 1, [(1,)], BATCH, "size-one-dim", "`batch` (`x.shape[0]`)"),
        (lambda self, x: x + 1, [(3,)], {"z": None}, "dynamic-shapes", "arg names ['x']"),
        (lambda self, x: Box(), [(3,)], None, "output-type", "returns a `Box`"),
        (lambda self, x: x @ x, [(3, 2)], None, None, "tries the model in eager"),
        (
            lambda self, x, y: x + y, [(3,), (3,)], ({0: Dim("a")}, {0: Dim("b")}),
            "equal-dims", "x + y",
        ),
    ],
)  # fmt: skip
def test_a_failure_names_its_cause(strict, forward, args, shapes, kind, words):
    tensors = map(torch.ones, args)
    report = recorded(module(forward), *tensors, dynamic_shapes=shapes, strict=strict)
    [finding] = report.findings
    assert finding.code == "compile-error" and kind in (finding.cause.kind, None)
    assert finding.location.file == __file__
    assert words in f"{finding.message} {finding.fix}"


@both_modes
def test_an_argument_that_is_called_like_a_builtin_keeps_its_open_size(strict):
    model, shapes = nn.Sequential(nn.Linear(8, 3), nn.Tanh()), ({0: Dim("batch", max=9)},)
    report = recorded(model, torch.ones(2, 8), dynamic_shapes=shapes, strict=strict)
    unwatched = jitlab.report(export(model, (torch.ones(2, 8),), dynamic_shapes=shapes))
    assert [each.code for each in report.findings] == ["exported"]
    for each in report, unwatched:
        batch, width = each.graphs[0].export.dimensions
        assert (batch.name, batch.is_fixed, batch.high) == ("input.shape[0]", False, 9)
        assert width.size == 8


def test_what_only_dynamo_cannot_trace_is_tried_without_it():
    def forward(self, x):
        torch._dynamo.graph_break()
        return x + 1

    [finding] = drafted(module(forward), torch.ones(3), strict=True).findings
    assert finding.fix.startswith("The call works with `strict=False`")
    assert finding.culprit_source == "torch._dynamo.graph_break()"


def test_a_line_in_a_library_is_placed_at_the_call_and_not_to_be_edited():
    lstm, shapes = nn.LSTM(2, 2), ({0: Dim("steps")},)
    [finding] = recorded(lstm, torch.ones(3, 2, 2), dynamic_shapes=shapes).findings
    assert (finding.location.file, finding.cause.kind) == (__file__, "fixed-dim")
    assert finding.culprit.file.endswith("rnn.py") and "a library's" in finding.fix


def test_numbers_are_built_in_or_left_open():
    net, shapes = module(lambda self, x, n, k: x.repeat(n) * k), (None, Dim.DYNAMIC, None)
    [finding] = recorded(net, torch.ones(3), 4, 5, dynamic_shapes=shapes).findings
    assert finding.message.endswith("It has `k=5` built in. It leaves `n` open.")


def test_a_build_that_fails_keeps_its_graph_and_names_the_line_that_raised():
    def custom_pass(graph):
        raise RuntimeError("out of order")

    with jitlab.record() as report, torch._inductor.config.patch(pre_grad_custom_pass=custom_pass):
        program = export(nn.ReLU(), (torch.ones(3),))
        with pytest.raises(RuntimeError, match="out of order"):
            torch._inductor.aoti_compile_and_package(program)
    assert errors(report) == [("build-error", 'raise RuntimeError("out of order")')]
    assert [graph.failed for graph in report.graphs] == [True] and report.gaps == []


def test_training_mode():
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1))
    codes = [finding.code for finding in recorded(net, torch.ones(2, 4)).findings]
    assert codes == ["training-mode", "training-mode", "exported"]
    assert [each.code for each in recorded(net.eval(), torch.ones(2, 4)).findings] == ["exported"]


def test_an_export_leaves_the_compiles_around_it_alone():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos())

    x, before = torch.ones(3), torch.export._trace.log_export_usage
    with jitlab.record() as report:
        torch.compile(lambda x: x.exp(), backend="eager")(x)
        for strict in (False, True):
            export(module(forward), (x,), strict=strict)
    assert [graph.kind for graph in report.graphs] == ["function", "export", "export"]
    assert [finding.code for finding in report.findings] == ["exported", "exported"]
    assert all(len(graph.stages["dynamo"].subgraphs) == 2 for graph in report.graphs[1:])
    assert torch.export._trace.log_export_usage is before


def test_a_report_keeps_neither_the_module_nor_the_program():
    net, (args, shapes) = Pooled(), pooled_call()
    with jitlab.record() as report:
        program = export(net, args, dynamic_shapes=shapes)
    alive = [weakref.ref(each) for each in (net, program, net.fc.weight)]
    del net, program
    gc.collect()
    assert report.graphs and [each() for each in alive] == [None] * 3


def test_an_interrupted_export_does_not_spoil_the_next():
    def forward(self, x):
        raise KeyboardInterrupt

    with jitlab.record() as report:
        with pytest.raises(KeyboardInterrupt):
            export(module(forward), (torch.ones(3),))
        export(nn.ReLU(), (torch.ones(5),))
    assert [graph.export.dimensions[0].size for graph in report.graphs] == [5]


def test_a_log_has_each_export_apart(trace):
    def forward(self, x):
        if x.sum() > 0:
            x = x + 1
        return x

    x = torch.ones(3, 8)
    with trace as log:
        export(module(lambda self, x: x.view(3, 8)), (x,), dynamic_shapes=({0: Dim.AUTO},))
        with contextlib.suppress(Exception):
            export(module(forward), (x,))
        export(module(lambda self, x: x.sin()), (x,), dynamic_shapes=BATCH, strict=True)
        torch.compile(lambda x: x.cos(), backend="eager")(x)
    report = jitlab.load(log)
    assert report.gaps == []
    assert [(graph.kind, list(graph.stages)) for graph in report.graphs] == [
        ("export", []), ("export", ["dynamo"]), ("function", ["dynamo"]),
    ]  # fmt: skip
    alarms = {f.code: f.culprit_source for f in report.findings if f.severity != "info"}
    assert alarms["compile-error"] == "if x.sum() > 0:" and "x.view(3, 8)" in alarms["fixed-size"]


def test_a_log_of_a_draft_has_its_graph_and_obstacles(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DTRACE", str(tmp_path / "draft"))
    torch.export.draft_export(module(late_constraint), (torch.ones(3, 8),))
    report = jitlab.load(tmp_path / "draft")
    assert [port.name for port in report.graphs[0].export.signature] == ["x", "output 0"]
    assert [line for _, line in errors(report)] == ["if x.sum() > 0:"]


def test_ids_that_are_null_and_runtime_metrics_are_as_in_any_log(trace):
    with trace as log:
        torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(2))
    text = log.read_text().replace('"frame_id"', '"compiled_autograd_id": null, "frame_id"')
    ended = next(line for line in text.split("\n") if '{"compilation_metrics"' in line)
    log.write_text(text + ended.replace('{"compilation_metrics"', '{"compilation_metrics_runtime"'))
    report = jitlab.load(log)
    assert [(g.kind, g.id[0].isdigit()) for g in report.graphs] == [("function", True)]
    assert [finding.code for finding in report.findings] == ["from-log"]


def test_a_cell_shows_its_export_and_leaves_the_module_alone(shell):
    report = shell.jit("""
        def ship(model):
            return torch.export.export(model, (torch.ones(2, 4),))
        net = nn.Linear(4, 4)
        program = torch.export.export(net, (torch.ones(2, 4),))
        other = nn.Sequential(nn.ReLU())
        other(torch.ones(2))
        ship(other)
    """)
    assert {each.name for each in report.left_alone} == {"ship", "net"}
    assert sorted((g.kind, g.function) for g in report.graphs) == [
        ("export", "model"), ("export", "net"), ("function", "other"),
    ]  # fmt: skip
    assert [f.code for f in report.findings] == ["exported", "exported"]
    assert "exported" in shell.run("%jit_inspect program", may_fail=False).shown


def test_an_exports_inspector_lives_until_its_module_and_its_program_are_gone(shell):
    report = shell.jit("net = nn.ReLU()\nprogram = torch.export.export(net, (torch.ones(2),))")
    shell.jit("def later(x):\n    return x")
    for name in ("program", "net"):
        gc.collect()
        assert feed_of(report) is not None
        shell.run(f"del {name}", may_fail=False)
    gc.collect(), gc.collect()  # The module's death frees the journal, which is in a cycle.
    assert feed_of(report) is None


def test_jitlab_run_records_an_export_that_fails(tmp_path):
    (tmp_path / "ship.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x if x.sum() > 0 else -x\n"
        "torch.export.export(torch.nn.ReLU(), (torch.ones(2),))\n"
        "torch.export.export(Net(), (torch.ones(2),))\n"
    )
    command = [sys.executable, "-m", "jitlab", "run", "-o", "out.json", "ship.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    report = jitlab.load(tmp_path / "out.json")
    assert [(f.code, f.location.line) for f in report.findings] == [
        ("compile-error", 4), ("exported", 5),
    ]  # fmt: skip
