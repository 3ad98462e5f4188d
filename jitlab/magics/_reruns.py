"""Says in one line what an edit of a `%%jit` cell changed."""

import weakref
from collections.abc import Hashable

from IPython.display import display

from jitlab.core.report import Report
from jitlab.core.report.diff import compare
from jitlab.widgets.diff import edit_line

_last_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Report]] = weakref.WeakKeyDictionary()
"""By shell and cell, as each cell ended: what later cells called is not a change."""


def show_change(shell: object, report: Report, cell_id: str | None) -> None:
    """Where the front end sends no cell id, a cell is known by the names of its targets."""
    if report.graphs or report.breaks or report.failures:
        cell = cell_id or frozenset(target.name for target in report.targets)
        runs = _last_runs.setdefault(shell, {})
        if cell in runs:
            display(edit_line(compare(runs[cell], report)), raw=True)
        runs[cell] = report
