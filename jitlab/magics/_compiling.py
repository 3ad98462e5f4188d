"""Says which phase a slow compile is in, in whichever cell makes the call."""

from jitlab.core.capture.compiles import Compile
from jitlab.core.capture.graph import function_name
from jitlab.core.capture.listener import listener
from jitlab.core.capture.records import Record
from jitlab.magics import _session


def _follow(compiled: Compile, record: Record) -> None:
    cell = _session.running
    if cell.is_over:
        return
    # A backward is compiled later, after its forward's compile has ended.
    if compiled.metrics and not compiled.phases.busy:
        cell.progress.hide()
    elif record.kind in ("chromium_event", "dynamo_start"):
        cell.progress.show(f"Compiling `{function_name(compiled)}`: {compiled.phases.current}")


listener.observers.append(_follow)
