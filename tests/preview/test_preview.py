"""One subprocess previews every graph of `cases`, and the tests share its answer."""

import gc
import inspect
import re
import sys
import weakref

import pytest
import torch

import jitlab
from jitlab.core.errors import JitlabError, UsageError
from jitlab.kernels.preview.verify import against_eager

pytest.importorskip("triton")


def cases(kind, x):
    if kind == "pointwise":
        return torch.erf(x) * 2  # pointwise
    if kind == "reduction":
        return x.softmax(-1).amax(0)  # reduction
    if kind == "backward":
        return x.sin()  # backward
    if kind == "dynamic":
        return x.log() / x.shape[0]  # dynamic
    return x * torch.tensor([float(n) for n in range(32)]) + torch.tensor(1.5)  # constant


def line_of(kind):
    lines, first = inspect.getsourcelines(cases)
    return first + next(n for n, line in enumerate(lines) if line.endswith(f"# {kind}\n"))


@pytest.fixture(scope="module")
def target():
    f = jitlab.jit(cases, backend="aot_eager", dynamic=False)
    f("pointwise", torch.randn(1000))
    f("reduction", torch.randn(4, 1500))
    f("backward", torch.randn(64, requires_grad=True))
    varying = torch.rand(5, 7)
    torch._dynamo.mark_dynamic(varying, 0)
    f("dynamic", varying)
    f("constant", torch.randn(4, 32))
    return f


@pytest.fixture(scope="module")
def steps():
    return []


@pytest.fixture(scope="module")
def preview(target, steps):
    return jitlab.triton_preview(target, run=True, progress=lambda text, _: steps.append(text))


def kernels_of(preview, kind, phase="forward"):
    return [k for k in preview if k.locations[0].line == line_of(kind) and k.phase == phase]


@pytest.mark.parametrize(
    ("kind", "phase", "in_triton", "in_ptx"),
    [
        ("pointwise", "forward", "libdevice.erf(", "fma.rn"),
        ("reduction", "forward", "R0_BLOCK", "shfl.sync"),
        ("backward", "forward", "tl_math.sin(", "st.global"),
        ("backward", "backward", "tl_math.cos(", "st.global"),
        ("dynamic", "forward", "ks0", "div."),
        ("constant", "forward", "tl.load(in_ptr1", "0f3FC00000"),  # 1.5
    ],
)
def test_each_kind_of_graph_reaches_ptx(preview, kind, phase, in_triton, in_ptx):
    kernel = kernels_of(preview, kind, phase)[0]
    assert (kernel.language, kernel.preview) == ("triton", "sm_90")
    assert in_triton in kernel.code
    assert f"tt.func public @{kernel.name}" in kernel.artifacts["ttir"]
    assert "cuda:90" in kernel.artifacts["ttgir"]
    assert ".target sm_90" in kernel.artifacts["ptx"]
    assert in_ptx in kernel.artifacts["ptx"]
    assert 0 < kernel.launch["registers"] <= 255
    assert f'"ttg.num-warps" = {kernel.launch["warps"]} ' in kernel.artifacts["ttgir"]


def test_only_a_static_size_is_written_into_the_kernel(preview):
    assert "xnumel = 1000" in kernels_of(preview, "pointwise")[0].code
    assert not re.search(r"xnumel = \d", kernels_of(preview, "dynamic")[0].code)


def test_only_a_reduction_across_warps_needs_shared_memory(preview):
    assert kernels_of(preview, "pointwise")[0].launch["shared_bytes"] == 0
    assert kernels_of(preview, "reduction")[0].launch["shared_bytes"] > 0


def test_the_interpreted_kernels_match_eager(preview):
    assert preview.problems == []
    compared = [[each.subject for each in graph] for graph in preview.comparisons.values()]
    assert compared == [["output 0"]] * 2 + [["output 0", "x.grad"]] + [["output 0"]] * 2
    agreements = {each.agreement for graph in preview.comparisons.values() for each in graph}
    assert agreements <= {"equal", "close"}


