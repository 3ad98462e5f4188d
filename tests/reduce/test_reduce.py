"""`jitlab.reduce` from end to end. Each script is also run here, as its reader would run it."""

import ast
import ctypes
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.codecache import PyCodeCache

import jitlab
from jitlab.core.report.reduction import Reduction

slow = pytest.mark.slow


def status_of(reduction, folder, healthy=None):
    """The exit status of the script, or of the same with the `healthy` backend."""
    reduction.save(path := folder / "repro.py")
    if healthy:
        compiling = f"run(torch.compile(f, backend={healthy!r}))"
        path.write_text(re.sub(r"run\(torch\.compile\(f.*", compiling, reduction.script))
    return subprocess.run([sys.executable, "-I", path], capture_output=True).returncode


def imports_of(reduction):
    nodes = ast.walk(ast.parse(reduction.script))
    found = (n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom))
    return {(getattr(n, "module", None) or n.names[0].name).partition(".")[0] for n in found}


def nodes_of(graph, target):
    return graph.graph.find_nodes(op="call_function", target=target)


def chain(x, w):
    h = F.gelu(x @ w)
    h = torch.cos(h.t()) * 2
    return torch.tanh(h).sum(0) + x.mean()


def cos_of_strided_is_sin(graph, inputs):
    """It has a second fault, which shrinking uncovers: it raises for a graph of under 3 nodes."""
    for node in nodes_of(graph, torch.cos):
        if not node.args[0].meta["example_value"].is_contiguous():
            node.target = torch.sin
        elif len(graph.graph.nodes) == 3:
            raise ValueError("another fault")
    graph.recompile()
    return graph


def test_a_mismatch_keeps_its_strides_and_does_not_become_a_crash(monkeypatch, tmp_path):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As in a kernel, where Python 3.13 colours tracebacks.
    with monkeypatch.context() as patch:  # A program in such a cache is not the user's code.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "scratch"))
        PyCodeCache.load("def call(args):\n    return args\n")
    target = jitlab.jit(chain, backend=cos_of_strided_is_sin)
    x, w = torch.randn(30, 20), torch.randn(20, 50)
    before = x.clone(), torch.get_rng_state()
    reduction = jitlab.reduce(target, (x, w))
    assert (reduction.kind, reduction.ops, reduction.ops_before) == ("mismatch", ["cos"], 9)
    assert "x = torch.randn(2, 3).t()" in reduction.script and imports_of(reduction) == {"torch"}
    assert [each.text for each in reduction.lines] == ["h = torch.cos(h.t()) * 2"]
    assert reduction.confirmed and reduction.stage == "cos_of_strided_is_sin"
    assert (
        torch.__version__ in reduction.issue and str(Path(__file__).parent) not in reduction.issue
    )
    assert status_of(reduction, tmp_path) == 1
    assert torch.equal(x, before[0]) and torch.equal(torch.get_rng_state(), before[1])

    report = jitlab.report(target)
    assert report.graphs == []
    report.save(tmp_path / "report.json")
    (saved,) = jitlab.load(tmp_path / "report.json").reductions
    assert saved == reduction and repr(saved) == repr(reduction)
    assert "Text for an issue" in saved._repr_mimebundle_()["text/html"]
    with pytest.raises(jitlab.JitlabError, match=r"name a `\.py` file"):
        reduction.save(tmp_path / "missing" / "repro.py")


def segfault_on_tanh(graph, inputs):
    return (lambda *_: ctypes.string_at(0)) if nodes_of(graph, torch.tanh) else graph


def test_a_segfault_is_reduced_and_an_interrupt_keeps_the_best_so_far(tmp_path):
    def stop_early(text, fraction):
        if re.search(r"with [1-5] of the operations left", text):
            raise KeyboardInterrupt

    compiled = torch.compile(chain, backend=segfault_on_tanh)
    with pytest.raises(KeyboardInterrupt) as stop:
        jitlab.reduce(compiled, (torch.ones(3, 4), torch.ones(4, 5)), progress=stop_early)
    reduction = stop.value.result
    assert (reduction.kind, reduction.stopped_by) == ("death", "interrupt")
    assert "SIGSEGV" in reduction.failure and "interrupted" in repr(reduction)
    assert "tanh" in reduction.ops and 1 < len(reduction.ops) <= 5 and not reduction.confirmed
    assert status_of(reduction, tmp_path) == -signal.SIGSEGV
    assert reduction.script.strip() in reduction.issue


def test_stop_shows_what_was_found_and_ends_the_cell(shell):
    shell.run("import signal\ndef f(x):\n    signal.raise_signal(signal.SIGINT)\nwent_on = False")
    ran = shell.run("%jit_reduce f(torch.ones(2))\nwent_on = True")
    assert isinstance(ran.error, KeyboardInterrupt) and not shell["went_on"]
    assert "It was interrupted" in ran.shown


