"""Holds a repaired cell against the original as plain Python, with no part of `fix` involved."""

import contextlib
import io
import textwrap

import pytest
import torch
from torch import nn

import jitlab


def repaired(shell, body, flags=""):
    """The repair of a cell, which may itself raise."""
    shell.run(f"%%jit --fix --quiet --backend aot_eager {flags}\n{dedented(body)}")
    return jitlab.report().repair


def with_slow(cases, *slow):
    """The names of `cases` as parameters. The `slow` ones are close to one that always runs."""
    assert set(slow) <= set(cases)
    return [pytest.param(each, marks=[pytest.mark.slow] * (each in slow)) for each in cases]


def dedented(body):
    return textwrap.dedent(body).removeprefix("\n")


def plain(code):
    """The variables and the output of `code` with no compiler."""
    names = {"torch": torch, "nn": nn}
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(dedented(code), names)
    return names, printed.getvalue()


def with_offer(repair):
    """The cell with all that was kept, and all that is offered."""
    offers = [each.edited[0].after for each in repair.of("offered")]
    return offers[0] if offers else repair.cell


def assert_repairs(shell, body, cell):
    """The repaired cell has no warning, and the original's `out` and printed text."""
    assert "--fix" not in cell and cell.startswith("%%jit")
    names, printed = plain(body)
    torch.manual_seed(0)
    ran = shell.run(cell, may_fail=False)
    # Inductor keeps no graph with contained lines in its disk cache, as the manual says.
    findings = (each for each in jitlab.report().findings if each.code != "cache-miss")
    left = [each.message for each in findings if each.severity != "info"]
    assert not left, left
    torch.testing.assert_close(shell["out"], names["out"], equal_nan=True)
    assert ran.stdout == printed
