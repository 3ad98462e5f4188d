"""Frees what a target compiled, and leaves other functions their code."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.torch_api import dynamo_cache, frames
from jitlab.core.torch_api.dynamo_cache import CachedGraph
from jitlab.core.torch_api.dynamo_trace import InstalledGlobal

_abandoned: list[tuple[list[CompileLog], object]] = []


@dataclass
class _Ownership:
    installed: list[InstalledGlobal] = field(default_factory=list)
    guard_builder: Callable[[], object] = lambda: None
    is_foreign: bool = False
    """A target called this function, but it has a `torch.compile` of its own."""


def take_over_globals(compiled: CompileLog) -> None:
    """Have a target's eviction, and not Dynamo, delete the globals that Dynamo adds for a graph.

    Dynamo would when the rewritten code is freed. After a graph break that never happens, and under
    `%reset` it happens while IPython is deleting them too.
    """
    if compiled.target:
        ownership = compiled.parts.of(_Ownership)
        ownership.is_foreign = not dynamo_cache.is_isolated(frames.backend())
        if not ownership.is_foreign:
            installed = frames.final_trace().installed_globals()
            ownership.installed, installed[:] = list(installed), []
            ownership.guard_builder = weakref.ref(frames.logged_guard_builder())


def cached_of(
    code: CodeType, compiles: list[CompileLog]
) -> Iterator[tuple[CachedGraph, CompileLog]]:
    """The entries of Dynamo's cache for `code` that came from `compiles`."""
    own = {each.torch_id: each for each in compiles if each.frame.live_code() is code}
    for cached in dynamo_cache.cached_graphs(code):
        if compiled := own.get(cached.compile_id):
            yield cached, compiled


def evict_after(owner: object, compiles: list[CompileLog], backend: object) -> Callable[[], object]:
    """Abandon `compiles` when `owner` is freed, or when the returned function is called.

    Collection may come in the middle of a compile, so the eviction waits for `evict_abandoned`.
    """
    return weakref.finalize(owner, _abandoned.append, (compiles, backend))


def evict_abandoned() -> None:
    while _abandoned:
        try:
            _evict(*_abandoned.pop())
        except (ImportError, AttributeError) as error:  # Its report is gone, so this is no gap.
            warnings.warn(f"jitlab cannot free compiled code in this torch: {error}", stacklevel=1)


def evict_now(compiles: list[CompileLog]) -> None:
    """Free these compiles of a target that lives on."""
    _abandoned.append((compiles, None))
    evict_abandoned()


def drop_plain_compiles() -> None:
    """Have all that plain `torch.compile` has cached be compiled again."""
    entries = ((c, e) for c in dynamo_cache.traced_codes() for e in dynamo_cache.cached_graphs(c))
    plain = [(c, e.compile_id) for c, e in entries if not dynamo_cache.is_isolated(e.backend)]
    dynamo_cache.drop(None, plain)


def _evict(compiles: list[CompileLog], backend: object) -> None:
    own = [each for each in compiles if not each.parts.of(_Ownership).is_foreign]
    codes = ((each.frame.live_code(), each.torch_id) for each in own)
    dynamo_cache.drop(backend, [(code, torch_id) for code, torch_id in codes if code])
    builders = (each.parts.of(_Ownership).guard_builder() for each in own)
    dynamo_cache.stop_watching([each for each in builders if each])
    for compiled in own:
        ownership = compiled.parts.of(_Ownership)
        while ownership.installed:
            if (installed := ownership.installed.pop()).name in installed.scope:
                installed()
        compiled.graphs.spec = None
        for program in compiled.graphs.programs:
            program.namespace = None
