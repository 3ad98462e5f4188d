"""Sees which modules inside a target run while the target itself waits for its first call.

Each has an entry that takes a note and goes. All go before anything is compiled or measured, so no
graph, guard or snapshot ever has one.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from jitlab.core.gaps import noting_gaps
from jitlab.core.report.report import InnerCall
from jitlab.core.source.locations import current_stack, locate
from jitlab.core.targets import call_wrappers
from jitlab.core.targets.target import Target
from jitlab.core.torch_api import dynamo, frames

_ENTRY = "_compiled_call_impl"
_watched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_endings: list[Callable[[], None]] = []


class _NotingEntry(call_wrappers.ModuleEntry):
    pass


def watch(target: Target) -> None:
    """Watch the modules in `target` until `stop`, if it is a module that has never run."""
    module, journal = target.subject, target.journal
    waits = target.active and not (target.private or journal.called or journal.inlined)
    if not (waits and target.is_module) or target.is_container or module is None:
        return
    assert journal.target is not None
    told = tuple(f"{each.module}." for each in journal.target.inner_calls)
    with noting_gaps(journal.notes, f"the calls of the modules inside `{target.name}`"):
        if not _endings:
            _endings.append(dynamo.before_each_compile(lambda _: stop()))
        for path, inner in module.named_modules(prefix=target.name):
            is_free = inner is not module and vars(inner).get(_ENTRY) is None
            if is_free and not f"{path}.".startswith(told):
                vars(inner)[_ENTRY] = _entry(weakref.ref(target), path, weakref.ref(inner))
                _watched.add(inner)


def stop() -> None:
    for module in list(_watched):
        _release(module)
    while _endings:
        _endings.pop()()


def stop_at_call(target: Target, *_: object) -> None:
    if target.is_module:
        _release_all(target.subject)


def is_watched(module: object) -> bool:
    return isinstance(module, torch.nn.Module) and type(vars(module).get(_ENTRY)) is _NotingEntry


def _release(module: torch.nn.Module) -> None:
    _watched.discard(module)
    if is_watched(module):
        del vars(module)[_ENTRY]


def _release_all(module: torch.nn.Module) -> None:
    for each in module.modules() if _watched else ():
        _release(each)


def _entry(target: Callable[[], Any], path: str, module: Callable[[], Any]) -> _NotingEntry:
    def entry(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _note(target(), path, module())
        return module()._call_impl(*args, **kwargs)

    dynamo.never_trace(entry.__code__)
    return _NotingEntry(entry)


@call_wrappers.untraced
def _note(target: Target | None, path: str, module: torch.nn.Module) -> None:
    _release(module)
    _release_all(module)
    if target is None or (info := target.journal.target) is None:
        return
    methods = [
        frame.f_code.co_name
        for frame in frames.running()
        if frame.f_code.co_varnames[:1] == ("self",)
        and frames.first_argument(frame) is target.subject
    ]
    if "_call_impl" not in methods:  # It would be a call of the target, with compiling off.
        others = [each for each in info.inner_calls if not each.module.startswith(f"{path}.")]
        call = InnerCall(path, methods[-1] if methods else "", locate(current_stack()))
        info.inner_calls = [*others, call]
        target.journal.touch()
