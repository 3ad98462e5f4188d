"""Real frameworks, from a first report to a checked and timed job, and to a gate on it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jitlab

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

JOBS = Path(__file__).parents[2] / "benchmarks/frameworks"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
PLANTED = "def peek(module, args):\n    print(args[0].sum().item())\n\n"


class Job:
    def __init__(self, name, folder, *arguments, launcher=()):
        self.folder, self.script = folder, folder / f"{name}.py"
        self._arguments, self._launcher = arguments, launcher
        self.script.write_text((JOBS / f"{name}.py").read_text())

    def edit(self, old, new):
        text = self.script.read_text()
        assert text.count(old) == 1
        self.script.write_text(text.replace(old, new))

    def jitlab(self, *arguments, launcher=()):
        command = sys.executable, *launcher, "-m", "jitlab", *arguments
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def run(self, *flags, status=0):
        """What `show --json` says of a run."""
        words = "run", "-o", "report", *flags, self.script.name, *self._arguments
        finished = self.jitlab(*words, launcher=self._launcher)
        assert finished.returncode == status, finished.stderr
        return json.loads(self.jitlab("show", "report", "--json").stdout)

    def follow(self, remedy, above):
        """Write a remedy's settings and assignments into the script."""
        values = remedy.get("settings", {}) | remedy.get("assignments", {})
        assert values
        lines = "".join(f"{name} = {value}\n" for name, value in values.items())
        self.edit(above, f"{lines}{above}")

    def measure_and_gate(self, graphs, module, above):
        """It is checked and timed, and a hook that is planted on `module` then fails the gate."""
        shown = self.run("--check", "--bench")
        assert (shown["summary"]["graphs"], shown["summary"]["recompiles"]) == (graphs, 0)
        codes = {each["code"] for each in shown["findings"]}
        assert "checked" in codes and codes & {"timed", "slower"}
        assert not codes & {"mismatch", "not-measured", "capture-incomplete", "compile-error"}
        gate = "show", "report", "--baseline", "known.json"
        assert self.jitlab(*gate, "--update").returncode == 0

        self.edit("import torch\n", f"import torch\n\n{PLANTED}")
        self.run()
        assert self.jitlab(*gate).returncode == 0
        indent = re.match(" *", above)[0]
        self.edit(above, f"{indent}{module}.register_forward_pre_hook(peek)\n{above}")
        self.run()
        failed = self.jitlab(*gate)
        line = self.script.read_text().split("\n").index(PLANTED.split("\n")[1]) + 1
        assert failed.returncode == 1
        assert f"[graph-break] {self.script.name}:{line}: " in failed.stderr


def remedies(shown, code):
    return [r for each in shown["findings"] if each["code"] == code for r in each["remedies"]]


def test_a_lora_fine_tune_on_ragged_batches(tmp_path):
    job = Job("lora_trainer", tmp_path, "aot_eager")
    first = job.run()
    assert (first["summary"]["graphs"], len(json.dumps(first)) < 5000) == (3, True)
    said = " ".join(each["text"] for each in remedies(first, "recompile"))
    assert "`pad_to_multiple_of`" in said and "`dataloader_drop_last=True`" in said
    assert "--dynamic" not in said
    job.follow(remedies(first, "recompile")[0], "trainer = ")
    job.measure_and_gate(1, "model.base_model.model.lm_head", "trainer.train()")


def test_the_fine_tune_and_generate_in_cells(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "aot_eager"])
    setup = (JOBS / "lora_trainer.py").read_text().partition("trainer.train()")[0]
    shell.run(setup, may_fail=False)
    shell.run("%%jit --check\ntrainer.train()", may_fail=False)
    report = jitlab.report()
    assert (len(report.graphs), [each.outcome for each in report.checks]) == (3, ["match"])
    asked = shell.run("%jit_why trainer.model_wrapped(**collate(texts[:1]))", may_fail=False)
    assert asked.result.hit is False and asked.result.failures

    generate = "model.generate(input_ids=texts[0][None], max_new_tokens=6, do_sample=False)"
    shell.run(f"model.eval(); expected = {generate}", may_fail=False)
    (finding,) = shell.jit(generate, "model").findings
    assert "`%%jit model.base_model.model`" in finding.fix
    growing = shell.jit(generate, "model.base_model.model")
    static = next(r for f in growing.findings for r in f.remedies if r.assignments)
    shell.run("\n".join(f"{k} = {v}" for k, v in static.assignments.items()), may_fail=False)
    report = shell.jit(f"assert {generate}.equal(expected)", "model.base_model.model")
    # The prompt and a single token cannot share a graph, and the report says so.
    assert len(report.graphs) == 2 < len(growing.graphs)
    assert [each.code for each in report.findings] == ["recompile"]


def test_a_lightning_module_that_logs(tmp_path):
    job = Job("lightning_module", tmp_path)
    job.edit("Classifier.log = torch.compiler.disable(Classifier.log)\n", "")
    job.follow(remedies(job.run(status=1), "compile-error")[0], "torch.manual_seed")
    assert any("`drop_last=True`" in each["text"] for each in remedies(job.run(), "recompile"))
    job.edit("batch_size=8", "batch_size=8, drop_last=True")
    job.measure_and_gate(2, "model.head", "trainer.fit(")


def test_a_diffusers_pipeline(tmp_path):
    job = Job("diffusers_pipeline", tmp_path, "aot_eager")
    job.follow(remedies(job.run(), "recompile")[0], "for count")
    job.measure_and_gate(1, "unet.conv_out", "for count")


def test_two_ranks_under_torchrun(tmp_path):
    job = Job("two_ranks", tmp_path, launcher=TORCHRUN)
    assert any("`drop_last=True`" in each["text"] for each in remedies(job.run(), "recompile"))
    job.edit("batch_size=8", "batch_size=8, drop_last=True")
    job.measure_and_gate(1, "model.module.head", "    optimizer = ")
