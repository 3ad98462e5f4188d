"""Imports that an interrupt cannot leave half done."""

import importlib
import signal
import sys
import threading
from types import ModuleType


def import_whole(name: str) -> ModuleType:
    """An interrupt during Dynamo's first import breaks it for good, so it waits until the end."""
    if name in sys.modules or threading.current_thread() is not threading.main_thread():
        return importlib.import_module(name)
    interrupts: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        return importlib.import_module(name)
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            signal.raise_signal(signal.SIGINT)
