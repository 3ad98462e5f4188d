"""The moves that need no rule for the line at fault, and the user's own patch."""

import difflib
import gc
import importlib
import subprocess
import sys

import pytest
import torch

import jitlab
from jitlab.core.source import cells
from jitlab.core.source.edits import unified_diff
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix.probes import Probe
from jitlab.repairs import containment
from tests.experiments.judge import assert_repairs, dedented, plain, repaired, with_offer, with_slow

LAYERS = """
    import statistics
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        def forward(self, x):
            for number, layer in enumerate(self.layers):
                x = layer(x)
                if not torch.isfinite(x).all():
                    raise ValueError(f"Layer {number} is not finite.")
                x = x / (1 + statistics.median(x.detach().abs().flatten().tolist()))
            return x
    net = Net()
    out = net(torch.ones(4, 8))
"""


def test_a_check_and_a_statistic_in_a_loop_of_layers_compile_as_one_graph(shell):
    cell = repaired(shell, LAYERS).cell
    torch.manual_seed(0)
    shell.run(cell.replace("--backend aot_eager", "--fullgraph"), may_fail=False)
    original, net, x = plain(LAYERS)[0]["net"], shell["net"], torch.randn(4, 8)
    found = [torch.autograd.grad(m(x).square().sum(), [*m.parameters()]) for m in (net, original)]
    torch.testing.assert_close(*found)
    with pytest.raises(ValueError, match="Layer 0 is not finite"):
        net(x * torch.nan)


