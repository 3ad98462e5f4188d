"""Each change is planted between two starts. torch's own counters say whether a cache missed."""

import os
import shutil
import subprocess
import sys
import zlib

import pytest
import torch
from torch._dynamo.utils import counters

import jitlab
from jitlab.core.capture.startup import history

JOB = """
ALPHA = 2
def step(x, w):
    steps = 1
    h = x @ w
    for _ in range(steps):
        h = torch.addmm(x, h, w, alpha=ALPHA)
    h = h @ w.t()
    return h
x, w = torch.ones(2, 4), torch.ones(4, 4)
with torch.enable_grad():
    torch.compile(step, options={})(x, w)
"""


def misses(report):
    return [finding for finding in report.findings if finding.code == "cache-miss"]


def under(context):
    return "torch.enable_grad()", context


PLANTED = {
    "option": (
        ("options={}", "options={'epilogue_fusion': False}"),
        "`torch._inductor.config.epilogue_fusion` is False, and was True",
    ),
    "autograd setting": (
        under("torch._functorch.config.patch(activation_memory_budget=0.5)"),
        "`torch._functorch.config.activation_memory_budget` is 0.5, and was 1.0",
    ),
    "tag": (
        under("torch.compiler.config.patch(cache_key_tag='hunter2')"),
        "`torch.compiler.config.cache_key_tag` has changed",
    ),
    "mode": (under("torch.no_grad()"), "grad mode is off, and was on"),
    "size": (("ones(2, 4)", "ones(3, 4)"), "`x.shape` is [3, 4], and was [2, 4]"),
    "stride": (("ones(4, 4)", "ones(4, 4).t()"), "`w.stride()` is [1, 4], and was [4, 1]"),
    "line": (("h = x @ w", "h = x @ w @ w"), "job.py:4 (`h = x @ w @ w`) has changed"),
    "operands": (
        ("addmm(x, h,", "addmm(h, x,"),
        "job.py:6 (`h = torch.addmm(h, x, w, alpha=ALPHA)`) has changed",
    ),
    "removed line": (
        ("    h = h @ w.t()\n", ""),
        "a line after job.py:6 (`h = torch.addmm(x, h, w, alpha=ALPHA)`) is gone",
    ),
    "global": (("ALPHA = 2", "ALPHA = 3"), "`ALPHA` has another value"),
}


def test_a_planted_change_of_each_kind_is_named_and_nothing_else(program):
    first = program.start(JOB)
    assert first.graphs[0].cache.state == "miss" and first.findings == []
    for name, (edit, words) in PLANTED.items():
        again = program.start(JOB)
        assert again.graphs[0].cache.state == "hit" and again.findings == [], name
        counters.clear()
        # A new comment comes with each change, and is never its cause.
        [finding] = misses(program.start(JOB.replace(*edit).replace("return h", "return h  # !")))
        assert counters["aot_autograd"]["autograd_cache_miss"] == 1
        assert finding.message.endswith(f"What differs: {words}."), name


def test_a_planted_change_under_the_own_backend(program):
    job = JOB.replace("options={}", "backend='jitlab', options={}")
    program.start(JOB)
    assert "the backend is jitlab, and was inductor." in misses(program.start(job))[0].message
    option = (
        ("options={}", "options={'freezing': True}"),
        "one of the backend's options has changed",
    )
    for edit, words in [option, *map(PLANTED.get, ["autograd setting", "mode", "size", "line"])]:
        assert program.start(job).graphs[0].cache.state == "hit"
        [finding] = misses(program.start(job.replace(*edit)))
        assert finding.message.endswith(f"What differs: {words}.")
    program.start(job := job.replace("ones(2, 4)", "ones(2, 4, requires_grad=True)"))
    assert "or its backward was never run" in misses(program.start(job))[0].message


def test_a_line_that_makes_no_operation(program):
    program.start(JOB)
    [finding] = misses(program.start(JOB.replace("steps = 1", "steps = 2")))
    assert (finding.location.line, finding.severity) == (3, "info")


def test_the_remedy_for_a_setting_brings_the_hit_back(program):
    program.start(JOB)
    with torch._inductor.config.patch(max_fusion_size=7):
        [finding] = misses(program.start(JOB))
        assert finding.severity == "info"
        [(name, value)] = finding.remedies[0].settings.items()
        counters.clear()
        program.start(f"{name} = {value}\n{JOB}")
    assert counters["aot_autograd"]["autograd_cache_miss"] == 0


def test_an_emptied_cache_a_moved_one_and_loaded_artifacts(program, monkeypatch):
    from torch.compiler._cache import CacheArtifactManager

    program.start(JOB)
    shutil.rmtree(program.folder / "inductor")
    CacheArtifactManager.clear()
    assert "entry is gone" in misses(program.start(JOB))[0].message
    artifacts, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(program.folder / "second"))
    assert "another folder" in misses(program.start(JOB))[0].message
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(program.folder / "third"))
    torch.compiler.load_cache_artifacts(artifacts)
    report = program.start(JOB)
    assert report.graphs[0].cache.state == "hit" and report.findings == []
    assert [kernel.locations[0].line for kernel in report.kernels] == [4, 6, 7]


def test_a_backward_that_never_runs(program):
    job = "torch.compile(lambda x: x @ x.t().detach())(torch.ones(2, 2, requires_grad=True))"
    program.start(job)
    report = program.start(job)
    assert report.graphs[0].cache.state == "partial"
    assert "backward was never run" in misses(report)[0].message


