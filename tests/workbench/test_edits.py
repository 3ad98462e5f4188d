"""Each edit costs a subprocess, so a test follows one through all that can happen to it."""

import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

import jitlab
from jitlab.core.errors import UsageError
from jitlab.core.replay.graph_spec import Layout
from jitlab.kernels.workbench import edit_kernel, kernel_source, restore_kernel
from jitlab.kernels.workbench.other_sizes import OpenSizes

CELL = """
%%jit --no-dynamic
def step(x):
    return x * 3
x = torch.randn(100)
step(x);
"""


def triple(x):
    return x * 3


def compiled(function, *args, **options):
    f = jitlab.jit(function, **options)
    f(*args)
    return f


def changed(source, old, new):
    assert old in source
    return source.replace(old, new)


def starting_with(source, statement):
    return source.replace("{", "{\n" + statement, 1)


def codes(f):
    return [finding.code for finding in jitlab.report(f).findings if "edit" in finding.code]


def new_cache_files_with(text, since):
    files = (Path(top, name) for top, _, names in os.walk(cache_dir()) for name in names)
    sources = (file for file in files if file.suffix in (".cpp", ".py"))
    return [f for f in sources if f.stat().st_mtime >= since and text in f.read_text()]


def edit_cell(shell, line):
    cells = []
    shell.ipython.set_next_input = cells.append
    shell.run(f"%jit_kernel {line}", may_fail=False)
    return cells[0]


@pytest.fixture(scope="module")
def inductor():
    return compiled(triple, torch.randn(100))


@pytest.fixture
def own():
    return compiled(triple, torch.randn(100), backend="jitlab")


def test_an_accepted_edit_runs_in_its_own_function_only_until_it_is_dropped(shell):
    shell.run(CELL, may_fail=False)
    step, x = shell["step"], shell["x"]
    twin = compiled(triple, x)  # The same program, from torch's cache.
    cell, mark, start = edit_cell(shell, "step"), uuid.uuid4().hex, time.time()
    assert cell == f"%%jit_kernel step cpp_fused_mul_0\n{jitlab.report(step).kernels[0].code}"

    shown = shell.run(changed(cell, "(3.0)", f"(3.00003 /* {mark} */)"), may_fail=False).shown
    assert shown.startswith("Accepted: the edit matches `cpp_fused_mul_0` to within")
    assert re.search(r"Original [\d.]+ .s, edited [\d.]+ .s", shown)
    assert torch.equal(step(x), x * 3.00003)
    assert torch.equal(twin(x), x * 3)
    assert new_cache_files_with(mark, start - 1) == []
    [kernel] = jitlab.report(step).kernels
    assert kernel.edited
    assert mark in kernel.code
    assert codes(step) == ["kernel-edited"]
    assert not jitlab.report(twin).kernels[0].edited

    shell.run("step(x[:50])", may_fail=False)
    assert codes(step) == ["edit-dropped", "kernel-edited"]
    assert [kernel.edited for kernel in jitlab.report(step).kernels] == [True, False]

    shell.run(CELL, may_fail=False)
    assert torch.equal(shell["step"](x), x * 3)
    [dropped] = jitlab.report(shell["step"]).findings
    assert "afresh, which dropped your edit of `cpp_fused_mul_0` (In[4] line 1)" in dropped.message
    shell.run(CELL, may_fail=False)
    assert codes(shell["step"]) == []


def test_a_compile_error_points_at_the_cells_line(shell):
    shell.run(CELL, may_fail=False)
    cell = edit_cell(shell, "step").replace("(3.0)", "(three)", 1)
    line = 1 + cell[: cell.index("three")].count("\n")
    shown = shell.run(cell, may_fail=False).shown
    assert re.match(rf"Does not compile: line {line}: .*three.*\n  {line} \| .*\(three\)", shown)
    assert "The original is still in place." in shown


