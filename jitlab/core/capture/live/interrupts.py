"""Stop during a compile: it waits for what cannot be begun again, and the compile is not kept."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from jitlab.core.capture.compile_log import CompileLog, LoggedProgram
from jitlab.core.source.locations import is_torch
from jitlab.core.torch_api.interrupts import cannot_be_left, forget_builds

_RETRY_S = 0.01
_WATCH_S = 1.0
_PATIENCE_S = 60.0
"""After this long Stop goes through, as what it waits for may have hung."""


class _DeferringHandler:
    """A handler of SIGINT that tries again shortly, if the compiler must not be left just now."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.waiting_since: float | None = None
        self.compiles: set[str] = set()
        self._retry: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self.waiting_since = self.waiting_since or time.monotonic()
        if cannot_be_left(frame) and time.monotonic() < self.waiting_since + _PATIENCE_S:
            self._retry = _stop_shortly()
            return
        self.waiting_since = None
        self.leave_if_idle()
        _stop_again_if_lost()
        self.handler(number, frame)

    def leave_if_idle(self) -> None:
        is_installed = signal.getsignal(signal.SIGINT) is self
        if is_installed and not (self.compiles or self.waiting_since):
            signal.signal(signal.SIGINT, self.handler)


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _stop_shortly() -> threading.Timer:
    thread = threading.get_ident()
    return _after(_RETRY_S, lambda: signal.pthread_kill(thread, signal.SIGINT))


def _stop_again_if_lost() -> None:
    """Python drops an interrupt that lands in a finalizer, and a compile runs thousands of them."""
    # A watch that is already on may be about to end, so this one takes its place.
    earlier = getattr(sys.unraisablehook, "jitlab_replaced", sys.unraisablehook)

    def on_lost(lost: "sys.UnraisableHookArgs") -> None:
        if isinstance(lost.exc_value, KeyboardInterrupt):
            _stop_shortly()
        else:
            earlier(lost)

    def restore() -> None:
        if sys.unraisablehook is on_lost:
            sys.unraisablehook = earlier

    vars(on_lost)["jitlab_replaced"] = earlier
    sys.unraisablehook = on_lost
    _after(_WATCH_S, restore)


def guard_compile(compiled: CompileLog) -> None:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is threading.main_thread() and callable(handler):
        deferring = (
            handler if isinstance(handler, _DeferringHandler) else _DeferringHandler(handler)
        )
        deferring.compiles.add(compiled.torch_id)
        signal.signal(signal.SIGINT, deferring)


def end_guard(compiled: CompileLog) -> None:
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and isinstance(handler, _DeferringHandler) and not compiled.is_under_way:
        handler.compiles.discard(compiled.torch_id)
        handler.leave_if_idle()


def note_interrupt(compiled: CompileLog) -> None:
    """torch logs the end of a compile that was interrupted as if it had succeeded."""
    if (interrupt := _interrupt()) and compiled.outcome:
        compiled.outcome = compiled.outcome._replace(
            error="SystemExit" if isinstance(interrupt, SystemExit) else "KeyboardInterrupt"
        )
        compiled.report = None
        forget_builds(interrupt)


def drop_interrupted_backward(compiled: CompileLog) -> None:
    """The next backward will compile it again."""
    if (interrupt := _interrupt()) is None:
        return
    graphs = compiled.graphs
    last = graphs.programs[-1] if graphs.programs else None
    if isinstance(last, LoggedProgram) and last.phase == "backward" and last.namespace is None:
        graphs.programs.pop()
    kept = [each.optimised for each in graphs.programs if isinstance(each, LoggedProgram)]
    graphs.aten = [g for g in graphs.aten if g.stage != "optimised" or g in kept]
    compiled.report = None
    forget_builds(interrupt)


def _interrupt() -> BaseException | None:
    """The interrupt that is passing through the compiler, if one is."""
    error = sys.exception()
    if error is None or isinstance(error, Exception) or error.__traceback__ is None:
        return None
    # The user's own handler of an earlier one may be what runs the compiler.
    if not is_torch(error.__traceback__.tb_frame.f_code.co_filename):
        return None
    return error
