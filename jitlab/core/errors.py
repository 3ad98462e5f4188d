"""Errors that jitlab raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Any


class JitlabError(Exception):
    """A request that jitlab cannot carry out. The message names the cause and the way forward."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: jitlab's own frames would only bury the message.
        return [f"{type(self).__name__}: {self}"]


class UsageError(JitlabError, ValueError):
    """An argument, option or name that makes no sense."""


class Interrupted(KeyboardInterrupt):
    """Stop has ended a measurement or a search. `result` is what it had found, or None."""

    def __init__(self, what: str, result: Any) -> None:
        super().__init__(f"{what} was stopped, and everything is as it was before.")
        self.result = result

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not one of `known`, with the nearest that is."""
    choices = sorted(known)
    message = f"Unknown {kind} {name!r}."
    if nearest := difflib.get_close_matches(name, choices, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    elif 0 < len(choices) <= 12:
        message += f" Choose from {', '.join(choices)}."
    return UsageError(message)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    wrapped = lines[1:2] if lines and lines[0].endswith("raised:") else []
    return " ".join([f"{type(error).__name__}:", *lines[:1], *wrapped])
