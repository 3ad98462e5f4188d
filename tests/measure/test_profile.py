import json
import time
from collections import OrderedDict

import msgspec
import pytest
import torch

import jitlab
from jitlab.core.report import Report
from jitlab.core.targets.target import find
from jitlab.widgets import charts


def mlp(x, w):
    h = x @ w
    g = h.sin() * h
    return g.sum(1)


FIRST = mlp.__code__.co_firstlineno


@pytest.fixture(scope="module")
def profiled():
    target, args = jitlab.jit(mlp), (torch.randn(64, 32), torch.randn(32, 16, requires_grad=True))
    target(*args).sum().backward()
    before = [dict(program.namespace) for program in find(target).programs()]
    result = jitlab.profile(target, args, backward=True, budget_s=0.1)
    assert [program.namespace for program in find(target).programs()] == before
    return target, result


def test_every_kernel_has_a_row_with_no_recompile(profiled):
    target, result = profiled
    report = jitlab.report(target)
    assert len(report.graphs) == 1 and report.profiles == [result]
    rows = {(row.graph, row.phase, row.name) for row in result.kernels if row.kind != "eager"}
    assert rows == {(kernel.graph, kernel.phase, kernel.name) for kernel in report.kernels}
    assert {row.kind for row in result.rows} == {"kernel", "library", "guards", "wrapper"}
    assert sum(row.time_s for row in result.rows) == pytest.approx(result.total_s)
    assert sum(row.share for row in result.rows) == pytest.approx(1)
    assert all(row.time_s > 0 and row.calls == 1 and row.code for row in result.kernels)


def test_a_matrix_product_has_its_flops_bytes_and_line(profiled):
    (row,) = [r for r in profiled[1].rows if (r.kind, r.phase) == ("library", "forward")]
    assert (row.flops, row.nbytes) == (2 * 64 * 32 * 16, 4 * (64 * 32 + 32 * 16 + 64 * 16))
    assert [location.line for location in row.locations] == [FIRST + 1]


def test_lines_have_eager_beside_compiled(profiled):
    result = profiled[1]
    assert [line.source for line in result.lines] == [
        "h = x @ w",
        "g = h.sin() * h",
        "return g.sum(1)",
    ]
    assert all(line.eager_s > 0 and line.compiled_s > 0 for line in result.lines)
    eager_s = sum(line.eager_s for line in result.lines) + result.eager_elsewhere_s
    assert eager_s == pytest.approx(result.eager_s)
    compiled_s = sum(line.compiled_s for line in result.lines)
    assert compiled_s == pytest.approx(sum(row.time_s for row in result.kernels))


def test_backward_time_goes_to_the_line_that_made_the_node():
    # As in a library: a line of the user's own would be given the time itself.
    dawdle = compile("lambda _, gradient: sleep(0.02) or gradient", "<frozen library>", "eval")

    class Dawdle(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(eval(dawdle, {"sleep": time.sleep}))

    def f(x):
        y = Dawdle.apply(x)
        return y.cos()

    x = torch.ones(2, requires_grad=True)
    result = jitlab.profile(jitlab.jit(f, backend="eager"), (x,), backward=True, budget_s=0.02)
    slowest = max(result.lines, key=lambda line: line.eager_s)
    assert slowest.source == "y = Dawdle.apply(x)" and slowest.eager_s > result.eager_s / 2


def test_the_trace_is_chrome_json(profiled, tmp_path):
    profiled[1].save_trace(tmp_path / "trace.json")
    whole, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(e["name"] for e in events) == sorted(row.name for row in profiled[1].kernels)
    assert all(e["ph"] == "X" and 0 <= e["ts"] <= whole["dur"] - e["dur"] for e in events)
    assert events[0]["args"]["source"] == [f"test_profile.py:{FIRST + 1}"]


def test_the_roofline_marks_estimates_and_the_result_survives_saving(profiled):
    target, result = profiled
    roof, *points = charts.figures(result)[-1].data
    assert roof.name.startswith("measured") and max(roof.y) == result.machine.flops_per_s
    assert points and all("estimated" in trace.name for trace in points)
    saved = msgspec.json.decode(msgspec.json.encode(jitlab.report(target)), type=Report)
    assert saved.profiles == [result]


def test_operators_outside_any_program_have_rows():
    def f(x):
        h = x @ x
        torch._dynamo.graph_break()
        return (h @ x).t()

    result = jitlab.profile(jitlab.jit(f, backend="aot_eager"), (torch.ones(8, 8),), budget_s=0.05)
    (row,) = result.kernels
    assert (row.name, row.kind, row.calls, row.flops) == ("aten::mm", "eager", 2, 2 * 2 * 8**3)
    assert [row.calls for row in result.rows if row.kind == "guards"] == [2]


def test_a_kernels_row_names_its_module():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    net = jitlab.jit(torch.nn.Sequential(OrderedDict(body=layers)), backend="jitlab")
    result = jitlab.profile(net, (torch.ones(8, 8),), budget_s=0.02)
    named = {path.partition(".")[2] for row in result.kernels for path in row.modules}
    assert named == {"body.0", "body.1"} and "body[1]" in repr(result)


def test_source_text_stays_text():
    def f(x):
        return x + len("<b>$a$</b>")

    result = jitlab.profile(jitlab.jit(f, backend="eager"), (torch.ones(2),), budget_s=0.02)
    page = result._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;$a$" in page and "<b>$a$" not in page
    assert "&lt;b&gt;&#36;a" in charts.figures(result)[1].layout.yaxis.ticktext[0]