def test_save_replaces_no_other_file_unless_asked(shell, tmp_path):
    reduction = Reduction("f", script="print(1)\n", needs_values=True, values=b"new")
    script, weights = tmp_path / "model.py", tmp_path / "model.pt"
    for mine in (script, weights):
        mine.write_text("mine")
        with pytest.raises(jitlab.JitlabError, match=f"{mine.name} exists"):
            reduction.save(script)
        assert [each.read_text() for each in tmp_path.glob("model.*")] == ["mine"]
        mine.unlink()
    script.write_text("mine")
    assert "--overwrite" in str(shell.run(f"%jit_reduce --save {script} abs(1)").error)
    reduction.save(script, overwrite=True)
    reduction.save(script)  # The same again loses nothing.
    assert (script.read_text(), weights.read_bytes()) == (reduction.script, b"new")


@torch.library.custom_op("jitlab_reduce_test::bump", mutates_args=())
def bump(x: torch.Tensor) -> torch.Tensor:
    x.add_(1)
    return x.sum()


bump.register_fake(lambda x: x.new_empty(()))


@slow
def test_a_stage_that_shows_only_once_the_case_is_small_is_named():
    def f(x):
        h = x.softmax(-1)
        bump(h)
        return h.cos()

    reduction = jitlab.reduce(f, (torch.randn(5, 7),))
    assert (reduction.ops, reduction.stage) == (["jitlab_reduce_test.bump"], "aotautograd")
    assert "bump.register_fake(bump_fake)" in reduction.script


def test_a_call_that_is_not_compiled_is_told_what_was_tried():
    reduction = jitlab.reduce(lambda x: [x[:n] + 1 for n in (2, 3)], (torch.ones(4),))
    assert reduction.kind is None and "recompile for a new size" in repr(reduction)


def scale_of(x):
    return 2 if torch.compiler.is_compiling() else 3


def traced_otherwise(x, w, steps=2):
    h = x @ w
    for _ in range(steps):
        h = F.relu(h) + 1
    if h.dim() == 2:
        h = h * scale_of(h)
    return {"mean": h.mean(), "name": "loss"}


def test_a_fault_in_tracing_is_reduced_by_its_statements():
    compiled = torch.compile(traced_otherwise, backend="aot_eager")
    reduction = jitlab.reduce(compiled, (torch.randn(6, 7), torch.randn(7, 8)))
    assert (reduction.made_from, reduction.stage, reduction.confirmed) == ("source", "dynamo", True)
    assert "is_compiling" in reduction.ops and len(reduction.ops) <= 3
    assert "relu" not in reduction.script and 'backend="eager"' in reduction.script


def test_a_healthy_call_and_bad_requests(shell, tmp_path):
    shell.jit("def f(x):\n    return x.sin()\nx = torch.ones(3, requires_grad=True)")
    shell.run("f(x).sum().backward()")  # With a build for CUDA, no fork can now run a backward.
    assert "nothing to reduce" in shell.run("healthy = %jit_reduce f(x)", may_fail=False).shown
    assert (shell["healthy"].script, shell["healthy"].ops) == (None, [])
    with pytest.raises(jitlab.JitlabError, match="no script to save"):
        shell["healthy"].save(tmp_path / "repro.py")
    for line, message in {
        "f(None)": "raises in eager mode",
        "--budget 0 f(x)": "budget",
        "--timeout -1 f(x)": "`timeout` is a number of seconds",
        f"--save {tmp_path} f(x)": "name a `.py` file",
    }.items():
        assert message in str(shell.run(f"%jit_reduce {line}").error)


@slow
def test_a_spent_budget_offers_no_script_and_says_so():
    compiled = torch.compile(chain, backend=cos_of_strided_is_sin)
    reduction = jitlab.reduce(compiled, (torch.randn(3, 4), torch.randn(4, 5)), budget_s=1e-3)
    assert (reduction.kind, reduction.script, reduction.trials) == ("mismatch", None, 0)
    assert "budget ran out" in repr(reduction)


def hang_on_tanh(graph, inputs):
    while nodes_of(graph, torch.tanh):
        time.sleep(1)
    return graph


@slow
def test_a_hang_is_reduced_to_a_script_that_ends(tmp_path):
    compiled = torch.compile(lambda x: torch.tanh(x + 1), backend=hang_on_tanh)
    reduction = jitlab.reduce(compiled, (torch.ones(2),), timeout=10)
    assert (reduction.kind, reduction.ops, reduction.confirmed) == ("hang", ["tanh"], True)


