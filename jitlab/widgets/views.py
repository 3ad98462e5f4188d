"""Which view shows which result. The package's root hands this module to the core."""

from typing import Any

from jitlab.core.report import Bench, Check, Profile, Report, Why
from jitlab.core.report.diff import Diff
from jitlab.core.report.experiments import Repair, Tuning
from jitlab.core.report.kernels import EditResult
from jitlab.core.report.reduction import Reduction
from jitlab.widgets import (
    bench,
    check,
    diff,
    export,
    profile,
    reduction,
    repair,
    report,
    tuning,
    why,
    workbench,
)

_VIEWS = {
    Bench: bench,
    Check: check,
    Diff: diff,
    EditResult: workbench,
    Profile: profile,
    Reduction: reduction,
    Repair: repair,
    Tuning: tuning,
    Why: why,
}
"""Each has `sheet_of`, and may have an `appendix` that only the HTML ends with."""


def _view_of(result: object) -> Any:
    if isinstance(result, list):
        from jitlab.widgets import preview  # It alone needs torch.

        return preview
    return next(view for kind, view in _VIEWS.items() if isinstance(result, kind))


def text(result: object) -> str:
    if isinstance(result, Report):
        return report.text(result)
    return str(_view_of(result).sheet_of(result).text())


def mimebundle(result: object) -> Any:
    if isinstance(result, Report):
        forms, metadata = report.mimebundle(result), report.metadata()
        return (forms, metadata) if metadata else forms
    view = _view_of(result)
    appendix = view.appendix(result) if hasattr(view, "appendix") else ""
    return view.sheet_of(result).mimebundle(appendix)


def display_with_charts(result: Bench | Check | Profile | Tuning) -> None:
    from jitlab.widgets import charts  # It needs plotly and IPython.

    charts.display_with_charts(result)


page = export.page
