"""Looks past the error that ended an export, for the obstacles behind it."""

import contextlib

from jitlab.core.capture import record_block
from jitlab.core.capture.assemble.export_failures import export_failures
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.findings._export_causes import OF_A_SIZE, OF_THE_CALL
from jitlab.core.observers import OBSERVERS
from jitlab.core.torch_api import exporting
from jitlab.core.torch_api.trace_records import Kind


def _draft_export(compiled: CompileLog) -> None:
    """Run the module on its real inputs, under `draft_export`."""
    export = compiled.export
    assert export is not None
    if compiled.succeeded or export.is_build:
        return
    # These come before or after all tracing.
    if export_failures(compiled)[-1].cause.kind in (*OF_THE_CALL, *OF_A_SIZE):
        return
    journal, compiled.report = Journal(OBSERVERS), None
    # The error, if there is one, is in the journal.
    with listener.recording_exports(journal, alone=True), contextlib.suppress(Exception):
        exporting.draft(exporting.running_export(), listener)
    export.drafts = journal.compiles
    compiled.notes.gaps += [gap for each in export.drafts for gap in each.notes.gaps]
    record_block.refill_reports(compiled)


DRAFTING_OBSERVERS = OBSERVERS._replace(
    at_export=[*OBSERVERS.at_export, ([Kind.END], _draft_export, "the other obstacles to export")]
)
"""They run the user's module once more, and so are only for an export within a trial."""
