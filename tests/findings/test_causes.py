"""One finding for each cause, the costliest first, in library code too."""

import sys
import textwrap

import pytest
import torch

import jitlab
from jitlab.widgets.findings import findings_html, findings_text

LIBRARY = """
    import torch
    from torch import nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act, self.down = nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)

        def forward(self, x):
            return self.down(self.act(self.up(x)))

    class Encoder(nn.Module):
        def __init__(self, layerdrop=0.1, verbose=True):
            super().__init__()
            self.layerdrop, self.verbose = layerdrop, verbose
            self.layers = nn.ModuleList(Layer() for _ in range(2))

        def stack(self, x):
            for layer in self.layers:
                if self.training and self.layerdrop > 0 and torch.rand([]) < self.layerdrop:
                    continue
                x = layer(x)
            return x

        def forward(self, x):
            x = self.stack(x.sin())
            if self.verbose:
                print(end="")
            return x.cos()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "encoders.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "encoders", raising=False)


def causes(report):
    return [f for f in report.findings if f.severity != "info" and f.caused_by is None]


ENCODER = "import encoders\nnet = encoders.Encoder()\n{}\nnet(torch.ones(2, 8))"


def test_each_break_in_a_library_is_a_cause_with_a_way_around(shell, library):
    report = shell.jit(ENCODER.format("pass"))
    by_kind = {finding.cause.kind: finding for finding in causes(report)}
    assert set(by_kind) == {"random-branch", "print"}
    assert {finding.location.line for finding in by_kind.values()} == {5}
    assert "torch.rand([])" in by_kind["random-branch"].culprit_source
    assert "`net.layerdrop = 0" in by_kind["random-branch"].fix
    assert "`net.verbose = False`" in by_kind["print"].fix
    assert shell.jit(ENCODER.format("net.layerdrop, net.verbose = 0, False")).findings == []


def test_consequences_are_folded_under_their_cause_in_text_and_html(shell, library):
    report = shell.jit(ENCODER.format("net.verbose = False"))
    cause, *rest = report.findings
    assert rest and all(finding.caused_by is cause for finding in rest)
    assert "not-compiled" in [finding.code for finding in rest]
    heads = [line for line in findings_text(report.findings).splitlines() if line[0] != " "]
    assert len(heads) == 1
    assert findings_html(report.findings).count("<details>") == 1


def test_causes_survive_saving(shell, library, tmp_path):
    report = shell.jit(ENCODER.format("pass"))
    report.save(tmp_path / "run.json")
    assert findings_text(jitlab.load(tmp_path / "run.json").findings) == findings_text(
        report.findings
    )


TWO_BREAKS = """
    def _cheap(x):
        print(end="")
        return x + 1
    def _costly(x, w):
        for _ in range({steps}):
            x = x @ w
            print(end="")
        return x
    def f(x, w):
        x = _cheap(x @ w)
        return _costly(x, w)
    w = torch.eye(256)
    f(w, w)
"""


@pytest.mark.parametrize("steps", [1, 3, 9])
def test_the_costliest_cause_is_first_with_its_share_of_the_products(shell, steps):
    first, second = causes(shell.jit(TWO_BREAKS.format(steps=steps)))
    assert (first.location.line, second.location.line) == (8, 3)
    assert first.cost.eager_share == pytest.approx(steps / (steps + 1), abs=0.05)
    assert second.cost.eager_share < 0.05 and not first.cost.measured


@pytest.mark.parametrize("first", ["x = x.sin()", "pass"])
def test_a_break_costs_the_graphs_beyond_the_one_that_the_call_would_have(shell, first):
    report = shell.jit(f"""
        def _inner(x):
            x = x.cos()
            print(end="")
            return x.exp()
        def f(x):
            {first}
            return _inner(x)
        f(torch.ones(2))
    """)
    [cause] = causes(report)
    assert f"; {len(report.graphs) - 1} more graph" in cause.cost.text


def test_after_a_profile_the_cost_is_measured_time(shell):
    shell.jit(TWO_BREAKS.format(steps=9))
    shell.run("profile = %jit_profile f(w, w)", may_fail=False)
    costs = [finding.cost for finding in causes(jitlab.report(shell["f"])) if finding.cost]
    split = shell["profile"].split
    assert all(cost.measured for cost in costs)
    assert sum(c.eager_share for c in costs) == pytest.approx(split.eager_s / split.total_s)


def test_a_break_beside_no_tensor_work_is_no_warning(shell):
    report = shell.jit("def f(n):\n    print(end='')\n    return n + 1\nf(1)")
    assert report.breaks and {finding.severity for finding in report.findings} == {"info"}


def test_the_guard_that_the_user_changed_is_blamed(shell):
    report = shell.jit("""
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        net(torch.ones(8, 4)), net(torch.ones(1, 4))
        net.eval()(torch.ones(8, 4))
    """)
    assert [f.cause.kind for f in report.findings] == ["special-size", "train-mode"]
    assert all("5 of its 8 compiles are left" in f.message for f in report.findings)


def test_a_parameters_shape_is_named_as_what_stays_static(shell):
    cell = """
        def f(w):
            return w.sin().sum()
        for n in range(2, 6):
            f(nn.Parameter(torch.ones(n)))
    """
    [finding] = causes(shell.jit(cell, "--dynamic"))
    assert "force_parameter_static_shapes = False" in finding.fix
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        assert len(shell.jit(cell, "--dynamic").graphs) == 1


def test_the_key_that_differs_is_named(shell):
    report = shell.jit("""
        def f(batch):
            return sum(value.sum() for value in batch.values())
        x = torch.ones(2)
        f({"ids": x, "mask": x + 1}), f({"ids": x, "labels": x + 1})
    """)
    assert "labels" in report.findings[0].message


def test_the_report_grows_in_step_with_the_recompiles(shell, tmp_path):
    def size(calls):
        cell = f"def f(x, s):\n    return x + len(s)\nfor n in range({calls}):\n"
        with torch._dynamo.config.patch(recompile_limit=99):
            report = shell.jit(f"{cell}    f(torch.ones(1), 'a%d' % n)", "--backend eager")
        assert len(report.graphs) == calls
        report.save(tmp_path / "run.json")
        return (tmp_path / "run.json").stat().st_size

    assert size(60) < 3.5 * size(20)


BLOCKS = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
        def forward(self, x):
            return x + self.fc(x).relu()
    net = nn.Sequential()
    net.blocks = nn.ModuleList(Block() for _ in range(4))
    def run(x):
        for block in net.blocks:
            x = block(x)
        return x
    x = torch.ones(2, 4, requires_grad=True)
"""


