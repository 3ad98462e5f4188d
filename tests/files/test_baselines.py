"""`jitlab show --baseline` and `--json`."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import jitlab

JOB = """\
import torch

def scale(h):
    return h * h.max().item()

def step(x, w):
    h = x @ w
    h = scale(h)
    h = h.relu()
    return h.sum()

def score(x):
    return x.cos()

step = torch.compile(step, backend="eager")
score = torch.compile(score, backend="eager")
w = torch.ones(3, 3, requires_grad=True)
step(torch.ones(2, 3), w).backward()
with torch.no_grad():
    step(torch.ones(2, 3), w)
score(torch.ones(2))
"""


def record(folder, *edits):
    text = JOB
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(text)
    torch.compiler.reset()
    with jitlab.record() as report:
        runpy.run_path(str(folder / "job.py"))
    report.save(folder / "run.json")
    return folder / "run.json"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return record(tmp_path_factory.mktemp("first"))


@pytest.fixture
def known(first, cli, tmp_path):
    assert cli("show", first, "--baseline", tmp_path / "known.json", "--update")[0] == 0
    return tmp_path / "known.json"


def test_the_file_is_small_and_the_same_in_another_checkout_with_moved_lines(known, cli, tmp_path):
    assert json.loads(known.read_text())["run"] == {
        "compiled": {"score": 1, "step": 1},
        "graph-break": {"job.py: scale: h.max().item()": 1, "job.py: step: h = scale(h)": 1},
        "recompile": {"step": 4},
    }
    edits = ("def ", "\n\ndef "), ("h = scale(h)", "h = scale(h)  # Why?")
    moved = record(tmp_path / "elsewhere", *edits)
    assert cli("show", moved, "--baseline", known)[0] == 0
    cli("show", moved, "--baseline", tmp_path / "again.json", "--update")
    assert (tmp_path / "again.json").read_bytes() == known.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("x.cos()", "x.cos() if x.sum() > 0 else x", "[graph-break] job.py:13: `x.sum() > 0`"),
        ("h = h.relu()", "h = scale(h.relu())", "[graph-break] job.py:9: This line leads"),
        ("score(torch.ones(2))", "score(w); score(w[0])", "[recompile] job.py:21: `score` was"),
        ("compile(score,", "compile(score, disable=True,", "`score` is in the baseline, and is no"),
        ("compile(step,", "compile(step, disable=True,", "`step` is in the baseline, and is no"),
        (
            "score(torch.ones(2))",
            "with torch._dynamo.config.patch(recompile_limit=1): score(w); score(w[0])",
            "[recompile-limit]",
        ),
        (
            'score, backend="eager")',
            "score, backend=lambda *_: lambda x: [x]); import jitlab\n"
            "jitlab.check(score, (torch.ones(2),))",
            "[mismatch]",
        ),
    ],
)
def test_what_is_new_fails_and_is_named(known, cli, tmp_path, monkeypatch, old, new, said):
    monkeypatch.chdir(tmp_path)
    run = record(tmp_path, (old, new))
    status, _, err = cli("show", run, "--baseline", known)
    assert (status, said in err, "job.py:4: " in err) == (1, True, False), err
    assert cli("show", run, "--baseline", known, "--update")[0] == 0
    assert cli("show", run, "--baseline", known)[0] == 0


@pytest.mark.parametrize(
    "edits",
    [
        [(".max().item()", ".max()")],
        [
            ('score = torch.compile(score, backend="eager")', ""),
            ("score(torch", 'torch.compile(lambda x: score(x) + 1, backend="eager")(torch'),
        ],
    ],
)
def test_an_improvement_passes(known, cli, tmp_path, edits):
    status, _, err = cli("show", record(tmp_path, *edits), "--baseline", known)
    assert (status, "nothing is new" in err) == (0, True), err


def test_a_break_on_one_rank_fails(first, known, cli, tmp_path, monkeypatch):
    broken = record(tmp_path, ("x.cos()", "x.cos() * x.sum().item()"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for second, status in (first, 0), (broken, 1):
        for rank, file in enumerate([first, second]):
            monkeypatch.setenv("RANK", str(rank))
            jitlab.load(file).save(f"{tmp_path}/ranks/")
        assert cli("show", tmp_path / "ranks", "--baseline", known)[0] == status


def test_an_incomplete_report_neither_passes_nor_becomes_the_baseline(first, known, cli, tmp_path):
    report, before = jitlab.load(first), known.read_bytes()
    report.gaps = ["a compile"]
    report.findings = jitlab.core.findings.explain(report)
    report.save(tmp_path / "cut.json")
    assert cli("show", tmp_path / "cut.json", "--baseline", known)[0] == 1
    assert cli("show", tmp_path / "cut.json", "--baseline", known, "--update")[0] == 2
    assert known.read_bytes() == before


def test_a_wrong_file_is_neither_passed_nor_overwritten(first, known, cli, tmp_path):
    assert cli("show", first, "--update")[0] == 2
    assert cli("show", first, "--baseline", tmp_path / "misspelt.json")[0] == 2
    conflict = f"<<<<<<< HEAD\n{known.read_text()}"
    for text in first.read_text(), conflict, known.read_text().replace('"run"', '"rnu"'):
        known.write_text(text)
        for more in (), ("--update",):
            status, out, err = cli("show", first, "--baseline", known, *more)
            assert (status, out, err.count("\n"), known.read_text()) == (2, "", 1, text)


def test_a_file_that_windows_has_saved_is_read(first, known, cli):
    known.write_bytes(b"\xef\xbb\xbf" + known.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("show", first, "--baseline", known)[0] == 0


def test_json_has_whole_paths_and_remedies_in_a_few_kb(first, known, cli):
    status, out, _ = cli("show", first, "--json", "--baseline", known)
    shown, report = json.loads(out), jitlab.load(first)
    assert (status, shown["new"], shown["summary"]["breaks"], len(out) < 4000) == (0, [], 1, True)
    assert [each["message"] for each in shown["findings"]] == [f.message for f in report.findings]
    found = next(each for each in shown["findings"] if each["code"] == "graph-break")
    lines = Path(found["location"]["file"]).read_text().split("\n")
    assert lines[found["location"]["line"] - 1].strip() == found["source"]
    assert found["remedies"][0].keys() >= {"text", "tested"}
