"""Leaves it to the user's own first backward to decide how that backward is compiled.

torch compiles a graph's backward when it first runs. Without `retain_graph` it then reuses the
saved tensors' memory, and refuses `retain_graph` ever after.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.callback import callback_handler

from jitlab.core.torch_api import dynamo, frames, hook_calls

_blocks: list[object] = []


@contextlib.contextmanager
def left_open() -> Iterator[None]:
    """A backward that this block compiles is compiled again if its next run retains the graph."""
    compiled: list[tuple[Any, Any]] = []

    def note(_: object) -> None:
        running = (f for f in frames.running() if f.f_code.co_name == "_backward_impl")
        if (frame := next(running, None)) and not hook_calls.backward_keeps_graph():
            variables = frame.f_locals
            compiled.append((variables["ctx"]._forward_cls, variables.get("backward_compiler")))

    # A compiled step calls backward with Dynamo on, and torch holds its compile lock here.
    dynamo.never_trace(note.__code__, nor_its_calls=True)
    _blocks.append(callback_handler.register_start_callback(note))
    try:
        yield
    finally:
        _blocks.remove(note)
        if note in callback_handler.start_callbacks:  # `reset()` drops all callbacks.
            callback_handler.remove_start_callback(note)
        for function, compiler in compiled:
            _reopen_on_retain(function, compiler)


def _reopen_on_retain(function: Any, compiler: Any) -> None:
    """`compiler` keeps the compiled backward, in those versions of torch that have one."""
    backward = function._backward_impl

    def reopen() -> None:
        if hook_calls.backward_keeps_graph():
            for holder in filter(None, (function, compiler)):
                holder.compiled_bw = None
        if hook_calls.backward_keeps_graph() or not _blocks:
            function._backward_impl = staticmethod(backward)

    def first_backward(*args: Any) -> Any:
        reopen()
        return backward(*args)

    dynamo.never_trace(reopen.__code__, nor_its_calls=True)
    dynamo.never_trace(first_backward.__code__)
    function._backward_impl = staticmethod(first_backward)
