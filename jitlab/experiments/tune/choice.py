"""Which rows are worth choosing, and the code for the best."""

import ast
import re
from collections.abc import Sequence

from jitlab.core.report.experiments import TuningRow
from jitlab.core.source.edits import indented
from jitlab.core.trials.subject import Options
from jitlab.experiments.spelling import flags_of, plain_torch

_NOTICEABLE = 1.05
"""A smaller difference in memory or compile time, or between two timings, makes no trade-off."""


def costs(row: TuningRow) -> dict[str, float]:
    """Times count against the default's in the same rounds, since the machine's speed drifts."""
    time = 1 / row.speedup if row.speedup else 1.0
    return {"time": time, "memory": row.peak_nbytes or 0, "compile": row.compile_s or 0}


def ranked(rows: Sequence[TuningRow], goal: str) -> list[TuningRow]:
    """The rows that match eager, the best first. To beat the default takes a clear lead."""
    right = [row for row in rows if row.outcome == "match" and row.median_s]

    def cost(row: TuningRow) -> tuple[float, float]:
        return costs(row)[goal] / (_NOTICEABLE if row is rows[0] else 1), costs(row)["time"]

    return sorted(right, key=cost)


def mark_trade_offs(rows: Sequence[TuningRow]) -> None:
    right = ranked(rows, "time")
    for row in right:
        row.is_trade_off = not any(_beats(other, row) for other in right)


def _beats(one: TuningRow, other: TuningRow) -> bool:
    pairs = list(zip(costs(one).values(), costs(other).values(), strict=True))
    no_worse = all(mine <= theirs * _NOTICEABLE for mine, theirs in pairs)
    return no_worse and any(mine * _NOTICEABLE < theirs for mine, theirs in pairs)


def jit_line(names: Sequence[str], options: Options) -> str:
    return " ".join(["%%jit", *filter(_is_name, names), *flags_of(options)])


def torch_code(names: Sequence[str], blocks: str, are_stock: bool, options: Options) -> str:
    """Plain torch that compiles `names`, or else each of `blocks`."""
    statements, keywords = plain_torch(options)

    def wrapped(name: str) -> str:
        return f"torch.compile({', '.join([name, *keywords])})"

    if not blocks:
        if not all(map(_is_name, names)):  # It is a statement, which was compiled as a whole.
            statements += [
                "def run():",
                f"    return {names[0]}" if _is_expression(names[0]) else indented(names[0]),
            ]
            names = ["run"]
        statements += [f"{name} = {wrapped(name)}" for name in names]
    elif are_stock:  # `compile()` would compile nothing of a stock module.
        statements += [
            f"for index, block in enumerate({blocks}):",
            f"    {blocks}[index] = {wrapped('block')}",
        ]
    else:
        statements += [f"for block in {blocks}:", f"    block.compile({', '.join(keywords)})"]
    return "\n".join(["import torch", *statements])


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+", text))


def _is_expression(text: str) -> bool:
    try:
        return isinstance(ast.parse(text).body[0], ast.Expr)
    except SyntaxError:  # It has been cut short for display.
        return False
