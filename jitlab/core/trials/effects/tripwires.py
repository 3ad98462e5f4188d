"""Stops the use of what is in reach and cannot be put back: an iterator, a file, a queue.

Python announces no such use. So for the length of a trial, each variable, attribute and container
that holds such an object holds a stand-in.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitlab.core.torch_api import hook_calls
from jitlab.core.trials.effects.guard import current, over_users_code, untraced
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.pieces import Holder
from jitlab.core.trials.state.reach import Reach

_USES: dict[str, Callable[..., Any]] = {
    "__call__": operator.call,
    "__iter__": iter,
    "__next__": next,
    "__setattr__": setattr,
    "__delattr__": delattr,
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__delitem__": operator.delitem,
    "__contains__": operator.contains,
    "__enter__": lambda value: value.__enter__(),
    "__exit__": lambda value, *error: value.__exit__(*error),
}
_LOOKS: dict[str, Callable[..., Any]] = {
    "__bool__": bool,
    "__len__": len,
    "__repr__": repr,
    "__hash__": hash,
    "__eq__": operator.eq,
}


class Tripwire:
    """It is the real object to all but a trial, which may read its plain attributes alone."""

    __slots__ = ("_jitlab_use", "_jitlab_value")

    def __init__(self, value: Any, use: Callable[[], Any]) -> None:
        """`use` gives what a trial works on in the place of `value`, or stops the trial."""
        object.__setattr__(self, "_jitlab_value", value)
        object.__setattr__(self, "_jitlab_use", use)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._jitlab_value)

    @untraced
    def __getattr__(self, name: str) -> Any:
        found = getattr(self._jitlab_value, name)
        if type(found) in object_members.ATOMS or not over_users_code():
            return found
        return getattr(self._jitlab_use(), name)


def _forwarding(operation: Callable[..., Any], is_use: bool) -> Callable[..., Any]:
    @untraced
    def method(self: Tripwire, /, *args: Any, **kwargs: Any) -> Any:
        value = self._jitlab_use() if is_use and over_users_code() else self._jitlab_value
        return operation(value, *args, **kwargs)

    return method


for _name, _operation in (_USES | _LOOKS).items():
    setattr(Tripwire, _name, _forwarding(_operation, _name in _USES))


@contextlib.contextmanager
def wired(found: Reach) -> Iterator[None]:
    """A block in which the trial can change nothing in reach that no piece would put back."""
    wires = {
        key: Tripwire(value, _use_of(name, value)) for key, (name, value) in found.opaque.items()
    }
    with contextlib.ExitStack() as undo:
        for piece in found.pieces if wires else ():
            if isinstance(piece, Holder):
                members = piece.members()
                if any(id(value) in wires for _, value in members):
                    undo.callback(piece.restore)
                    piece.hold([(key, wires.get(id(value), value)) for key, value in members])
        for name, tensor in found.tensors:
            if tensor.grad_fn is not None:
                undo.enter_context(tensor.grad_fn.register_prehook(_history_keeper(name)))
        for array in found.mapped:
            undo.callback(array.setflags, write=True)
            array.setflags(write=False)
        yield


def _use_of(name: str, value: Any) -> Callable[[], Any]:
    if object_members.is_plot(value):
        return functools.cache(lambda: copy.deepcopy(value))

    def stop() -> None:
        guard = current()
        assert guard is not None
        guard.stop(use_of(name, value))

    return stop


def use_of(name: str, value: Any) -> str:
    verb = "advance" if isinstance(value, Iterator) and not hasattr(value, "write") else "use"
    return f"{verb} `{name}` ({type(value).__name__})"


def _history_keeper(name: str) -> Callable[[Any], None]:
    @untraced
    def stop_if_freed(_: tuple[torch.Tensor | None, ...]) -> None:
        if (guard := current()) and not hook_calls.backward_keeps_graph():
            guard.stop(f"free the autograd history of `{name}`")

    return stop_if_freed
