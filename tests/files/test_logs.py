import gzip
import os
import random
import re

import pytest
from msgspec.structs import replace

import jitlab


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "job.log").write_bytes(content)
        return jitlab.load(tmp_path / "job.log")

    return load


def content(report):
    return replace(report, title="", logs=[])


def messages(report, code):
    return [finding.message for finding in report.findings if finding.code == code]


def test_a_log_tells_what_live_capture_saw(logged, recorded):
    def story(report):
        return {
            "graphs": [(g.id, g.function, g.kind, g.location) for g in report.graphs],
            "nodes": [
                (name, node.name, node.shape, node.label, node.location)
                for graph in report.graphs
                for name, stage in graph.stages.items()
                for node in stage.nodes
                if name in ("dynamo", "forward")
            ],
            "saved": [graph.saved for graph in report.graphs],
            "guards": [sorted(guard.text for guard in graph.guards) for graph in report.graphs],
            "kernels": [(k.name, k.phase, k.code, k.locations) for k in report.kernels],
            "breaks": [(found.location, found.reason) for found in report.breaks],
            "recompiles": [(r.graph, r.failures[0].source, r.limit) for r in report.recompiles],
            "limits": [(hit.function, hit.limit) for hit in report.limits],
            "torch": report.environment.versions["torch"],
        }

    assert story(logged) == story(recorded)
    assert logged.source_line(logged.breaks[0].location) == "if y.sum() > 0:"
    assert logged.recompiles[0].reason == "`x.shape[0]` changed from 4 to 6"
    assert {kernel.phase for kernel in logged.kernels} == {"forward", "backward"}


def test_it_says_what_a_log_cannot_tell(logged, recorded):
    codes = {finding.code for finding in logged.findings}
    assert codes == {"from-log", "graph-break", "recompile", "recompile-limit"}
    assert "hooks" in logged.unfilled
    assert not recorded.unfilled


def test_a_folder_with_one_log(job, logged):
    assert jitlab.load(job.folder / "trace") == logged


@pytest.mark.parametrize(
    "resave",
    [
        gzip.compress,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.rstrip(b"\n"),
        lambda data: b"\n" + data + b"\n\n",
    ],
    ids=["gzip", "crlf", "bom", "utf-16", "no final newline", "blank lines"],
)
def test_other_spellings_of_the_file(job, logged, load, resave):
    assert content(load(resave(job.log.read_bytes()))) == content(logged)


def test_a_log_cut_anywhere_gives_what_came_before(job, logged, load):
    data = job.log.read_bytes()
    for cut in sorted(random.Random(0).sample(range(2000, len(data)), 25)):
        report = load(data[:cut])
        traced = data.count(b'] {"dynamo_output_graph"', 0, cut)
        assert traced - 1 <= len(report.graphs) <= traced
        assert report.graphs[:-1] == logged.graphs[: max(len(report.graphs) - 1, 0)]
        assert not report.gaps
        if data[cut - 1 : cut + 1].count(b"\n") == 0:
            (message,) = messages(report, "capture-incomplete")
            assert "job.log is cut off" in message


def test_a_log_cut_within_any_lookup_in_a_cache_does_not_blame_torch(job, load):
    data = job.log.read_bytes()
    lookups = [found.end() for found in re.finditer(rb'"name": "\w+_cache_(hit|miss)"', data)]
    assert lookups
    for end in lookups[:12]:
        assert not load(data[:end]).gaps


def test_a_job_killed_while_compiling_names_the_compile(job, load):
    data = job.log.read_bytes()
    report = load(data[: data.rindex(b"\n", 0, data.index(b'{"inductor_output_code"')) + 1])
    assert "cut off during compile 0/0 of `layer`" in messages(report, "capture-incomplete")[0]
    assert report.graphs[0].stages["dynamo"].nodes


def test_a_gzip_file_that_is_cut_off(job, load):
    packed = gzip.compress(job.log.read_bytes())
    report = load(packed[: len(packed) * 3 // 4])
    assert report.graphs[0].kernels
    assert "cut off" in messages(report, "capture-incomplete")[0]


def test_unknown_records_and_stray_lines_are_skipped_and_counted(job, logged, load):
    data = job.log.read_bytes()
    future = b'V0101 00:00:00.000000 1 torch/new.py:1] {"hologram": {}, "frame_id": 0}\n\tx\n'
    report = load(b"starting\n" + future + data + future)
    assert report.graphs == logged.graphs
    assert (report.logs[0].unknown, report.logs[0].damaged_lines) == ({"hologram": 2}, 1)
    assert "`hologram` (2)" in messages(report, "unknown-records")[0]


def test_a_log_that_was_edited_says_so(job, load):
    report = load(job.log.read_bytes().replace(b"\n", b"  \n"))
    assert "do not match their checksums" in messages(report, "capture-incomplete")[-1]


def test_a_known_record_of_a_new_shape_is_a_gap(job, logged, load):
    changed = b'V0101 00:00:00.000000 1 a.py:1] {"dynamo_start": 3, "frame_id": 99}\n'
    report = load(job.log.read_bytes() + changed)
    assert report.graphs == logged.graphs
    assert "a `dynamo_start` record" in messages(report, "capture-incomplete")[0]


def test_ids_that_start_again_after_a_reset(job, logged, load):
    report, ids = load(job.log.read_bytes() * 2), [graph.id for graph in logged.graphs]
    assert [graph.id for graph in report.graphs] == ids + [f"{each}#2" for each in ids]
    assert report.recompiles[-1].failures[0].graph.endswith("#2")


def test_the_files_of_a_log_are_not_this_kernels_cells(job, load, shell):
    file = shell.run("(lambda: 0).__code__.co_filename").result
    report = load(job.log.read_bytes().replace(b"/train.py", b"/x").replace(
        str(job.folder / "x").encode(), file.encode()
    ))  # fmt: skip
    assert (report.breaks[0].location.file, report.breaks[0].location.cell) == (file, None)


def test_a_folder_of_two_runs_gives_the_newest_and_says_so(job, logged, tmp_path):
    data = job.log.read_bytes()
    for age, (name, text) in enumerate([("new.log", data), ("old.log", data * 2)]):
        (tmp_path / name).write_bytes(text)
        os.utime(tmp_path / name, (100 - age, 100 - age))
    (tmp_path / "stdout.log").write_text("epoch 1\n")
    report = jitlab.load(tmp_path)
    # If the job missed a cache, the older log now tells why.
    graphs = ([replace(graph, cache=None) for graph in each.graphs] for each in (report, logged))
    assert next(graphs) == next(graphs)
    assert "and not old.log" in messages(report, "capture-incomplete")[0]


def test_two_logs_compare_their_settings(job, logged, load):
    other = load(
        job.log.read_bytes().replace(rb"\"suppress_errors\": false", rb"\"suppress_errors\": true")
    )
    changes = jitlab.diff(logged, other).changes
    assert [(c.subject, c.before, c.after) for c in changes.pop("config")] == [
        ("`torch._dynamo.config.suppress_errors`", "False", "True")
    ]
    assert not changes
