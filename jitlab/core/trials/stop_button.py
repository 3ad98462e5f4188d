"""Makes sure that Stop ends a trial, even if the code that it lands in swallows it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class StopButton:
    def __init__(self) -> None:
        self._is_pressed = self._is_held = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        earlier = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(earlier):
            yield
            return

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                earlier(number, frame)
            except KeyboardInterrupt:
                self._is_pressed = True
                if not self._is_held:
                    raise

        signal.signal(signal.SIGINT, handle)
        try:
            yield
        except Exception:  # Native code may have turned the interrupt into another error.
            self.raise_if_pressed()
            raise
        finally:
            signal.signal(signal.SIGINT, earlier)
        self.raise_if_pressed()

    def hold(self) -> None:
        """From now on Stop waits for the end of the block, so that everything is put back first."""
        self._is_held = True

    def raise_if_pressed(self) -> None:
        if self._is_pressed:
            raise KeyboardInterrupt

    def acknowledge(self) -> None:
        """The caller has caught the interrupt, and will raise one with its results so far."""
        self._is_pressed = False
