"""What happens around every cell, with or without `%%jit`."""

import contextlib
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from IPython.display import display

from jitlab.core.report import Finding, Report
from jitlab.core.source import cells

if TYPE_CHECKING:
    from jitlab.core.capture.journal import Journal
    from jitlab.magics._cell_repair import CellRepair
    from jitlab.widgets.progress import Progress

# Results are silently wrong: say so in every cell that makes such a call.
_ALWAYS = ("hook-skipped", "hook-frozen", "stale-code")
_ONCE = ("recompile-limit", "edit-dropped")


@dataclass
class RunningCell:
    text: str = ""
    id: str | None = None
    quiet: bool = False
    is_over: bool = False
    _progress: "Progress | None" = None
    _following: contextlib.ExitStack | None = None

    @property
    def progress(self) -> "Progress":
        """The cell's progress line, started on first use: most cells compile nothing."""
        from jitlab.widgets.progress import Progress

        if self._progress is None:
            self._progress = Progress() if self.quiet else Progress().__enter__()
        return self._progress

    def end_progress(self) -> None:
        if self._progress is not None:
            self._progress.__exit__()
            self._progress = None

    def follow_compiles(self) -> None:
        """Show compiles until the cell ends. Between cells, torch's loggers have no filter."""
        from jitlab.magics._progress import showing_compiles

        if self._following is None and not self.is_over:
            self._following = contextlib.ExitStack()
            self._following.enter_context(showing_compiles(lambda: self.progress))

    def end(self) -> None:
        self.is_over = True
        self.end_progress()
        if self._following is not None:
            self._following.close()
        if _has_targets():
            from jitlab.core.targets import inner_calls

            inner_calls.stop()


class _Told(set[str]):
    """The messages of a journal's findings that the user has been shown."""


running = RunningCell(is_over=True)
awaiting_calls: "weakref.WeakKeyDictionary[CellRepair, None]" = weakref.WeakKeyDictionary()
"""The `--fix` cells whose targets have not been called yet."""


def _has_targets() -> bool:
    return "jitlab.core.api" in sys.modules


def mark_as_shown(journals: "list[Journal]", report: Report) -> None:
    """An inspector under this cell shows `report`, so nothing in it is news after the cell."""
    for journal in journals:
        journal.publish()
        journal.parts.of(_Told).update(finding.message for finding in report.findings)


def before_cell(info: ExecutionInfo) -> None:
    global running
    text, cell_id = info.raw_cell or "", info.cell_id
    # A magic such as `%%capture` runs its body as a cell within the cell that the user sees.
    if not running.is_over and running.text.rstrip().endswith(text.rstrip()):
        text, cell_id = running.text, running.id
    running.end()
    running = RunningCell(text, cell_id)
    if _has_targets():
        from jitlab.core.targets import inner_calls
        from jitlab.core.targets.target import alive

        running.follow_compiles()
        for target in alive:
            target.prepared_at = -1
            inner_calls.watch(target)


def after_cell(result: ExecutionResult | None) -> None:
    """Bring the inspectors up to date, and speak up here about what this cell's calls ran into."""
    try:
        if result is not None:
            _repair_earlier_cells(result)
    finally:
        running.end()
    if result is None:
        return
    # A cell that was run without history leaves its number to the next one.
    if running.id and result.execution_count and result.info and result.info.store_history:
        cells.cell_ids[result.execution_count] = running.id
    if not _has_targets():
        return
    from jitlab.core import api
    from jitlab.core.capture import journal
    from jitlab.core.targets.eviction import evict_abandoned

    evict_abandoned()
    error = result.error_in_exec
    # Its traceback is already on screen, and does not name the compiled function.
    late_error = error is not None and api.explain_uncaught(error)
    findings: list[Finding] = []
    for changed in list(journal.changed):
        changed.publish()
        findings += [finding for finding in _news(changed, late_error) if finding not in findings]
    if findings and not running.quiet:
        from jitlab.widgets.findings import findings_html, findings_text
        from jitlab.widgets.markup import panel

        shown = {"text/plain": findings_text(findings), "text/html": panel(findings_html(findings))}
        display(shown, raw=True)


def _repair_earlier_cells(result: ExecutionResult) -> None:
    if isinstance(result.error_in_exec, KeyboardInterrupt):
        return
    try:
        for waiting in list(awaiting_calls):
            if repair := waiting.after_later_cell():
                display(repair)
    except KeyboardInterrupt as stop:
        # IPython would swallow it here. As the cell's error, it keeps queued cells from running.
        result.error_in_exec = stop
        print("KeyboardInterrupt: The search for fixes was stopped.", file=sys.stderr)


def _news(changed: "Journal", late_error: bool) -> list[Finding]:
    if not (changed.target or changed.feeds[1:]):  # No cell has shown it.
        return []
    told = changed.parts.of(_Told)
    codes: tuple[str, ...] = (*_ONCE, "compile-error") if late_error else _ONCE
    if changed.target and not changed.called:  # Only the modules inside it have run.
        codes += ("not-compiled",)
    findings = changed.report().findings
    news = [f for f in findings if f.code in _ALWAYS or (f.code in codes and f.message not in told)]
    told.update(finding.message for finding in findings)
    return news
