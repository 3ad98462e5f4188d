"""When the cache compiles, and that what it then returns is what eager returns."""

import dataclasses
import gc
import weakref

import pytest
import torch

from jitlab.aot import aot_function, clear_compile_cache, nop, num_of_recompilations

STATIC, DYNAMIC = "StaticShapeHasher", "DynamicShapeHasher"
either_hasher = pytest.mark.parametrize("hasher", [STATIC, DYNAMIC])


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def add(x, bias):
    return x + bias


@pytest.fixture
def compiles(agrees):
    """Makes each call, checks it against eager, and gives the count of compiles after each."""

    def run(function, calls, **options):
        compiled, counts = aot_function(function, nop, **options), []
        for args in calls:
            agrees(compiled, function, *args)
            counts.append(num_of_recompilations())
        return counts

    return run


@pytest.mark.parametrize(("hasher", "counts"), [(STATIC, (10, 20)), (DYNAMIC, (1, 2))])
def test_a_run_of_sizes(compiles, hasher, counts):
    vectors = [(leaf(n), leaf(n)) for n in range(10, 20)]
    squares = [(leaf(n, n), leaf(n, n)) for n in range(10, 20)]
    seen = compiles(add, vectors * 2 + squares, hasher_type=hasher)
    assert (seen[19], seen[-1]) == counts


@either_hasher
def test_another_rank_compiles(compiles, hasher):
    calls = [(leaf(10, 20), leaf(20)), (leaf(10, 20), leaf(10, 20))]
    assert compiles(add, calls * 2, hasher_type=hasher) == [1, 2, 2, 2]


def test_dynamic_compiles_once_per_broadcast_pattern(compiles):
    shapes = [(4, 4, 4, 4), (3, 5, 3, 5), (3, 5, 1, 5), (6, 2, 1, 2), (6, 2, 6, 1), (0, 2, 0, 2)]
    calls = [(leaf(a, b), leaf(c, d)) for a, b, c, d in shapes]
    assert compiles(add, calls, hasher_type=DYNAMIC) == [1, 1, 2, 2, 3, 4]


def test_a_size_used_as_a_number_stays_symbolic(compiles):
    calls = [(leaf(n),) for n in (4, 8, 5)]
    seen = compiles(lambda x: (x.sum() / x.shape[0], x.shape[0] * 2), calls, hasher_type=DYNAMIC)
    assert seen == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (lambda x: x.sin() if x.shape[0] > 4 else x.cos(), [1, 1, 2, 2, 2]),
        (lambda x: sum(x[i] * i for i in range(len(x))), [1, 2, 3, 4, 4]),
        (lambda x: x * int(x.shape[0]), [1, 2, 3, 4, 4]),
    ],
)
def test_a_trace_that_depends_on_a_size_compiles_again(compiles, function, counts):
    assert compiles(function, [(leaf(n),) for n in (3, 4, 5, 6, 3)], hasher_type=DYNAMIC) == counts


def test_what_a_backward_compiler_assumes_of_a_size_is_guarded(agrees):
    def specialising(graph, inputs):
        sizes = [
            int(node.meta["val"].shape[0]) for node in graph.graph.find_nodes(op="placeholder")
        ]
        return lambda *args: graph(*(arg[: sizes[0]] for arg in args))

    compiled = aot_function(torch.sin, nop, specialising, hasher_type=DYNAMIC)
    for size in 4, 6:
        agrees(compiled, torch.sin, leaf(size))
    assert num_of_recompilations() == 2


@either_hasher
def test_functions_have_their_own_entries(compiles, hasher):
    assert compiles(add, [(leaf(10), leaf(10))], hasher_type=hasher) == [1]
    assert compiles(lambda x, y: x * y, [(leaf(10), leaf(10))], hasher_type=hasher) == [2]
    calls = [(leaf(10), leaf(10)), (leaf(10, 20), leaf(10, 20))]
    assert compiles(add, calls, hasher_type=hasher) == [2, 3]


