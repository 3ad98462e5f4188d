"""The compile cache. It lasts as long as the function or module that it is for."""

import functools
import inspect
import threading
import weakref
from typing import Any, NamedTuple

from jitlab.aot.callables import Function
from jitlab.aot.calls import AotCall, Key
from jitlab.aot.reports import CacheEntry, History
from jitlab.core.torch_api.aot.tracing import Toolchain, compile_program


class Settings(NamedTuple):
    toolchain: Toolchain
    hasher_type: str
    static_argnums: frozenset[int]


class Cache:
    """The graphs of one subject under one `Settings`. It does not hold the subject."""

    compiles = 0
    """By all caches, since they were last cleared."""
    _compiling = threading.RLock()

    def __init__(self, subject: Function, settings: Settings) -> None:
        self._toolchain = settings.toolchain
        self._entries: dict[Key, list[CacheEntry]] = {}
        self.history = History(subject, settings.toolchain, settings.hasher_type)
        self.feed = self.history.journal.feeds[0]

    def run(self, subject: Function, call: AotCall) -> Any:
        __tracebackhide__ = True
        key = (*call.facts, *subject.outer_facts())
        entry = self._find(key, call)
        if entry is None:
            with Cache._compiling:
                entry = self._find(key, call) or self._compile(subject, call)
        return entry.program(call.tensors)

    def _find(self, key: Key, call: AotCall) -> CacheEntry | None:
        return next((e for e in self._entries.get(key, ()) if e.program.fits(call.tensors)), None)

    def _compile(self, subject: Function, call: AotCall) -> CacheEntry:
        __tracebackhide__ = True
        paths = {id(module): path for path, module in subject.modules().items()}
        function = functools.partial(subject.run, call)
        program = compile_program(function, call.tensors, call.dynamic, self._toolchain, paths)
        key = (*call.facts, *subject.outer_facts())  # The trace may have changed some of them.
        entry = self.history.add(key, program, call)
        self._entries.setdefault(key, []).append(entry)
        Cache.compiles += 1
        self.feed.publish()
        return entry

    def clear(self) -> None:
        self._entries.clear()
        self.history.clear()


_caches: dict[int, list[tuple[object, Cache]]] = {}
"""By the `id` of the function, module or method's object. None of them need be hashable."""
_kept: list[object] = []


def cache_for(subject: Function, settings: Settings) -> Cache:
    owner: Any = subject.callable
    method = None
    if inspect.ismethod(owner):  # A new object at every access.
        method, owner = owner.__func__, owner.__self__
    if id(owner) not in _caches:
        _caches[id(owner)] = []
        try:
            weakref.finalize(owner, _caches.pop, id(owner)).atexit = False
        except TypeError:  # It takes no weak references, so it stays, and keeps its id.
            _kept.append(owner)
    wanted = type(subject), method, settings
    for found, cache in _caches[id(owner)]:
        if found == wanted:
            return cache
    cache = Cache(subject, settings)
    _caches[id(owner)].append((wanted, cache))
    return cache


def clear_all() -> None:
    for caches in list(_caches.values()):
        for _, cache in caches:
            cache.clear()
    Cache.compiles = 0
