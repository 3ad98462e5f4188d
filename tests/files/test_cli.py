import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import jitlab
from jitlab.core.findings._codes import CODES

ROOT = Path(__file__).parents[2]


class TestRun:
    def test_a_failing_script_runs_as_itself_and_leaves_a_report(self, job, recorded):
        finished = job.finished
        assert finished.returncode == 1
        assert finished.stdout == f"{['--epochs', '1', '-o', 'it' + chr(39) + 's', '--', '-h']}\n"
        traceback = finished.stderr.rpartition("Traceback (most recent call last):\n")[2]
        assert re.findall(r'File ".*/(.+)"', traceback) == ["train.py"]
        assert "ValueError: the loss is NaN\njitlab: saved " in traceback
        assert "\nwarning [graph-break] train.py:19: " in traceback
        assert (recorded.title, recorded.gaps) == ("train.py", [])
        assert [g.function for g in recorded.graphs] == ["layer", *["clip"] * 4, "tag", "tag"]

    @pytest.mark.parametrize(
        ("ending", "status"),
        [
            ("pass", 0),
            ("sys.exit(3)", 3),
            ("sys.exit('no')", 1),
            ("raise KeyboardInterrupt", 130),
            ("(", 1),
        ],
    )
    def test_the_exit_status_is_the_scripts(self, python, tmp_path, ending, status):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/helper.py").touch()
        script = f"import os, sys, helper\nos.chdir('code')\nif __name__ == '__main__': {ending}\n"
        (tmp_path / "code/main.py").write_text(script)
        finished = python("-m", "jitlab", "run", "-o", "out/r.json", "code/main.py", cwd=tmp_path)
        assert finished.returncode == status
        assert jitlab.load(tmp_path / "out/r.json").graphs == []

    def test_a_module_that_is_killed_leaves_what_it_compiled(self, python, tmp_path):
        (tmp_path / "hangs.py").write_text(
            "import os, signal, torch\n"
            "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))\n"
            "os.kill(os.getpid(), signal.SIGKILL)\n"
        )
        assert (
            python("-m", "jitlab", "run", "-m", "hangs", cwd=tmp_path).returncode == -signal.SIGKILL
        )
        assert len(jitlab.load(tmp_path / "jitlab-run.json").graphs) == 1

    def test_what_is_wrong_is_found_before_the_script_runs(self, cli, tmp_path):
        script = tmp_path / "main.py"
        assert cli("run", script)[::2] == (2, f"jitlab: There is no script {script}.\n")
        script.write_text("print('ran')")
        status, out, err = cli("run", "-o", script, script)
        assert (status, out, script.read_text()) == (2, "", "print('ran')")
        assert "Cannot write" in err


class TestShow:
    @pytest.mark.parametrize(
        ("codes", "status"),
        [
            ([], 0),
            (["graph-break"], 1),
            (["mismatch"], 0),
            (["mismatch", "recompile"], 1),
            (["mismatch,recompile-limit"], 1),
            (["warning"], 1),
        ],
    )
    def test_fail_on(self, job, cli, codes, status):
        options = [word for code in codes for word in ("--fail-on", code)]
        outcome, out, _ = cli("show", job.folder / "jitlab-run.json", *options)
        assert outcome == status
        assert f"warning [graph-break] {job.folder}/train.py:19: " in out

    def test_a_misspelt_code_does_not_pass(self, job, cli):
        status, _, err = cli("show", job.log, "--fail-on", "graph-breaks")
        assert (status, "Did you mean 'graph-break'?" in err) == (2, True)

    def test_the_codes_are_those_that_are_documented(self):
        page = (ROOT / "docs/findings.md").read_text()
        assert set(re.findall(r"^## `?([a-z-]+)`?$", page, re.MULTILINE)) == set(CODES)

    def test_html(self, job, cli, tmp_path):
        assert cli("show", job.log, "--html", tmp_path / "run.html")[0] == 0
        assert "data-packed" in (tmp_path / "run.html").read_text()

    def test_a_terminal_without_unicode(self, job, python):
        finished = python("-m", "jitlab", "show", job.log, cwd=job.folder, PYTHONIOENCODING="ascii")
        assert (finished.returncode, r"'\xe9'" in finished.stdout) == (0, True)

    def test_a_bad_file_gets_one_line(self, cli, tmp_path):
        status, out, err = cli("show", tmp_path / "none.json")
        assert (status, out, err.count("\n")) == (2, "", 1)


def test_diff(job, recorded, cli, tmp_path):
    text = (job.folder / "jitlab-run.json").read_text(encoding="utf-8")
    (tmp_path / "edited.json").write_text(text.replace("l_y_ + 1", "l_y_ + 7"), encoding="utf-8")
    status, out, _ = cli("diff", job.folder / "jitlab-run.json", tmp_path / "edited.json", "-p")
    assert (status, out.split("\n")[0]) == (0, "2 graphs changed.")
    assert re.search(r"^ +\+.* = l_y_ \+ 7$", out, re.MULTILINE)


def wait_until_listening(port):
    """Jupyter announces its address just before it binds it."""
    for _ in range(600):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)


def test_lab_serves_a_copy_and_keeps_edits(tmp_path, monkeypatch):
    first, *others = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
    copy = tmp_path / "jitlab-notebooks"
    copy.mkdir()
    (copy / first).write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name in "CONFIG", "RUNTIME", "DATA":
        monkeypatch.setenv(f"JUPYTER_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("JUPYTER_TOKEN", "test")
    options = "--no-browser", "--ip=127.0.0.1", "--port", str(port)
    command = sys.executable, "-m", "jitlab", "lab", *options
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("is running at" in line for line in server.stderr)
            wait_until_listening(port)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/api/contents?token=test") as response:
                served = {item["name"] for item in json.load(response)["content"]}
        finally:
            server.terminate()
    assert served >= {first, *others}
    assert (copy / first).read_text() == "mine"