@pytest.mark.parametrize(
    ("edit", "outcome", "message"),
    [
        (lambda s: changed(s, "(3.0)", "(4.0)"), "wrong", "`out_ptr0` differs in 100 of 100"),
        (lambda s: starting_with(s, "*(volatile int*)0 = 1;"), "crashed", "SIGSEGV"),
        (lambda s: starting_with(s, "for (volatile int i = 1; i;) {}"), "timed-out", "not return"),
    ],
    ids=["wrong", "crashing", "hanging"],
)
def test_a_bad_edit_leaves_the_original(inductor, edit, outcome, message):
    name, source = kernel_source(inductor)
    result = edit_kernel(inductor, name, edit(source), timeout=2 if outcome == "timed-out" else 60)
    assert result.outcome == outcome
    assert message in result.message
    x = torch.randn(100)
    assert torch.equal(inductor(x), x * 3)
    assert kernel_source(inductor) == (name, source)
    assert codes(inductor) == []


def test_jitlabs_c_is_edited_within_a_tolerance_and_restored(own):
    name, source = kernel_source(own)
    result = edit_kernel(own, name, changed(source, "3.0f", "3.01f"), tolerance=0.01)
    assert result.outcome == "accepted"
    assert result.original_s > 0
    x = torch.randn(100)
    assert torch.equal(own(x), x * 3.01)
    assert name in restore_kernel(own).message
    assert torch.equal(own(x), x * 3)
    assert kernel_source(own) == (name, source)
    assert codes(own) == []
    assert restore_kernel(own).message == "there was no edit."


def test_a_right_answer_with_a_stray_write_is_wrong(own):
    name, source = kernel_source(own)
    result = edit_kernel(own, name, starting_with(source, "out0[100] = 0;"))
    assert (result.outcome, result.message) == ("wrong", "the edit writes past the end of `out0`.")


def test_a_previews_triton_is_edited_under_the_interpreter():
    pytest.importorskip("triton")
    f = compiled(triple, torch.randn(100), backend="aot_eager")
    [before] = jitlab.triton_preview(f)
    result = edit_kernel(f, before.name, changed(before.code, "tmp0 * tmp1", "tmp0 + tmp0 + tmp0"))
    assert (result.outcome, result.original_s, result.edited_s) == ("accepted", None, None)
    [after] = jitlab.report(f).previews
    assert after.edited
    assert "arith.mulf" in before.artifacts["ttir"]
    assert "arith.mulf" not in after.artifacts["ttir"]
    restore_kernel(f, before.name)
    assert jitlab.report(f).previews == [before]


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["inductor", "jitlab"])
@pytest.mark.parametrize(
    ("statement", "outcome", "message"),
    [
        ("oops = = 1", "compile-error", "invalid syntax"),
        ("oops = tl.arange(0, 3)", "compile-error", "power of 2"),
        ("return", "wrong", "is nan, but"),
        ("while tl.program_id(0) >= 0: pass", "timed-out", "did not return"),
    ],
)
def test_bad_triton(generator, statement, outcome, message):
    f = compiled(triple, torch.randn(100), backend="aot_eager")
    [kernel] = jitlab.triton_preview(f, backend=generator)
    lines = kernel.code.split("\n")
    at = next(n for n, line in enumerate(lines) if "tl.store" in line)
    lines.insert(at, f"    {statement}")
    result = edit_kernel(f, kernel.name, "\n".join(lines), timeout=5)
    assert result.outcome == outcome
    assert message in result.message
    assert result.line == (at + 1 if outcome == "compile-error" else None)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "jitlab"])
