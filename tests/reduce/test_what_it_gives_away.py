"""A script has only the values that its failure reads, and repeats none of the call's effects."""

import dataclasses
import functools
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import jitlab
from jitlab.experiments.reduce import issue_text, operands

SETTINGS = {"scale": 2.0, "api_key": "secret-1", "more": {"pin": 741_852}}
HOSTS = ["secret-2", 3.0, 741_852]
vault = types.ModuleType("jitlab_test_vault")
vault.SHIFT, vault.PASSWORD = 1.0, "secret-3"


@dataclasses.dataclass
class Config:
    """secret-4"""

    gain: float
    token: str = "secret-5"


class Net(nn.Module):
    LICENCE = "secret-6"

    def __init__(self, config):
        super().__init__()
        self.config, self.owner, self.pin = config, "secret-7", 741_852

    def forward(self, x, note="secret-8"):
        # secret-9
        factor = self.config.gain * SETTINGS["scale"] * HOSTS[1] + vault.SHIFT
        return x * factor if torch.compiler.is_compiling() else x

    def upload(self):
        return "secret-10"


def assert_holds_no_secret(reduction):
    for text in (reduction.script, reduction.issue):
        assert "secret" not in text and "741852" not in text


def stopping_at(activity):
    def progress(text, _):
        if text.startswith(activity):
            raise KeyboardInterrupt

    return progress


def test_no_unread_value_is_offered_however_early_the_search_is_stopped(monkeypatch):
    monkeypatch.setitem(sys.modules, vault.__name__, vault)
    compiled = torch.compile(Net(Config(0.5, "secret-11")), backend="eager")
    with pytest.raises(KeyboardInterrupt) as stop:
        jitlab.reduce(compiled, (torch.ones(3),), progress=stopping_at("Shrinking operations"))
    reduction = stop.value.result
    assert_holds_no_secret(reduction)
    assert '{"scale": 2.0}' in reduction.script and "[None, 3.0, None]" in reduction.script
    assert (reduction.own_source, reduction.own_strings) == (["Config", "Net"], ["scale"])
    assert "your source of `Config` and `Net`, and the string `'scale'`" in repr(reduction)


@pytest.mark.slow
def test_there_is_no_script_until_the_unread_values_are_out(monkeypatch):
    monkeypatch.setitem(sys.modules, vault.__name__, vault)
    compiled = torch.compile(Net(Config(0.5)), backend="eager")
    with pytest.raises(KeyboardInterrupt) as stop:
        jitlab.reduce(compiled, (torch.ones(3),), progress=stopping_at("Shrinking unread"))
    assert (stop.value.result.script, stop.value.result.issue) == (None, "")


def make_backend(key):
    def backend(graph, inputs, options=SETTINGS, label=""):
        if not inputs:
            raise PermissionError(f"secret-12 {key} {label}")
        return lambda *args: [out * options["scale"] for out in graph(*args)]

    return backend


@pytest.mark.slow
def test_a_carried_backend_keeps_only_what_it_reads():
    backend = functools.partial(make_backend("secret-13"), label="secret-14")
    reduction = jitlab.reduce(torch.compile(torch.sin, backend=backend), (torch.ones(3),))
    assert reduction.confirmed and reduction.own_source == ["backend"]
    assert_holds_no_secret(reduction)


def logging_to(path):
    def step(x):
        os.write(os.open(path, os.O_CREAT | os.O_APPEND | os.O_WRONLY), b".")
        return x + torch.compiler.is_compiling()

    return torch.compile(step, backend="eager")


def test_an_effect_is_stopped_in_the_copy_that_runs_the_call_compiled(tmp_path):
    @torch.compiler.disable
    def write():
        Path(tmp_path, "log").write_text(".")

    def step(x):
        if torch.compiler.is_compiling():
            write()
        return x + 1

    with pytest.raises(jitlab.JitlabError, match=r"write_text.*would write.*--allow-effects"):
        jitlab.reduce(torch.compile(step, backend="eager"), (torch.ones(2),))
    assert not (tmp_path / "log").exists()


@pytest.mark.slow
def test_allowed_effects_are_those_of_the_call_and_never_of_a_script(tmp_path):
    def progress(text, _):
        if text.startswith("Trying the function's source"):
            written.append(log.read_text())

    log, written = tmp_path / "log", []
    with pytest.raises(jitlab.JitlabError, match="--allow-effects"):
        jitlab.reduce(logging_to(str(log)), (torch.ones(2),))
    assert not log.exists()
    reduction = jitlab.reduce(
        logging_to(str(log)), (torch.ones(2),), allow_effects=True, progress=progress
    )
    assert reduction.confirmed and "open" not in reduction.script
    assert written == [log.read_text()] and written[0]


def test_seeded_integers_do_not_give_the_real_bounds_away():
    assert (
        operands.seeded(torch.tensor([[12_345, 98_765]])) == "torch.randint(12000, 98001, (1, 2))"
    )


def test_an_issue_has_the_value_of_no_variable_but_a_number(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_REDIS_URL", "redis://ann:secret@cache")
    monkeypatch.setenv("TORCHINDUCTOR_FREEZING", "1")
    listed = issue_text.versions(gpu=False)
    assert (listed["TORCHINDUCTOR_REDIS_URL"], listed["TORCHINDUCTOR_FREEZING"]) == ("(set)", "1")
