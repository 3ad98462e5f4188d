import os

import pytest

import jitlab

MODULE = """\
from torch import nn

def shift(x):
    return x + {shift}

class Block(nn.Module):
    def forward(self, x):
        return x * {gain}
"""


@pytest.fixture
def edit(shell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    name = f"blocks_{tmp_path.name}"
    versions = iter(range(10**9, 2 * 10**9, 100))

    def write(shift, gain):
        path = tmp_path / f"{name}.py"
        path.write_text(MODULE.format(shift=shift, gain=gain))
        stamp = next(versions)
        os.utime(path, (stamp, stamp))

    write(shift=1, gain=2)
    shell.run(
        f"%load_ext autoreload\n%autoreload 2\nimport {name} as blocks\n_block = blocks.Block()"
    )
    return write


def test_a_reloaded_method_is_stale_unless_torch_notices(shell, edit):
    shell.jit("def f(x):\n    return _block(x)\nf(torch.ones(1))")
    edit(shift=1, gain=5)
    ran = shell.run("f(torch.ones(1)).item()")
    assert ("error [stale-code]" in ran.shown and "`Block.forward`" in ran.shown) == (
        ran.result == 2
    )
    report = shell.jit("y = f(torch.ones(1))", "f")
    assert (shell["y"].item(), report.findings) == (5, [])


def test_a_graph_that_a_guard_replaces_is_not_stale(shell, edit):
    shell.jit("def f(x):\n    return blocks.shift(_block(x))\nf(torch.ones(1))")
    edit(shift=10, gain=5)
    ran = shell.run("f(torch.ones(1)).item()")
    assert (ran.result, ran.displays, jitlab.report().stale) == (15, [], [])


def test_a_module_whose_own_forward_is_reloaded_is_compiled_again(shell, edit):
    shell.jit("_block(torch.ones(1))", "_block")
    edit(shift=1, gain=5)
    assert (shell.run("_block(torch.ones(1)).item()").result, jitlab.report().stale) == (5, [])


def test_defining_a_class_again_leaves_old_instances_alone(shell):
    cell = "class Gain:\n    def of(self, x):\n        return x * {}\n"
    shell.run(cell.format(2) + "gain = Gain()")
    shell.jit("def f(x):\n    return gain.of(x)\nf(torch.ones(1))")
    shell.run(cell.format(3))
    assert jitlab.report().findings == []
    shell.run("type(gain).of = Gain.of")
    stale = shell.run("f(torch.ones(1)).item()").result == 2
    assert [
        finding.code for finding in jitlab.report().findings if finding.severity == "error"
    ] == ["stale-code"] * stale
