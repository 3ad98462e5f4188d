import gzip
import json
import os
import re
import resource
import signal
import zipfile
from pathlib import Path

import msgspec
import pytest

import jitlab
from jitlab.core.report import Report, disk, files

FIXTURES = Path(__file__).with_name("formats")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "run.json"
    Report(title="naïve\n⚡").save(path)
    return path


def test_the_newest_fixture_has_every_kind_of_content_and_shows():
    report = jitlab.load(FIXTURES / f"version-{files.VERSION}.json.gz")
    assert [f.name for f in msgspec.structs.fields(Report) if not getattr(report, f.name)] == ["id"]
    assert any(graph.saved and "optimised backward" in graph.stages for graph in report.graphs)
    assert any(graph.export for graph in report.graphs)
    assert "graph-break" in repr(report)
    assert not jitlab.diff(report, report).changes


def test_the_format_page_names_every_field():
    page = (ROOT / "docs/report-format.md").read_text()
    assert [f.name for f in msgspec.structs.fields(Report) if f"`{f.name}`" not in page] == []


@pytest.mark.parametrize("name", ["run.json", "new folder/résumé 1.json.gz", "run"])
def test_round_trip(recorded, tmp_path, name):
    recorded.save(tmp_path / name)
    assert jitlab.load(str(tmp_path / name)) == recorded


def test_a_live_report_comes_back_equal_but_detached(tmp_path):
    import torch

    step = jitlab.jit(lambda x: x.sin() * x.shape[0], backend="aot_eager", dynamic=True)
    step(torch.ones(3, requires_grad=True))
    report = jitlab.report(step)
    report.save(tmp_path / "run.json")
    assert jitlab.load(tmp_path / "run.json") == msgspec.structs.replace(report, id="")
    assert report.id


def test_no_tensor_data_is_saved(job):
    saved = json.loads((job.folder / "jitlab-run.json").read_bytes())
    del saved["sources"]
    assert "86753" not in json.dumps(saved)


def test_loading_showing_and_comparing_import_no_torch(job, python):
    program = """if True:
        import sys, jitlab
        saved, logged = jitlab.load("jitlab-run.json"), jitlab.load("trace")
        print(saved, jitlab.diff(saved, logged))
        logged.save("page.html")
        assert "torch" not in sys.modules
    """
    finished = python("-c", program, cwd=job.folder)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_write_that_fails_midway_leaves_the_old_file(saved):
    before, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(jitlab.JitlabError, match=r"Cannot write .*run\.json: File too large"):
            Report(title="x" * 2000).save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_saving_over_a_file_keeps_its_links_and_permissions(saved):
    link = saved.with_name("latest.json")
    link.symlink_to(saved)
    saved.chmod(0o600)
    Report(title="new").save(link)
    assert (jitlab.load(saved).title, saved.stat().st_mode & 0o777) == ("new", 0o600)


def test_in_a_folder_each_rank_gets_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        Report().save(f"{tmp_path}/job/")
    ranks = jitlab.load(tmp_path / "job").ranks
    assert [Path(rank.path).name for rank in ranks] == ["rank_0.json", "rank_1.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_has_saved_again(saved, encoding):
    text = json.dumps(json.loads(saved.read_bytes()) | {"later": 1}, indent=2, sort_keys=True)
    saved.write_text(f"\n{text}\n", encoding=encoding, newline="\r\n")
    assert jitlab.load(saved).title == "naïve\n⚡"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "neither a jitlab report nor a TORCH_TRACE log"),
        (bytes(range(256)), "neither a jitlab report"),
        (b"<!doctype html>", "is an HTML or XML page"),
        (b'{"cells": []}', "is JSON, but not a report"),
        (b'{"a": 1}\n{"a": 2}\n', "not a report, nor one valid JSON object"),
        (b'{"a":' * 5000, "not a report"),
        (b'{"format": "jitlab-report", "version": 1, "gra', "cut off or damaged"),
        (b'{"format": "jitlab-report", "version": 1, "graphs": [3]}', r"damaged.*graphs\[0\]"),
        (b"\x1f\x8b" + b"junk" * 9, "damaged gzip file"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_file_that_is_no_good(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(jitlab.JitlabError, match=f"{re.escape(str(tmp_path))}.*{message}"):
        jitlab.load(tmp_path / "file")


def test_paths_that_are_no_good(tmp_path):
    with pytest.raises(jitlab.JitlabError, match="holds no jitlab report"):
        jitlab.load(tmp_path)
    with pytest.raises(jitlab.JitlabError, match="No such file"):
        jitlab.load(tmp_path / "missing.json")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(jitlab.JitlabError, match="zip archive"):
        jitlab.load(tmp_path / "model.pt")


def test_a_file_over_the_limit_is_refused_unread(saved):
    with saved.open("ab") as sparse:
        sparse.truncate(disk.SIZE_LIMIT + 1)
    with pytest.raises(jitlab.JitlabError, match="more than 4 GB"):
        jitlab.load(saved)


def test_the_limit_counts_what_gzip_unpacks(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SIZE_LIMIT", 100_000)
    Report(title="x" * 200_000).save(tmp_path / "run.json.gz")
    with pytest.raises(jitlab.JitlabError, match="holds more than"):
        jitlab.load(tmp_path / "run.json.gz")


def test_a_gzip_bomb_is_refused_early(tmp_path):
    start, filling = gzip.compress(b'{"title":"'), gzip.compress(b"a" * 10_000_000)
    (tmp_path / "run.json.gz").write_bytes(start + filling * 500)
    with pytest.raises(jitlab.JitlabError, match="over 300 times its size"):
        jitlab.load(tmp_path / "run.json.gz")


@pytest.mark.parametrize("name", ["run.json", "run.html"])
def test_a_log_whose_name_is_not_utf_8_can_be_saved(job, logged, tmp_path, name):
    log = tmp_path / os.fsdecode(b"caf\xe9.log")
    log.write_bytes(job.log.read_bytes())
    jitlab.load(log).save(tmp_path / name)
    assert "udce9.log" in (tmp_path / name).read_text()
    if name == "run.json":
        assert jitlab.load(tmp_path / name).graphs == logged.graphs