def test_a_backward_kernel_with_dynamic_sizes(backend):
    x = torch.randn(6, 10, requires_grad=True)
    f = jitlab.jit(lambda x: (x @ x.T).sin() * 3, backend=backend, dynamic=True)
    f(x).sum().backward()
    name, source = next((k.name, k.code) for k in jitlab.report(f).kernels if k.phase == "backward")
    result = edit_kernel(f, name, changed(source, "3.0", "3.00003"), phase="backward")
    assert result.outcome == "accepted"
    assert "dynamic sizes" in result.notes[-1]
    [gradient] = torch.autograd.grad(f(x).sum(), x)
    assert not torch.equal(gradient, x.grad)
    torch.testing.assert_close(gradient, x.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_buffer_that_nothing_reads_may_differ():
    f = compiled(lambda x: x - x.amax(1, keepdim=True), torch.randn(4, 64))
    name, source = kernel_source(f)
    result = edit_kernel(f, name, source[: source.rindex("}")] + "out_ptr0[0] = 1e9;\n}")
    assert result.outcome == "accepted"
    assert "`out_ptr0` differs, but nothing reads it." in result.notes


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["inductor", "jitlab"])
def test_triton_is_timed_and_swapped_on_a_gpu(backend):
    x = torch.randn(100, device="cuda")
    f = compiled(triple, x, backend=backend)
    name, source = kernel_source(f)
    result = edit_kernel(f, name, changed(source, "3.0,", "3.00003,"))
    assert result.outcome == "accepted"
    assert result.edited_s > 0
    assert torch.equal(f(x), x * 3.00003)
    restore_kernel(f)
    assert torch.equal(f(x), x * 3)


def test_an_ambiguous_name_is_spelt_out(shell):
    shell.run(CELL.replace("%%jit", "%%jit --backend jitlab") + "step(x[:50]);", may_fail=False)
    first, second = jitlab.report(shell["step"]).kernels
    spelling = f"{second.name} --graph {second.graph} --phase forward"
    assert spelling in str(shell.run(f"%jit_kernel step {first.name}").error)
    assert edit_cell(shell, f"step {spelling}") == f"%%jit_kernel step {spelling}\n{second.code}"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"kernel": "c_fused_mul"}, "Did you mean 'c_fused_mul_0'"),
        ({"kernel": None, "graph": "nine"}, "Unknown graph 'nine'"),
        ({"kernel": None, "phase": "backward"}, "Unknown phase 'backward'"),
        ({"kernel": None, "tolerance": -1}, "relative error"),
        ({"kernel": None, "timeout": 0}, "above zero"),
    ],
)
def test_bad_requests_are_explained(own, request_, message):
    with pytest.raises(UsageError, match=message):
        edit_kernel(own, source="", **request_)


def test_what_has_no_source_says_so():
    x = torch.randn(4, 4)
    with pytest.raises(UsageError, match="Call it first"):
        kernel_source(jitlab.jit(triple))
    with pytest.raises(UsageError, match="no generated kernel"):
        kernel_source(compiled(lambda x: x * 3, x, backend="aot_eager"))
    product = compiled(lambda x: x @ x, x.double(), backend="jitlab")
    with pytest.raises(UsageError, match="library call"):
        kernel_source(product, jitlab.report(product).kernels[0].name)


def six(x):
    return x.clamp(0, 6) + 1


def without_upper_bound(source):
    return changed(source, "6.0f", "1e30f")


def test_an_edit_is_tried_beyond_ordinary_values_unless_told_not_to(shell):
    shell.names["f"] = six
    shell.run('fast = jitlab.jit(f, backend="jitlab"); x = torch.randn(100); fast(x);')
    # The inspector's Edit button names the target as its report does.
    cell = without_upper_bound(edit_cell(shell, "six"))
    shown = shell.run(cell, may_fail=False).shown
    assert shown.startswith("Wrong") and "made-up inputs, with values of about 30" in shown
    head, source = cell.split("\n", 1)
    shown = shell.run(f"{head} --on fast(x * 0.5) --no-made-up\n{source}", may_fail=False).shown
    assert shown.startswith("Accepted") and "on your call alone" in shown
    assert shell["fast"](torch.full((100,), 9.0))[0] == 10


def test_an_edit_that_is_wrong_only_on_the_users_data_is_refused(own):
    name, source = kernel_source(own)
    x = torch.full((100,), 1234.5)
    edit = starting_with(source, "if (in0[7] == 1234.5f) return;")
    result = edit_kernel(own, name, edit, on=(own, (x,)))
    assert result.outcome == "wrong" and "your own call" in result.notes[0]
    with pytest.raises(UsageError, match="does not run"):
        edit_kernel(own, name, edit, on=(triple, (x,)))


