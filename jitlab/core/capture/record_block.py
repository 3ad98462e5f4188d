"""A report that fills itself in as plain `torch.compile` runs."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import fields

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal, Observers
from jitlab.core.capture.listener import listener
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Location, Report
from jitlab.core.report.base import detached
from jitlab.core.report.problems import UnusedWrapper
from jitlab.core.source.locations import current_stack, locate
from jitlab.core.torch_api import dynamo, dynamo_cache, skips


@dataclass
class _Filled:
    report: "weakref.ref[Report] | None" = None


@contextlib.contextmanager
def recording(observers: Observers) -> Iterator[Report]:
    journal = Journal(observers)
    report = journal.report()
    journal.parts.of(_Filled).report = weakref.ref(report)
    earlier, made_at = skips.backends(), dict[int, Location | None]()

    def note_line(backend: object) -> None:
        if not journal.compiles:
            made_at[id(backend)] = locate(current_stack())

    try:
        with listener.recording(journal), contextlib.ExitStack() as stack:
            with noting_gaps(journal.notes, "the lines that call `torch.compile`"):
                stack.enter_context(skips.watching_wrappers(note_line))
            yield report
    finally:
        if not (journal.compiles or journal.notes.skipped):
            with noting_gaps(journal.notes, "the wrappers that were never called"):
                journal.notes.unused_wrappers = unused_wrappers(earlier, made_at)
        _refill(journal)
        if any(graph.backward_pending for graph in report.graphs):
            # Go on listening while the report lives, for a backward that comes after the block.
            listener.hold(report, journal)


def unused_wrappers(
    earlier: dict[int, object], made_at: dict[int, Location | None]
) -> list[UnusedWrapper]:
    """The new wrappers, unless an older one with an equal backend may have left them graphs."""
    return [
        UnusedWrapper(dynamo.backend_name(backend), made_at.get(key))
        for key, backend in skips.backends().items()
        if not (key in earlier or dynamo_cache.is_isolated(backend) or backend in earlier.values())
    ]


def refill_reports(compiled: CompileLog) -> None:
    for journal in list(compiled.journals):
        _refill(journal)


def _refill(journal: Journal) -> None:
    filled = journal.parts.of(_Filled).report
    if filled and (report := filled()) is not None:
        # Copying all the graphs again after each compile of a long block would cost too much.
        fresh = journal.report() if journal in listener.recordings else detached(journal.report())
        for field in fields(Report):
            setattr(report, field.name, getattr(fresh, field.name))
