"""What a cell shows while it compiles: the present phase, and none of torch's redundant logs."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from jitlab.core.capture.assemble.graph import function_name
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.listener import listener
from jitlab.core.targets.call_wrappers import running_target
from jitlab.core.torch_api.dynamo import REDUNDANT_WARNINGS
from jitlab.core.torch_api.trace_records import Kind
from jitlab.widgets.progress import Progress


@contextlib.contextmanager
def showing_compiles(progress: Callable[[], Progress]) -> Iterator[None]:
    def follow(compiled: CompileLog, kind: Kind) -> None:
        if (target := running_target()) and target.private:
            return  # The search or measurement that it is for has a line of its own.
        phases = compiled.times.phases
        if not compiled.is_under_way:
            progress().hide()
        elif kind in (Kind.PHASE, Kind.START):
            progress().show(f"Compiling `{function_name(compiled)}`: {phases.current}")

    with contextlib.ExitStack() as undo:
        undo.enter_context(listener.following(follow))
        for logger in map(logging.getLogger, REDUNDANT_WARNINGS):
            logger.addFilter(_is_news)
            undo.callback(logger.removeFilter, _is_news)
        yield


def _is_news(logged: logging.LogRecord) -> bool:
    """Whether to print a warning. Where the cell shows a report, a finding says the same."""
    if not str(logged.msg).startswith(REDUNDANT_WARNINGS[logged.name]):
        return True
    compiled = listener.latest(lambda each: each.is_under_way)
    is_in_a_cell = compiled and any(journal.feeds[1:] for journal in compiled.journals)
    return not (running_target() or is_in_a_cell)
