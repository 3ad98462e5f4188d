"""Names a measured call and its sizes, so that one result can be told from another."""

import contextlib
import contextvars
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from jitlab.core.report.measurements import Call
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.arguments import Arguments
from jitlab.core.trials.state.children import members
from jitlab.core.trials.subject import Subject

_MOST_SIZES = 6
_typed = contextvars.ContextVar("typed", default="")


@contextlib.contextmanager
def typed_as(text: str) -> Iterator[None]:
    """A measurement within the block is of the code `text`, which a magic was given."""
    token = _typed.set(text)
    try:
        yield
    finally:
        _typed.reset(token)


def is_typed() -> bool:
    """Whether a call's text is the user's own, and so can be run."""
    return bool(_typed.get())


def describe_call(subject: Subject, arguments: Arguments) -> Call:
    named = arguments.named
    words = (f"{name}={v!r}" if _is_brief(v) else name for name, v in named)
    sizes = [size for name, value in named for size in _sizes(name, value)]
    if rest := sizes[_MOST_SIZES:]:
        sizes[_MOST_SIZES:] = [f"{len(rest)} more"]
    reached = [] if subject.is_compiled else [part.name for part in subject.outer_parts]
    return Call(
        text=_typed.get() or f"{subject.name}({', '.join(words)})",
        sizes=sizes,
        reached=list(dict.fromkeys(reached)),
        against=subject.against.name if subject.against else "",
        made_at=time.time(),
    )


def _is_brief(value: Any) -> bool:
    return type(value) in object_members.ATOMS and len(repr(value)) <= 20


def _sizes(name: str, value: Any, depth: int = 2) -> Iterator[str]:
    if isinstance(value, torch.Tensor):
        shape = "[nested]" if value.is_nested else list(value.shape)
        yield f"{name}: {str(value.dtype).removeprefix('torch.')}{shape}"
    elif depth:
        for label, item in members(name, dict(value) if isinstance(value, Mapping) else value):
            yield from _sizes(label, item, depth - 1)
