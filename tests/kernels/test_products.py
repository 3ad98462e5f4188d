"""Matrix products, convolutions, pooling and attention, on random shapes and layouts."""

import random

import pytest
import torch
import torch.nn.functional as F

from jitlab.kernels import compiler, contests
from jitlab.kernels.contests import library_speed
from jitlab.kernels.ir.program import Contest

from .oracle import Oracle
from .support import agrees, assert_generated, aten_graph, random_tensor, trained

SIZES = [1, 2, 3, 7, 8, 9, 17, 24, 33, 50, 64, 97, 130, 290]
EXCUSES = [
    "its windows overlap, or do not cover",
    "channels last",
    "gaps or overlaps in memory",
    "groups are not known",
    "happens to be",
    "needs to know its strides",
    "steps do not tile the dimension",
    "windows of over",
]
AFTER = [
    lambda y, other: y,
    lambda y, other: F.gelu(y) + other,
    lambda y, other: (y * other).mT.contiguous(),
    lambda y, other: (y.tanh(), (y + other).sum(-1)),
    lambda y, other: (y / 8).softmax(-1),
    lambda y, other: (y.double() + other).flatten()[1::2].float().sum(),
    lambda y, other: torch.cat([y, other], -1),
]


def tensors(pick, *shapes, dtype=torch.float32):
    train = pick.random() < 0.5
    return [random_tensor(pick, shape, dtype).requires_grad_(train) for shape in shapes]


def product(pick):
    batch = pick.choice([(), (), (3,), (2, 3)])
    rows, depth, columns = (pick.choice(SIZES) for _ in range(3))
    depth = 1100 if pick.random() < 0.1 else depth
    weight, after = (*pick.choice([(), batch]), depth, columns), pick.choice(AFTER)
    form = pick.choice(
        [
            lambda x, w, v, other: x @ w,
            lambda x, w, v, other: (x @ w).tanh() * (x @ v),
            lambda x, w, v, other: F.linear(
                x, w.reshape(-1, depth)[:columns], v.flatten()[:columns]
            ),
        ]
    )
    inputs = tensors(pick, (*batch, rows, depth), weight, weight, (*batch, rows, columns))
    return lambda x, w, v, other: after(form(x, w, v, other), other), inputs


def half_product(pick):
    batch, dtype = pick.choice([(), (), (3,)]), pick.choice([torch.bfloat16] * 2 + [torch.float16])
    rows, depth, columns = (pick.choice(SIZES) for _ in range(3))
    depth = 2200 if pick.random() < 0.1 else depth
    form = pick.choice([torch.matmul, lambda x, w: x @ w.mT.contiguous().mT])
    shapes = (*batch, rows, depth), (*pick.choice([(), batch]), depth, columns)
    return form, tensors(pick, *shapes, dtype=dtype)


