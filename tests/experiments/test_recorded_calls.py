"""A cell or a script runs once, and fixes are tried on the calls that it has made."""

import gc
import random
import signal
import subprocess
import sys
import textwrap
import weakref

import pytest

import jitlab
from jitlab.core.feed import feed_of
from jitlab.core.targets.target import target_for
from jitlab.core.trials.recording import recorder
from tests.experiments.judge import repaired
from tests.measure import worlds
from tests.measure.snapshots import snapshot_of

ITEM = "def f(x):\n    return (x * x.sum().item()).sin()\n"


def try_a_fix():
    return feed_of(jitlab.report()).repair()


def test_a_call_in_a_later_cell_is_enough_for_try_a_fix(shell):
    shell.jit(ITEM)
    assert "has been made yet" in try_a_fix().notes[0]
    shell.run("for n in range(50):\n    f(torch.ones(2) * n)", may_fail=False)
    assert "capture_scalar_outputs" in try_a_fix().cell


def test_fix_waits_for_the_cell_that_makes_the_first_call(shell):
    shell.jit(ITEM, "--fix")
    assert "Repaired" in shell.run("f(torch.ones(2))").shown
    assert "capture_scalar_outputs" in jitlab.report().repair.cell
    assert "Repaired" not in shell.run("f(torch.ones(2))").shown


def test_a_cell_with_a_magic_and_a_trainer_is_repaired(shell):
    body = """
        class Net(nn.Linear):
            def forward(self, x):
                return (super().forward(x) * x.sum().item()).sin()
        class Trainer:
            def fit(self, net):
                self.optimizer = torch.optim.Adam(net.parameters(), 0.1)
                for _ in range(3):
                    net(torch.ones(2)).sum().backward()
                    self.optimizer.step()
        net, trainer = Net(2, 2), Trainer()
        %time trainer.fit(net)
    """
    assert "capture_scalar_outputs" in repaired(shell, body).cell
    assert shell["trainer"].optimizer.state[shell["net"].weight]["step"] == 3


@pytest.mark.parametrize(
    "body",
    [
        "net(X)",
        """
        def update():
            opt.step()
        for _ in range(2):
            opt.zero_grad()
            net(X).square().sum().backward()
            update()
        """,
    ],
    ids=["batch norm", "adam"],
)
def test_state_from_an_earlier_cell_is_no_mismatch(shell, body):
    shell.run("net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))\nX = torch.randn(32, 8)")
    shell.run("opt = torch.optim.Adam(net.parameters(), 0.1)")
    repair = repaired(shell, body, "net update" if "update" in body else "net")
    assert "mismatch" not in repair.before.problems, repair


def test_each_call_is_made_again_with_the_arguments_modes_and_values_that_it_had(shell, capsys):
    shell.run("seen = []\nscale = 1\nnet = nn.Dropout()")
    shell.jit("""
        def f(x, cache):
            x.add_(cache["n"])
            cache["n"] += 1
            _note(x, cache)
            return x * scale
        @torch.compiler.disable
        def _note(x, cache):
            print(x.tolist(), cache, scale, net.training, torch.is_grad_enabled(), len(seen))
            seen.append(0)
    """)
    later = "x, cache = torch.zeros(1), {'n': 1}\nf(x, cache)\nscale = 2.5\nnet.eval()\n"
    printed = shell.run(later + "with torch.no_grad():\n    f(x, cache)\nscale = 9").stdout
    calls, _ = target_for(shell["f"]).on_call.__self__.replayable()
    today = snapshot_of([root for call in calls for root in call.roots])
    for call in calls:
        with call.as_it_was():
            call.call(call.arguments)
        today.restore()
    assert capsys.readouterr().out == printed and len(calls) == 2


def test_recorded_calls_keep_no_model_and_no_argument_alive(shell):
    shell.run("net, other, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)")
    shell.jit("def f(model, x):\n    return other(model(x))\nf(net, x).sum().backward()", "--fix")
    gone = [weakref.ref(each) for each in (shell["net"].weight, shell["other"].weight, shell["x"])]
    shell.run("del net, other, x")
    gc.collect()
    assert [each() for each in gone] == [None] * 3
    assert "an argument of it is gone" in try_a_fix().notes[0]


def test_recorded_calls_stay_within_their_bytes(shell, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 1 << 20)
    shell.jit(ITEM + "f(torch.ones(300_000))")
    assert "take more than 1 MiB" in try_a_fix().notes[0]
    first = shell.jit(ITEM + "f(torch.ones(200_000))")
    shell.jit(ITEM.replace("f(", "g(") + "g(torch.ones(200_000))")
    assert try_a_fix().cell and "were dropped" in feed_of(first).repair().notes[0]
    assert sum(map(recorder._nbytes, recorder._all_calls)) <= 1 << 20


