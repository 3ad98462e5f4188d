"""`constant`: a function of plain values that runs while Dynamo traces, and not in each call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jitlab.repairs.operands import CONSTANTS


def constant(compute: Callable[..., Any]) -> Callable[..., Any]:
    """Compile in the result of `compute`. A call with other arguments gets another graph."""

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _jitlab_constant(*args: Any) -> Any:
        return _plain(compute(*args))

    @functools.wraps(compute)
    def call(*args: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and _is_plain(args)):
            return compute(*args)
        return _copied(_jitlab_constant(*_guarded(args)))

    return call


def _is_plain(value: Any) -> bool:
    """Dynamo would hand over a tensor's present values, and put no guard on them."""
    if isinstance(value, (tuple, list, dict)):
        return all([*map(_is_plain, value.values() if isinstance(value, dict) else value)])
    return isinstance(value, (*CONSTANTS, int))


def _guarded(value: Any) -> Any:
    """`value` with each symbol fixed to its present number."""
    if isinstance(value, torch.Size):
        return torch.Size([_guarded(each) for each in value])
    if isinstance(value, (tuple, list)):
        return type(value)([_guarded(each) for each in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _plain(value: Any) -> Any:
    """Dynamo would make a tensor of a NumPy scalar."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _copied(value: Any) -> Any:
    """Each call gets tensors and lists of its own, which it may change."""
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        copies = [_copied(each) for each in value]
        return copies if isinstance(value, list) else tuple(copies)
    return value.clone() if isinstance(value, torch.Tensor) else value
