"""Stops a call before it sends anything to the other ranks of a job."""

import contextlib
import os
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jitlab.core.errors import JitlabError

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")


class _Refusing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _NAMESPACES:
            raise JitlabError(
                f"The call runs the collective `{func}`, and the other ranks would not answer it."
            )
        # A subclass such as DTensor must first turn this into plain operators and collectives.
        if any(issubclass(each, torch.Tensor) and _dispatches(each) for each in types):
            return NotImplemented
        return func(*args, **(kwargs or {}))


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def collectives_refused() -> contextlib.AbstractContextManager[Any]:
    """A block in which a collective raises. The process group may have been destroyed by now."""
    is_a_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_a_rank or "RANK" in os.environ:
        return _Refusing()  # type: ignore[no-untyped-call]
    return contextlib.nullcontext()