def test_contained_lines_run_once_write_in_place_and_free_their_history():
    runs = []

    @jitlab.repairs.contained(lambda x, total: torch.empty_like(x), [], [[0], [0, 1]], [1])
    def lines(x, total):
        runs.append(1)
        total[x > 0] += x[x > 0]
        return torch.nn.functional.dropout(x.exp())

    def f(x):
        total = x * 2
        return lines(x, total) * total

    x, found = torch.randn(40, requires_grad=True), []
    for each in (f, torch.compile(f, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(each(x).sum(), x))
    torch.testing.assert_close(*found)
    gc.collect()
    assert (runs, containment._histories) == ([1, 1], {})


def test_a_wrong_fake_raises_and_arguments_of_another_kind_are_left_to_python():
    lines = jitlab.repairs.contained(torch.empty_like, ["1-d float"])(lambda x: x[x > 0])
    f = torch.compile(lambda x: lines(x) + 1, backend="eager")
    with pytest.raises(jitlab.JitlabError, match="its fake says"):
        f(torch.tensor([1.0, -1.0]))
    assert f(torch.tensor([1, -1])).tolist() == [2]


def test_a_value_that_reads_no_data_is_a_constant_for_each_size(shell):
    body = """
        import numpy as np
        def f(x):
            return x.sin() * torch.tensor(np.polyfit(range(3), [1, 2, x.shape[0]], 1).tolist())
        out = [f(torch.ones(2, 2))]
    """
    cell = repaired(shell, body).cell
    assert "@jitlab.repairs.constant" in cell
    more = "out += [f(torch.ones(5, 2))]\n"
    assert_repairs(shell, dedented(body) + more, cell + more)


def test_a_value_that_reads_the_world_is_not_made_a_constant(shell, monkeypatch):
    body = """
        import contextvars
        scale = contextvars.ContextVar("scale", default=2.0)
        def f(x):
            return (x.sin() * scale.get()).cos()
        out = f(torch.ones(2))
    """
    shell.run(repaired(shell, body).cell, may_fail=False)
    shell.run("scale.set(3.0)\nout = f(torch.ones(2))", may_fail=False)
    torch.testing.assert_close(shell["out"], (torch.ones(2).sin() * 3).cos())


def test_old_wrappers_and_an_lstm_are_traced(shell):
    body = """
        from torch.autograd import Variable
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.LSTM(2, 2, batch_first=True)
            def forward(self, x):
                h = Variable(torch.zeros(1, x.size(0), 2))
                return self.rnn(x, (h, Variable(h + x.mean())))[0].float()
        net = Net()
        out = net(torch.ones(2, 2, 2))
    """
    repair = repaired(shell, body)
    assert repair.cell, [each.reason for each in repair.of("offered")]
    assert "(h + x.mean()).detach()" in repair.cell and "allow_rnn" in repair.cell
    assert (repair.before.compiled_share < 0.1, repair.after.compiled_share) == (True, 1)
    assert_repairs(shell, body, repair.cell)
    assert torch.backends.mkldnn.enabled


LIBRARY = """\
import torch
from torch.autograd import Variable

class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * Variable(x.sin())
"""


def test_a_library_is_overridden_in_the_process_and_only_while_it_is_the_same(
    shell, tmp_path, monkeypatch
):
    file = tmp_path / "site-packages" / "old_layers.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    monkeypatch.syspath_prepend(file.parent)
    body = "import old_layers\nnet = old_layers.Layer(2, 2)\nout = net(torch.ones(2))\n"
    repair = repaired(shell, body)
    assert [each.cell for each in repair.edited] == [repair.edited[0].cell] != [None]
    assert "Variable" in sys.modules["old_layers"].Layer.forward.__code__.co_names
    assert_repairs(shell, body, repair.cell)
    assert file.read_text() == LIBRARY
    file.write_text(LIBRARY.replace("sin()", "sinh()"))
    importlib.reload(sys.modules["old_layers"])
    importlib.import_module("linecache").checkcache(str(file))
    assert "has changed" in str(shell.run(repair.cell).error)
    del sys.modules["old_layers"]


GUARDED = """\
def f(x, mask):
    if mask.sum() > 0:
        return (x * mask).sum() / mask.sum()
    return (x * mask).sum()
"""
PATCHES = {
    "kept": "    total = mask.sum()\n    return (x * mask).sum() / total.where(total > 0, 1)\n",
    "offered": "    return (x * mask).sum() / mask.sum()\n",
    "failed": "    return (x * mask).sum()\n",
}


def diff(new, name):
    return "".join(difflib.unified_diff(*(t.splitlines(True) for t in (GUARDED, new)), name, name))


@pytest.fixture
def losses(tmp_path, monkeypatch):
    (tmp_path / "losses.py").write_text(GUARDED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    target = jitlab.jit(importlib.import_module("losses").f, backend="aot_eager")
    args = torch.ones(3, requires_grad=True), torch.ones(3)
    yield lambda patch, **more: jitlab.fix(target, args, patch=patch, **more)
    assert (tmp_path / "losses.py").read_text() == GUARDED
    del sys.modules["losses"]
    gc.collect()


@pytest.mark.parametrize("outcome", PATCHES)
def test_a_given_patch_gets_the_verdict_that_any_change_would(losses, outcome):
    repair = losses(diff(f"def f(x, mask):\n{PATCHES[outcome]}", "a/losses.py"))
    assert [each.outcome for each in repair.attempts] == [outcome], repair
    assert bool(repair.patch) == (outcome == "kept")


CLIPPED = """\
def f(x, limit=3.0):
    h = x.sin() + x
    return h * 0.5 if {} else h * 2
"""
LIMITS = {
    "the same": ("h.sum() > limit", "limit < h.sum()", ""),
    "moved a little": ("h.sum().item() > limit", "h.sum() > 3.01", "Near where `h.sum().item() >"),
    "out of reach": ("h.sum() > 1e6", "h.sum() > 1e7", "which is False in each call"),
    "of a size": ("h.sum() > 0 and len(h) > 2", "(h.sum() > 0) & (len(h) > 3)", "> 2`, and no"),
    "in a clamp": ("h.clamp(max=1e6).sum() > 0", "h.clamp(max=1e7).sum() > 0", "drops `1e6`"),
}  # fmt: skip


@pytest.mark.parametrize("kind", with_slow(LIMITS, "the same", "out of reach", "of a size"))
def test_a_given_patch_that_moves_a_threshold_is_not_kept(shell, kind):
    old, new, says = LIMITS[kind]
    shell.run(source := CLIPPED.format(old), may_fail=False)
    name = f"In[{cells.cell_of(shell['f'].__code__.co_filename).number}]"
    changed = source.replace(f"h * 0.5 if {old} else h * 2", f"torch.where({new}, h * 0.5, h * 2)")
    target, patch = (
        jitlab.jit(shell["f"], backend="eager"),
        unified_diff(source, changed, name, name),
    )
    [attempt] = jitlab.fix(target, (torch.ones(4),), patch=patch).attempts
    assert attempt.outcome == ("offered" if says else "kept") and says in attempt.reason, attempt


def test_a_patch_that_the_budget_leaves_no_time_to_attack_is_only_offered(losses):
    patch = diff(f"def f(x, mask):\n{PATCHES['kept']}", "losses.py")
    [attempt] = losses(patch, budget_s=1e-9).attempts
    assert attempt.outcome == "offered" and "budget ended" in attempt.reason


def test_a_print_is_not_lost_in_a_call_that_raises_after_it(shell):
    body = """
        def f(table, index):
            print(index)
            return table[index].sin()
        f(torch.ones(3), torch.tensor([1]))
    """
    shell.run(repaired(shell, body).cell, may_fail=False)
    ran = shell.run("f(torch.ones(3), torch.tensor([7]))")
    assert isinstance(ran.error, IndexError) and ran.stdout.startswith("tensor([7])")


def test_a_dtype_that_only_the_backends_own_random_numbers_change_is_found(monkeypatch):
    def f(x):
        return torch.rand_like(x) + x

    def inductor(_, graph, inputs, **kwargs):
        if torch._inductor.config.fallback_random:
            return graph
        return lambda *args: [each.double() for each in graph(*args)]

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", inductor)
    repair = jitlab.fix(jitlab.jit(f), (torch.ones(2),))
    assert repair.before.problems == ["mismatch"] and "fallback_random" in repair.patch


@pytest.mark.slow
def test_packed_sequences_are_contained_with_a_length_that_depends_on_data(shell):
    body = """
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(3, 16), nn.Linear(4, 16)
                self.__rnn = nn.LSTM(16, 4)
            def forward(self, x, lengths):
                packed = pack_padded_sequence(self.a(x), lengths, enforce_sorted=False)
                y, _ = pad_packed_sequence(self.__rnn(packed)[0])
                return self.b(y).tanh()
        net = Net()
        out = net(torch.ones(4, 3, 3), torch.tensor([2, 4, 3]))
    """
    cell = repaired(shell, body).cell.replace("--backend aot_eager", "--fullgraph")
    more = """
        for lengths in [1, 1, 1], [3, 1, 2], [5, 2]:
            y = net(torch.randn(6, len(lengths), 3), torch.tensor(lengths))
            out = out, y, torch.autograd.grad(y.square().sum(), [*net.parameters()])
    """
    assert_repairs(shell, dedented(body) + dedented(more), cell + dedented(more))


def test_a_patch_that_cannot_be_judged_says_why(losses):
    for patch, says in (
        ("x = 1", "not a unified diff"),
        (diff("def f(x, mask:\n", "losses.py"), "syntax error"),
        (diff("def f(x, mask): ...\n", "absent.py"), "absent.py, which is no cell or file"),
        (diff("def f(x, mask): ...\n", "losses.py").replace("> 0", "> 1"), "does not fit"),
    ):
        with pytest.raises(jitlab.JitlabError, match=says):
            losses(patch)
    [attempt] = losses(diff(GUARDED.replace("mask):", "mask=1):"), "losses.py")).attempts
    assert attempt.outcome == "declined" and "has run already" in attempt.reason


def test_a_made_up_call_has_no_effect_and_cannot_hang_the_search(shell, tmp_path):
    body = f"""
        @torch.compiler.disable
        def _settle(x):
            while not x.abs().max() < 9:
                x = x / 2
        def f(x):
            _settle(x)
            if x.sum() < 0:
                open({str(tmp_path / "negative")!r}, "w").close()
            return x.sin().cos().exp()
        out = f(torch.ones(2))
    """
    assert "contained" in repaired(shell, body, "--allow-effects").cell
    assert not (tmp_path / "negative").exists()


def test_a_made_up_call_leaves_the_flags_that_torchs_own_layer_was_built_with():
    layer = type("Layer", (torch.nn.LSTM,), {})(2, 2)
    layer.doubles = False
    with Trial(Subject(layer), (torch.ones(1, 2),), None) as trial:
        found = Probe("", other_flags=True).call(
            trial, lambda: (layer.doubles, layer.bidirectional, layer.bias), (), {}
        )
    assert found["result"] == (True, False, True)


def test_the_search_ends_at_its_budget():
    target = jitlab.jit(lambda x: x * x.sum().item(), backend="eager")
    repair = jitlab.fix(target, (torch.ones(2),), budget_s=1e-9)
    assert repair.patch is None and "budget" in repair.notes[0]


@pytest.mark.slow
def test_the_command_judges_a_patch_on_the_scripts_calls(tmp_path):
    script = f"import torch\n{GUARDED}torch.compile(f, backend='eager')(*torch.ones(2, 3))\n"
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "own.diff").write_text(diff(f"def f(x, mask):\n{PATCHES['offered']}", "train.py"))
    command = [sys.executable, "-m", "jitlab", "run", "--patch", "own.diff", "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    [attempt] = jitlab.load(tmp_path / "jitlab-run.json").repair.attempts
    assert attempt.outcome == "offered" and "For other values" in attempt.reason


LATER = {
    "an axis": ("""
        def f(x, axis=0):
            return x.sin().sum() + torch.tensor(sorted((x * 2).sum(axis).tolist()))
        f(torch.ones(3, 3))
    """, "f(torch.rand(2, 4), 1)"),
    "a handler behind a flag": ("""
        def _check(x):
            if x.isnan().any():
                raise FloatingPointError
            return x
        def f(x, safe=False):
            if not safe:
                return _check(x.sin()).cos()
            try:
                return _check(x)
            except FloatingPointError:
                return torch.zeros_like(x)
        f(torch.ones(2))
    """, "f(torch.ones(2) * torch.nan, True)"),
    "integers": ("""
        def f(x):
            return (x * 2 if x.sum() > 0 else x * 0.5) + 1
        f(torch.ones(2))
    """, "f(torch.arange(4))"),
    "bools": ("""
        def f(x):
            return (x * 2 if x.sum() > 0 else 1 - x) + 1
        f(torch.ones(2))
    """, "f(torch.ones(2).bool())"),
    "strides": ("""
        def f(x):
            return (x.softmax(-1) if x.sum() > 0 else x.relu()) + 1
        f(torch.ones(2))
    """, "f(torch.rand(3, 4).t())"),
    "an object that no operator takes": ("""
        import collections
        def f(x, about=None):
            print(x.sum().item(), about, end=".")
            return x.sin()
        f(torch.ones(2))
    """, "f(torch.ones(2), collections.namedtuple('P', 'a')(b''))"),
}  # fmt: skip


@pytest.mark.parametrize(
    "kind",
    with_slow(
        LATER, "a handler behind a flag", "integers", "strides", "an object that no operator takes"
    ),
)
def test_a_later_call_of_another_kind_cannot_tell_what_is_kept(shell, kind):
    body, call = LATER[kind]
    if cell := repaired(shell, body).cell:
        later = f"torch.manual_seed(1)\nout = {call}\n"
        shell.run(cell + later, may_fail=False)
        torch.testing.assert_close(shell["out"], plain(dedented(body) + later)[0]["out"])


def test_an_edit_does_not_make_the_other_methods_of_its_file_seem_stale(shell):
    body = """
        from torch.autograd import Variable
        class Mask:
            def __init__(self, x):
                self.kept = x > 0
        class Net(nn.Module):
            def forward(self, x):
                return Variable(x.sin()) * Mask(x).kept
        net = Net()
        out = net(torch.ones(2))
    """
    assert_repairs(shell, body, repaired(shell, body).cell)


def test_a_flag_that_steers_python_is_offered_as_an_assumption_that_is_checked(shell):
    body = """
        seen = []
        def f(x):
            has_negatives = (x < 0).any().item()
            seen[:] = [has_negatives]
            return x.cos() if has_negatives else x.sin()
        out = f(torch.ones(2))
    """
    repair = repaired(shell, body)
    assert repair.cell is None
    assert_repairs(shell, body, with_offer(repair))
    assert "is not False" in str(shell.run("f(-torch.ones(2))").error)
