"""The kernel's part of Apply and Undo."""

import traceback

import pytest
import torch
from msgspec.structs import replace

import jitlab
from jitlab.core.errors import UsageError
from jitlab.core.report.experiments import EditedFile
from jitlab.experiments.fix.probes import GIVEN
from jitlab.widgets.apply.load import load
from jitlab.widgets.apply.merge import merge

CLASSES = """
class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        x = self.layer(x)
        if x.sum() > 0:
            y = x * 2
        else:
            y = 1 - x
        return y

    def fail(self):
        raise ValueError

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def forward(self, x):
        return self.gate(x.sin()).cos()"""
MAKE = "net, x = Net(), torch.ones(2)"
UPDATED = "no cell needs to run again"


@pytest.fixture(autouse=True)
def no_made_up_calls(monkeypatch):
    """Compiling them takes most of a search, and these tests are of what follows it."""
    monkeypatch.setattr("jitlab.experiments.fix.attack.all_probes", lambda *_: [GIVEN])


@pytest.fixture(autouse=True)
def new_kernel(monkeypatch):
    """Each test's shell gives its cells the file names that the last one gave."""
    monkeypatch.setattr("jitlab.repairs.live_code._installed", {})
    monkeypatch.setattr("jitlab.widgets.apply.load._edited", set())


@pytest.fixture
def made(shell):
    """The classes are In[2], and the model is In[3]."""
    shell.run(f"\n{CLASSES}", may_fail=False)
    shell.run(MAKE, may_fail=False)
    return shell


def edit_of(old, new, before=CLASSES, cell=2):
    assert old in before
    return EditedFile("", before, before.replace(old, new), cell)


def reverse(edits):
    return [replace(each, before=each.after, after=each.before) for each in edits]


def test_a_repair_reaches_the_live_class_and_undo_puts_the_old_code_back(made):
    made.jit("out = net(x)", "net --fix")
    net, code, edits = made["net"], made["Gate"].forward.__code__, jitlab.report().repair.edited
    assert len(jitlab.report(net).breaks) == 1

    assert UPDATED in load(edits)
    made.run("again = net(x)", may_fail=False)
    report = jitlab.report(net)
    assert made["net"] is net and torch.equal(made["again"], made["out"])
    assert (len(report.graphs), report.breaks, report.recompiles) == (1, [], [])
    assert [each for each in report.findings if each.severity != "info"] == []
    [after] = (each.after.split("\n") for each in edits if each.cell == 2)
    [where] = (n for n in report.graphs[0].stages["dynamo"].nodes if "where" in n.target)
    assert where.location.cell == 2 and "torch.where" in after[where.location.line - 1]
    line = after.index("        raise ValueError") + 1
    last = traceback.extract_tb(made.run("net.gate.fail()").error.__traceback__)[-1]
    assert (last.lineno, last.line) == (line, "raise ValueError")

    assert UPDATED in load(reverse(edits))
    made.run("net(x)", may_fail=False)
    assert made["Gate"].forward.__code__ is code
    assert [(each.location.cell, each.location.line) for each in jitlab.report(net).breaks] == [
        (2, 9)
    ]


@pytest.mark.parametrize("compiler", ["jitlab.jit", "torch.compile"])
def test_a_graph_that_inlined_the_old_method_does_not_run_again(shell, compiler):
    before = "class A:\n    def scale(self, x):\n        return x * 2\na = A()"
    shell.run(before)
    shell.run(f"f = {compiler}(lambda x: a.scale(x) + 1, backend='eager')")
    shell.run("other = jitlab.jit(lambda x: x.sin(), backend='eager')")
    f, other, x = shell["f"], shell["other"], torch.ones(1)
    assert f(x) == 3 and other(x) < 1
    edits = [edit_of("* 2", "* 4", before)]
    load(edits)
    assert f(x) == 5 and jitlab.why(other, (x,)).hit
    load(reverse(edits))
    assert f(x) == 3


