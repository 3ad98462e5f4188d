"""Looks past the error that ended an export, for the obstacles behind it."""

import contextlib

from jitlab.core.capture.assemble.export_failures import export_failures
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.errors import JitlabError, first_line
from jitlab.core.findings._export_causes import OF_A_SIZE, OF_THE_CALL
from jitlab.core.observers import OBSERVERS
from jitlab.core.torch_api import exporting
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial, silence, under_way


def draft_export(compiled: CompileLog) -> None:
    """Run the module on its real inputs in private, under `draft_export`."""
    export = compiled.export
    assert export is not None
    if compiled.succeeded or export.is_build or under_way.get():
        return
    failure = export_failures(compiled)[-1]
    if failure.cause.kind in (*OF_THE_CALL, *OF_A_SIZE):  # These come before or after all tracing.
        return
    call, journal = exporting.running_export(), Journal(OBSERVERS)
    compiled.report = None
    with contextlib.closing(Subject(call.module)) as subject, contextlib.ExitStack() as stack:
        try:
            trial = stack.enter_context(Trial(subject, call.args, call.kwargs, waits=False))
        except JitlabError as refusal:
            export.undrafted = f"it could have left a trace. {refusal}"
            return
        stack.enter_context(silence())
        try:
            trial.run(subject.eager)
        except Exception as error:
            export.eager_error = first_line(error)
            return
        trial.state.restore()
        # The error, if there is one, is in the journal.
        with listener.recording_exports(journal, alone=True), contextlib.suppress(Exception):
            exporting.draft(call, listener)
    export.drafts = journal.compiles
    compiled.notes.gaps += [gap for each in export.drafts for gap in each.notes.gaps]
