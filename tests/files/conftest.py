import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import jitlab
from jitlab.cli import main

TRAINING = """\
import os
import sys

os.environ["TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS"] = "1"
import torch

assert torch._dynamo.config.capture_scalar_outputs, "torch was imported before the script ran"


@torch.compile
def layer(x, w):
    h = x @ w
    return h.relu().sum()


@torch.compile(backend="aot_eager")
def clip(x):
    y = x * 2
    if y.sum() > 0:
        y = y + 1
    return y


@torch.compile(backend="aot_eager")
def tag(x, name):
    return x + len(name)


layer(torch.full((4, 8), 0.8675309), torch.ones(8, 2, requires_grad=True)).backward()
for size in 4, 6:
    clip(torch.ones(size))
torch._dynamo.config.recompile_limit = 2
for name in "é", "bb", "ccc":
    tag(torch.ones(2), name)
print(sys.argv[1:])
raise ValueError("the loss is NaN")
"""


@dataclass
class Job:
    folder: Path
    finished: subprocess.CompletedProcess

    @property
    def log(self):
        return next((self.folder / "trace").glob("*.log"))


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )


@pytest.fixture(scope="session", name="python")
def python_fixture():
    return python


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """One run of a script that fails at its end, recorded by both jitlab and `TORCH_TRACE`."""
    folder = tmp_path_factory.mktemp("données d'été")
    (folder / "train.py").write_text(TRAINING, encoding="utf-8")
    command = "-m", "jitlab", "run", "train.py", "--epochs", "1", "-o", "it's", "--", "-h"
    return Job(folder, python(*command, cwd=folder, TORCH_TRACE=str(folder / "trace")))


@pytest.fixture(scope="session")
def recorded(job):
    return jitlab.load(job.folder / "jitlab-run.json")


@pytest.fixture(scope="session")
def logged(job):
    return jitlab.load(job.log)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run
