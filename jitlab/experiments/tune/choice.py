"""Which rows are worth choosing."""

from collections.abc import Sequence

from jitlab.core.report.experiments import TuningRow

_NOTICEABLE = 1.05
"""A smaller difference in memory or compile time, or between two timings, makes no trade-off."""
_NOTICEABLE_START = 1.1
"""Each start is timed once."""


def costs(row: TuningRow) -> dict[str, float]:
    """Times count against the default's in the same rounds, since the machine's speed drifts."""
    time = 1 / row.speedup if row.speedup else 1.0
    compile_s = sum(each.trusted_s for each in row.starts) or (row.compile_s or 0) + row.saved_s
    return {"time": time, "memory": row.peak_nbytes or 0, "compile": compile_s}


def ranked(rows: Sequence[TuningRow], goal: str) -> list[TuningRow]:
    """The compiled rows that match eager, the best first.

    To beat the default takes a clear lead, and so does it for jitlab's backend to beat torch's.
    """
    right = [row for row in rows if row.outcome == "match" and row.median_s and not row.is_eager]
    right = [row for row in right if row.starts] or right
    lead = _NOTICEABLE_START if goal == "compile" else _NOTICEABLE

    def cost(row: TuningRow) -> tuple[float, float]:
        leads = 0 if row is rows[0] else 2 if row.options.get("backend") == "jitlab" else 1
        return costs(row)[goal] * lead**leads, costs(row)["time"]

    return sorted(right, key=cost)


def has_clear_lead(one: float, other: float) -> bool:
    """Whether the cost `one` is noticeably less."""
    return one * _NOTICEABLE_START < other


def mark_trade_offs(rows: Sequence[TuningRow]) -> None:
    right = ranked(rows, "time")
    for row in right:
        row.is_trade_off = not any(_beats(other, row) for other in right)


def _beats(one: TuningRow, other: TuningRow) -> bool:
    pairs = list(zip(costs(one).values(), costs(other).values(), strict=True))
    no_worse = all(mine <= theirs * _NOTICEABLE for mine, theirs in pairs)
    return no_worse and any(mine * _NOTICEABLE < theirs for mine, theirs in pairs)
