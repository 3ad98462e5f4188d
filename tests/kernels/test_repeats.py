"""A repeated block is fused, tiled and scheduled once, and gets the code that it would alone."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from jitlab.kernels import compiler
from jitlab.kernels.passes import fuse, schedule, tile_products

from .support import aten_graph, random_program

_PASSES = {fuse: "merge", schedule: "_schedule", tile_products: "_tiling"}


def blocks(x, ids, *weights):
    for weight in weights:
        normed = F.layer_norm(x + weight[ids], x.shape[-1:])
        x = x + (F.gelu(normed @ weight) * (normed @ weight.T)).softmax(-1)
    return x


def stack(depth, symbolic=False):
    weights = [torch.randn(32, 32) for _ in range(depth)]
    return aten_graph(
        blocks, torch.randn(40, 32), torch.arange(40) % 32, *weights, symbolic=symbolic
    )


def text(graph, **options):
    code = compiler.generate(graph, **options)
    notes = [nest.note for nest in code.stages["planned"].nests]
    nodes = [nest.nodes for nest in code.stages["planned"].nests]
    return [kernel.source for kernel in code.kernels], code.driver.code, notes, nodes


def assert_as_if_each_were_worked_on(graph, **options):
    shared = text(graph, **options)
    with pytest.MonkeyPatch.context() as patch:
        for module in _PASSES:
            patch.setattr(module, "once_per_form", lambda work: work)
        assert shared == text(graph, **options)


@pytest.mark.parametrize("symbolic", [False, True])
def test_the_code_is_that_of_working_on_every_block(symbolic):
    assert_as_if_each_were_worked_on(stack(3, symbolic))


def test_a_frozen_block_is_not_taken_for_one_that_is_not():
    matrices = (torch.randn(48, 48) for _ in range(4))
    graph = aten_graph(lambda x, a, y, b: (x @ a.T, y @ b.T), *matrices)
    frozen = graph.graph.find_nodes(op="placeholder")[1].name
    assert_as_if_each_were_worked_on(graph, weights=frozenset([frozen]))


@pytest.mark.parametrize(("module", "work"), _PASSES.items())
def test_more_blocks_add_no_work(module, work):
    counts = []
    for depth in 3, 6:
        with mock.patch.object(module, work, wraps=getattr(module, work)) as watched:
            compiler.generate(stack(depth))
        counts.append(watched.call_count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n % 35 > 0)) for n in range(120)]
)
def test_random_programs_that_repeat(seed):
    """The repeats share some inputs and not others, which a form must tell apart."""
    function, inputs, _ = random_program(seed)
    first, pick = [x.detach() for x in inputs], random.Random(seed)
    own = [[pick.random() < 0.7 for _ in first] for _ in range(2)]

    def thrice(*given):
        calls = [
            [given[place + len(first) * (call + 1) * is_own] for place, is_own in enumerate(row)]
            for call, row in enumerate(own)
        ]
        return [function(*each) for each in (given[: len(first)], *calls)]

    copies = [x.clone() for _ in own for x in first]
    assert_as_if_each_were_worked_on(aten_graph(thrice, *first, *copies))
