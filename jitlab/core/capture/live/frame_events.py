"""Python's calls and returns on this thread, for as long as someone follows them.

They come from `sys.setprofile`, which Dynamo neither traces nor guards on.
"""

import functools
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Protocol

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.torch_api import dynamo


class Follower(Protocol):
    is_over: bool

    def hear(self, frame: FrameType, event: str, value: Any) -> None: ...

    def events_stopped(self) -> None:
        """The events have stopped, for a while or for good."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.followers: list[Follower] = []
        self.pauses: set[str] = set()
        """torch's ids. After a reset, a compile's first record goes to the last one with its id."""
        self.function: weakref.ref[Any] | None = None


_thread = _Thread()


def follow(follower: Follower) -> bool:
    """Tell `follower` of each event until it is over. False if a profiler has the events."""
    if sys.getprofile() is not None and not _is_listening():
        return False
    for function in (_dispatch, _on_dropped):
        dynamo.never_trace(function.__code__, nor_its_calls=True)
    _thread.followers = [each for each in followers() if each is not follower] + [follower]
    if not _thread.pauses and not _is_listening():
        _listen()
    return True


def followers() -> list[Follower]:
    """Those who hear this thread. A profiler that started meanwhile has ended their watch."""
    is_on = _thread.pauses or _is_listening()
    return [each for each in _thread.followers if is_on and not each.is_over]


def pause_for_compile(compiled: CompileLog) -> None:
    """The compiler makes millions of calls, which are of no interest and must not be slowed."""
    if compiled.is_under_way:
        _thread.followers = followers()
        _thread.pauses.add(compiled.torch_id)
        if _is_listening():
            sys.setprofile(None)
    elif compiled.torch_id in _thread.pauses:
        _thread.pauses.remove(compiled.torch_id)
        if _thread.followers and not _thread.pauses and sys.getprofile() is None:
            _listen()


def forget_pauses() -> None:
    """An interrupted compile may never have ended."""
    if _thread.pauses:
        _thread.pauses, _thread.followers = set(), []


def _listen() -> None:
    # Python drops a profile function without a word when another takes its place, or when it
    # raises, as it does on Stop. Nothing else holds this one, so its death gives the news.
    function = functools.partial(_dispatch)
    _thread.function = weakref.ref(function, _on_dropped)
    sys.setprofile(function)


def _is_listening() -> bool:
    return getattr(sys.getprofile(), "func", None) is _dispatch


def _on_dropped(reference: object) -> None:
    for follower in _thread.followers:
        follower.events_stopped()


def _dispatch(frame: FrameType, event: str, value: Any) -> None:
    is_needed = False
    try:
        for follower in _thread.followers:
            if not follower.is_over:
                follower.hear(frame, event, value)
            is_needed |= not follower.is_over
        if not is_needed and not followers():
            _thread.followers = []
            sys.setprofile(None)
    except RecursionError:
        # The user's code is about to meet the limit itself, and the followers need room to stop.
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + 100)
        _on_dropped(_thread.function)
        _thread.function, _thread.followers = None, []
        sys.setprofile(None)
        sys.setrecursionlimit(limit)
