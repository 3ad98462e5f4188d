"""The guard of one trial: which threads it covers, and the first effect that it has stopped."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar
from unittest import mock

from jitlab.core.errors import JitlabError
from jitlab.core.source import locations
from jitlab.core.torch_api import dynamo, hook_calls
from jitlab.core.trials.effects.origin import Origin, origin_of

Function = TypeVar("Function", bound=Callable[..., Any])

_WAIT_FOR_THREADS_S = 1.0
_this_thread = threading.local()
_running: list["Guard"] = []


class EffectError(JitlabError):
    """The call would do something that cannot be undone, so its trial has ended."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} jitlab repeats the call and could not undo that, so it went no further. Take "
            "that out of the call, or give `--allow-effects` (`allow_effects=True`) to repeat it."
        )


class Stopped(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that their handlers let it pass."""


class Guard:
    """It covers the thread that opens it, and those that the user's code starts from there."""

    def __init__(self) -> None:
        self.error: EffectError | None = None
        """It is kept, since the user's code may swallow `Stopped`."""
        self.scratch_paths: list[str] = []
        """The temporary files and folders that libraries have made for themselves."""
        self._users_threads: list[threading.Thread] = []

    def stop(self, action: str) -> NoReturn:
        """`action` completes "The call would ..."."""
        place = locations.locate(locations.current_stack())
        line = locations.text_at(place).strip() if place else ""
        who = f"`{line}` ({place})" if line else f"The code at {place}" if place else "The call"
        self.error = self.error or EffectError(f"{who} would {action}.")
        raise Stopped

    @contextlib.contextmanager
    def covering(self) -> Iterator[None]:
        """A block that ends in an `EffectError` if anything was stopped."""
        _running.append(self)
        gc.callbacks.append(_note_collection)
        try:
            with self._on_this_thread(), intercepted(threading.Thread, "start", self._start):
                yield
                self._end_threads(_WAIT_FOR_THREADS_S)
        except (Stopped, Exception):  # The code may have turned `Stopped` into an error of its own.
            if self.error is None:
                raise
        finally:
            self._end_threads(0)
            gc.callbacks.remove(_note_collection)
            _running.remove(self)
        if self.error:
            raise self.error

    @contextlib.contextmanager
    def _on_this_thread(self) -> Iterator[None]:
        earlier, _this_thread.guard = getattr(_this_thread, "guard", None), self
        try:
            yield
        finally:
            _this_thread.guard = earlier

    def _start(self, start: Callable[..., None], thread: threading.Thread) -> None:
        if current() is self and (origin := origin_of(sys._getframe())) is not Origin.MACHINERY:
            run = thread.run

            def run_the_call() -> None:
                del thread.run
                with contextlib.suppress(Stopped), self._on_this_thread():
                    run()

            thread.run = run_the_call  # type: ignore[method-assign]
            # A library may keep its thread, for work that the user gives it later.
            if origin is Origin.USER:
                self._users_threads.append(thread)
        start(thread)

    def _end_threads(self, wait_s: float) -> None:
        """A thread that the call leaves running must not go on to write, once nothing guards it."""
        while self._users_threads:
            thread = self._users_threads.pop()
            if thread.is_alive():
                thread.join(wait_s)
            if thread.is_alive() and thread.ident:
                wait_s, number = 0, ctypes.c_ulong(thread.ident)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(number, ctypes.py_object(Stopped))


def current() -> Guard | None:
    """The guard that covers this thread, if one does."""
    if not _running or getattr(_this_thread, "is_collecting", False):
        return None
    guard: Guard | None = getattr(_this_thread, "guard", None)
    if guard is None and hook_calls.is_on_an_autograd_thread():
        return _running[-1]
    return guard if guard in _running else None


def over_users_code() -> Guard | None:
    """The guard of this thread, unless it is the compiler or jitlab that is acting just now."""
    guard = current()
    return guard if guard and origin_of(sys._getframe()) is not Origin.MACHINERY else None


def untraced(function: Function) -> Function:
    """Dynamo may be watching the thread when `function` is called, and must not compile it."""
    dynamo.never_trace(function.__code__, nor_its_calls=True)
    return function


@untraced
def _note_collection(phase: str, _: object) -> None:
    """Garbage from before the trial may save itself as it goes, and gets no second chance."""
    _this_thread.is_collecting = phase == "start"


def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """A block in which a call of `owner.name` becomes `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @untraced
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if not isinstance(original, type):
        return mock.patch.object(owner, name, replacement)
    # An extension's class may take no new `__init__`. Its stand-in must still serve `isinstance`.
    members = {
        "__call__": staticmethod(replacement),
        "__instancecheck__": lambda _, value: isinstance(value, original),
    }
    return mock.patch.object(owner, name, type("StandIn", (type,), members)(name, (original,), {}))
