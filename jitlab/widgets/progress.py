"""A line that says what a slow step is doing, and goes away when it is done."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from IPython.core.getipython import get_ipython
from IPython.display import display
from markupsafe import Markup

from jitlab.widgets.markup import panel, prose, tag

_PATIENCE_S = 1.0
_TICK_S = 0.25
_receiver = contextvars.ContextVar[Callable[[str], None] | None]("receiver", default=None)


@contextlib.contextmanager
def progress_sent_to(receive: Callable[[str], None]) -> Iterator[None]:
    """Within the block, each progress line goes to `receive` as text, and not to the cell."""
    token = _receiver.set(receive)
    try:
        yield
    finally:
        _receiver.reset(token)


class Progress:
    """A progress line, shown only in a Jupyter kernel and for work of over a second."""

    def __init__(self) -> None:
        self._state: tuple[str, float | None] | None = None
        self._since = time.monotonic()
        self._done = threading.Event()
        self._output: Any = None
        self._shown: dict[str, str] = {}
        # The kernel finds the running cell through the context.
        run = contextvars.copy_context().run
        self._ticker = threading.Thread(target=run, args=(self._tick,), daemon=True)

    def __enter__(self) -> Self:
        if getattr(get_ipython(), "kernel", None) is not None:
            self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._ticker.is_alive():
            self._ticker.join()
        self._draw({})

    def show(self, text: str, fraction: float | None = None) -> None:
        if self._state is None:
            self._since = time.monotonic()
        self._state = text, fraction

    def hide(self) -> None:
        """Take the line away. The next `show` starts the clock again."""
        self._state = None

    def _tick(self) -> None:
        while not self._done.wait(_TICK_S):
            state, elapsed = self._state, time.monotonic() - self._since
            self._draw(_line(*state, elapsed) if state and elapsed >= _PATIENCE_S else {})

    def _draw(self, bundle: dict[str, str]) -> None:
        if bundle == self._shown:
            return
        self._shown = bundle
        if receive := _receiver.get():
            receive(bundle.get("text/plain", ""))
        elif self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle or {"text/plain": "", "text/html": ""}, raw=True)


def _line(text: str, fraction: float | None, elapsed: float) -> dict[str, str]:
    value = Markup(' value="{:.2f}"').format(fraction) if fraction is not None else ""
    bar = Markup("<progress{}></progress> ").format(value)
    clock = f" {elapsed:.0f} s"
    html = panel(bar, prose(text), tag("span", clock, kind="muted"))
    return {"text/plain": f"{text},{clock}", "text/html": html}