def test_a_later_fix_builds_on_the_applied_text(made):
    first = edit_of(
        "        x = self.layer(x)\n", "        # A note.\n\n        x = self.layer(x) + 1\n"
    )
    made.jit("net(x)", "net")
    load([first])
    made.run("repair = %jit_fix net(x)", may_fail=False)
    repair = made["repair"]
    assert repair.of("kept"), repair
    assert repair.of("kept")[0].location.line == 11
    [second] = repair.edited
    assert second.before == first.after and UPDATED in load([second])
    made.run("net(x)", may_fail=False)
    assert jitlab.report(made["net"]).breaks == []


def test_running_the_old_text_again_ends_the_edit(made):
    out = made["net"](made["x"])
    load([edit_of(".cos()", ".cos() + 1")])
    assert torch.equal(made["net"](made["x"]), out + 1)
    made.run(f"\n{CLASSES}")
    assert torch.equal(made["net"](made["x"]), out)


def test_an_edit_that_cannot_be_live_names_the_cells_and_what_they_reset(made):
    made.run("other = nn.Linear(2, 2)")
    made.run("net = net.eval()\nwrapped = nn.Sequential(net)")
    made.run("opt = torch.optim.Adam(net.parameters())")
    made.run("loss = net(x).sum()\nloss.backward()\nopt.step()")
    made.jit("net(x)", "net")
    code = made["Gate"].__init__.__code__
    edits = [edit_of("nn.Linear(2, 2)", "nn.Linear(2, 2, bias=False)")]
    assert load(edits).endswith(
        "Run In[2], then In[3], then In[5], then In[6], then In[8]. "
        "That resets `net`, `wrapped`, `opt`."
    )
    assert made["Gate"].__init__.__code__ is code and UPDATED in load(reverse(edits))


def test_a_setting_needs_its_cell_to_run_or_a_new_one_that_keeps_the_weights(shell):
    body = """
        class Scale(nn.Linear):
            def forward(self, x):
                return super().forward(x * x.sum().item())
        net, x = Scale(2, 2), torch.ones(2)
        out = net(x)
    """
    edits = shell.jit(body.rstrip(), "--fix").repair.edited
    said = load(edits)
    assert "Run In[2]. That resets `net`." in said
    shell.run(f"{said.split('`')[-2]}\nagain = net(x)", may_fail=False)
    assert jitlab.report().breaks == [] and torch.equal(shell["again"], shell["out"])
    assert UPDATED in load(reverse(edits))


@pytest.mark.parametrize(
    "before",
    [
        "def make(a, b):\n    return lambda x: x * a\nf = make(2, 3)",
        "a, b = 2, 3\nf, g = (lambda x: x * a), (lambda x: x)",
    ],
)
def test_a_function_that_cannot_take_new_code_is_not_called_updated(shell, before):
    shell.run(before)
    assert "Run In[2]" in load([edit_of("x * a", "x * b", before)]) and shell["f"](1) == 2


def test_an_override_in_a_cell_is_made_and_undone(shell, tmp_path, monkeypatch):
    from jitlab.core.source.edits import Splice, Text
    from jitlab.repairs.overrides import override_code

    (tmp_path / "applied_library.py").write_text("def f():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    shell.run(before := "import applied_library")
    library = shell["applied_library"]
    call = override_code(Text.read(library.__file__).edited([Splice((2, 11), (2, 12), "2")]))
    edits = [EditedFile("", before, f"{before}\nimport jitlab.repairs\n{call}", 2)]
    assert UPDATED in load(edits) and library.f() == 2
    assert UPDATED in load(reverse(edits)) and library.f() == 1


def test_a_changed_cell_takes_the_edit_once_it_has_run(made):
    edit = edit_of("y = x * 2", "y = x * 3")
    present = CLASSES.replace("        else:", "        else:  # Rare.").replace(".cos()", ".tan()")
    with pytest.raises(UsageError, match="has changed since it ran"):
        merge(edit, present)
    made.run(f"\n{present}")
    assert merge(edit, present) == present.replace("y = x * 2", "y = x * 3")


def test_a_change_to_the_edited_function_is_refused_with_the_way_on(made):
    present = CLASSES.replace("self.layer(x)", "self.layer(x).long()")
    made.run(f"\n{present}")
    with pytest.raises(UsageError, match=r"Run In\[3\]. That resets `net`."):
        merge(edit_of("y = x * 2", "y = x * 3", cell=4), present)
