"""Tells whether two checks were of the same call."""

import hashlib
import os

import torch

from jitlab.core.measure.correctness.run_once import aliasing, flatten
from jitlab.core.trials.state import pieces
from jitlab.core.trials.trial import Trial

_SALT = os.urandom(16)
"""Without it, whoever has a saved report could find a small input by trying every value."""


def fingerprint(trial: Trial) -> str:
    """A digest of the arguments' values, layouts and overlaps, and of the modes of the call.

    The rest of the state is left out, since a repair is a change to it.
    """
    objects = [value for _, value in trial.state.objects.values()]
    modes = [each.training for each in objects if isinstance(each, torch.nn.Module)]
    digest = hashlib.sha256(repr((set(modes), torch.is_grad_enabled(), trial.autocast)).encode())
    digest.update(_SALT)
    # Two cells that start alike have one name.
    digest.update(getattr(trial.subject.fn, "__qualname__", "").encode())
    parts = [part for name, value in trial.arguments.named for part in flatten(name, value, {})]
    tensors = [(name, part) for name, part in parts if isinstance(part, torch.Tensor)]
    digest.update(repr(aliasing(tensors, [])).encode())
    for name, part in parts:
        if isinstance(part, torch.Tensor) and pieces.is_dense(part):
            layout = part.shape, part.stride(), part.dtype, part.device, part.requires_grad
            digest.update(repr((name, layout)).encode())
            digest.update(pieces.bytes_of(part).cpu().numpy().tobytes())
        else:
            digest.update(repr((name, part)).encode())
    return digest.hexdigest()[:16]
