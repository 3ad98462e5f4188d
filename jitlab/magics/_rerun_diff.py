"""Says in one line what an edit of a `%%jit` cell changed."""

from collections.abc import Hashable
from typing import NamedTuple

from IPython.display import display

from jitlab.core.report import Report
from jitlab.core.report.diff import compare
from jitlab.widgets.diff import edit_line


class _Run(NamedTuple):
    number: int
    report: Report
    """As the cell ended: what later cells called is not a change."""


LastRuns = dict[Hashable, _Run]


def show_change(runs: LastRuns, report: Report, number: int, cell_id: str | None) -> None:
    """Where the front end sends no cell id, a cell is known by the names of its targets."""
    if report.graphs or report.breaks or report.failures:
        cell = cell_id or frozenset(target.name for target in report.targets) or report.title
        if last := runs.get(cell):
            display(edit_line(compare(last.report, report), last.number), raw=True)
        runs[cell] = _Run(number, report)