def convolution(pick):
    rank = pick.choice([1, 2, 2, 2, 3])
    taps = [pick.choice([1, 1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    stride, dilation = ([pick.choice([1, 1, 2]) for _ in taps] for _ in range(2))
    padding = [pick.randrange(size) for size in taps]
    image = [size * 2 + pick.choice([-1, 0, 3, 9, 30][: 6 - rank]) for size in taps]
    before, middle, after = (pick.choice([1, 2, 3, 8, 19, 40]) for _ in range(3))
    convolve, ones = [F.conv1d, F.conv2d, F.conv3d][rank - 1], [1] * rank
    depthwise = pick.random() < 0.4

    def function(x, first, second, bias, last):
        hidden = convolve(x, first).tanh()
        hidden = convolve(hidden, second, bias, stride, padding, dilation, middle**depthwise)
        return convolve(hidden.sigmoid(), last), hidden.mean(-1)

    second = (middle, 1 if depthwise else middle, *taps)
    shapes = (middle, before, *ones), second, (middle,), (after, middle, *ones)
    return function, tensors(pick, (pick.choice([1, 2]), before, *image), *shapes)


def pooling(pick):
    size = [pick.choice([1, 2, 3]) for _ in range(2)]
    settings = size, pick.choice([1, 2]), [pick.randint(0, n // 2) for n in size]
    (x,) = tensors(pick, (2, pick.choice([1, 9]), pick.choice([3, 8]), pick.choice([4, 21])))
    counting = {"count_include_pad": pick.random() < 0.5}

    def function(x):
        largest = F.max_pool2d(x.round(), *settings, return_indices=True)
        return largest, F.avg_pool2d(x, *settings, **counting)

    return function, [x]


def tiled_pooling(pick):
    size = [pick.choice([1, 2, 3]) for _ in range(2)]
    image = [each * pick.choice([1, 4, 8, 17]) for each in size]
    batch, divisor = pick.choice([(3,), (2, 9)]), pick.choice([None, 5])

    def function(x):
        return F.avg_pool2d(x.tanh(), size, divisor_override=divisor)

    return function, tensors(pick, (*batch, *image))


def attention(pick):
    batch, groups, shared = (pick.choice([1, 2, 3]) for _ in range(3))
    queries, keys, width = (pick.choice(each) for each in (SIZES, SIZES, SIZES[:-2]))
    masking = pick.choice(["none", "causal", "bool", "float", "band"])
    mask = torch.randn(pick.choice([(queries, keys), (batch, 1, queries, keys)]))
    band = torch.ones_like(mask, dtype=torch.bool).tril(5).triu(-40)
    mask = {"bool": mask > -0.5, "float": mask, "band": band}.get(masking)
    options = {"is_causal": masking == "causal", "scale": pick.choice([None, 0.1])}

    def function(q, k, v, mask):
        q, k, v = (x.contiguous().transpose(1, 2) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=shared > 1, **options)
        return mixed.transpose(1, 2).flatten(2)

    shapes = (batch, queries, groups * shared, width), *[(batch, keys, groups, width)] * 2
    return function, [*tensors(pick, *shapes), mask]


KINDS = [product, half_product, convolution, pooling, tiled_pooling, attention]


def check(make, seed, compilations):
    torch.manual_seed(seed)
    function, inputs = make(random.Random(seed))
    with torch._dynamo.config.patch(specialize_int=True):
        agrees(function, *inputs, dynamic=seed % 4 == 3)
    assert_generated(compilations, EXCUSES, has_kernel=seed % 4 != 3)


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_agree_with_eager(make, seed, compilations):
    check(make, seed, compilations)


@pytest.mark.slow
@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("seed", range(4, 80))
def test_many_more_random_shapes_agree_with_eager(make, seed, compilations, threads, request):
    if (make, seed) == (product, 25):
        # It depends on the processor, which decides the order of the terms.
        reason = "tanh magnifies the rounding of 1,100 terms, which is 1.5 times eager's"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=False))
    threads(1 + seed % 3)
    check(make, seed, compilations)


def test_the_gradient_of_windows_that_tile_an_image_is_generated(compilations):
    agrees(lambda x: F.avg_pool2d(x, (2, 3)), trained(2, 5, 8, 12))
    assert len(compilations) == 2
    assert_generated(compilations, [])


def test_a_product_that_backward_needs_is_stored_once(compilations):
    def function(x, weight, bias):
        return F.layer_norm(F.linear(x, weight, bias), (48,))

    agrees(function, trained(24, 40), trained(48, 40), trained(48))
    products = [nest for nest in compilations[0].stages["fused"].nests if nest.dots]
    assert [len(nest.stores) for nest in products] == [1]


@pytest.mark.parametrize("rows", [3, 4, 7, 8])
def test_few_rows_against_weights_that_are_cut_into_tiles(rows, threads):
    threads(2)
    agrees(lambda x, weight: F.linear(x, weight).relu(), torch.randn(rows, 64), torch.randn(97, 64))


def test_one_kernel_serves_every_size(compilations):
    def function(x, weight):
        return F.linear(x, weight).relu() @ weight

    compiled = torch.compile(function, backend="jitlab", dynamic=True)
    for rows, depth, columns in (24, 40, 56), (2, 3, 5), (700, 130, 9), (5, 1200, 300):
        Oracle(function, [torch.randn(rows, depth), torch.randn(columns, depth)]).check(compiled)
    assert len(compilations) == 1


def test_products_that_share_an_input_are_one_kernel_with_what_follows():
    def gated(x, gate, up, bias, residual):
        return F.silu(F.linear(x, gate, bias)) * F.linear(x, up) + residual

    shapes = (24, 64), (96, 64), (96, 64), (96,), (24, 96)
    code = compiler.generate(aten_graph(gated, *map(torch.randn, shapes)))
    (kernel,) = code.kernels
    assert not code.driver.name_of
    assert (kernel.source.count("pack_across"), kernel.source.count("multiply")) == (1, 2)


def test_the_library_keeps_the_large_products_at_which_it_wins_and_says_why():
    def speed(contest):
        return {"product": 1.5, "thin product": 1.1}[contest.kind]

    def products(large, thin, small, w):
        return large @ w, thin @ w, small @ w[:16]

    shapes = (65, 400), (64, 400), (65, 16), (400, 200)
    code = compiler.generate(aten_graph(products, *map(torch.randn, shapes)), library_speed=speed)
    (call,) = code.driver.name_of
    assert (call.args[0].shape, len(code.kernels)) == ((65, 400), 2)
    assert "timed at 1.5x" in call.note


def test_a_contest_is_timed_once_and_leaves_no_trace(monkeypatch, tmp_path):
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(tmp_path))
    contest = Contest("thin product", torch.float32)
    seed, count = torch.get_rng_state(), torch.get_num_threads()
    speed = library_speed(contest)
    assert speed > 0
    assert torch.equal(seed, torch.get_rng_state())
    assert count == torch.get_num_threads()
    monkeypatch.setattr(contests, "_race", lambda _: -1.0)
    assert library_speed(contest) == speed
    (entry,) = tmp_path.rglob("*.timing")
    entry.write_bytes(b"9" + entry.read_bytes())
    assert library_speed(contest) == -1


def test_what_is_not_finite_spreads_as_in_eager():
    def function(x, weight, bias, image):
        product = torch.addmm(bias, x, weight, beta=0, alpha=2)
        return product, F.max_pool2d(image, 3, 2, 1, return_indices=True)

    x, weight, image = torch.randn(9, 20), torch.randn(20, 11), torch.randn(1, 2, 9, 9)
    x[8, 19], weight[0, 10] = torch.nan, torch.inf
    image[0, 0, :3], image[0, 1, 4, 3:6] = -torch.inf, torch.nan
    agrees(function, x, weight, torch.full((11,), torch.nan), image)


def test_a_query_whose_keys_are_all_masked():
    mask = torch.ones(9, 9, dtype=torch.bool).tril(-1)
    q, k, v = torch.randn(3, 1, 2, 9, 16).unbind()
    agrees(F.scaled_dot_product_attention, *(x.clone().requires_grad_() for x in (q, k, v)), mask)


def test_the_layout_spreads_from_a_depthwise_convolution_and_stops_at_the_results():
    def block(x, wide, depthwise, narrow):
        hidden = F.conv2d(F.conv2d(x, wide).relu(), depthwise, padding=1, groups=48).relu()
        return F.conv2d(hidden, narrow) + x

    inputs = list(map(torch.randn, [(1, 16, 7, 7), (48, 16, 1, 1), (48, 1, 3, 3), (16, 48, 1, 1)]))
    assert agrees(block, *inputs)(*inputs).is_contiguous()
    code = compiler.generate(aten_graph(block, *inputs))
    images = [b for k in code.kernels for b in k.nests[0].writes if b.shape == (1, 48, 7, 7)]
    assert [image.strides[1] for image in images] == [1, 1]
    assert not code.driver.name_of


def frozen_network(pick):
    """Convolutions of each form that freezing gives, on odd sizes, and then a linear layer."""
    groups, each = pick.choice([(1, 48), (1, 70), (2, 48), (3, 17)])
    taps, stride = pick.choice([(3, 1)] * 4 + [(3, 2), (2, 2), (1, 1), (1, 2), (5, 1), (4, 4)])
    wide, padding = groups * each, pick.randrange(min(taps, 3))
    layers = [
        torch.nn.Conv2d(pick.choice([3, 20]), wide, 1),
        torch.nn.Conv2d(wide, wide, taps, stride, padding, groups=groups),
        torch.nn.BatchNorm2d(wide),
        torch.nn.Tanh(),
        torch.nn.Conv2d(wide, wide, 7, padding=3, groups=wide),
        torch.nn.Conv2d(wide, pick.choice([5, 33, 100]), 1),
    ]
    image = (pick.choice([1, 2]), layers[0].in_channels, *(pick.randint(5, 19) for _ in "hw"))
    return torch.nn.Sequential(*layers).eval(), torch.randn(image)


@pytest.mark.parametrize(
    "seed", [0, 1, 7, *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 40))]
)
@torch.no_grad()
def test_frozen_convolutions_agree_with_float64(seed):
    model, x = frozen_network(random.Random(seed))
    options = {"freezing": True}
    got = torch.compile(model, backend="jitlab", options=options, dynamic=seed % 8 == 7)(x)
    assert got.stride() == model(x).stride()
    torch.testing.assert_close(got, model.double()(x.double()).float(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "settings", [(3, 2, 0, 1, 1), (16, 1, 8, 1, 2), (3, 1, 2, 2, 1), (2, 3, 1, 1, 2)]
)
@torch.no_grad()
def test_frozen_convolutions_of_sequences_agree_with_float64(settings, compilations):
    layers = [torch.nn.Conv1d(*each) for each in ((3, 40, 1), (40, 40, *settings), (40, 9, 1))]
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 3, 61)
    got = torch.compile(model, backend="jitlab", options={"freezing": True})(x)
    torch.testing.assert_close(got, model.double()(x.double()).float(), rtol=0, atol=1e-6)
    assert_generated(compilations, [])


