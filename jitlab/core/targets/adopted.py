"""What plain `torch.compile` returned, whoever called it, with a journal like a target's.

Nothing about it is changed. It is known by its code or module and its backend, as Dynamo's cache
knows it, so a loop that calls `torch.compile` again and again has one journal.
"""

import contextlib
import dis
import inspect
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.graph import build_graph
from jitlab.core.capture.assemble.recompiles import GuardLines
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal, Observers, report_of
from jitlab.core.capture.listener import listener
from jitlab.core.feed import Feed
from jitlab.core.report import Report, Source
from jitlab.core.source.locations import is_library, start_of
from jitlab.core.targets import call_wrappers
from jitlab.core.targets.target import Compiled, Target, container_of, find, target_for
from jitlab.core.torch_api import dynamo, dynamo_cache, entrances, frames
from jitlab.core.torch_api.dynamo_cache import CachedGraph
from jitlab.core.torch_api.entrances import Entrance
from jitlab.core.torch_api.trace_records import Outcome

_by_home: dict[int, list["Adopted"]] = {}
"""By the `id` of an `Entrance.home`, until that is freed."""


class Adopted(Compiled):
    def __init__(self, entrance: Entrance, observers: Observers) -> None:
        self.name, self.options = entrance.subject_name, entrance.options()
        self.backend = entrance.backend
        self.journal = journal = Journal(observers)
        heading = Report(title=self.name)
        journal.feeds = [Feed(lambda: report_of([journal], heading))]
        self._listening_for: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def is_listening(self) -> bool:
        return bool(self._listening_for)

    def listen(self, entrance: Entrance) -> None:
        """Hear its compiles for as long as `entrance` lives."""
        if entrance.context not in self._listening_for:
            self._listening_for.add(entrance.context)
            listener.hold(entrance.context, self.journal)

    def catch_up(self, entrance: Entrance) -> None:
        """Take in all that Dynamo has cached for it."""
        self.forget_what_was_reset()
        first, compiles = code_of(entrance.first_traced()), self.journal.compiles
        for code in dynamo_cache.traced_codes():
            is_own = code is first and not dynamo_cache.is_shared_root(code)
            for cached, compiled in self.usable(code):
                if (is_own or cached.backend is entrance.backend) and compiled not in compiles:
                    compiles += [each for each in _with_followers(compiled) if each not in compiles]
        for compiled in compiles:
            compiled.journals.add(self.journal)

    def usable(self, code: CodeType) -> Iterator[tuple[CachedGraph, CompileLog]]:
        """The graphs of `code` that its calls may use, the oldest first."""
        entries = (
            each for each in dynamo_cache.cached_graphs(code) if each.backend == self.backend
        )
        for cached in sorted(entries, key=lambda each: (len(each.compile_id), each.compile_id)):
            known = filter(None, [listener.compile_of(cached.compile_id), *self.journal.compiles])
            heard = next((each for each in known if _is_compile_of(cached, each)), None)
            yield cached, heard or self._unheard(cached, code)

    def forget_what_was_reset(self) -> None:
        compiles = self.journal.compiles
        oldest = next((each for each in compiles if each.frame.rewritten), None)
        if oldest is None or _was_reset(oldest):
            compiles[:] = [each for each in compiles if not _was_reset(each)]

    @contextlib.contextmanager
    def taken_up_again(self) -> Iterator[None]:
        """Outside this block Dynamo passes over code that it gave up on, whoever compiles it."""
        with contextlib.ExitStack() as stack:
            for compiled in (each for each in self.journal.compiles if each.outcome):
                code, report = compiled.frame.live_code(), compile_report(compiled)
                if code and report.eager and not (compiled.succeeded or report.limits):
                    stack.callback(dynamo.never_trace, code)
                    dynamo_cache.start_afresh(code)
            yield

    def _unheard(self, cached: CachedGraph, code: CodeType) -> CompileLog:
        """All that the cache tells of a compile that ended before jitlab listened."""
        compiled = CompileLog(cached.compile_id, cached.compile_id, outcome=Outcome())
        frame = compiled.frame
        frame.code, frame.stack = weakref.ref(code), (start_of(code),)
        frame.rewritten = weakref.ref(cached.rewritten_code)
        frame.name = self.name if dynamo_cache.is_shared_root(code) else ""
        frame.bytecode = dis.Bytecode(code).dis(), dis.Bytecode(cached.rewritten_code).dis()
        frame.keep_source([code])
        compiled.guards.tree = cached.guard_tree()
        compiled.settings.backend = dynamo.backend_name(self.backend)
        lacks = (
            f"the graphs that `{self.name}` compiled before jitlab listened, apart from their "
            "guards and bytecode (to get them, call it again after `torch.compiler.reset()`)"
        )
        sources = {f: Source(lines, library=is_library(f)) for f, lines in frame.lines.items()}
        report = compiled.report = Report(gaps=[lacks], sources=sources)
        report.graphs.append(build_graph(compiled, report, GuardLines(compiled).find))
        return compiled


