"""What `reduce` writes, run in this process: operands, carried code, and parts of graphs."""

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from jitlab.experiments.reduce import script, symptoms
from jitlab.experiments.reduce.carry import Carrier
from jitlab.experiments.reduce.case import Case
from jitlab.experiments.reduce.definitions import Unwritable, needed
from jitlab.experiments.reduce.graph_cases import RecordedGraph
from jitlab.experiments.reduce.issue_text import without_folders
from jitlab.experiments.reduce.operands import Copier, Writer
from jitlab.experiments.reduce.shrink import fewer

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x[0].t(),
    "permuted": lambda x: x.permute(2, 0, 1),
    "gaps": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:1, :, :1].expand(7, -1, 9),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:0],
    "small": lambda x: x[0, :2, :3].clone(),
}


def made(operands):
    writer = Writer()
    code = "\n".join(writer.statements(operands))
    names = {"torch": torch, "values": writer.stored}
    exec(code, names)
    return [names[name] for name in operands]


def steps(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_an_operand_is_made_again_with_its_layout(layout, dtype):
    tensor = LAYOUTS[layout]((torch.randn(4, 5, 6) * 9).to(dtype))
    operand = Copier().operand(tensor)
    for fill in ("real", "normal", "range"):
        (copy,) = made({"x": dataclasses.replace(operand, fill=fill)})
        assert (copy.shape, copy.dtype) == (tensor.shape, dtype)
        assert not tensor.numel() or steps(copy) == steps(tensor)
        assert fill != "real" or torch.equal(copy, tensor)


def test_special_values_are_written_out_exactly():
    tensor = torch.tensor([math.inf, -math.inf, math.nan, -0.0, 1e-45, 0.1, 3.4e38])
    (copy,) = made({"x": Copier().operand(tensor)})
    assert torch.equal(copy.view(torch.int32), tensor.view(torch.int32))


def test_operands_that_overlap_still_do():
    base, copier = torch.arange(80.0).view(8, 10), Copier()
    a, b = made({"a": copier.operand(base[:5]), "b": copier.operand(base[3:].t())})
    a.zero_()
    base[:5] = 0
    assert torch.equal(b, base[3:].t())


@pytest.mark.parametrize("layout", ["plain", "permuted", "gaps", "expanded"])
def test_a_resized_operand_keeps_its_values_and_its_kind_of_layout(layout):
    tensor = LAYOUTS[layout](torch.randn(7, 8, 18))
    cut = Copier().operand(tensor).resized({7: 3, 18: 4, 9: 4}, False, from_end=False).tensor
    assert torch.equal(cut, tensor[tuple(map(slice, cut.shape))]) and cut.numel() < tensor.numel()

    def kind(t):
        order = torch.tensor(t.stride()).argsort(stable=True).tolist()
        return t.is_contiguous(), 0 in t.stride(), 1 in t.stride(), order

    assert kind(cut) == kind(tensor)


SCALE = 3


class Mode(enum.Enum):
    FAST = 1


class Pair(NamedTuple):
    a: int
    b: float


@dataclasses.dataclass
class Config:
    mode: Mode
    pair: Pair


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return 2 * fn(*args)

    return wrapper


@doubled
def run(x):  # The script has a function of this name too.
    return x * SCALE


@torch.no_grad()
def frozen(x: torch.Tensor, shift=SCALE + 1) -> torch.Tensor:
    return F.relu(x) + shift + torch.is_grad_enabled()


def counter(start):
    def count(x):
        nonlocal start
        start += 1
        return x + start

    return count


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.pool = config, nn.Sequential(nn.AvgPool1d(2), nn.Softmax(0))

    def forward(self, x):
        return self.pool(x) * self.config.pair.b + self.config.mode.value


FIRST, SECOND = lambda x: x + math.pi, lambda x: x - math.e


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: run(x) + frozen(x),
        lambda: counter(5),
        lambda: SECOND,
        lambda: functools.partial(frozen, shift=-math.inf),
        lambda: Block(Config(Mode.FAST, Pair(1, 0.5))),
        lambda: torch.linalg.vector_norm,
    ],
)
def test_carried_code_does_what_the_users_does(make, tmp_path):
    carrier, value, x = Carrier(), make(), torch.randn(3, 4)
    code = carrier.spell(value)
    text = "\n".join(each.text for each in needed(carrier.definitions, [code]).values())
    names = {"torch": torch, "__name__": __name__}
    exec(text, names)
    assert not carrier.left_out and "run" not in names
    assert torch.equal(eval(code, names)(x), value(x))


