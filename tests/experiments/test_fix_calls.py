"""`jitlab.fix`, `%jit_fix` and `jitlab run --fix`, and that none of them leaves a trace."""

import gc
import re
import subprocess
import sys

import torch

import jitlab
from tests.experiments.judge import repaired

CLIP = """
    class Clip(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)
        def forward(self, x):
            h = self.norm(x)
            if h.abs().max() > 1:
                h = h * 2
            return h + 1
    net, x = Clip(), torch.randn(4, 2)
"""


def test_a_call_is_repaired_in_the_cell_that_defines_it_and_nothing_changes(shell, tmp_path):
    shell.run(CLIP, may_fail=False)
    before = shell.jit("net(x)", "net")
    net, code = shell["net"], shell["Clip"].forward.__code__
    mean, chance = net.norm.running_mean.clone(), torch.get_rng_state()
    shell.run("repair = %jit_fix net(x)", may_fail=False)
    repair, report = shell["repair"], jitlab.report(net)
    assert "+        h = torch.where(" in repair.patch and repair.cell.startswith("class Clip")
    assert (repair.before.breaks, repair.after.breaks, repair.after.graphs) == (1, 0, 1)
    assert repair.of("kept")[0].location.line == 7
    assert shell["Clip"].forward.__code__ is code and torch.equal(net.norm.running_mean, mean)
    assert torch.equal(torch.get_rng_state(), chance)
    assert len(report.graphs) == len(before.graphs) and jitlab.why(net, (shell["x"],)).hit
    report.save(tmp_path / "run.json")
    assert jitlab.load(tmp_path / "run.json").repair == repair


def test_a_setting_is_written_into_the_call_of_jit():
    def scaled(x):
        return (x * x.sum().item()).sin()

    f = jitlab.jit(scaled, backend="eager")
    repair = jitlab.fix(f, (torch.ones(2),))
    added = 'backend="eager", settings={"capture_scalar_outputs": True})'
    assert f"+    f = jitlab.jit(scaled, {added}" in repair.patch and repair.cell is None


def test_code_that_the_collector_has_frozen_is_repaired_too(shell):
    shell.run(CLIP)
    gc.collect()
    gc.freeze()
    shell.run("%%jit net --backend eager --fix\nnet(x)", may_fail=False)
    repair = jitlab.report(shell["net"]).repair
    assert "torch.where" in repair.patch
    assert re.match(r"Repaired `In\[\d+\]` with 1 change, by editing `In\[\d+\]`\.", repr(repair))


def test_a_healthy_call_has_nothing_to_fix():
    repair = jitlab.fix(jitlab.jit(torch.nn.Tanh(), backend="eager"), (torch.ones(2),))
    assert (repair.attempts, repair.patch) == ([], None) and "nothing to fix" in repr(repair)


def test_a_cell_runs_once_for_real_and_earlier_state_is_its_own(shell):
    shell.run("calls, total = [], torch.zeros(2)")
    body = "def f(x):\n    print('in')\n    return x + 1\ncalls.append(1)\ntotal += f(total)"
    ran = shell.run(f"%%jit --fix --backend eager\n{body}", may_fail=False)
    assert (ran.stdout, shell["calls"], shell["total"].tolist()) == ("in\n", [1], [1, 1])
    assert "Repaired" in ran.shown and jitlab.report(shell["f"]).repair.cell


def test_an_installed_file_is_never_edited_and_its_attribute_is_only_offered(
    shell, tmp_path, monkeypatch
):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "dropping.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    rate = 0.5\n    def forward(self, x):\n"
        "        x = x.sin()\n        if self.rate > 0 and torch.rand([]) < self.rate:\n"
        "            x = x * self.bias\n        return x.cos()\n"
    )
    monkeypatch.syspath_prepend(folder)
    repair = repaired(shell, "import dropping\nnet = dropping.Net(2, 2)\nnet(torch.ones(2))")
    [offer] = repair.of("offered")
    assert repair.cell is None and "+net.rate = 0" in offer.patch and shell["net"].rate == 0.5


SCRIPT = """\
import torch

@torch.compile(backend="eager")
def f(x):
    x = x * x.sum().item()
    return x * 2 if x.sum() > 0 else -x

def main():
    with open("runs", "a") as runs:
        runs.write(".")
    print(f(torch.ones(2)).tolist(), f(-torch.ones(2)).tolist())

if __name__ == "__main__":
    main()
"""


def test_the_command_writes_a_patch_that_applies_and_changes_no_file(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    (tmp_path / "train.py").write_text(SCRIPT)
    first = run(sys.executable, "-m", "jitlab", "run", "--fix", "train.py")
    assert (tmp_path / "train.py").read_text() == SCRIPT
    assert (tmp_path / "runs").read_text() == "."
    assert jitlab.load(tmp_path / "jitlab-run.json").repair.after.breaks == 0
    run("git", "apply", "jitlab-run.patch")
    assert run(sys.executable, "-m", "jitlab", "run", "train.py").stdout == first.stdout
    assert jitlab.load(tmp_path / "jitlab-run.json").breaks == []


def test_a_change_that_only_moves_a_break_is_no_repair():
    used = []

    def f(x):
        total = x.sum().item()
        if total > 0:
            used.append(total)
        return x.sin()

    repair = jitlab.fix(jitlab.jit(f, backend="eager"), (torch.ones(2, 3),))
    assert repair.patch is None and "Repaired" not in repr(repair)
    assert any("capture_scalar_outputs" in each.change for each in repair.of("failed"))


def test_what_a_trial_runs_into_is_not_told_as_the_cells_own(shell):
    cell = "seen = []\ndef f(x):\n    seen.append(1)\n    return x + len(seen)"
    header = "%%jit --fix --backend eager --set recompile_limit=2"
    ran = shell.run(f"{header}\n{cell}\nfor _ in range(3):\n    f(torch.ones(2))", may_fail=False)
    assert ran.shown.count("[recompile-limit]") == 1
