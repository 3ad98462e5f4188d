"""What a frozen program has worked out from its weights, kept from call to call.

torch counts most writes to a tensor, and an entry holds each weight's count. Three things cover
the writes that it does not count. An optimizer's step drops the entries of its parameters, so does
a trial that winds a count back, and some elements of each weight are compared at every call.
A tensor that was made under inference mode has no count. Unless it is a parameter, all of it is
compared.
"""

import ctypes
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jitlab.core.torch_api import tensor_internals
from jitlab.kernels import internals

_SAMPLED_WORDS = 8


class _Sample:
    """Some bytes of each weight's own memory. It may be read only while the weights lie there."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        places = [_places(weight) for weight in weights if weight.is_cpu and weight.numel()]
        addresses = np.concatenate(places) if places else np.zeros(0, int)
        first, last = (int(addresses.min()), int(addresses.max())) if places else (1, 1)
        # One array spans all the weights, so that one call reads them and their waits overlap.
        span = (ctypes.c_uint8 * (last + 1 - first)).from_address(first)
        self._read = functools.partial(np.ctypeslib.as_array(span).take, addresses - first)
        self._bytes = bytes(self._read())

    def holds(self) -> bool:
        return self._bytes == bytes(self._read())


class _Entry(NamedTuple):
    stamps: tuple[list[int], list[int | None]]
    sample: _Sample
    copies: dict[int, torch.Tensor]
    """Those of the weights that are compared whole, by their places."""
    storages: set[int]
    values: tuple[Any, ...]
    watchers: list[weakref.ref[torch.UntypedStorage]]


class FoldedWeights:
    """Models of one class share a graph, so there is an entry for each, until its memory dies."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def get(self, weights: Sequence[torch.Tensor]) -> tuple[Any, ...] | None:
        """The values that were kept, unless a weight has been seen to change since."""
        entry = self._entries.get(_addresses(weights))
        if entry is None or entry.stamps != _stamps(weights):
            return None
        are_equal = all(torch.equal(weights[place], old) for place, old in entry.copies.items())
        return entry.values if are_equal and entry.sample.holds() else None

    def keep(self, weights: Sequence[torch.Tensor], values: tuple[Any, ...]) -> tuple[Any, ...]:
        key, owner = _addresses(weights), weakref.ref(self)

        def forget(_: object) -> None:
            if alive := owner():
                alive._entries.pop(key, None)

        _listen_for_uncounted_writes()
        _keepers.add(self)
        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        copies = {place: x.clone() for place, x in enumerate(weights) if _is_uncounted_state(x)}
        sample, storages = _Sample(weights), _storages(weights)
        self._entries[key] = _Entry(_stamps(weights), sample, copies, storages, values, watchers)
        return values

    def drop(self, storages: set[int]) -> None:
        for key, entry in list(self._entries.items()):
            if not entry.storages.isdisjoint(storages):
                self._entries.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other weights."""
        return FoldedWeights, ()


_keepers: weakref.WeakSet[FoldedWeights] = weakref.WeakSet()


@functools.cache
def _listen_for_uncounted_writes() -> None:
    internals.after_each_optimizer_step(_after_step)
    tensor_internals.on_version_set.append(lambda tensor: _drop_entries_of([tensor]))


def _after_step(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimizer counts none of its writes. A compiled one counts them all."""
    if not torch.compiler.is_compiling():
        _drop_entries_of(each for group in optimizer.param_groups for each in group["params"])


def _drop_entries_of(tensors: Iterable[torch.Tensor]) -> None:
    if keepers := list(_keepers):
        storages = _storages(tensors)
        for keeper in keepers:
            keeper.drop(storages)


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    plain = filter(tensor_internals.has_plain_storage, tensors)
    return {tensor.untyped_storage().data_ptr() for tensor in plain}


def _is_uncounted_state(weight: torch.Tensor) -> bool:
    return weight.is_inference() and not isinstance(weight, torch.nn.Parameter)


def _addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, weights))


def _stamps(weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int | None]]:
    return [*map(id, weights)], [*map(tensor_internals.version, weights)]


def _places(weight: torch.Tensor) -> np.ndarray[Any, Any]:
    """The addresses of some words of a weight. An odd step keeps them out of one column."""
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    nbytes = (last + 1) * weight.element_size()
    if nbytes <= 8 * _SAMPLED_WORDS:
        return weight.data_ptr() + np.arange(nbytes)
    words = np.arange(0, nbytes // 8, nbytes // 8 // _SAMPLED_WORDS | 1)
    return (weight.data_ptr() + 8 * words[:, None] + np.arange(8)).ravel()