def test_a_module_list_shares_one_graph_and_is_the_fix_for_repeated_ones(shell):
    shell.run(BLOCKS + "    a, b, c, d = net.blocks\n    eager = run(x)", may_fail=False)
    apart = shell.jit("run(x)", "a b c d")
    assert [finding.code for finding in apart.findings] == ["repeated-graph"]
    shared = shell.jit("y = run(x)", "net.blocks")
    assert (len(shared.graphs), shared.findings) == (1, [])
    torch.testing.assert_close(shell["y"], shell["eager"])
    assert jitlab.check(shell["run"], (shell["x"],)).ok
    jitlab.unjit(shell["net"].blocks)
    assert all(block._compiled_call_impl is None for block in shell["net"].blocks)


def test_an_unrolled_loop_is_found_and_its_fix_removes_it(shell):
    body = "def {}step(h):\n    return (h * 0.9 + 1).tanh()\n"
    loop = "def {}scan(h):\n    for _ in range(60):\n        h = {}step(h)\n    return h\n"
    cell = body.format("_") + loop.format("", "_") + "scan(torch.ones(2))"
    [finding] = shell.jit(cell, "--backend eager").findings
    assert (finding.code, finding.location.line) == ("unrolled-loop", 5)
    assert "60 steps" in finding.message
    cell = body.format("") + loop.format("_", "") + "_scan(torch.ones(2))"
    assert shell.jit(cell, "--backend eager").findings == []


def test_complex_arithmetic_is_unfused_and_real_arithmetic_is_not(shell):
    cell = "def f(z, w):\n    return {}\nz = torch.ones(4, dtype={})\nf(z, z + 1)"
    findings = shell.jit(cell.format("z * w * w", "torch.cfloat"), "--backend inductor").findings
    assert [(f.code, f.location.line) for f in findings] == [("unfused", 3)]
    assert shell.jit(cell.format("z * w * w", "torch.float"), "--backend inductor").findings == []


def test_a_cache_that_dynamo_ignores_is_a_warning_at_its_call(shell):
    cell = """
        import functools
        @functools.cache
        def _noise(n):
            return torch.randn(n)
        def f(x):
            return x + _noise(2)
        a, b = f(torch.ones(2)), f(torch.ones(2))
    """
    [finding] = shell.jit(cell).findings
    assert (finding.code, finding.location.line, finding.culprit.line) == ("compile-warning", 7, 3)
    assert not torch.equal(shell["a"], shell["b"])


def test_sizes_that_were_equal_by_chance_are_named_and_the_setting_works(shell):
    cell = "def f(x):\n    return x.sum(0)\nf(torch.ones(4, 4)), f(torch.ones(4, 6))"
    [finding] = shell.jit(cell, "--dynamic").findings
    assert "use_duck_shape = False" in finding.fix
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        assert shell.jit(cell, "--dynamic").findings == []


def test_an_exception_of_the_trace_is_blamed_on_the_line_that_raised_it(shell):
    report = shell.jit("""
        def _aligned(x):
            return x.clone() if x.data_ptr() % 16 else x
        def f(x):
            return _aligned(x + 1).sin()
        f(torch.ones(2))
    """)
    assert [(f.cause.kind, f.location.line) for f in causes(report)] == [("memory-address", 3)]