def test_what_cannot_be_written_is_refused_by_name():
    with pytest.raises(Unwritable, match="sparse_coo"):
        Carrier().spell(torch.eye(2).to_sparse())
    with pytest.raises(Unwritable, match="source of `<lambda>` cannot be read"):
        Carrier().spell(eval("lambda x: x"))


def mixed(x, y, index):
    a, b = (-2) ** x.round().abs(), y[..., None, 1:].transpose(0, 2).sum(1)
    with torch.no_grad():
        c = x.max(1).values
    with torch.autocast("cpu", torch.bfloat16):
        d = x @ y.T
    y[index, ::2] = -math.inf
    a += x.size(0) // 2
    e = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
    return a, b, c, d, checkpoint(torch.tanh, e, use_reentrant=False).split(2)[1], ~index


@pytest.fixture(scope="module", params=[False, True], ids=["static", "dynamic"])
def traced(request):
    graphs = []

    def backend(module, _):
        graphs.append(RecordedGraph(module))
        return graphs[-1]

    inputs = torch.randn(4, 6), torch.randn(5, 6), torch.tensor([0, 3])
    compiled = torch.compile(mixed, backend=backend, fullgraph=True, dynamic=request.param)
    expected = compiled(*inputs)
    function, calls = graphs[0].function(carrier := Carrier())
    return Case(function, tuple(calls), carrier.definitions, {}), expected, inputs


def results_of(case, folder):
    written = script.write(case)
    torch.save(written.stored, folder / "repro.pt")
    names = {"__file__": str(folder / "repro.py")}
    # A script makes its sizes dynamic through a setting, which must not outlast it.
    with torch.compiler.config.patch(dynamic_sources=""):
        exec(written.head, names)
        return names["run"](names["f"])


def test_a_whole_graph_as_a_script_gives_its_results_and_its_writes(traced, tmp_path):
    case, expected, inputs = traced
    results = results_of(case, tmp_path)
    for each in (*expected, inputs[1]):
        assert any(
            each.dtype == r.dtype and torch.equal(each, r) for r in results if torch.is_tensor(r)
        )


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_any_part_of_a_graph_runs(traced, tmp_path_factory, data):
    case = traced[0]
    operations = [step for step in case.function.kept if step.operation]
    kept = data.draw(st.lists(st.sampled_from(operations), min_size=1, max_size=6))
    part = dataclasses.replace(case, function=case.function.keeping(kept))
    assert len(part.function.kept) <= 2 * len(kept)
    assert results_of(part, tmp_path_factory.mktemp("part")) is not None


@pytest.mark.parametrize("wanted", [{0}, {499}, {137}, {3, 400}, {250, 251, 252}])
def test_bisection_ends_at_what_is_needed_in_few_questions(wanted):
    asked, best = [], []

    def is_enough(items):
        asked.append(items)
        if wanted <= set(items):
            best[:] = items
        return wanted <= set(items)

    fewer(range(500), is_enough, least=1)
    assert set(best) == wanted and len(asked) <= 20 * len(wanted)


def test_errors_are_alike_whatever_their_sizes_and_differ_by_their_words_and_type():
    def symptom(error):
        return symptoms.of_error(error)

    first = symptom(ValueError("buf12 has the size [4, s77], not 3, for 'x'"))
    assert first.is_like(symptom(ValueError("buf0 has the size [2], not 16, for 'weight'")))
    assert not first.is_like(symptom(ValueError("buf12 has the stride [4, s77], not 3, for 'x'")))
    assert not first.is_like(symptom(TypeError("buf12 has the size [4, s77], not 3, for 'x'")))
    build = "C++ compile error\n\nOutput:\n/tmp/a/b.cpp:3:9: error: {}"
    undeclared = symptom(RuntimeError(build.format("'tmp3' was not declared")))
    assert not undeclared.is_like(symptom(RuntimeError(build.format("no match for 'operator+'"))))


def test_an_issue_names_no_folder_of_the_users():
    text = (
        'File "/home/ann/env/lib/site-packages/torch/a.py", File "/home/ann/x.py" has a/b (c)/d/e'
    )
    assert without_folders(text) == 'File "torch/a.py", File "x.py" has a/b (c)/d/e'
