"""Advice for plain `torch.compile`, which a library may have called, and for sizes that vary."""

import runpy

import pytest
import torch
from torch.utils.data import DataLoader

import jitlab


@pytest.fixture(autouse=True)
def nothing_cached():
    torch.compiler.reset()


def report_of(batches, **options):
    torch.compiler.reset()
    with jitlab.record() as report:
        compiled = torch.compile(lambda x: x + 1, backend="eager", **options)
        for batch in batches:
            compiled(batch)
    return report


def test_the_line_for_new_sizes_works_whoever_compiles():
    batches = [torch.ones(3, 5), torch.ones(3, 6), torch.ones(2, 7)]
    first = report_of(batches)
    assert (len(first.graphs), "--" in "".join(each.fix for each in first.findings)) == (3, False)
    ((name, value),) = first.findings[0].remedies[0].settings.items()
    with torch._dynamo.config.patch({name.rpartition(".")[2]: eval(value)}):
        assert len(report_of(batches).graphs) == 1


def test_a_flag_is_spelt_as_an_argument():
    (finding,) = report_of([torch.ones(3), torch.ones(4)], dynamic=False).findings
    assert "Drop `dynamic=False`" in finding.fix


@pytest.mark.parametrize(("count", "last"), [(10, 2), (9, 1)])
def test_a_last_batch_is_named_only_if_a_loader_gives_it(count, last):
    (finding,) = report_of(DataLoader(torch.ones(count, 3), batch_size=4)).findings
    assert "`drop_last=True`" in finding.fix
    whole = DataLoader(torch.ones(count, 3), batch_size=4, drop_last=True)
    assert report_of(whole).findings == []
    (finding,) = report_of([*whole, torch.ones(last, 3)]).findings
    assert "drop_last" not in finding.fix


@pytest.mark.parametrize(
    ("dtype", "length", "is_offered"),
    [(torch.int64, 6, True), (torch.float32, 6, False), (torch.int64, 1, False)],
)
def test_padding_is_offered_for_ragged_ids_alone(dtype, length, is_offered):
    (finding,) = report_of([torch.ones(2, n, dtype=dtype) for n in (5, length)]).findings
    assert ("Pad the batches" in finding.fix) == is_offered


LIBRARY = """\
import torch

class Base(torch.nn.Module):
    def log(self, value, scale=1):
        torch._dynamo.comptime.comptime(lambda context: context.no_such_thing)
        self.logged = value * scale
"""
MODEL = """\
import torch, torch._dynamo.comptime
from logging_library import Base

class Net(Base):
    def forward(self, x):
        self.log(x.sin(), scale=2)
        return x.cos()

net = Net()
torch.compile(net, backend="eager")(torch.zeros(2))
"""


def test_a_crash_inside_a_librarys_method_has_two_cures(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/logging_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def run(text):
        (tmp_path / "model.py").write_text(text)
        return runpy.run_path(str(tmp_path / "model.py"))["net"]

    with pytest.raises(Exception, match="no_such_thing"), jitlab.record() as report:
        run(MODEL)
    assigning, editing = report.findings[0].remedies[:2]
    ((name, value),), (edit,) = assigning.assignments.items(), editing.edits
    for cured in (
        MODEL.replace("net = ", f"{name} = {value}\nnet = "),
        f"{editing.preamble}\n{MODEL.replace(edit.old, edit.new)}",
    ):
        assert run(cured).logged.tolist() == [0, 0]
