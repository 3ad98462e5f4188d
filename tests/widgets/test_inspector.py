"""The inspector's Python side. What it draws is tested in tests/browser."""

import base64
import gc
import gzip
import json
import weakref
from pathlib import Path

import msgspec
import pytest
import torch

import jitlab
from jitlab.core.errors import JitlabError
from jitlab.core.report import Finding, Graph, Report, Stage
from jitlab.widgets import schema, snapshot, static

MARKUP = "<script>alert(1)</script>\x1b[2J"


def compiled_sine():
    def sine(x):
        return x.sin()

    return jitlab.jit(sine, backend="aot_eager")


def unpack(packed):
    encoded = gzip.decompress(base64.b64decode(packed))
    return msgspec.json.decode(encoded, type=snapshot.Content).report


@pytest.mark.skipif(msgspec.__version__ < "0.20", reason="it writes the same types another way")
def test_the_stored_schema_agrees_with_the_data_model():
    stored = Path(__file__).parents[2] / "labextension/src/report/schema.json"
    current = json.loads(json.dumps(schema.definitions()))
    # A new field does no harm: the view cannot use one until its types have it.
    for name, definition in json.loads(stored.read_text())["$defs"].items():
        for field, kind in definition["properties"].items():
            assert current[name]["properties"].get(field) == kind, "Run `npm run schema`."


def test_an_output_has_four_forms_and_holds_the_whole_report():
    f = compiled_sine()
    f(torch.ones(2))
    output = jitlab.inspect(f)._repr_mimebundle_()
    widget = "application/vnd.jupyter.widget-view+json"
    assert set(output) == {snapshot.MIME_TYPE, widget, "text/html", "text/plain"}
    assert unpack(output[snapshot.MIME_TYPE]["packed"]).graphs == jitlab.report(f).graphs
    assert "aten.sin" in output["text/html"]
    assert "1 graph" in output["text/plain"]


def test_inspectors_share_one_copy_of_the_view():
    first, second = jitlab.inspect(Report()), jitlab.inspect(Report())
    assert first.bundle is second.bundle
    assert len(json.dumps(second.get_state())) < 5_000


def test_a_report_above_the_limit_is_stored_as_a_summary_that_says_so(monkeypatch):
    monkeypatch.setattr(snapshot, "STORED_LIMIT", 10)
    report = Report(findings=[Finding("graph-break", "warning", "It breaks.")])
    inspector = jitlab.inspect(report)
    stored = inspector.output[snapshot.MIME_TYPE]
    assert "packed" not in stored
    assert stored["findings"][0]["message"] == "It breaks."
    assert "only a summary" in stored["note"]
    assert "only a summary" in inspector._repr_mimebundle_()["text/html"]
    assert unpack(inspector.overflow) == report


def test_it_follows_its_target_without_keeping_it_alive(shell):
    shell.run("f = jitlab.jit(nn.Linear(2, 2), backend='aot_eager')", may_fail=False)
    inspector, target = jitlab.inspect(shell["f"]), weakref.ref(shell["f"])
    assert inspector.live
    assert "waiting for a call" in repr(inspector)
    shell.run("f(torch.ones(2));", may_fail=False)
    assert "1 graph" in repr(inspector)
    shell.run("del f", may_fail=False)
    gc.collect()
    assert target() is None
    gc.collect()
    assert not inspector.live
    assert "1 graph" in repr(inspector)


def test_the_static_forms_keep_users_text_as_text():
    report = Report(
        title=MARKUP,
        findings=[Finding("graph-break", "warning", f"`{MARKUP}`", fix=MARKUP)],
        graphs=[Graph("0/0", MARKUP, stages={"dynamo": Stage(MARKUP)})],
    )
    html = static.html(report)
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 5
    assert "\x1b" not in repr(report)


def test_the_static_html_says_what_code_it_leaves_out():
    stages = {"dynamo": Stage("short"), "forward": Stage("x" * static.CODE_LIMIT)}
    html = static.html(Report(graphs=[Graph("0/0", "f", stages=stages)]))
    assert "short" in html
    assert "leaves out 1 listing" in html


def test_jit_inspect_takes_a_target_an_expression_or_a_file(shell, tmp_path):
    shell.jit("def f(x):\n    return x + 1\nf(torch.ones(2))")
    jitlab.report().save(path := tmp_path / "my run.json")
    for subject in ("", "f", "jitlab.report(f)", path, f"'{path}'"):
        assert "1 graph" in shell.run(f"%jit_inspect {subject}", may_fail=False).shown


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        ("stepp", "Did you mean 'step'"),
        ("runs/none.json", "no file 'runs/none.json'"),
        ("3", "3|int"),
    ],
)
def test_jit_inspect_names_what_it_cannot_find(shell, subject, message):
    shell.run("step = 1")
    with pytest.raises(JitlabError, match=message):
        shell.ipython.run_line_magic("jit_inspect", subject)