def test_a_wrong_kernel_would_be_noticed_even_under_a_logarithm(target):
    from jitlab.core.targets.target import find

    graph = find(target).journal.compiles[3].graphs.spec
    [output] = against_eager(graph, lambda size, x: [x.log() / (size + 1)])
    assert output.agreement == "different"
    assert "differs in 35 of 35 elements" in output.text


def test_the_report_links_previews_to_its_graphs(target, preview):
    report = jitlab.report(target)
    assert report.previews == list(preview)
    assert report.kernels == []
    graphs = {graph.id: graph for graph in report.graphs}
    for kernel in report.previews:
        assert kernel.origins
        assert set(kernel.origins) <= {n.name for n in graphs[kernel.graph].stages["dynamo"].nodes}


def test_it_is_labelled_and_has_no_time(preview, steps):
    shown = repr(preview)
    assert shown.startswith(f"Preview for sm_90: {len(preview)} Triton kernels from Inductor")
    assert "Not autotuned" in shown
    assert "Time" not in shown
    assert "matches eager" in shown
    assert ".target sm_90" in preview._repr_mimebundle_()["text/html"]
    assert f"Compiling `{preview[0].name}`" in steps


def test_this_process_is_left_as_it_was(preview):
    from torch._dynamo.device_interface import CudaInterface

    assert CudaInterface.is_available() == torch.cuda.is_available()
    assert torch.ones(1).device.type == "cpu"


def test_the_portable_graph_keeps_no_tensor():
    module, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    f = jitlab.jit(lambda module, x: module(x).relu(), backend="aot_eager")
    f(module, x)
    held = [weakref.ref(each) for each in (module, module.weight, x)]
    del module, x
    gc.collect()
    assert [ref() for ref in held] == [None] * 3


def test_the_magic_previews_jitlabs_generator_for_another_gpu(shell):
    shell.jit("""
        def step(x):
            return x.exp().sum(1)
        step(torch.randn(4, 64, requires_grad=True));
    """)
    ran = shell.run("%jit_triton step --arch sm_80 --backend jitlab --run", may_fail=False)
    assert "Preview for sm_80: 2 Triton kernels from jitlab's generator" in ran.shown
    assert re.search(r"matches eager .* in `output 0`, `x.grad`", ran.shown)
    previews = jitlab.report(shell["step"]).previews
    assert [kernel.phase for kernel in previews] == ["forward", "backward"]
    for kernel in previews:
        assert ".target sm_80" in kernel.artifacts["ptx"]
        assert [(place.cell, place.line) for place in kernel.locations] == [(2, 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stpe", "Did you mean 'step'"),
        ("step(x)", "Give the name of a target"),
        ("step.nothing", "There is no `step.nothing`"),
        ("torch.sin", "not a jitlab target"),
        ("step", "Call it first"),
        ("step --arch sm_9", "Choose from sm_80, sm_90"),
        ("step --backend eager", "Choose from inductor, jitlab"),
        ("step --timeout 0", "above zero"),
    ],
)
def test_bad_requests_are_explained(shell, line, message):
    shell.jit("def step(x): return x + 1")
    error = shell.run(f"%jit_triton {line}").error
    assert isinstance(error, UsageError)
    assert message in str(error)


def test_without_triton_it_says_how_to_get_it(target, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(JitlabError, match="pip install triton"):
        jitlab.triton_preview(target)


def test_a_graph_that_cannot_leave_the_process_is_named():
    from torch.testing._internal.two_tensor import TwoTensor

    f = jitlab.jit(lambda x: x + 1, backend="aot_eager")
    f(TwoTensor(torch.ones(2), torch.ones(2)))
    preview = jitlab.triton_preview(f)
    assert list(preview) == []
    assert "one of its inputs is a `TwoTensor`" in repr(preview)
