"""`fix` on a call of `torch.export.export`."""

import re

import pytest
import torch
from torch.export import Dim, export

import jitlab
from tests.export.forwards import BATCH, module


def test_jit_fix_repairs_an_export(shell):
    cell = """\
class Net(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x.sin()
        return x.view(3, 2, 4).sum(-1) / len(x)
net, x, shapes = Net(), torch.ones(3, 8), ({0: torch.export.Dim("batch")},)
"""
    shell.run(cell, may_fail=False)
    original = shell["net"]
    shell.run("repair = %jit_fix torch.export.export(net, (x,), dynamic_shapes=shapes)", False)
    assert len(shell["repair"].of("kept")) == 3
    shell.run(shell["repair"].cell, may_fail=False)
    repaired = export(shell["net"], (shell["x"],), dynamic_shapes=shell["shapes"]).module()
    assert torch.allclose(repaired(-shell["x"]), original(-shell["x"]))
    assert repaired(torch.ones(5, 8)).shape == (5, 2)


def up_to_the_longest(self, x, lengths):
    return x.narrow(1, 0, int(lengths.max())).sum(1)


def in_three_rows(self, x, lengths):
    return x.reshape(3, -1)


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        (up_to_the_longest, "Use `lengths.max().long().item()`"),
        (in_three_rows, "Use `x.shape[0]` for 3"),
    ],
)
@pytest.mark.parametrize("size", [Dim("batch"), Dim.DYNAMIC], ids=["named", "dynamic"])
def test_a_size_is_kept_a_symbol(forward, change, size):
    args, shapes = (torch.ones(3, 8), torch.tensor([2, 5])), ({0: size}, None)
    repair = jitlab.fix(export, (module(forward), args), {"dynamic_shapes": shapes})
    assert [each.change for each in repair.of("kept")] == [change]


def check_then_branch(self, x):
    if x.isnan().any():
        raise ValueError("NaN")
    if x.sum() > 0:
        x = x + 1
    return x


def branch_then_check(self, x):
    if x.sum() > 0:
        x = x + 1
    if x.isnan().any():
        raise ValueError("NaN")
    return x


@pytest.mark.parametrize("forward", [check_then_branch, branch_then_check])
def test_an_offer_includes_the_cure_of_the_other_obstacle(forward):
    repair = jitlab.fix(export, (module(forward), (torch.ones(3),)))
    (offer,) = repair.of("offered")
    assert repair.patch is None
    assert "_assert_async" in offer.patch and re.search(r"torch\.(cond|where)", offer.patch)


def test_a_narrower_range_is_only_offered():
    def limited(self, x):
        if x.shape[0] > 16:
            return x
        return x * 2

    repair = jitlab.fix(export, (module(limited), (torch.ones(3),)), {"dynamic_shapes": BATCH})
    assert repair.patch is None
    assert [each.change for each in repair.of("offered")] == [
        "Declare `batch = Dim('batch', max=16)`"
    ]