def _with_followers(compiled: CompileLog) -> list[CompileLog]:
    others = (each for journal in list(compiled.journals) for each in journal.compiles)
    return list(dict.fromkeys([compiled, *(each for each in others if each.first is compiled)]))


def _is_compile_of(cached: CachedGraph, compiled: CompileLog) -> bool:
    """An id does not tell, as torch uses it again after a reset."""
    rewritten = compiled.frame.rewritten
    return rewritten is not None and rewritten() is cached.rewritten_code


def _was_reset(compiled: CompileLog) -> bool:
    code, torch_id = compiled.frame.live_code(), compiled.torch_id
    if not (code and compiled.succeeded and compiled.frame.rewritten):
        return listener.compile_of(torch_id) is not compiled
    namesakes = [each for each in dynamo_cache.cached_graphs(code) if each.compile_id == torch_id]
    if namesakes:
        return not _is_compile_of(namesakes[0], compiled)
    return torch_id not in dynamo_cache.compile_ids(code)


def code_of(function: Any) -> CodeType | None:
    return getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)


def _known(entrance: Entrance) -> Adopted | None:
    alike = _by_home.get(id(entrance.home), ())
    return next((each for each in alike if each.backend == entrance.backend), None)


def heard_of(entrance: Entrance) -> Adopted | None:
    """It is None unless jitlab knows its present graphs in full, and they are its alone."""
    if adopted := _known(entrance) if entrance.name == entrance.subject_name else None:
        adopted.forget_what_was_reset()
    compiles = adopted.journal.compiles if adopted else []
    return adopted if compiles and all(each.frame.has_started for each in compiles) else None


def adopt(entrance: Entrance, observers: Observers) -> Adopted:
    if known := _known(entrance):
        return known
    if id(entrance.home) not in _by_home:
        weakref.finalize(entrance.home, _by_home.pop, id(entrance.home)).atexit = False
    _by_home.setdefault(id(entrance.home), []).append(made := Adopted(entrance, observers))
    return made


def compiled_for(subject: Any, observers: Observers) -> Compiled:
    """It also takes a module that a library has compiled, if jitlab has heard that."""
    if find(subject) or container_of(subject):
        return target_for(subject)
    if entrance := entrances.entrance_of(subject):
        (adopted := adopt(entrance, observers)).listen(entrance)
        adopted.catch_up(entrance)
        return adopted
    return _by_home[id(subject)][-1] if id(subject) in _by_home else target_for(subject)


def outermost_call() -> tuple[FrameType, Target | Entrance] | None:
    """The frame in which the user's code has entered compiled code. It has `args` and `kwargs`."""
    found = None
    for frame in frames.running():
        source = call_wrappers.target_in(frame) or entrances.users_entrance_in(frame)
        if isinstance(source, Target) and source.private:
            return None
        found = (frame, source) if source else found
    return found


def _running_entrance() -> Entrance | None:
    _, source = outermost_call() or (None, None)
    return source if isinstance(source, Entrance) else None


def listening_journal() -> Journal | None:
    """The journal of the running call into plain `torch.compile`, if that is listened to."""
    entrance = _running_entrance() if _by_home else None
    adopted = _known(entrance) if entrance else None
    return adopted.journal if adopted and adopted.is_listening else None


def raiser_of(error: BaseException) -> Adopted | None:
    """What the outermost call into plain `torch.compile` that `error` has left was made to."""
    left = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    entrance = next(filter(None, map(entrances.users_entrance_in, left)), None)
    return _known(entrance) if entrance else None


def note_compile(compiled: CompileLog) -> None:
    """Keep a compile that a recording has heard, for a later question about its function."""
    if not compiled.target and (entrance := _running_entrance()):
        adopted = adopt(entrance, next(iter(compiled.journals)).observers)
        if adopted.journal not in compiled.journals:
            adopted.forget_what_was_reset()
            adopted.journal.compiles.append(compiled)