def wrong_on_repeats(graph, inputs):
    """It is wrong where 40 neighbours rise in a row, which no seeded input does."""

    def run(x):
        rising = (x.diff() > 0).unfold(0, 40, 1).all(1).any() if len(x) > 40 else False
        return [each + int(rising) for each in graph(x)]

    return run


@slow
def test_real_values_go_into_a_file_only_if_needed_and_never_into_a_report(tmp_path):
    target = jitlab.jit(lambda x: x.exp(), backend=wrong_on_repeats)
    x = torch.cat([torch.randn(150), torch.linspace(0, 1, 50)])
    reduction = jitlab.reduce(target, (x,))
    assert reduction.real_inputs == ["x"] and "your real values for `x`, in a `.pt`" in repr(
        reduction
    )
    assert (status_of(reduction, tmp_path), status_of(reduction, tmp_path, "eager")) == (1, 0)
    assert torch.equal(torch.load(tmp_path / "repro.pt")["x"], x[150:])
    with pytest.raises(jitlab.JitlabError, match="a report does not keep"):
        jitlab.report(target).reductions[0].save(tmp_path / "other.py")


def bakes_in_its_first_size(graph, inputs):
    first = next(each for each in inputs if torch.is_tensor(each)).shape[0]

    def run(*args):
        size = next(each for each in args if torch.is_tensor(each)).shape[0]
        return [each * size / first for each in graph(*args)]

    return run


@slow
@pytest.mark.parametrize("is_in_the_call", [True, False])
def test_an_earlier_call_is_kept_if_the_fault_needs_it(is_in_the_call, tmp_path):
    target = jitlab.jit(lambda x: x.sin().cos(), backend=bakes_in_its_first_size)
    batches = [torch.randn(rows, 9) for rows in (11, 12, 13)]
    if is_in_the_call:
        reduction = jitlab.reduce(lambda: [target(each) for each in batches])
    else:
        target(batches[0]), target(batches[1])
        reduction = jitlab.reduce(target, (batches[2],))
    assert len(reduction.ops) == 1 and reduction.script.count(" fn(") == 2
    assert "mark_dynamic(x, 0)" in reduction.script
    assert (status_of(reduction, tmp_path), status_of(reduction, tmp_path, "eager")) == (1, 0)


def copies_its_inputs(graph, inputs):
    def run(*args):
        copies = [each.clone() for each in args]
        results = graph(*copies)
        for each, copy in zip(args, copies, strict=True):
            if copy._version:
                each.copy_(copy)
        return results

    return run


@slow
def test_inputs_that_overlap_still_do(tmp_path):
    def update(a, b):
        a.mul_(2)
        return (b.exp() + 1).sqrt()

    base = torch.randn(50)
    reduction = jitlab.reduce(
        torch.compile(update, backend=copies_its_inputs), (base[:40], base[1:41])
    )
    assert reduction.ops == ["mul_", "exp"] and reduction.script.count("as_strided") == 2
    assert (status_of(reduction, tmp_path), status_of(reduction, tmp_path, "eager")) == (1, 0)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(5, 6), nn.Sequential(nn.ReLU(), nn.Linear(6, 2))

    def forward(self, x, *, scale):
        h = self.first(x) * scale
        if h.sum() > 0:
            h = -h
        return self.rest(h)


@slow
def test_a_modules_error_in_tracing_is_reduced_by_its_statements(tmp_path):
    compiled = torch.compile(Branching(), backend="eager", fullgraph=True)
    reduction = jitlab.reduce(compiled, (torch.randn(3, 5),), {"scale": 2.0})
    assert reduction.kind == "exception" and "fullgraph=True" in reduction.script
    assert "Linear" not in reduction.script and "Data-dependent" in reduction.script_failure
    assert (status_of(reduction, tmp_path), status_of(reduction, tmp_path, "eager")) == (1, 0)


@slow
def test_a_fault_that_no_script_can_have_is_said_to_be_so():
    names = {"torch": torch}
    exec("def hidden(x):\n    return x + torch.compiler.is_compiling()", names)
    reduction = jitlab.reduce(torch.compile(names["hidden"], backend="eager"), (torch.ones(2),))
    assert reduction.script is None and "could not be reduced" in repr(reduction)
    assert "lies in tracing" in reduction.notes[0] and "cannot be read" in reduction.notes[1]


@slow
@pytest.mark.parametrize("name", ["wrong_lowering", "backward_only", "wrong_fake_strides"])
def test_a_fault_planted_in_inductor_comes_down_to_its_operation(name):
    command = [sys.executable, "-m", "benchmarks.reducing", name]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert re.match(rf"{name}: ok, \d+ to [1-3] ops", ran.stdout), ran.stderr