@either_hasher
def test_each_part_of_the_toolchain_is_in_the_key(agrees, hasher):
    from jitlab.aot import min_cut_rematerialization_partition as min_cut

    def other(graph, _):
        return graph

    table = {torch.ops.aten.add.Tensor: lambda a, b: a - -b}
    toolchains = [(nop,), (nop, nop), (other,), (nop, other), (nop, nop, min_cut)]
    toolchains += [(nop, nop, min_cut, table), (nop, nop, min_cut, dict(table))]
    counts = []
    for toolchain in toolchains:
        agrees(aot_function(add, *toolchain, hasher_type=hasher), add, leaf(3, 2), leaf(2))
        counts.append(num_of_recompilations())
    assert counts == [1, 1, 2, 3, 4, 5, 5]


def test_wrapping_on_every_call_compiles_once(agrees):
    def outer(x, bias):
        return aot_function(add, nop, nop, hasher_type=DYNAMIC)(x, bias)

    for size in range(3, 8):
        agrees(outer, add, leaf(size, 4), leaf(4))
    assert num_of_recompilations() == 1


def test_a_method_is_cached_per_object(compiles):
    @dataclasses.dataclass
    class Scaler:
        by: float

        def apply(self, x):
            return x * self.by

    double, triple = Scaler(2), Scaler(3)
    assert [compiles(s.apply, [(leaf(3),)])[0] for s in (double, triple, double)] == [1, 2, 2]


def test_a_new_function_never_inherits_a_dead_ones_graph(agrees):
    for factor in range(5):
        function = lambda x, factor=factor: x * factor  # noqa: E731
        agrees(aot_function(function, nop), function, torch.ones(2))
        del function


def test_an_operator_can_be_compiled(compiles):
    assert compiles(torch.Tensor.exp, [(leaf(2),)]) == compiles(torch.Tensor.exp, [(leaf(2),)])


def test_clearing_compiles_again():
    seen = []
    compiled = aot_function(torch.neg, lambda graph, _: seen.append(graph) or graph)
    compiled(torch.ones(2))
    clear_compile_cache()
    assert num_of_recompilations() == 0
    compiled(torch.ones(2))
    assert (len(seen), num_of_recompilations()) == (2, 1)


@either_hasher
def test_dtype_and_requires_grad_are_in_the_key(compiles, hasher):
    calls = [(torch.randn(3),), (leaf(3),), (leaf(3).double(),), (torch.arange(3),), (leaf(3),)]
    assert compiles(lambda x: x * 2, calls, hasher_type=hasher) == [1, 2, 3, 4, 4]


def test_device_is_in_the_key():
    compiled = aot_function(lambda x: x + torch.ones(3, device=x.device), nop)
    devices = [compiled(torch.ones(3, device=name)).device.type for name in ("cpu", "meta")]
    assert (devices, num_of_recompilations()) == (["cpu", "meta"], 2)


@pytest.mark.parametrize(
    ("hasher", "counts"), [(STATIC, [1, 2, 3, 4, 5]), (DYNAMIC, [1, 2, 2, 3, 4])]
)
def test_layout_is_in_the_key(compiles, hasher, counts):
    tensors = [leaf(3, 4), leaf(4, 3).t(), leaf(5, 2).t(), leaf(3, 8)[:, :4], leaf(4).expand(3, 4)]
    assert (
        compiles(lambda x: x.reshape(-1) * 2, [(t,) for t in tensors], hasher_type=hasher) == counts
    )


def test_a_conjugate_view_is_not_its_base():
    compiled, z = aot_function(lambda x: x.imag * 2, nop), torch.randn(3, dtype=torch.complex64)
    for tensor in z, z.conj(), z:
        torch.testing.assert_close(compiled(tensor), tensor.imag * 2)


def test_grad_mode_is_in_the_key():
    compiled, x = aot_function(lambda x: x * 2, nop), leaf()
    with torch.no_grad():
        assert not compiled(x).requires_grad
    compiled(x).backward()
    with torch.inference_mode():
        assert compiled(x) == x * 2
    assert (x.grad, num_of_recompilations()) == (2, 3)


