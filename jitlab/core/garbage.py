"""Holds off Python's garbage collector, and lists the functions that it tracks."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType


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


def all_functions(is_searched: Callable[[str], bool]) -> list[FunctionType]:
    """Every live function, but perhaps not those of a file that fails `is_searched`.

    Servers and trainers call `gc.freeze()`, after which the collector no longer lists what was
    there. That is then reached from the rest, and by way of the modules that are searched.
    """
    found = gc.get_objects()
    if not any(each is sys.modules for each in found):
        scopes = [vars(each) for each in [*sys.modules.values()] if type(each) is ModuleType]
        seen = {id(each) for each in scopes if not is_searched(each.get("__file__") or "")}
        seen.update(map(id, found))
        latest = [*found, sys.modules]
        while latest:
            held = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*latest))}
            latest = [held[key] for key in held.keys() - seen]
            seen.update(held)
            found += latest
    return [each for each in found if type(each) is FunctionType]
