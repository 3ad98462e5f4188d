"""Dynamo's caches, one target's share at a time."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import cached_backends
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.resume_execution import ContinueExecutionCache

from jitlab.core.capture import compat
from jitlab.core.capture.compiles import Compile
from jitlab.core.capture.live import stack
from jitlab.core.capture.records import Record


class Share:
    """The cache entries of one `torch.compile` call. No other call can hit them, nor it theirs."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if compat.isolates_recompiles():
            options = {"isolate_recompiles": True, **options}
        if options.get("options"):  # torch.compile takes entries out of this dictionary.
            options = {**options, "options": dict(options["options"])}
        self.compiled: Callable[..., Any] = torch.compile(function, **options)
        self.backend = None
        if self.compiled is not function:
            callback = inspect.getclosurevars(self.compiled).nonlocals["callback"]
            self.backend = compat.innermost_backend(callback)
            # Dynamo reuses any entry whose backend equals the caller's.
            self.backend.__class__ = _equal_only_to_itself(type(self.backend))


@functools.cache
def _equal_only_to_itself(backend_class: type) -> type:
    members = {"__eq__": lambda self, other: self is other, "__hash__": object.__hash__}
    return type(backend_class.__name__, (backend_class,), members)


class _Installed(NamedTuple):
    backend: Any
    cleanups: list[Callable[[], None]]
    """Each deletes one of the globals that Dynamo has added for the rewritten code."""


_installed: weakref.WeakKeyDictionary[Compile, _Installed] = weakref.WeakKeyDictionary()


def note_globals(compiled: Compile, record: Record) -> None:
    if record.kind == "dynamo_cpp_guards_str" and compiled.target:
        cleanups = stack.locals_of("_compile_inner", "convert_frame.py")["output"].cleanups
        cleanups[:] = [functools.partial(_clean_up, cleanup) for cleanup in cleanups]
        backend = compat.innermost_backend(stack.compile_call()["compiler_fn"])
        _installed[compiled] = _Installed(backend, cleanups)


def _clean_up(cleanup: Any) -> None:
    if cleanup.name in cleanup.scope:  # Dynamo would complain if `%reset` had got there first.
        cleanup()


def live_entries(code: CodeType) -> list[Any]:
    entries = _debug_get_cache_entry_list(code)
    return [e for e in entries if not isinstance(e.guard_manager, DeletedGuardManagerWrapper)]


def entries_of(code: CodeType, compiles: list[Compile]) -> Iterator[tuple[Any, Compile]]:
    """The entries on `code` that came from `compiles`."""
    own = {c.torch_id: c for c in compiles if c.code is not None and c.code() is code}
    for entry in live_entries(code):
        if compiled := own.get(str(entry.compile_id)):
            yield entry, compiled


def evict(compiles: list[Compile], backend: Any) -> None:
    """Forget `compiles`, as if they had never happened. Other functions keep their code."""
    cached_backends.pop(id(backend), None)
    # The target may have called functions that have a `torch.compile` of their own.
    own = [c for c in compiles if c not in _installed or _installed[c].backend is backend]
    with compile_lock:
        for code in filter(None, {c.code() for c in own if c.code is not None}):
            for entry, _ in list(entries_of(code, own)):
                compat.invalidate(entry, DeletedGuardManagerWrapper("its jitlab target is gone"))
            start_afresh(code)
    for compiled in own:
        # Dynamo waits for the rewritten code to be freed, which after a graph break it never is.
        cleanups = _installed.pop(compiled).cleanups if compiled in _installed else []
        while cleanups:
            cleanups.pop()()
        compiled.portable = None
        for program in compiled.programs:
            program.namespace = None


def start_afresh(code: CodeType) -> None:
    """Drop the sizes that Dynamo has seen for `code` and, unless it is in use, all else."""
    if not live_entries(code):
        reset_code(code)
    for resume in ContinueExecutionCache.cache.get(code, {}).values():
        start_afresh(resume)
    # Sizes are filed by the text of the source file, so an unchanged cell would inherit them.
    seen, own = pgo.get_code_state(), pgo.CodeId.make(code)
    for key in list(seen):
        if (key.file_hash, key.firstlineno, key.name) == (own.file_hash, own.firstlineno, own.name):
            del seen[key]