def test_autocast_and_the_default_dtype_are_in_the_key():
    compiled, x = aot_function(lambda x: (x @ x, torch.ones(1)), nop), torch.ones(2, 2)
    assert [t.dtype for t in compiled(x)] == [torch.float32, torch.float32]
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(x)[0].dtype == torch.bfloat16
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(x)[1].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@either_hasher
def test_one_tensor_passed_twice_is_not_two_tensors(compiles, hasher):
    x, y = leaf(3), leaf(3)
    seen = compiles(lambda a, b: a * b + (a is b), [(x, x), (x, y), (y, y)], hasher_type=hasher)
    assert seen == [1, 2, 2]


@either_hasher
def test_rows_of_one_tensor_share_a_graph(compiles, hasher):
    data = torch.randn(4, 3)
    calls = [(data[0], data[1]), (data[2], data[3]), (torch.randn(3), data[1])]
    assert compiles(lambda a, b: (a * b, b[1:]), calls, hasher_type=hasher) == [1, 1, 1]


@either_hasher
def test_a_mutated_input_that_overlaps_another(compiles, hasher):
    def bump(a, b):
        a.add_(1)
        return a * b

    data = torch.randn(8)
    apart, overlap, shifted = (
        (data[:4], torch.randn(4)),
        (data[:4], data[2:6]),
        (data[1:5], data[:4]),
    )
    calls = [apart, overlap, shifted, overlap, apart]
    assert compiles(bump, calls, hasher_type=hasher) == [1, 2, 3, 3, 3]


@either_hasher
@pytest.mark.parametrize(
    "function", [lambda x: x + x.storage_offset(), lambda x: x.as_strided((2,), (1,), 1) * 2]
)
def test_a_trace_that_depends_on_an_offset(compiles, function, hasher):
    data = torch.randn(9)
    calls = [(data[:3],), (data[3:6],), (data[6:],), (data[:3],)]
    assert compiles(function, calls, hasher_type=hasher) == [1, 2, 3, 3]


def test_mutating_a_leaf_fails_as_in_eager_after_a_non_leaf():
    compiled, x = aot_function(lambda t: t.mul_(2).sin(), nop), leaf(3)
    compiled(x.clone()).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    with pytest.raises(RuntimeError, match="leaf Variable"):
        compiled(x)


@either_hasher
def test_the_cache_keeps_no_tensor_and_dies_with_its_function(hasher):
    def function(x):
        return x.sin()

    x = leaf(3)
    compiled = aot_function(function, nop, hasher_type=hasher)
    compiled(x)
    tensor, traced, feed = weakref.ref(x), weakref.ref(function), weakref.ref(compiled.jitlab_feed)
    del x
    gc.collect()
    assert tensor() is None
    del function, compiled
    gc.collect()
    gc.collect()
    assert (traced(), feed()) == (None, None)


