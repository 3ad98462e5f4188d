import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import jitlab


def block(x, w):
    return (x @ w).sin().exp()


def plain(x, w):
    hidden = block(x, w)
    return hidden.cos().sum()


def checkpointed(x, w):
    hidden = checkpoint(block, x.tanh() + 1, w, use_reentrant=False)
    return hidden.cos().sum()


def attention(x, w):
    normed = F.layer_norm(x, [8])
    query, key = (normed @ w).chunk(2, dim=1)
    weights = (query @ key.T).softmax(-1)
    return F.gelu(F.dropout(weights, 0.5) @ normed).relu().mean()


def inputs():
    return torch.randn(6, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)


def kept_by_eager(function):
    arguments, storages = inputs(), {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*arguments)
    for argument in arguments:
        storages.pop(argument.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def compiled_report(function, backend="aot_eager", **options):
    compiled = jitlab.jit(function, backend=backend, **options)
    compiled(*inputs())
    report = jitlab.report(compiled)
    assert report.gaps == []
    return report


def recomputed(report):
    nodes = report.graphs[0].stages["backward"].nodes
    return [node.target.split(".")[1] for node in nodes if node.recomputed]


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("function", [plain, checkpointed, attention])
def test_eagers_total_is_what_eager_really_keeps(function, backend):
    [graph] = compiled_report(function, backend).graphs
    assert graph.eager_saved_nbytes == kept_by_eager(function)


def test_symbolic_sizes_count_at_their_examples():
    [graph] = compiled_report(plain, dynamic=True).graphs
    assert graph.eager_saved_nbytes == kept_by_eager(plain)
    assert {saved.nbytes for saved in graph.saved if not saved.is_input} == {6 * 8 * 4}


def test_each_saved_tensor_has_its_bytes_and_line():
    report = compiled_report(plain)
    saved = report.graphs[0].saved
    assert sorted(each.nbytes for each in saved if each.is_input) == [6 * 8 * 4, 8 * 8 * 4]
    made = [each for each in saved if not each.is_input]
    assert sum(each.nbytes for each in made) == kept_by_eager(plain)
    assert {(each.shape, each.dtype) for each in made} == {((6, 8), "float32")}
    assert {report.source_line(each.location) for each in made} == {"return (x @ w).sin().exp()"}


def test_a_checkpoint_is_recomputed_and_not_saved():
    report = compiled_report(checkpointed)
    assert {"mm", "sin"} <= set(recomputed(report))
    assert "mm" not in {saved.name for saved in report.graphs[0].saved}


def test_the_partitioner_recomputes_cheap_ops_to_keep_less_than_eager():
    report = compiled_report(plain, "aot_eager_decomp_partition")
    [graph] = report.graphs
    assert recomputed(report) == ["sin", "exp"]
    assert [saved.name for saved in graph.saved if not saved.is_input] == ["mm"]
    assert graph.eager_saved_nbytes == 2 * 6 * 8 * 4


def test_an_inference_graph_saves_nothing():
    with torch.no_grad():
        [graph] = compiled_report(plain).graphs
    assert (graph.saved, graph.eager_saved_nbytes) == ([], None)


@pytest.mark.slow
def test_inductor_gives_the_same_from_its_disk_cache():
    def hooked(x, w):
        hidden = (x @ w).sin()
        hidden.register_hook(lambda gradient: gradient.tanh())
        return hidden.exp().sum()

    for _ in range(2):
        compiled = jitlab.jit(hooked)
        compiled(*inputs()).backward()
        report = jitlab.report(compiled)
        assert report.graphs[0].eager_saved_nbytes == kept_by_eager(hooked)
        assert report.hooks[0].nodes == ["tanh"]
        backward = (kernel for kernel in report.kernels if kernel.phase == "backward")
        assert any("tanh" in report.source_line(at) for k in backward for at in k.locations)