def frozen_windows(pick):
    """A dense or grouped convolution of any rank, between two that lay its images out."""
    rank = pick.choice([1, 2, 2, 2, 3])
    groups, each = pick.choice([(1, 16), (1, 21), (2, 17), (1, 130)])
    taps, stride, dilation = (
        [pick.choice(n) for _ in range(rank)] for n in ([1, 2, 3, 5], *[[1, 2]] * 2)
    )
    layer, wide = [torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d][rank - 1], groups * each
    padding = [pick.randrange(size + 1) for size in taps]
    middle = layer(wide, wide, taps, stride, padding, dilation, groups)
    image = [2 * size - 1 + pick.choice([0, 1, 4, 11][: 5 - rank]) for size in taps]
    model = torch.nn.Sequential(layer(16, wide, 1), middle, layer(wide, 9, 1))
    return model, torch.randn(pick.choice([1, 3]), 16, *image)


@pytest.mark.parametrize(
    "seed", [0, 2, 3, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 80))]
)
@torch.no_grad()
def test_windows_of_any_form_agree_with_float64(seed, threads):
    threads(1 + seed % 2)
    torch.manual_seed(seed)
    model, x = frozen_windows(random.Random(seed))
    dtype = [torch.float32, torch.float32, torch.bfloat16, torch.float32, torch.float16][seed % 5]
    model, x, options = model.to(dtype), x.to(dtype), {"freezing": True}
    got = torch.compile(model, backend="jitlab", options=options, dynamic=seed % 4 == 3)(x)
    want = model.double()(x.double())
    torch.testing.assert_close(got.double(), want, rtol=0, atol=8 * torch.finfo(dtype).eps)


