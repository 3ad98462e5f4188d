"""Holds a repaired cell against the original as plain Python, with no part of `fix` involved."""

import contextlib
import io
import re
import textwrap

import torch
from torch import nn

import jitlab


def repaired(shell, body, flags=""):
    """The repair of a cell, which may itself raise."""
    shell.run(f"%%jit --fix --quiet --backend aot_eager {flags}\n{dedented(body)}")
    return jitlab.report().repair


def dedented(body):
    return textwrap.dedent(body).removeprefix("\n")


def plain(code):
    """The variables and the output of `code` with no compiler."""
    names = {"torch": torch, "nn": nn}
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(dedented(code), names)
    return names, printed.getvalue()


def with_offer(body, repair):
    """The cell with all that was kept, and all that is offered."""
    lines = (repair.cell or f"%%jit --quiet --backend aot_eager \n{dedented(body)}").split("\n")
    for offer in repair.of("offered"):
        for hunk in reversed(offer.patch.split("\n@@ -")[1:]):
            head, *rows = hunk.removesuffix("\n").split("\n")
            start = int(re.match(r"\d+", head)[0]) - 1
            old, new = ([row[1:] for row in rows if row[0] != mark] for mark in "+-")
            lines[start : start + len(old)] = new
    return "\n".join(lines)


def assert_repairs(shell, body, cell):
    """The repaired cell has no warning, and the original's `out` and printed text."""
    assert "--fix" not in cell and cell.startswith("%%jit")
    names, printed = plain(body)
    torch.manual_seed(0)
    ran = shell.run(cell, may_fail=False)
    assert [f for f in jitlab.report().findings if f.severity != "info"] == []
    torch.testing.assert_close(shell["out"], names["out"], equal_nan=True)
    assert ran.stdout == printed
