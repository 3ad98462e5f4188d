"""Everything that has happened to one target or recording. It holds no tensor and no module."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from jitlab.core.capture.assemble.breaks import eager_shares
from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.merge import merge
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.parts import Parts
from jitlab.core.feed import Feed
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Report, TargetInfo
from jitlab.core.torch_api.trace_records import Kind

changed: weakref.WeakSet["Journal"] = weakref.WeakSet()
"""The journals with news that their feeds have not published yet."""


class Observers(NamedTuple):
    """Who looks on, in order. Each comes with what a report lacks if it fails."""

    running_target: Callable[[], Any] = lambda: None
    adopted_journal: Callable[[], "Journal | None"] = lambda: None
    at_record: Sequence[tuple[Sequence[Kind], Callable[[CompileLog], None], str]] = ()
    at_export: Sequence[tuple[Sequence[Kind], Callable[[CompileLog], None], str]] = ()
    at_precompile: Sequence[tuple[Sequence[Kind], Callable[[CompileLog], None], str]] = ()
    before_call: Sequence[tuple[Callable[..., None], str]] = ()
    after_call: Sequence[tuple[Callable[..., None], str]] = ()
    at_report: Sequence[tuple[Callable[["Journal"], Report], str]] = ()
    before_compiled_backward: Sequence[tuple[Callable[[], None], str]] = ()
    after_block: Sequence[tuple[Callable[["Journal"], None], str]] = ()


class Journal:
    def __init__(self, observers: Observers, target: TargetInfo | None = None) -> None:
        self.observers, self.target = observers, target
        self.compiles: list[CompileLog] = []
        self.notes = Report()
        """What does not come from a compile: measurements, edits, errors at run time."""
        self.parts = Parts()
        self.called = self.inlined = False
        self.is_open = False
        """A block that records in it, or a cell that shows it, is running."""
        self.feeds = [Feed(lambda: report_of([self]))]
        """Its own feed, then every other that shows it. They live as long as it does."""

    def report(self) -> Report:
        return self.feeds[0].report()

    def touch(self) -> None:
        changed.add(self)

    def publish(self) -> None:
        changed.discard(self)
        for feed in self.feeds:
            feed.publish()

    def sections(self) -> list[Report]:
        sections = [compile_report(each) for each in list(self.compiles) if each.outcome]
        sections += [compiled.notes for compiled in self.compiles]
        shares = eager_shares(self.compiles)
        counted = [
            found for section in sections for found in section.breaks if found.site in shares
        ]
        sections.append(Report(breaks=[replace(b, eager_share=shares[b.site]) for b in counted]))
        gaps = Report()
        for describe, what in self.observers.at_report:
            with noting_gaps(gaps, what):
                sections.append(describe(self))
        if self.target is not None:
            status = self._status(sections)
            was_traced = status != "not-compiled" or bool(self.compiles)
            sections.append(
                Report(targets=[replace(self.target, status=status, was_traced=was_traced)])
            )
        return [*sections, gaps, self.notes]

    def _status(self, sections: Sequence[Report]) -> str:
        if any(not graph.failed for section in sections for graph in section.graphs):
            return "compiled"
        if self.inlined:
            return "inlined"
        was_stopped = bool(self.compiles) and self.compiles[-1].was_interrupted
        return "not-compiled" if self.called and not was_stopped else "waiting"


def report_of(journals: Sequence[Journal], heading: Report | None = None) -> Report:
    """One report of several journals. `heading` gives its title and whatever else is in none."""
    sections = (section for journal in journals for section in journal.sections())
    report = merge([heading or Report(), *sections])
    serials = {each.id: each.serial for journal in journals for each in list(journal.compiles)}
    report.graphs.sort(key=lambda graph: serials.get(graph.id, 0))
    return report
