"""The frames that Dynamo passes over with no compile, and so with no record in its trace.

It tells of them only in a debug message, so that is switched on here, and kept from the user.
"""

import logging
from collections.abc import Callable

from jitlab.core.report.problems import SkippedFrame
from jitlab.core.source.locations import (
    Frame,
    current_stack,
    is_jitlab,
    is_plumbing,
    is_torch,
    locate,
    place,
)
from jitlab.core.torch_api import skips

_LEVEL = logging.DEBUG - 1
"""Nobody else sets this level, so it shows whether the logger is still as it was left here."""


class SkipHandler(logging.Handler):
    def __init__(self, tell: Callable[[Callable[[], SkippedFrame | None]], None]) -> None:
        """`tell` gets a function that reads the frame, so that it can note a gap if that fails."""
        super().__init__()
        self._tell, self._logger = tell, logging.getLogger(skips.LOGGER)
        self._earlier = logging.NOTSET
        self._holds_back = False
        """It has stopped the logger's messages from going on, and passes on the wanted ones."""

    def attach(self) -> None:
        self._logger.addHandler(self)
        if self._logger.level != _LEVEL and self._logger.propagate:
            self._earlier, self._logger.propagate = self._logger.level, False
            self._logger.setLevel(_LEVEL)
            self._holds_back = True

    def detach(self) -> None:
        self._logger.removeHandler(self)
        if self._logger.level == _LEVEL:
            self._logger.setLevel(self._earlier)
        self._logger.propagate |= self._holds_back
        self._holds_back = False

    def emit(self, record: logging.LogRecord) -> None:
        if skips.is_skip(record):
            self._tell(lambda: _skipped(record))
        parent = self._logger.parent
        if parent and self._holds_back and not self._logger.propagate:
            # `TORCH_LOGS=bytecode` sets the level of a logger below this one.
            asked = logging.getLogger(record.name).level if record.name != skips.LOGGER else 0
            wanted = asked or self._earlier or parent.getEffectiveLevel()
            if self._logger.level != _LEVEL or record.levelno >= wanted:
                parent.callHandlers(record)


def _skipped(record: logging.LogRecord) -> SkippedFrame | None:
    """It is None for the frames that only pass a call on, which Dynamo always skips."""
    function, reason, file = skips.read_skip(record)
    modes = skips.dispatch_modes()
    is_entry = is_jitlab(file) and modes and file.endswith("call_wrappers.py")
    is_layer = is_torch(file) and function == "forward"
    if (is_plumbing(file) or is_torch(file)) and not (is_entry or is_layer):
        return None
    location = place(Frame(file, skips.first_line(), function))
    return SkippedFrame(location, reason, locate(current_stack()), modes, skips.is_disabled())
