"""Gives live objects, for one call, the values that an edit outside the functions would give."""

import contextlib
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from jitlab.core.torch_api.compiler_parts import redeclared


@functools.cache
def _lasting_scalar(name: str) -> torch.Tensor:
    """One tensor for all the calls, since Dynamo guards on which tensor an optimizer has."""
    return torch.zeros((), dtype=torch.float64)


_HELPERS = {"torch": torch, "redeclared": redeclared, "lasting_scalar": _lasting_scalar}
"""What the code of an assignment may use, besides the user's names."""


@contextlib.contextmanager
def assigned(assignments: dict[str, str], scope: MutableMapping[str, Any]) -> Iterator[None]:
    """A block in which each of these that exists has its new value."""
    with contextlib.ExitStack() as undo:
        for name, code in assignments.items():
            try:
                before = eval(name, {}, scope)
            except (NameError, AttributeError, LookupError):
                continue  # It is a local variable, which the edited text makes.
            statement = compile(f"{name} = __value", "<call>", "exec")
            undo.callback(exec, statement, {"__value": before}, scope)
            exec(statement, {"__value": eval(code, dict(_HELPERS), scope)}, scope)
        yield