def test_an_edit_is_tried_on_larger_integers():
    x, n = torch.randn(100), torch.randint(9, (100,))
    f = compiled(lambda x, n: x * (n * n), x, n, backend="jitlab")
    name, source = kernel_source(f)
    edit, count = re.subn(r"\b(\w+) \* \1\b", r"\1", source)
    result = edit_kernel(f, name, edit)
    assert count and result.outcome == "wrong" and "integers below" in result.notes[0]


def test_other_sizes_keep_to_the_guards():
    def f(x, y):
        return x.view(-1, 4).sin() + y.sum() if len(x) % 8 == 0 and len(y) < len(x) else x

    target = compiled(f, torch.ones(16), torch.ones(5), backend="aot_eager", dynamic=True)
    (graph,) = jitlab.report(target).graphs
    layouts = [16, Layout((16,), (1,), torch.float32, "cpu")]
    layouts += [5, Layout((5,), (1,), torch.float32, "cpu")]
    larger, smaller = OpenSizes.of(graph, "forward").input_sets(layouts)
    assert larger.name == "`x.shape[0]` = 32 and `y.shape[0]` = 13"
    assert [each.shape for each in smaller.layouts[1::2]] == [(8,), (2,)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "jitlab"])
def test_an_edit_that_fixes_a_dynamic_size_is_wrong(backend):
    f = compiled(triple, torch.randn(96), backend=backend, dynamic=True)
    name, source = kernel_source(f)
    size = re.search(r"(?:int64_t|i64) (ks0|s\d+)", source)[1]
    result = edit_kernel(f, name, starting_with(source, f"if ({size} != 96) return;"))
    assert result.outcome == "wrong" and "`x.shape[0]` = " in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "jitlab"])
def test_a_right_edit_survives_indices_and_large_values(backend):
    def lookup(table, index):
        return (table[index] * 3).sin().softmax(-1)

    f = compiled(lookup, torch.randn(20, 64), torch.randint(20, (4000,)), backend=backend)
    name, source = kernel_source(f)
    result = edit_kernel(f, name, changed(source, "3.0", "3.0000002"))
    assert result.outcome == "accepted" and "integers below 20" in result.notes[-1]


@pytest.mark.slow
def test_an_edit_that_loses_nan_is_wrong():
    f = compiled(triple, torch.randn(100), backend="jitlab")
    name, source = kernel_source(f)
    guard = "for (int i = 0; i < 100; i++) if (in0[i] != in0[i]) return;"
    result = edit_kernel(f, name, starting_with(source, guard))
    assert result.outcome == "wrong" and "NaN and infinities" in result.notes[0]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's schedstat")
def test_a_busy_machine_gets_no_verdict(own):
    name, source = kernel_source(own)
    spin = [sys.executable, "-c", "while True: pass"]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen(spin) as hog:
        try:
            result = edit_kernel(own, name, source + "// Edited.")
        finally:
            hog.kill()
            os.sched_setaffinity(0, cores)
    assert (result.outcome, result.verdict, result.interval) == ("accepted", None, None)
    assert "no verdict" in repr(result) and "machine was busy" in repr(result)


def test_a_product_in_a_run_of_a_frozen_model_can_be_edited():
    layers = torch.nn.Linear(40, 48), torch.nn.Tanh(), torch.nn.BatchNorm1d(48), torch.nn.Softmax(1)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(24, 40)
    with torch.no_grad():
        f = compiled(model, x, backend="jitlab", options={"freezing": True})
        before = f(x)
        kernels = jitlab.report(f).kernels
        name, source = next((k.name, k.code) for k in kernels if "multiply" in k.code)
        assert edit_kernel(f, name, changed(source, "v0 + v1", "v0 - v1")).outcome == "wrong"
        nudged = changed(source, "v0 + v1", "v0 * 1.000001f + v1")
        assert edit_kernel(f, name, nudged).outcome == "accepted"
        assert not f(x).equal(before)
        restore_kernel(f, name)
        assert f(x).equal(before)
