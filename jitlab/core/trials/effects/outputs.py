"""Drops what an extra run would log, display or plot."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jitlab.core.trials.effects.guard import current, intercepted, over_users_code

_COMPILERS_LOGGERS = ("torch.", "jitlab")


@contextlib.contextmanager
def outputs_dropped() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepted(logging.Logger, "callHandlers", _log))
        if shell := (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
            for name in ("publish", "clear_output"):
                stack.enter_context(intercepted(shell.display_pub, name, _unless_in_trial))
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            stack.enter_context(intercepted(pyplot, "show", _unless_in_trial))
        stack.enter_context(_private_figures())
        yield


def _log(handle: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
    if logger.name.startswith(_COMPILERS_LOGGERS) or current() is None:
        handle(logger, record)


def _unless_in_trial(show: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return None if over_users_code() else show(*args, **kwargs)


@contextlib.contextmanager
def _private_figures() -> Iterator[None]:
    """A block in which pyplot knows none of the user's figures, and after which it has no other."""
    users = dict(_figures())
    _figures().clear()
    try:
        yield
    finally:
        if _figures():
            sys.modules["matplotlib.pyplot"].close("all")
        _figures().update(users)


def _figures() -> dict[Any, Any]:
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return helpers.Gcf.figs if helpers else {}
