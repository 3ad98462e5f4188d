"""The list of passes, and the verifier that runs between them."""

from dataclasses import replace

import pytest
import torch

import jitlab
from jitlab.kernels import compiler
from jitlab.kernels.ir.expr import Expr, const, load
from jitlab.kernels.ir.index import Axis, Index
from jitlab.kernels.ir.verify import InvalidIR

from .support import agrees, aten_graph

RELEASED = ["lowered", "inlined", "fused", "scheduled", "planned"]


def insert_pass(monkeypatch, after, name, run):
    passes = list(compiler.PASSES)
    passes.insert(list(dict(passes)).index(after) + 1, (name, run))
    monkeypatch.setattr(compiler, "PASSES", passes)


def stage_names(function, *inputs):
    compiled = jitlab.jit(function, backend="jitlab")
    compiled(*inputs)
    (graph,) = jitlab.report(compiled).graphs
    return [name.removesuffix(" forward") for name in graph.stages if name.endswith(" forward")]


@pytest.mark.parametrize("function", [lambda x: x.softmax(0), lambda x: x.cumsum(0)])
def test_the_released_stages_are_there_even_with_nothing_to_do(function):
    assert stage_names(function, torch.randn(9, 9)) == RELEASED


@pytest.mark.parametrize("after", RELEASED)
def test_a_new_pass_is_a_new_stage(after, monkeypatch):
    insert_pass(monkeypatch, after, "copied", replace)
    names = stage_names(lambda x: x.softmax(0), torch.randn(9))
    assert names.pop(RELEASED.index(after) + 1) == "copied"
    assert names == RELEASED


def test_splitting_and_rounding_are_stages_where_they_apply():
    graph = aten_graph(lambda x: (x * x + 1).sum(), torch.empty(10**5, dtype=torch.bfloat16))
    stages = compiler.generate(graph, triton=True).stages
    assert [name for name in stages if name not in RELEASED] == ["split", "rounded"]
    assert [sum(bool(n.inner) for n in stages[s].nests) for s in ("inlined", "split")] == [1, 2]
    before, after = (
        sum(expr.op == "narrow" for nest in stages[name].nests for expr in nest.exprs)
        for name in ("fused", "rounded")
    )
    assert after == 0 < before


def test_a_pass_leaves_the_earlier_stages_as_they_were():
    stages = compiler.generate(aten_graph(lambda x: x.sum(), torch.randn(99))).stages
    assert [bool(stages[name].nests[0].note) for name in RELEASED[:3]] == [False, False, True]


def with_steps(change):
    return lambda program: replace(program, steps=change(program.steps))


def with_nests(change):
    return lambda program: program.map_nests(lambda nest: [change(nest)])


def with_stores(change):
    return with_nests(lambda nest: replace(nest, stores=tuple(map(change, nest.stores))))


def with_loads(change):
    return with_nests(lambda nest: nest.rewrite(on_load=change))


def with_plan(**changes):
    def run(program):
        fields = {name: change(program) for name, change in changes.items()}
        return replace(program, plan=replace(program.plan, **fields))

    return run


def without_last_sweep(program):
    schedules = {
        nest: replace(schedule, sweeps=[s for s in schedule.sweeps if s.results][:-1])
        for nest, schedule in program.schedules.items()
    }
    return replace(program, schedules=schedules)


def with_one_name(program):
    program.steps[0].writes[0].name = program.inputs[0].name
    return replace(program)


def adding_an_integer(read):
    return Expr("add", read.dtype, (read, const(1, torch.int64)))


def as_the_first_loop(nest):
    return replace(nest, outer=(*nest.outer, Axis(nest.axes[0].number, 99)))


STRAY = Index.of(Axis(9, 2))
BROKEN = [
    ("lowered", with_steps(lambda steps: steps[::-1]), "read before all of it is written"),
    ("lowered", with_steps(lambda steps: [steps[0], *steps]), "more stores than it has elements"),
    ("lowered", with_steps(lambda steps: [s for s in steps if not s.piece]), "returned before"),
    ("lowered", with_steps(lambda steps: steps + steps[:1]), "read after it is overwritten"),
    ("lowered", with_one_name, "2 values are called"),
    ("inlined", with_loads(lambda read: load(read.detail, read.index + 1)), "out of bounds"),
    ("inlined", with_loads(lambda read: load(read.detail, read.index - 1)), "out of bounds"),
    ("inlined", with_loads(lambda read: load(read.detail, STRAY)), "not among the loops"),
    ("inlined", with_loads(adding_an_integer), "has operands of"),
    ("inlined", with_stores(lambda s: s._replace(index=s.index + 1)), "out of bounds"),
    ("inlined", with_stores(lambda s: s._replace(index=Index())), "given several values"),
    ("inlined", with_stores(lambda s: s._replace(index=s.index + STRAY)), "neither once a row"),
    ("inlined", with_stores(lambda s: s._replace(in_place=False)), "must be in place"),
    ("fused", with_stores(lambda s: s._replace(value=const(1, torch.int32))), "given torch.int32"),
    ("fused", with_nests(lambda n: replace(n, outer=n.axes, inner=())), "just the inner loops"),
    ("fused", with_nests(lambda nest: replace(nest, stores=())), "stores nothing"),
    ("fused", with_nests(as_the_first_loop), "share a counter"),
    ("scheduled", with_nests(replace), "schedules are not those of the nests"),
    ("scheduled", without_last_sweep, "not in exactly one sweep"),
    ("planned", with_plan(allocations=lambda _: {}), "used when it has no memory"),
    ("planned", with_plan(releases=lambda p: {s: s.writes for s in p.steps}), "returned when"),
    (
        "planned",
        with_plan(takes_over=lambda p: {b: b for nest in p.nests for b in nest.writes}),
        "takes over",
    ),
]


@pytest.mark.parametrize(("after", "broken", "fault"), BROKEN, ids=[row[2] for row in BROKEN])
def test_the_verifier_names_the_pass_and_its_fault(after, broken, fault, monkeypatch):
    def function(x):
        y = x.exp()
        joined = torch.cat([y / y.sum(1, keepdim=True), y])
        x.copy_(y)
        return joined

    graph = aten_graph(function, torch.randn(5, 20))
    compiler.generate(graph)
    insert_pass(monkeypatch, after, "broken", broken)
    with pytest.raises(InvalidIR, match=f"The broken program is invalid: .*{fault}"):
        compiler.generate(graph)


@pytest.mark.parametrize(("width", "depth"), [(16, 12), (33, 20), (203, 30), (301, 3)])
def test_short_distances_have_a_result_in_each_lane(width, depth, compilations):
    def distances(a, b):
        return (a[:, None] - b).square().sum(-1), (a[:, None] - b).abs().amax(-1)

    agrees(distances, torch.randn(200, depth), torch.randn(width, depth))
    copy, *_, reduction = compilations[0].stages["turned"].nests
    along = next(axis for axis in reduction.outer if axis.extent == width)
    assert {read.index.stride(along) for read in reduction.loads} == {0, 1}
    assert sum(buffer.numel for buffer in copy.writes) == width * depth
