"""Records one test as if it were the first in its process."""

import contextlib
from collections.abc import Iterator

import torch

from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.observers import OBSERVERS
from jitlab.core.report import Report


class FreshRecording:
    def __init__(self) -> None:
        torch.compiler.reset()
        self._journal, self._stack = Journal(OBSERVERS), contextlib.ExitStack()
        self._stack.enter_context(listener.recording(self._journal))

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """What the block compiles is forgotten, by the report and by torch."""
        compiles = self._journal.compiles
        before = len(compiles)
        try:
            yield
        finally:
            if compiles[before:]:
                del compiles[before:]
                torch.compiler.reset()

    def report(self) -> Report:
        return self._journal.report()

    def close(self) -> None:
        self._stack.close()
