"""The state that a call can reach, as it was before the call."""

import math
import os
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from jitlab.core.torch_api import devices
from jitlab.core.trials.state.pieces import Restorable, RngState, Variable
from jitlab.core.trials.state.reach import Reach


class Snapshot:
    """Everything in reach of `roots`, and the settings of the process, as they were at first."""

    def __init__(self, roots: Iterable[tuple[str, Any]], most_bytes: float = math.inf) -> None:
        found = Reach(roots, most_bytes)
        self.pieces: list[Restorable] = [*found.pieces, *_settings()]
        self.tensors, self.buffers, self.objects = found.tensors, found.buffers, found.objects
        self.caveats = found.caveats
        """What is in reach and cannot be put back."""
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


def _settings() -> list[Variable]:
    pairs: list[tuple[Any, Any]] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]
    found = [Variable.setting(f"torch.{read.__name__}()", read, write) for read, write in pairs]
    return [*found, Variable.setting("os.getcwd()", os.getcwd, os.chdir)]