class TestStaticArguments:
    @pytest.mark.parametrize(
        ("function", "static", "calls"),
        [
            (lambda x, p: x * p, 1, [(..., 2), (..., 2), (..., 3)]),
            (lambda p, x: p - x, 0, [(2, ...), (2, ...), (3, ...)]),
            (lambda a, x, b: a - x - b, (0, 2), [(2, ..., 0.1), (2, ..., 0.1), (3, ..., 0.1)]),
            (lambda x, t: x * t[0] * t[1], 1, [(..., (2, 3)), (..., (2, 3)), (..., (3, 4))]),
            (
                lambda x, on: x.sin() if on else x.cos(),
                [1],
                [(..., True), (..., True), (..., False)],
            ),
            (
                lambda x, p: torch.nn.functional.dropout(x, p),
                [1],
                [(..., 0.3), (..., 0.3), (..., 0)],
            ),
        ],
    )
    def test_each_value_compiles_once(self, compiles, function, static, calls):
        calls = [[leaf(2, 2) if arg is ... else arg for arg in args] for args in calls]
        assert compiles(function, calls, static_argnums=static) == [1, 1, 2]

    @pytest.mark.parametrize("static_first", [True, False])
    @pytest.mark.parametrize("keys", [(0, 1), ("foo", "bar")])
    def test_beside_a_tuple_or_dict(self, compiles, keys, static_first):
        order = slice(None, None, -1 if static_first else 1)

        def function(*args):
            pair, shift = args[order]
            return pair[keys[0]].sin() - pair[keys[1]] - shift

        def pair():
            tensors = leaf(2, 2), leaf(2, 2)
            return tensors if keys == (0, 1) else dict(zip(keys, tensors, strict=True))

        calls = [(pair(), shift)[order] for shift in (0.1, 0.1, 1)]
        assert compiles(function, calls, static_argnums=(0 if static_first else 1,)) == [1, 1, 2]

    def test_objects_count_by_their_own_equality(self, compiles):
        @dataclasses.dataclass(frozen=True)
        class Record:
            name: str
            factor: float

        calls = [(leaf(2), Record(*fields)) for fields in [("a", 0.5), ("a", 0.5), ("b", 10.2)]]
        assert compiles(lambda x, r: x * r.factor, calls, static_argnums=1) == [1, 1, 2]

    @pytest.mark.parametrize("wrap", [lambda v: v, lambda v: (v,)])
    def test_equal_values_that_compute_differently(self, compiles, wrap):
        def function(x, p):
            product = x * (p[0] if isinstance(p, tuple) else p)
            return product, 1 / product

        values = [1, 1.0, True, 0.0, -0.0, float("nan"), float("nan")]
        calls = [(torch.tensor([True]), wrap(value)) for value in values]
        assert compiles(function, calls, static_argnums=1) == [1, 2, 3, 4, 5, 6, 6]

    def test_an_object_that_is_edited_between_calls(self, agrees):
        class Config:
            pass

        def function(x, config):
            return x * config.factors[0]

        config, compiled = Config(), aot_function(function, nop, static_argnums=1)
        config.factors, config.itself = [2], config
        for factor in 2, 3, 2:
            config.factors[0] = factor
            agrees(compiled, function, leaf(2), config)
        assert num_of_recompilations() == 2

    def test_passed_by_keyword_or_left_at_its_default(self, agrees):
        def function(x, p=5):
            return x * p

        compiled = aot_function(function, nop, static_argnums=1)
        for kwargs in {"p": 2}, {"p": 3}, {}, {"p": 2}:
            agrees(compiled, function, leaf(2), **kwargs)
        assert num_of_recompilations() == 3


class TestStructure:
    def test_each_pattern_of_none(self, compiles):
        def total(a, b, c):
            given = [t * weight for weight, t in enumerate((a, b, c), 1) if t is not None]
            return sum(given)

        masks = [*range(1, 8), 3]
        calls = [[leaf(2) if mask >> i & 1 else None for i in range(3)] for mask in masks]
        assert compiles(total, calls) == [1, 2, 3, 4, 5, 6, 7, 7]

    def test_containers_and_the_order_of_keys(self, compiles):
        def function(items):
            first, second = items.values() if isinstance(items, dict) else items
            return {"difference": first - 2 * second, "listed": isinstance(items, list)}

        x, y = leaf(2), leaf(2)
        calls = [(x, y), [x, y], {"a": x, "b": y}, {"b": y, "a": x}, {"a": y, "b": x}]
        assert compiles(function, [(items,) for items in calls]) == [1, 2, 3, 4, 4]

    def test_keywords(self, agrees):
        def function(x, plus=None, *, times=None):
            return x + plus if times is None else x * times

        compiled = aot_function(function, nop)
        for name in "plus", "times", "plus":
            agrees(compiled, function, leaf(2), **{name: leaf(2)})
        assert num_of_recompilations() == 2

    @either_hasher
    def test_a_hundred_arguments(self, compiles, hasher):
        def product(*factors):
            result = factors[0]
            for factor in factors:
                result = result * factor
            return result

        factors = [(1 + torch.randn(10) / 50).requires_grad_() for _ in range(100)]
        assert compiles(product, [factors] * 2, hasher_type=hasher) == [1, 1]
