import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import jitlab
from jitlab.core.errors import JitlabError
from jitlab.kernels.emit.python_driver import as_traced

from .oracle import Oracle
from .support import agrees, trained


def test_new_sizes_need_no_rebuild(compilations):
    def function(x, weight):
        first, second = F.layer_norm(x, x.shape[-1:], weight).softmax(-1).chunk(2)
        return first.sum(0) / x.shape[0] + second.amax(0)

    compiled = agrees(function, trained(40, 50), trained(50), dynamic=True)
    for rows, columns in [(4, 3), (6, 8), (70, 9), (8, 2001), (1000, 130)]:
        inputs = trained(rows, columns), trained(columns)
        Oracle(function, inputs).check(compiled)
    assert len(compilations) == 2


def test_new_sizes_of_a_transpose_need_no_rebuild(compilations):
    compiled = agrees(lambda x: x.T.contiguous(), randn(40, 50), dynamic=True)
    for x in randn(3, 2), randn(130, 67):
        assert torch.equal(compiled(x), x.T)
    assert len(compilations) == 1


def test_a_symbolic_size_of_1_is_broadcast():
    agrees(lambda x: x[:, 1::2] - x, randn(9, 3), dynamic=True)


def test_python_numbers_that_change_are_arguments():
    def function(x, count, scale):
        return x * count + scale / count

    compiled = agrees(function, randn(9), 3, 0.5, dynamic=True)
    x = randn(9)
    torch.testing.assert_close(compiled(x, -7, 2.5), function(x, -7, 2.5))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5), (1, 1)])
def test_empty_and_tiny_tensors(shape):
    agrees(lambda x: (x.exp() + 1, x.sum(), x.softmax(-1), x.mean(0), x.flip(0)), trained(*shape))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_number_of_threads(count, threads):
    def function(x):
        return x.softmax(1), x.sum(0), x.var(0), x / x.norm(), x.flatten().argmax(), x.sum()

    threads(count)
    agrees(function, randn(501, 301))


@pytest.mark.parametrize("count", [2, 3])
def test_threads_add_up_totals_of_two_widths(count, threads):
    """The count of targets is in int64, whose vectors are twice as long as the losses'."""
    threads(count)
    agrees(F.cross_entropy, randn(64, 1003), torch.randint(1003, (64,)))


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def reads_old_value(a, b):
    before = a.T * 2
    a.add_(b)
    return before, a


MUTATIONS = {
    "swap": swap,
    "reads old value": reads_old_value,
    "transposes itself": lambda a, b: a.copy_(a.T + b),
    "shifts itself": lambda a, b: a[1:].copy_(a[:-1] + 1),
    "strided part": lambda a, b: a[:, ::2].mul_(b[:, 1::2]),
    "after a reduction": lambda a, b: a.sub_(a.mean(0)).div_(b.norm()),
    "library reads old value": lambda a, b: (a @ b, a.zero_()),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_input_mutation(name):
    agrees(MUTATIONS[name], randn(18, 18), randn(20, 40)[2:, 4::2])


def test_mutation_of_inputs_that_alias():
    def function(a, b):
        a.add_(1)
        return b * 2

    ours, theirs = torch.arange(20.0), torch.arange(20.0)
    got = torch.compile(function, backend="jitlab")(ours[:12], ours[8:])
    assert torch.equal(got, function(theirs[:12], theirs[8:]))
    assert torch.equal(ours, theirs)


def test_results_have_eagers_strides_and_aliasing():
    def function(x):
        y = x.exp()
        return y, y[1], x.permute(2, 0, 1, 3), x.clone()

    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    got = torch.compile(function, backend="jitlab")(x)
    assert [y.stride() for y in got] == [y.stride() for y in function(x)]
    storages = [y.untyped_storage().data_ptr() for y in (*got, x)]
    assert storages[0] == storages[1] and storages[2] == storages[4] != storages[3]


def test_ops_without_a_rule_run_in_aten(compilations):
    def function(x):
        spectrum = torch.fft.rfft(x.sin()) * 2
        noisy = F.dropout(spectrum.abs(), 0.5) + torch.rand(5)
        bits = x.detach().float().view(torch.int32)
        return noisy.sort().values.exp(), bits + torch.tensor([1] * 8)

    agrees(function, trained(4, 8))
    notes = {call.node.name: call.note for call in compilations[0].driver.name_of}
    assert notes["sort"] == "Runs in ATen because jitlab has no rule for it."
    assert "complex64" in notes["mul"]


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        agrees(lambda x: (x[x > 0].exp().sum() + x, x * x.argmax().item()), randn(30))


def test_control_flow_and_checkpoints():
    def function(x):
        y = torch.utils.checkpoint.checkpoint(torch.sigmoid, x, use_reentrant=False)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) + 1

    compiled = torch.compile(function, backend="jitlab", fullgraph=True)
    Oracle(lambda x: x.sigmoid().sin() + 1, [trained(9)]).check(compiled)


