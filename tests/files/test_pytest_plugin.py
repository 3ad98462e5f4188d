import json
import re
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
MODEL = """\
def step(x):
    y = x.sin()
    return y + 1

def noisy(x):
    return x.cos() * x.sum().item()
"""
TESTS = """\
import unittest
import pytest, torch, model

OFF = False

def run(fn, *sizes, **options):
    for size in sizes:
        torch.compile(fn, backend="eager", **options)(torch.ones(size))

@pytest.fixture(scope="module")
def warm():
    run(model.step, 2)

def test_first(warm):
    run(model.step, 2)

def test_same_code_again(warm):
    run(model.step, 2)

@pytest.mark.parametrize("sizes", [(2, 3)])
def test_known_problems(sizes):
    run(model.noisy, *sizes)

class Case(unittest.TestCase):
    def test_switch(self):
        with self.subTest():
            pass
        run(lambda x: x + 1, 2, disable=OFF)

def test_no_compiler():
    assert model.step(torch.zeros(1)) == 1
"""


@pytest.fixture
def run(python, tmp_path):
    def run(*arguments, folder=tmp_path):
        plugins = "-p", PROJECT["entry-points"]["pytest11"]["jitlab"], "-p", "xdist.plugin"
        command = "-m", "pytest", "-q", "-p", "no:cacheprovider", *plugins, *arguments
        return python(*command, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")

    return run


def test_each_test_is_held_to_its_own_entries(run, tmp_path):
    for name in "first", "second":
        (tmp_path / name).mkdir()
    (tmp_path / "first/model.py").write_text(MODEL)
    (tmp_path / "first/test_it.py").write_text(TESTS)
    file, kept = tmp_path / "known.json", {"compiled": {"f": 1}}
    earlier = {"model.py::not_run": kept, "deleted.py::test": kept}
    file.write_text(json.dumps({"format": "jitlab-baseline", "tests": earlier}))
    written = run("-n1", "--jitlab-baseline", file, "--jitlab-update", folder=tmp_path / "first")
    assert written.returncode == 0, written.stdout
    tests = json.loads(file.read_text())["tests"]
    assert [name.partition("::")[2] for name in tests] == [
        "not_run",
        "Case::test_switch",
        "test_first",
        "test_known_problems[sizes0]",
        "test_same_code_again",
    ]
    assert tests["test_it.py::test_first"] == tests["test_it.py::test_same_code_again"]

    (tmp_path / "second/model.py").write_text(MODEL.replace("y + 1", "y + (y.sum().item() < 9)"))
    (tmp_path / "second/test_it.py").write_text(TESTS.replace("OFF = False", "OFF = True"))
    out = run("--jitlab-baseline", file, folder=tmp_path / "second").stdout
    failed = re.findall(r"^jitlab: test_it.py::(\S+) has 1 finding .*\n(.*)", out, re.MULTILINE)
    names = [name for name, _ in failed]
    assert names == [
        "test_first",
        "test_same_code_again",
        "Case::test_switch",
    ]
    assert ["[graph-break] model.py:3: " in line for _, line in failed] == [True, True, False]
    assert "no longer compiled" in failed[2][1]
    assert "3 failed, 2 passed" in out


def test_it_imports_nothing_unless_it_is_asked_for(run, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test(): assert not {'torch', 'msgspec'} & sys.modules.keys()"
    )
    assert run().returncode == 0


@pytest.mark.parametrize("option", ["--jitlab-update", "--jitlab-baseline=misspelt.json"])
def test_a_missing_baseline_is_an_error(run, option):
    finished = run(option)
    assert (finished.returncode, "baseline" in finished.stderr) == (4, True)