@torch.no_grad()
def test_windows_are_never_written_out_whole(compilations):
    sizes = (16, 32, 1), (32, 32, 5, 2, 2), (32, 16, 1)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(*each) for each in sizes))
    torch.compile(model, backend="jitlab", options={"freezing": True})(torch.randn(1, 16, 40, 40))
    program = compilations[0].stages["packed"]
    assert [tiling.has_windows for tiling in program.tilings.values()].count(True) == 1
    assert max(buffer.numel for nest in program.nests for buffer in nest.writes) == 32 * 40 * 40


@torch.no_grad()
def test_winograd_spreads_a_nan_no_further_than_its_windows(compilations):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(48, 48, 3, padding=1) for _ in range(2)))
    x = torch.randn(1, 48, 9, 12)
    x[0, 5, 4, 7] = torch.nan
    got = torch.compile(model, backend="jitlab", options={"freezing": True})(x)
    torch.testing.assert_close(got, model(x), equal_nan=True)
    assert any("Winograd" in nest.apart for nest in compilations[0].stages["fused"].nests)


@pytest.mark.parametrize("wild", ["k", "v"])
def test_a_masked_key_that_is_not_finite_is_not_skipped(wild):
    inputs = {name: torch.randn(1, 1, 200, 16) for name in "qkv"}
    inputs[wild][0, 0, 190, 3] = torch.nan
    mask = torch.zeros(200, 200).masked_fill(torch.arange(200) > 20, -torch.inf)
    got = torch.compile(F.scaled_dot_product_attention, backend="jitlab")(*inputs.values(), mask)
    want = F.scaled_dot_product_attention(*inputs.values(), mask)
    assert want.isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True)


def test_an_image_may_be_its_own_weight():
    agrees(lambda x: F.conv1d(x, x, padding=15), torch.randn(1, 1, 16))
