"""Holds off Python's garbage collector, and lists the functions that it tracks."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

_frozen: list[Any] = [None]
"""The set of frozen functions. It is out of date once it has been frozen itself."""


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """A collection walks the whole heap, and its cost falls on whichever code is unlucky."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def all_functions() -> list[FunctionType]:
    """Every live function. The collector no longer lists those that `gc.freeze()` has frozen, as
    servers and trainers do, so they are sought once after each freeze."""
    listed = gc.get_objects()
    functions = [each for each in listed if type(each) is FunctionType]
    if any(each is sys.modules for each in listed):
        return functions
    if not any(each is _frozen[0] for each in listed):
        _frozen[0] = weakref.WeakSet(f for f in _held_by(listed) if type(f) is FunctionType)
    return [*functions, *_frozen[0]]


def _held_by(roots: list[object]) -> Iterator[object]:
    seen, latest = set(map(id, roots)), [*roots, sys.modules]
    while latest:
        held = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*latest))}
        latest = [held[key] for key in held.keys() - seen]
        seen.update(held)
        yield from latest
