"""Files the records of running exports and builds, which have no compile id of their own."""

import contextlib
import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Iterator

from jitlab.core.capture.compile_log import CompileLog, ExportLog
from jitlab.core.capture.export_records import add_record, start_build
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.live import exports as live
from jitlab.core.gaps import noting_gaps
from jitlab.core.torch_api import exporting
from jitlab.core.torch_api.trace_records import BUILD_EVENT, Kind, Outcome, Record

_private: contextvars.ContextVar[Journal | None] = contextvars.ContextVar("private", default=None)


class _Running(threading.local):
    export: CompileLog | None = None
    build: CompileLog | None = None
    built_from: CompileLog | None = None
    since: float = 0.0


class ExportRouter:
    """The listener's part for exports. `tell` passes the news of a record on to its followers."""

    def __init__(self, tell: Callable[[CompileLog, Kind], None]) -> None:
        self._tell = tell
        self._journals: dict[Journal, bool] = {}
        """Those of the open blocks, each with whether it is private."""
        self._watch = contextlib.ExitStack()
        self._running = _Running()
        self._numbers = itertools.count(1)

    @contextlib.contextmanager
    def recording(self, journal: Journal, alone: bool = False) -> Iterator[None]:
        """File the block's exports in `journal`. With `alone`, this thread's go into no other."""
        with contextlib.ExitStack() as undo:
            if not self._journals:
                with noting_gaps(journal.notes, "the exports"):
                    watch = exporting.watching_exports(self._begin_export, self._end_export)
                    self._watch.enter_context(watch)
            self._journals[journal] = alone
            undo.callback(self._release, journal)
            if alone:
                undo.callback(_private.reset, _private.set(journal))
            yield

    def _release(self, journal: Journal) -> None:
        del self._journals[journal]
        if not self._journals:
            self._watch.close()
            self._running = _Running()

    def takes(self, record: Record) -> bool:
        """File `record` if it is of an export or a build, and say whether it is."""
        running = self._running
        if exporting.is_exporting():
            if running.export is None:  # The recording has begun within the export.
                self._begin_export()
            compiled = running.export
        elif exporting.is_building():
            if record.kind is Kind.PHASE and record.event() == (BUILD_EVENT, "B"):
                self._begin_build()
            compiled = running.build
        else:
            return False
        if compiled is not None:
            with noting_gaps(compiled.notes, f"torch's `{record.kind.value[0]}` record"):
                add_record(compiled, record)
            if record.kind is not Kind.END:
                self._observe(compiled, record.kind)
            elif compiled is running.build:
                self._end_build(compiled)
        return True

    def journals(self) -> list[Journal]:
        """Those that take what this thread does now."""
        private = _private.get()
        shared = [journal for journal, is_private in list(self._journals.items()) if not is_private]
        return [private] if private else shared

    def _open(self) -> CompileLog | None:
        if not (journals := self.journals()):
            return None
        name = f"export {next(self._numbers)}"
        compiled = CompileLog(name, name, export=ExportLog())
        compiled.journals.update(journals)
        for journal in journals:
            journal.compiles.append(compiled)
        return compiled

    def _begin_export(self) -> None:
        self._running.export = compiled = self._open()
        if compiled is not None:
            self._observe(compiled, Kind.BEGIN)
            self._running.since = time.perf_counter()

    def _end_export(self, end: exporting.ExportEnd) -> None:
        if self._running.export is None:
            self._begin_export()
        compiled, self._running.export = self._running.export, None
        if compiled is None or compiled.export is None:
            return
        compiled.export.seconds = time.perf_counter() - self._running.since
        compiled.times.phases.seconds["export"] = compiled.export.seconds
        compiled.outcome = Outcome()
        if end.error is not None:
            compiled.outcome = Outcome(type(end.error).__name__, str(end.error))
        elif end.program is not None:
            with noting_gaps(compiled.notes, "the exported program"):
                live.read_program(compiled, end.program)
        self._observe(compiled, Kind.END)
        compiled.touch()

    def _begin_build(self) -> None:
        running = self._running
        running.build, running.built_from = self._open(), None
        if (build := running.build) is not None:
            start_build(build, None)
            with noting_gaps(build.notes, "the program that was built"):
                running.built_from = live.read_build(build)

    def _end_build(self, build: CompileLog) -> None:
        """It takes the place of the bare export, which it has all of."""
        exported, self._running.build, self._running.built_from = (
            self._running.built_from,
            None,
            None,
        )
        if exported and exported.export and not exported.export.is_build:
            for journal in set(build.journals) & set(exported.journals):
                build.id = exported.id
                journal.compiles.remove(exported)
                exported.journals.remove(journal)
                journal.notes.gaps += exported.notes.gaps
        build.report = None
        self._observe(build, Kind.END)
        build.touch()

    def _observe(self, compiled: CompileLog, kind: Kind) -> None:
        journal = next(iter(compiled.journals), None)
        for kinds, observe, what in journal.observers.at_export if journal else ():
            if kind in kinds:
                with noting_gaps(compiled.notes, what):
                    observe(compiled)
        if _private.get() is None:
            self._tell(compiled, kind)