@pytest.mark.parametrize(
    ("backward", "cure"),
    [
        ("f(w).backward()\nf(w).backward(retain_graph=True)", "donated_buffer=False"),
        ("torch.autograd.grad(f(w), w, create_graph=True)[0].sum().backward()", "--backend eager"),
    ],
)
def test_an_error_of_the_cells_own_backward_is_repaired(shell, backward, cure):
    body = "def f(w):\n    return ((w @ w).cos() @ w).sum()\n"
    repair = repaired(shell, body + "w = torch.ones(3, 3, requires_grad=True)\n" + backward)
    assert cure in (repair.cell or repair.of("offered")[0].patch), repair


def test_an_effect_of_the_call_itself_is_not_repeated_unless_allowed(shell, tmp_path):
    shell.names["path"] = tmp_path / "log"
    body = "def f(x):\n    with open(path, 'a') as log:\n        log.write('.')\n"
    body += "    return x + 1\nf(torch.ones(1))"
    repair = repaired(shell, body)
    assert "line 3" in repair.notes[0] and shell["path"].read_text() == "."
    assert repaired(shell, body, "--allow-effects").before.breaks


def test_stop_during_the_search_ends_the_cell(shell, monkeypatch):
    def press_stop(self, text, fraction=None):
        if text.startswith("Trying"):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("jitlab.widgets.progress.Progress.show", press_stop)
    ran = shell.run(f"%%jit --fix --backend eager\n{ITEM}f(torch.ones(2))")
    assert isinstance(ran.error, KeyboardInterrupt) and "Interrupted" in ran.shown
    shell.jit(ITEM, "--fix")
    assert isinstance(shell.run("f(torch.ones(2))").error, KeyboardInterrupt)


STATEMENTS = [
    *worlds.EFFECTS.values(),
    *(worlds.HARMLESS[each] for each in ("a log record", "pyplot", "axes", "a data frame")),
    "net.weight.data.mul_(2)",
    "hasattr(net, 'parametrizations') or nn.utils.parametrizations.weight_norm(net)",
]
TOOLS = ["--fix", "--check", "--bench", "--fix --check --bench"]


def random_program(seed):
    """Effects stand within the compiled function, around its calls, or both."""
    chance = random.Random(seed)
    inside = chance.sample(STATEMENTS, chance.choice([0, 1, 1]))
    body = "\n".join(["y = net(x) * x.sum().item()", *inside, "return y.sin()"])
    loop = [*chance.sample(STATEMENTS, 4), "f(torch.ones(n, 2)).sum().backward()"]
    chance.shuffle(loop)
    steps = "\n".join([*loop, "with torch.no_grad():\n    net.bias -= net.bias.grad"])
    return (
        f"def f(x):\n{textwrap.indent(body, '    ')}\n"
        f"for n in (2, 3):\n{textwrap.indent(steps, '    ')}\n"
    )


def world_after(shell, folder, cell):
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shell.run(worlds.SET_UP + worlds.LOOK, may_fail=False)
        try:
            error = shell.run(cell).error  # Dynamo cannot trace some of the statements.
            return {"error": type(error), **shell["look"]()}
        finally:
            shell["close"]()


def judge_cell(shell, tmp_path, seed):
    line, body = "%%jit f --quiet --backend eager", random_program(seed)
    with_tool = world_after(shell, tmp_path / "with", f"{line} {TOOLS[seed % len(TOOLS)]}\n{body}")
    assert with_tool == world_after(shell, tmp_path / "without", f"{line}\n{body}")


@pytest.fixture
def short_bench(monkeypatch):
    monkeypatch.setattr("jitlab.core.measure.watch_cell.BUDGET_S", 0.02)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_a_random_cell_leaves_the_same_world_with_and_without_a_tool(
    shell, tmp_path, short_bench, seed
):
    judge_cell(shell, tmp_path, seed)


def test_that_comparison_fails_if_effects_are_repeated(shell, tmp_path, monkeypatch):
    program = "def f(x):\n    next(numbers)\n    return x + 1\nf(torch.ones(1))"
    monkeypatch.setattr(f"{__name__}.random_program", lambda seed: program)
    monkeypatch.setattr(f"{__name__}.TOOLS", ["--check --allow-effects"])
    with pytest.raises(AssertionError):
        judge_cell(shell, tmp_path, 0)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))]
)
def test_a_random_script_leaves_the_same_world_with_and_without_fix(tmp_path, seed):
    compiled = random_program(seed).replace("def f", "@torch.compile(backend='eager')\ndef f", 1)
    ending = "import atexit\natexit.register(lambda: print(sorted(look().items())))\n"
    (tmp_path / "train.py").write_text(worlds.SET_UP + worlds.LOOK + ending + compiled)

    def world(name, *command):
        (tmp_path / name).mkdir()
        command = [sys.executable, *command, "../train.py"]
        return subprocess.run(command, cwd=tmp_path / name, capture_output=True, text=True)

    fixed = world("with", "-m", "jitlab", "run", "--fix", "-o", "../run.json")
    assert fixed.stdout == world("without").stdout != ""
    assert jitlab.load(tmp_path / "run.json").repair is not None
