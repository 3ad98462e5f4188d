import io
import subprocess
import sys

import pytest
import torch
from torch._dynamo.precompile_context import PrecompileContext

import jitlab

pytestmark = pytest.mark.usefixtures("precompiling")


@pytest.fixture
def precompiling(program):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def square(x):
    return x @ x


def two_graphs(x):
    y = x @ x
    torch._dynamo.graph_break()
    return y @ x


def noisy(x):
    print(end="")
    return x @ x


def both(logged, run):
    """The live report of `run`, and that of its log."""
    torch._dynamo.reset()
    with jitlab.record() as live:
        log = logged(run)
    reports = live, jitlab.load(log)
    assert [report.gaps for report in reports] == [[], []]
    return reports


def test_aot_compile_and_the_loading_of_its_result(logged, tmp_path):
    x = torch.ones(2, 2)

    def run():
        made = torch.compile(square, fullgraph=True).aot_compile(((x,), {}))
        made.save_compiled_function(str(tmp_path / "square.bin"))
        content = io.BytesIO((tmp_path / "square.bin").read_bytes())
        assert torch.equal(torch.compiler.load_compiled_function(content)(x), x @ x)
        torch.compile(square, backend="eager")(x)

    live, log = both(logged, run)
    assert [graph.function for graph in live.graphs] == ["square"] * 3
    for report in live, log:
        made, loaded, plain = report.graphs
        assert [graph.precompiled for graph in report.graphs] == ["made", "loaded", ""]
        assert "dynamo" in made.stages and "Inductor" in made.phases and not plain.kernels
        assert (made.cache.state, loaded.cache.state) == ("miss", "hit")
        for graph in made, loaded:
            [kernel] = graph.kernels
            assert kernel.locations[0].line == square.__code__.co_firstlineno + 1
            assert graph.backend == "inductor" and "x" in {guard.source for guard in graph.guards}
        assert {finding.code for finding in report.findings} <= {"from-log"}


@pytest.mark.slow
def test_aot_compile_as_the_first_compile_of_a_process():
    script = """if True:
        import torch, jitlab
        with jitlab.record() as report:
            torch.compile(lambda x: x @ x, fullgraph=True).aot_compile(((torch.ones(2, 2),), {}))
        [graph] = report.graphs
        assert "dynamo" in graph.stages and not report.findings, report.findings
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_aot_compile_that_fails(logged):
    def run():
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(noisy, fullgraph=True).aot_compile(((torch.ones(2, 2),), {}))

    for report in both(logged, run):
        [finding] = [each for each in report.findings if each.severity == "error"]
        assert finding.location.line == noisy.__code__.co_firstlineno + 1


def test_a_package_with_two_versions_of_two_frames(logged):
    def run():
        compiled = torch.compile(two_graphs)
        for dtype in torch.float32, torch.float64:
            compiled(torch.ones(2, 2, dtype=dtype))

    with torch._dynamo.config.patch(caching_precompile=True):
        PrecompileContext.clear()
        run()
        PrecompileContext.save_to_dynamo_cache()
        with torch.compiler.set_stance("fail_on_recompile"):
            reports = both(logged, run)
        PrecompileContext.clear()
    for report in reports:
        assert [(g.function, g.precompiled) for g in report.graphs] == [
            ("two_graphs", "loaded")
        ] * 4
        for graph, dtype in zip(report.graphs, ["float32", "float64"] * 2, strict=True):
            assert graph.stages["forward"].nodes[0].dtype == dtype
            assert any(dtype in guard.code for guard in graph.guards)
        assert {finding.code for finding in report.findings} <= {"from-log"}
