"""Repairs are written in the terms of the call that compiled, and work when they are applied."""

import subprocess
import sys

import pytest
import torch

import jitlab

LIBRARY = """\
import torch
graphs = []
def prepare(model, **options):
    return torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph, **options)
"""
RAGGED = """\
import torch
import trainer

def score(x):
    return x.sin().sum()

if not trainer:
    score = torch.compile(score)
score = trainer.prepare(score)
for shape in (3, 5), (3, 6), (2, 7):
    score(torch.ones(shape))
print(len(trainer.graphs))
"""


@pytest.mark.slow
def test_a_script_whose_library_compiles_gets_a_patch_that_works(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stdout, done.stderr

    (tmp_path / "trainer.py").write_text(LIBRARY)
    (tmp_path / "s.py").write_text(RAGGED)
    printed, said = run(sys.executable, "-m", "jitlab", "run", "--fix", "s.py")
    assert (printed, "--dynamic" in said, "--set" in said) == ("3\n", False, False)
    run("git", "apply", "jitlab-run.patch")
    assert run(sys.executable, "s.py")[0] == "1\n"


@pytest.fixture
def cell(shell):
    torch.compiler.reset()
    shell.run(f"{LIBRARY}\nfrom torch.utils.data import DataLoader", may_fail=False)
    yield lambda text: shell.jit(text, "--fix").repair
    torch.compiler.reset()


def test_the_cells_own_call_gets_the_argument(cell):
    repair = cell(
        "_f = torch.compile(lambda x: x.sin(), backend='eager')\nfor n in 3, 4: _f(torch.ones(n))"
    )
    assert [each.change for each in repair.of("kept")] == ["Give `torch.compile` `dynamic=True`"]
    assert "backend='eager', dynamic=True)" in repair.cell and "--dynamic" not in repair.cell


def test_where_the_code_fixes_the_batch_size_the_last_batch_is_dropped(cell, shell):
    repair = cell(
        "_f = prepare(lambda x: sum(row.sin() for row in x))\n"
        "_other = DataLoader(range(6), batch_size=3)\n"
        "for x in DataLoader(torch.ones(10, 3), batch_size=4): _f(x)"
    )
    (offer,) = repair.of("offered")
    assert (repair.patch, offer.after.graphs) == (None, 1)
    shell.run("torch.compiler.reset(); graphs.clear()")
    shell.run(offer.edited[0].after, may_fail=False)
    assert (len(shell["graphs"]), shell["_other"].drop_last) == (1, False)


def test_where_the_code_fixes_a_length_padding_is_tried(cell):
    repair = cell(
        "_f = prepare(lambda ids, mask: sum(ids[:, n] * mask[:, n] for n in range(ids.shape[1])))\n"
        "for n in 3, 5, 6, 7: _f(torch.ones(2, n).long(), torch.ones(2, n).bool())"
    )
    (offer,) = repair.of("offered")
    assert (offer.change, offer.after.graphs) == ("Pad the batches to a multiple of 8", 1)
    assert len(jitlab.report().graphs) == 4


def test_a_limit_that_the_recorded_calls_do_not_reach_is_not_called_healthy(shell):
    shell.run("""%%jit --fix --quiet
class Pick(nn.Module):
    def forward(self, batch):
        return batch[self.key].sin()
batch = {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}
with torch._dynamo.config.patch(recompile_limit=2):
    for key in batch:
        (heads := [Pick()])[0].key = key
        torch.compile(heads[0], backend="eager")(batch)
""")
    assert "recompile" in " ".join(jitlab.report().repair.before.problems)
