"""Dynamo's caches: giving one `torch.compile` call entries of its own, and dropping them."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

from jitlab.core.torch_api import versions


def compile_apart(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`torch.compile`, with a recompile budget of its own where torch has those."""
    if versions.isolates_recompiles():
        options = {"isolate_recompiles": True, **options}
    if options.get("options"):  # torch.compile takes entries out of this dictionary.
        options = {**options, "options": dict(options["options"])}
    compiled: Callable[..., Any] = torch.compile(function, **options)
    return compiled


def count_only_if(guards: Any, counts: Callable[[], bool]) -> None:
    """Where torch has one budget for a code object, have `counts` say if this entry is part of it.

    Dynamo leaves out an entry that was compiled for another object, to which it holds a reference.
    """
    guards.id_matched_objs["<jitlab target>"] = lambda: None if counts() else True


def isolate(compiled: Callable[..., Any]) -> object:
    """Keep a compiled function's cache entries from all others, and return its backend."""
    callback = inspect.getclosurevars(compiled).nonlocals["callback"]
    backend = versions.innermost_backend(callback)
    if backend is callback:
        raise LookupError("this torch keeps the backend elsewhere")
    # Dynamo reuses any entry whose backend equals the caller's.
    backend.__class__ = _unshared(backend.__class__)
    return backend


def is_isolated(backend: object) -> bool:
    return isinstance(backend, _Unshared)


class _Unshared:
    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


@functools.cache
def _unshared(backend_class: type) -> type:
    return type(backend_class.__name__, (_Unshared, backend_class), {})


def own_root(compiled: Any) -> Callable[..., Any]:
    """The function at which Dynamo is switched on, with a code object that is not shared."""
    from torch._dynamo.eval_frame import always_optimize_code_objects

    root: Callable[..., Any] = compiled._torchdynamo_orig_callable
    if hasattr(root, "__code__") and is_shared_root(root.__code__):
        root.__code__ = root.__code__.replace()
        always_optimize_code_objects[root.__code__] = True
        start_afresh(root.__code__)
    return root


class CachedGraph:
    """One entry of Dynamo's cache."""

    def __init__(self, entry: Any) -> None:
        self.entry, self._guards = entry, entry.guard_manager
        self.compile_id = str(entry.compile_id)

    @property
    def backend(self) -> object:
        return versions.innermost_backend(self.entry.backend)

    @property
    def rewritten_code(self) -> CodeType:
        code: CodeType = self.entry.code
        return code

    def guard_tree(self) -> str:
        return str(self._guards)

    def fits(self, variables: Mapping[str, Any]) -> bool:
        return bool(self._guards.check(variables))

    def first_failure(self, variables: Mapping[str, Any]) -> list[str]:
        return list(self._guards.check_verbose(variables).verbose_code_parts)

    def scope(self) -> dict[str, Any]:
        """What the code of its guards may refer to, but for the frame's variables."""
        return {**self._guards.closure_vars, "G": self._guards.global_scope["G"]}


def cached_graphs(code: CodeType) -> list[CachedGraph]:
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo.guards import DeletedGuardManagerWrapper

    entries = _debug_get_cache_entry_list(code)
    alive = (e for e in entries if not isinstance(e.guard_manager, DeletedGuardManagerWrapper))
    return list(map(CachedGraph, alive))


def compile_ids(code: CodeType) -> set[str]:
    """The ids of all the entries for `code`, with those that a freed object has invalidated."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

    return {str(entry.compile_id) for entry in _debug_get_cache_entry_list(code)}


def traced_codes() -> list[CodeType]:
    """The code of each frame that Dynamo has taken up since it was last reset."""
    from torch._dynamo.convert_frame import input_codes

    return [code for reference in list(input_codes.seen) if (code := reference())]


def is_shared_root(code: CodeType) -> bool:
    """Whether this is the one frame through which torch enters every stock module and partial."""
    from torch._dynamo.external_utils import wrap_inline

    return code is wrap_inline(print).__code__


def drop(backend: object, compiles: list[tuple[CodeType, str]]) -> None:
    """Forget a backend, and these compiles, each given by its code and its id."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.eval_frame import cached_backends
    from torch._dynamo.guards import DeletedGuardManagerWrapper

    cached_backends.pop(id(backend), None)
    with compile_lock:
        # Code objects with the same text are equal, so they are told apart by identity.
        for code in {id(code): code for code, _ in compiles}.values():
            own = {compile_id for each, compile_id in compiles if each is code}
            for cached in cached_graphs(code):
                if cached.compile_id in own:
                    gone = DeletedGuardManagerWrapper("its jitlab target is gone")
                    count_only_if(gone, lambda: False)
                    versions.invalidate(cached.entry, gone)
            start_afresh(code)


def stop_watching(guard_builders: list[Any]) -> None:
    """Cancel the finalizers by which these would hear that an object which they guard is freed.

    Dynamo sets one on each such object. On a builtin or a class it stays for good, and keeps the
    guards, the fake tensors and the sizes of its whole compile alive.
    """
    ids = set(map(id, guard_builders))
    for finalizer in list(weakref.finalize._registry) if ids else ():  # type: ignore[attr-defined]
        callback = (finalizer.peek() or (None, None))[1]
        if (
            isinstance(callback, functools.partial)
            and id(getattr(callback.func, "__self__", 0)) in ids
        ):
            finalizer.detach()


def tolerate_deleted_globals() -> None:
    """Let Dynamo's clean-up of the present graphs pass over a global that is gone already.

    IPython empties its namespace at `%reset` and at exit, and the graphs may be freed after that.
    """
    from torch._dynamo.utils import CleanupManager

    for hooks in list(CleanupManager.instance.values.values()):
        for hook in hooks:
            if not isinstance(hook, _Tolerant):
                hook.__class__ = _tolerant(hook.__class__)


class _Tolerant:
    def __call__(self: Any, *args: Any) -> None:
        self.scope.setdefault(self.name, None)
        super().__call__(*args)  # type: ignore[misc]


@functools.cache
def _tolerant(hook_class: type) -> type:
    return type(hook_class.__name__, (_Tolerant, hook_class), {})


def start_afresh(code: CodeType) -> None:
    """Drop the sizes that Dynamo has seen for `code` and, unless it is in use, all else."""
    from torch._C._dynamo.eval_frame import reset_code
    from torch._dynamo.pgo import CodeId, get_code_state
    from torch._dynamo.resume_execution import ContinueExecutionCache

    codes = [code]
    for each in codes:
        # The fragment that resumes a `while` loop is its own successor.
        resumes = ContinueExecutionCache.cache.get(each, {}).values()
        codes += [resume for resume in resumes if not any(resume is known for known in codes)]
        if not cached_graphs(each):
            reset_code(each)
        # Sizes are filed by the text of the source file, so an unchanged cell would inherit them.
        seen, own = get_code_state(), CodeId.make(each)
        for key in list(seen):
            if (key.file_hash, key.firstlineno, key.name) == (
                own.file_hash,
                own.firstlineno,
                own.name,
            ):
                del seen[key]
