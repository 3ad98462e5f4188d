"""Finds the state that another running thread can reach, and so may be changing."""

import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from jitlab.core.source.locations import is_jitlab, is_library
from jitlab.core.trials.state import object_members, pieces
from jitlab.core.trials.state.reach import Reach

_MOST_OBJECTS = 200_000


def shared_with_threads(found: Reach) -> Iterator[tuple[threading.Thread, str, tuple[int, str]]]:
    """Each other thread, with the name, owner's `id` and key of what it may write in `found`.

    Python does not say who wrote to an object, so such a change could not be told from a trial's.
    """
    running = sys._current_frames()
    for thread in threading.enumerate():
        frame = running.get(thread.ident or 0)
        if thread is threading.current_thread() or frame is None or _waits_for_us(thread, frame):
            continue
        theirs = Reach(_roots(thread, frame), _MOST_OBJECTS, global_hooks=False)
        for piece in found.pieces:
            if _may_write(theirs, piece):
                yield thread, piece.name, (id(piece.owner), piece.key)
        for name, value in found.data:
            if id(value) in theirs.objects:
                yield thread, name, (id(value), "")


def _may_write(theirs: Reach, piece: pieces.Restorable) -> bool:
    if isinstance(piece, pieces.Variable):
        if isinstance(piece.owner, dict | types.CellType | types.ModuleType):
            return piece.key in theirs.stored | theirs.rebound
        return id(piece.owner) in theirs.objects and piece.key in theirs.stored
    if isinstance(piece, pieces.Class) or piece.owner is None:
        return False
    if isinstance(piece.owner, type | types.FunctionType):  # Every instance leads to its class.
        return id(piece.owner) in theirs.objects and not theirs.stored.isdisjoint(vars(piece.owner))
    return id(piece.owner) in theirs.objects


def _roots(thread: threading.Thread, frame: types.FrameType | None) -> Iterator[tuple[str, Any]]:
    yield from vars(thread).copy().items()  # It may not have called its target yet.
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not (is_library(frame.f_code.co_filename) and object_members.is_machinery(module)):
            yield frame.f_code.co_name, frame
        frame = frame.f_back


def _waits_for_us(thread: threading.Thread, frame: types.FrameType) -> bool:
    """Whether a thread awaits its turn for a trial, or is the main one and awaits its workers."""
    if is_jitlab(frame.f_code.co_filename):
        return frame.f_code.co_name == "_take_turn"
    is_waiting = frame.f_code.co_filename == threading.__file__
    for_ever = frame.f_locals.get("timeout", 0) in (None, -1) if is_waiting else False
    return thread is threading.main_thread() and for_ever