def test_a_network_trains_as_in_eager():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    state = network.state_dict(keep_vars=True)

    def loss(x, *tensors):
        given = dict(zip(state, tensors, strict=True))
        return torch.func.functional_call(network, given, x).square().mean()

    agrees(loss, randn(5, 3, 9, 9), *state.values())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, places: F.embedding(places, x),
        lambda x, places: x[:, places],
        lambda x, places: F.cross_entropy(x, places),
    ],
)
def test_an_index_out_of_range_raises(function):
    compiled = agrees(function, randn(10, 10), torch.arange(10))
    for bad in (10, -11, 2**40):
        with pytest.raises(IndexError, match="index out of range"):
            compiled(randn(10, 10), torch.tensor([*range(9), bad]))


def test_integer_division_by_zero_raises():
    compiled = agrees(lambda x, y: x // y + x % 3, torch.arange(-5, 5), torch.tensor(-2))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.arange(-5, 5), torch.tensor(0))


def test_saved_tensors_may_come_back_in_another_layout():
    x = randn(6, 9).T.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        agrees(torch.sin, x)
    expanded = as_traced(torch.ones(3, 4), (3, 4), (0, 1), torch.float32)
    assert expanded.stride() == (0, 1) and expanded.sum() == 12


def test_a_custom_op_that_breaks_its_promise_is_caught_before_a_kernel_reads_it():
    @torch.library.custom_op("jitlab_kernel_tests::shorten", mutates_args=())
    def shorten(x: torch.Tensor) -> torch.Tensor:
        return x[:2].clone()

    shorten.register_fake(torch.empty_like)
    with pytest.raises(JitlabError, match=r"shape \(2,\), but its fake implementation promised"):
        torch.compile(lambda x: shorten(x) + 1, backend="jitlab")(randn(9))


def test_it_keeps_no_tensor_alive():
    compiled, x = torch.compile(lambda x: x.softmax(0), backend="jitlab"), randn(9)
    references = [weakref.ref(x), weakref.ref(compiled(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "max-autotune"}, "has no modes"),
        ({"options": {"tritn": 1}}, "Did you mean 'triton'"),
    ],
)
def test_inductors_settings_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="jitlab", **options)(randn(3))


def test_every_pass_is_a_stage_that_is_linked_to_the_source():
    def function(x, weight):
        hidden = (x @ weight).tanh()
        return hidden.softmax(-1)

    compiled = jitlab.jit(function, backend="jitlab")
    compiled(trained(4, 8, dtype=torch.float64), randn(8, 20).double()).sum().backward()
    (graph,) = jitlab.report(compiled).graphs
    first = function.__code__.co_firstlineno
    for phase in ("forward", "backward"):
        for name in ("lowered", "inlined", "fused", "scheduled", "planned"):
            stage = graph.stages[f"{name} {phase}"]
            steps = [node for node in stage.nodes if node.op == "call_function"]
            assert {node.location.line - first for node in steps} <= {1, 2}
            assert all(stage.code.splitlines()[node.code_line - 1] for node in steps)
            assert {name for node in steps for name in node.inputs} <= {n.name for n in stage.nodes}
    product, fused = (kernel for kernel in graph.kernels if kernel.phase == "forward")
    assert (product.language, product.flops) == ("library", 2 * 4 * 8 * 20)
    assert "adds only in float32" in product.note
    assert fused.language == "c"
    assert {location.line - first for location in fused.locations} == {1, 2}
    assert fused.name in graph.programs["forward"].splitlines()[fused.program_lines[0] - 1]


def test_check_and_profile_work_on_it():
    compiled = jitlab.jit(lambda x: (x @ x).softmax(-1).cumsum(0), backend="jitlab")
    x = randn(64, 64)
    assert jitlab.check(compiled, (x,)).ok
    names = {row.name for row in jitlab.profile(compiled, (x,)).kernels}
    assert names == {"c_fused_mm_0", "c_fused_softmax_1", "aten_cumsum_0"}


def test_a_probability_out_of_range_raises_as_in_eager():
    loss = torch.compile(torch.nn.functional.binary_cross_entropy, backend="jitlab")
    torch.testing.assert_close(loss(torch.tensor([0.5]), torch.ones(1)), torch.tensor(2.0).log())
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss(torch.tensor([1.5]), torch.ones(1))


@pytest.mark.parametrize(("product", "batch"), [(torch.addmm, ()), (torch.baddbmm, (2,))])
def test_a_product_with_a_factor_of_zero_treats_nan_as_eager_does(product, batch):
    def f(bias, a, b):
        return product(bias, a, b, alpha=0)

    inputs = randn(*batch, 4, 8), torch.full((*batch, 4, 16), torch.nan), randn(*batch, 16, 8)
    actual = torch.compile(f, backend="jitlab")(*inputs)
    torch.testing.assert_close(actual, f(*inputs), equal_nan=True)
