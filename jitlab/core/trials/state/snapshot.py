"""The state that a call can reach, as it was before the call."""

import array
import os
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.report.units import nbytes
from jitlab.core.torch_api import devices, tensor_internals
from jitlab.core.trials import host_memory
from jitlab.core.trials.state import pieces
from jitlab.core.trials.state.pieces import Restorable, RngState, Variable
from jitlab.core.trials.state.reach import Reach


class Snapshot:
    """Everything that was `found`, and the settings of the process, as they were at first."""

    def __init__(self, found: Reach, left_alone: Collection[tuple[int, str]] = ()) -> None:
        """`left_alone` has the `id` of an owner and a key, for each piece that stays as it is."""
        _require_room(found)
        data = (_copy(*each) for each in found.data if (id(each[1]), "") not in left_alone)
        rest = (each for each in found.pieces if (id(each.owner), each.key) not in left_alone)
        self.pieces: list[Restorable] = [*data, *rest, *_settings()]
        self.tensors, self.buffers, self.objects = found.tensors, found.buffers, found.objects
        self.caveats = [
            f"`{name}` ({type(value).__name__}) is not put back, so each run may change it."
            for name, value in found.opaque.values()
            if found.is_mentioned(name)
        ]
        self.shared_streams = [
            *(RngState("torch", each.get_state, each.set_state) for each in devices.generators()),
            RngState("numpy", lambda: np.random.get_state(legacy=False), np.random.set_state),
        ]
        """The generators of which compiled code may rightly use another, or more, than eager."""
        self.own_streams = [*found.streams, RngState("random", random.getstate, random.setstate)]
        self.streams = [*self.shared_streams, *self.own_streams]

    def changes(self) -> list[Restorable]:
        """The pieces that differ now, in the order in which they can be put back."""
        return [piece for piece in self.pieces if piece.changed()]

    def restore(self) -> None:
        """Put everything back. An interrupt has to wait until that is done."""
        try:
            for piece in self.pieces:
                if piece.changed():
                    piece.restore()
            for stream in self.streams:
                stream.restore()
            # Autocast keeps its casts of the weights, and would hand them to the next run.
            torch.clear_autocast_cache()
        except KeyboardInterrupt:
            self.restore()
            raise


def _require_room(found: Reach) -> None:
    sizes = {name: _nbytes(value) for name, value in found.data}
    if not host_memory.has_room(need := sum(sizes.values())):
        largest = max(sizes, key=sizes.__getitem__)
        raise JitlabError(
            f"The call reaches {nbytes(need)} of tensors and arrays, which must be copied to be "
            f"put back, and only {nbytes(int(host_memory.free()))} of memory is free. The largest "
            f"is `{largest}`, with {nbytes(sizes[largest])}."
        )


def _nbytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    return len(pieces.extent(value)) if tensor_internals.has_plain_storage(value) else 0


def _copy(name: str, value: Any) -> Restorable:
    if isinstance(value, np.ndarray):
        return pieces.ArrayData(name, value)
    if isinstance(value, bytearray | array.array):
        return pieces.Buffer(name, value)
    if torch.nn.parameter.is_lazy(value):
        raise UsageError(
            f"`{name}` is a lazy parameter, and a run would create it for good. "
            "Call the module once first."
        )
    try:
        piece = pieces.TensorData if isinstance(value, torch.Tensor) else pieces.Pickled
        return piece(name, value)
    except Exception as error:
        raise UsageError(f"`{name}` cannot be copied: {error}") from error


def _settings() -> list[Variable]:
    pairs: list[tuple[Any, Any]] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]
    found = [Variable(f"torch.{read.__name__}()", read, write) for read, write in pairs]
    return [*found, Variable("os.getcwd()", os.getcwd, os.chdir)]
