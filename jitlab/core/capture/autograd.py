"""Compiled autograd: one graph for all that a `.backward()` call does, hooks included."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import compiled_autograd

from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener


@contextlib.contextmanager
def compiling_backward(options: Mapping[str, Any]) -> Iterator[Journal]:
    """Compile each backward pass in the block with `torch.compile`'s `options`."""
    journal, clear_cache = Journal(), torch._C._dynamo.compiled_autograd.clear_cache
    arguments = {name: value for name, value in options.items() if name != "guard_hooks"}
    compiler = functools.partial(torch.compile, **arguments)
    # Autograd's cache is keyed by the graph alone, and would hand back another compiler's work.
    clear_cache()
    try:
        with (
            listener.recording(journal, lambda compiled: compiled.torch_id.startswith("!")),
            compiled_autograd._enable(compiler, dynamic=bool(options.get("dynamic"))),
        ):
            yield journal
    finally:
        clear_cache()
