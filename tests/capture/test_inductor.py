"""Kernels and their source lines, from a cold cache and from warm ones."""

import pytest
import torch

import jitlab
from jitlab.core.capture.provenance import disk_cache
from jitlab.core.torch_api import inductor

CELL = """\
%%jit --quiet
{padding}def step(x, w, v):
    h = x @ w
    h = torch.nn.functional.gelu(h)
    h = h * {unique}
    out = h @ v
    return out.square().sum()

w, v = (torch.ones(8, 8, requires_grad=True) for _ in range(2))
loss = step(torch.ones(4, 8), w, v)
"""


def lines_of(report, shift=0):
    return [
        (kernel.phase, kernel.language, [place.line - shift for place in kernel.locations])
        for kernel in report.kernels
    ]


def test_kernels_link_to_their_lines_whatever_the_cache_holds(shell, monkeypatch, tmp_path):
    unique = torch.Generator().seed() % 10**6 / 7  # No earlier run has this in the cache.
    shell.run(CELL.format(padding="", unique=unique), may_fail=False)
    assert jitlab.report().graphs[0].backward_pending
    shell.run("loss.backward()", may_fail=False)
    cold = jitlab.report()
    (graph,) = cold.graphs
    assert not (graph.cached or graph.backward_pending or cold.findings)
    assert {"optimised forward", "optimised backward"} <= set(graph.stages)
    expected = [
        ("forward", "library", [3]),
        ("forward", "c++", [4, 5]),
        ("forward", "library", [6]),
        ("forward", "c++", [7]),
        ("backward", "c++", [7]),
        ("backward", "library", [6]),
        ("backward", "library", [6]),
        ("backward", "c++", [4, 5]),
        ("backward", "library", [3]),
    ]
    assert sorted(lines_of(cold)) == sorted(expected)
    product, fused = cold.kernels[:2]
    assert (product.flops, product.nbytes) == (2 * 4 * 8 * 8, 4 * (32 + 64 + 32))
    assert "at::vec::Vectorized<float>" in fused.code
    assert fused.name in graph.programs["forward"].split("\n")[fused.program_lines[0] - 1]

    # First with the links that were kept, then as if plain torch had filled the cache.
    for shift in (1, 2):
        shell.run(CELL.format(padding="\n" * shift, unique=unique) + "loss.backward()")
        warm = jitlab.report()
        assert warm.graphs[0].cached
        assert lines_of(warm, shift) == lines_of(cold)
        cell = warm.graphs[0].location.cell
        for stage in warm.graphs[0].stages.values():
            assert {node.location.cell for node in stage.nodes} == {cell}
            assert cold.graphs[0].location.file not in stage.code
        if shift == 1:
            assert [kernel.nodes for kernel in warm.kernels] == [k.nodes for k in cold.kernels]
            monkeypatch.setattr(disk_cache, "_path", lambda text: tmp_path / "missing")
    assert (warm.kernels[0].nbytes, warm.kernels[0].flops) == (product.nbytes, product.flops)
    assert warm.kernels[1].nbytes == fused.nbytes


def test_links_are_kept_when_inductor_alone_has_the_graph_in_its_cache():
    unique = torch.Generator().seed() % 10**6 / 7

    def origins(function):
        torch.compiler.reset()
        step = jitlab.jit(function)
        step(torch.ones(4, requires_grad=True)).sum().backward()
        return [node.origin for node in jitlab.report(step).graphs[0].stages["joint"].nodes]

    # Two spellings of one ATen graph are two entries for AOTAutograd, and one for Inductor.
    cold = origins(lambda x: torch.sin(x) * unique)
    assert [origins(lambda x: x.sin() * unique) for _ in range(2)] == [cold, cold]


def test_a_fallback_operator_is_a_library_call():
    def ranked(x):
        order = x.sort().values
        return order + 1

    compiled = jitlab.jit(ranked)
    compiled(torch.ones(5))
    first = ranked.__code__.co_firstlineno
    report = jitlab.report(compiled)
    assert report.kernels[0].name == "sort"
    assert lines_of(report, first) == [("forward", "library", [1]), ("forward", "c++", [2])]


def test_a_library_call_that_works_in_place_has_its_line(monkeypatch, tmp_path):
    unique = torch.Generator().seed() % 10**6 / 7

    @torch.library.custom_op("jitlab_tests::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    def scattered(x, index):
        y = x * unique
        y = y.scatter_reduce(0, index, x, "prod")
        y = y.sin()
        bump(y)
        return y

    first = scattered.__code__.co_firstlineno
    for cached in False, True:
        torch._dynamo.reset()
        compiled = jitlab.jit(scattered)
        compiled(torch.ones(4), torch.arange(4))
        report = jitlab.report(compiled)
        assert report.graphs[0].cached == cached
        calls = [lines for _, language, lines in lines_of(report, first) if language == "library"]
        assert calls == [[2], [4]]
        monkeypatch.setattr(disk_cache, "_path", lambda text: tmp_path / "missing")


def test_the_kernels_of_a_cond_have_the_lines_of_its_branches(monkeypatch):
    def branched(x, w):
        def product(x):
            y = x @ w
            return y.sin()

        def wave(x):
            return x.cos()

        return torch.cond(x[0, 0] > 0, product, wave, (x,))

    for _ in range(2):
        torch._dynamo.reset()
        compiled = jitlab.jit(branched, options={"fx_graph_cache": False})
        compiled(torch.ones(4, 4), torch.ones(4, 4))
        report = jitlab.report(compiled)
        lines = [lines for *_, lines in lines_of(report, branched.__code__.co_firstlineno)]
        assert lines == [[2], [3], [6], [8]]
        assert [kernel.nodes for kernel in report.kernels[:3]] == [["cond"]] * 3
        assert report.kernels[0].flops == 2 * 4**3
        # The next compile has only the program's text to go by, as a log has.
        monkeypatch.setattr(inductor, "read_schedule", lambda lowering: None)


@pytest.mark.cuda
def test_cuda_kernels_are_triton_with_their_lines():
    def wave(x):
        y = x.sin()
        return (y * y).sum(dim=1)

    compiled = jitlab.jit(wave)
    compiled(torch.ones(8, 64, device="cuda", requires_grad=True)).sum().backward()
    report = jitlab.report(compiled)
    assert (report.graphs[0].device, report.findings) == ("cuda:0", [])
    first = wave.__code__.co_firstlineno
    assert lines_of(report, first) == [(p, "triton", [1, 2]) for p in ("forward", "backward")]
    assert all("@triton.jit" in kernel.code for kernel in report.kernels)
