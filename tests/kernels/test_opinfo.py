"""The samples in torch's own operator database, for the ops that the generator lowers.

A seeded selection always runs. The slow tests run them all.
"""

import functools
import itertools
import random

import pytest
import torch
from functorch.compile import aot_function, min_cut_rematerialization_partition
from torch.utils._pytree import tree_flatten, tree_unflatten

from jitlab.kernels import backend, internals
from jitlab.kernels.rules import DECOMPOSED, RULES

from .oracle import Oracle
from .support import FLOATS, assert_generated

VIEWS = """
    as_strided chunk diagonal expand narrow permute reshape select slice split squeeze t
    transpose unbind unfold unsqueeze view
"""
COMPOSITES = """
    __getitem__ batch_norm bfloat16 bool byte char cosine_similarity cross_entropy double float
    group_norm half instance_norm int isfinite kl_div l1_loss layer_norm log_softmax logsigmoid long
    max_pool2d
    nll_loss normalize pad pairwise_distance prelu relu6 rms_norm selu short softmax softmin square
"""
PRODUCTS = """
    addmm baddbmm bmm conv1d conv2d conv3d linear matmul mm scaled_dot_product_attention
"""
NAMES = sorted({*RULES, *DECOMPOSED, *VIEWS.split(), *COMPOSITES.split(), *PRODUCTS.split()})
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
SELECTED = 32

EXCUSES = [
    "a tensor is empty",
    "counts integers in steps that are not",
    "floor division of floats",
    "gaps or overlaps in memory",
    "indexes a dimension with only one element",
    "integer divisor might be zero",
    "its windows overlap, or do not cover",
    "may write to a row more than once",
    "none for such groups",
    "none that is transposed",
    "adds only in float32",
    "pools integers, or windows that hang over",
    "short rows that are not channels last",
    "windows of over",
    "windows that are channels last",
    "raises integers to a power",
    "rolls the flattened tensor",
    "rounds a half-precision quotient",
    "rounds to decimal places",
    "steps do not tile the dimension",
]


def has_kernel(name, dtype):
    """Whether the op computes anything, and has a sample that its rule does not decline."""
    if name in PRODUCTS.split():
        return dtype in (torch.float32, torch.float16, torch.bfloat16)
    if name in ("avg_pool2d", "fmod", "max_pool2d", "pow", "remainder"):
        return dtype.is_floating_point
    return name not in (*VIEWS.split(), "floor_divide", "scatter", "scatter_add")


@functools.cache
def operators():
    """The entries by name. Importing them takes seconds and freezes torch's flags, so it waits."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    found = {}
    for op in op_db:
        names = {op.name.removeprefix("nn.functional.").replace(".", "_"), op.aten_name}
        for name in sorted(names & set(NAMES))[:1]:
            found.setdefault(name, []).append(op)
    return found


def entries(name, dtype):
    return [op for op in operators().get(name, []) if op.supports_dtype(dtype, "cpu")]


@functools.cache
def selection():
    """Ops and dtypes with kernels. Half are in float32, where gradients are checked too."""
    pick, cases = random.Random(0), []
    for name in pick.sample(NAMES, len(NAMES)):
        dtypes = DTYPES if len(cases) % 2 else [torch.float32]
        if usable := [d for d in dtypes if entries(name, d) and has_kernel(name, d)]:
            cases.append((name, pick.choice(usable)))
    return cases[:SELECTED]


@pytest.mark.parametrize("number", range(SELECTED))
def test_selected_samples_agree_with_eager(number, compilations):
    name, dtype = selection()[number]
    try:
        check_all_samples(name, dtype, compilations)
    except Exception as error:
        error.add_note(f"The op is {name}, in {dtype}.")
        raise


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
@pytest.mark.parametrize("name", NAMES)
def test_samples_agree_with_eager(name, dtype, compilations):
    if not entries(name, dtype):
        pytest.skip("no entry for this dtype; a backward op is tested through its forward")
    check_all_samples(name, dtype, compilations)


def check_all_samples(name, dtype, compilations):
    for op in entries(name, dtype):
        train = op.supports_autograd and dtype == torch.float32
        samples = (s for s in op.sample_inputs("cpu", dtype, train) if traceable(op, s))
        # Many samples to a graph, since it is the C compiler that takes the time.
        while batch := list(itertools.islice(samples, 16)):
            check(op, batch)
    assert_generated(compilations, EXCUSES, has_kernel(name, dtype))


def traceable(op, sample):
    """Whether a sample can be traced: not if a size comes from a tensor's data.

    Nor with dropout, which OpInfo seeds in Python that a trace leaves out.
    """
    tensors = [x for x in tree_flatten(sample.args)[0] if isinstance(x, torch.Tensor)]
    return not (
        (op.name == "narrow" and tensors)
        or sample.kwargs.get("dropout_p")
        or (op.name == "__getitem__" and any(x.dtype == torch.bool for x in tensors))
    )


def check(op, samples):
    leaves, spec = tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = tree_unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)], spec)
        return [op.op(first, *args, **kwargs) for first, args, kwargs in calls]

    compiled = aot_function(
        function,
        fw_compiler=functools.partial(backend.compile_graph, phase="forward"),
        bw_compiler=functools.partial(backend.compile_graph, phase="backward"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=internals.decompositions(DECOMPOSED),
    )
    tensors = [leaves[place] for place in places]
    Oracle(function, tensors).check(compiled)