def test_an_open_size_that_the_stored_graph_does_not_fit(program):
    job = """
    def step(x, w):
        is_long = True if x.shape[0] > 10 else False
        return x @ w
    x = torch.ones(ROWS, 4)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    torch.compile(step)(x, torch.ones(4, 4))
    """
    program.start(job.replace("ROWS", "5"))
    assert program.start(job.replace("ROWS", "6")).graphs[0].cache.state == "hit"
    [finding] = misses(program.start(job.replace("ROWS", "50")))
    assert "`x.shape[0]` is 50, and the graph stored for 6 does not fit" in finding.message


def test_a_further_version_is_new_code(program):
    program.start(JOB)
    report = program.start(f"{JOB}torch.compile(step)(x.double(), w.double())")
    assert [graph.cache.state for graph in report.graphs] == ["hit", "miss"]
    assert not misses(report)


BYPASS = """
def mine(graph):
    pass
@torch.compiler.allow_in_graph
def opaque(x):
    return x @ x
def step(x):
    y = x @ x
    return CALL
torch.compile(step, options=OPTIONS)(torch.ones(2, 2))
"""


@pytest.mark.parametrize(
    ("call", "options", "severity", "line", "words"),
    [
        ("y", "{'post_grad_custom_post_pass': mine}", "warning", 1, "Unsupported post grad custom"),
        ("opaque(y)", "{}", "info", 8, "Function name: opaque"),
        ("y", "{'fx_graph_cache': False}", "info", 6, "`torch._inductor.config.fx_graph_cache`"),
    ],
)
def test_a_bypass_has_a_reason_and_a_line(program, logged, call, options, severity, line, words):
    reports = []
    job = BYPASS.replace("CALL", call).replace("OPTIONS", options)
    log = logged(lambda: reports.append(program.start(job)))
    [finding] = misses(reports[0])
    assert (finding.severity, finding.location.line) == (severity, line)
    assert words in finding.message and "pre_pass" not in finding.message and finding.fix
    assert words in misses(jitlab.load(log))[0].message
    reports[0].save(program.folder / "saved.json")
    assert jitlab.load(program.folder / "saved.json").graphs[0].cache == reports[0].graphs[0].cache


def test_two_logs_in_a_folder_are_two_starts(program, logged):
    edit, words = PLANTED["option"]
    first = logged(lambda: program.start(JOB))
    os.utime(first, (0, 0))
    second = logged(lambda: program.start(JOB.replace(*edit).replace(*PLANTED["size"][0])))
    [finding] = misses(jitlab.load(second.parent))
    assert finding.message.endswith(f"{words}; {PLANTED['size'][1]}.")
    assert not misses(jitlab.load(second))


def test_the_history_is_private_bounded_and_safe_when_damaged(program, monkeypatch):
    job = JOB.replace("ALPHA = 2", "ALPHA = 8675309").replace("steps", "hunter2")
    with torch.compiler.config.patch(cache_key_tag="hunter2"):
        program.start(job)
    [file] = history.folder().iterdir()
    whole = file.read_bytes()
    for secret in ("hunter2", "8675309", "alpha=", "job.py", str(program.folder)):
        assert secret.encode() not in zlib.decompress(whole) + file.name.encode()
    assert history.folder().stat().st_mode & 0o077 == 0
    monkeypatch.setattr(history, "MOST_FILES", 2)
    for size, damaged in enumerate([whole[:-9], b"", zlib.compress(b'{"keys": 1}')], start=5):
        max(history.folder().iterdir()).write_bytes(damaged)
        assert program.start(job.replace("ones(2,", f"ones({size},")).findings == []
    assert len(list(history.folder().iterdir())) == 2
    abandoned, in_progress = (history.folder() / f".jitlab-{name}.tmp" for name in "ab")
    abandoned.touch(), in_progress.touch(), os.utime(abandoned, (0, 0))
    program.start(job)
    assert in_progress.exists() and not abandoned.exists()
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(program.path))  # No folder can be made there.
    assert program.start(job).findings == []


@pytest.mark.slow
def test_real_starts(tmp_path):
    script, output = tmp_path / "job.py", tmp_path / "run.json"
    variables = {**os.environ, "JITLAB_HISTORY": "1", "JITLAB_CACHE_DIR": str(tmp_path / "jitlab")}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")

    def start(job, before=""):
        script.write_text(f"import torch; {before}{job}")
        command = [sys.executable, "-m", "jitlab", "run", "-o", output, script]
        subprocess.run(command, env=variables, check=True, capture_output=True)
        return jitlab.load(output)

    assert start(JOB).findings == []
    again = start(JOB)
    assert again.graphs[0].cache.state == "hit" and again.findings == []
    job = JOB
    for kind in ("option", "size", "line"):
        edit, words = PLANTED[kind]
        [finding] = misses(start(job := job.replace(*edit)))
        assert finding.message.endswith(f"What differs: {words.replace('py:4', 'py:5')}.")
    # torch's key holds its version, so this is as an upgrade would be.
    [finding] = misses(start(job, "torch.__version__ = type(torch.__version__)('2.99.0')"))
    assert finding.message.endswith(f"torch is 2.99.0, and was {torch.__version__}.")
