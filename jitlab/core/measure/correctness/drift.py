"""Tells cheaply whether a step's errors are like those that rounding explained at earlier steps."""

import collections
import math
from typing import Any

import torch

from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.compare_values import comparable, differs
from jitlab.core.measure.correctness.run_once import Key, Observation
from jitlab.core.measure.correctness.tolerance import (
    HUGE,
    RESULT,
    chunks,
    magnitude,
    ordinary_size,
    spread,
    wide,
)
from jitlab.core.trials.state.pieces import TensorData

_REMEMBERED = 3
_ENDLESS = 1e12
"""It stands for an error that no rounding explains, such as NaN or another count."""


class Precedent:
    """What samples of rounding have lately allowed each value, relative to that value's size."""

    def __init__(self) -> None:
        self._allowed: dict[Key, collections.deque[tuple[float, float]]] = {}

    def learn(self, comparer: RunComparer) -> None:
        values = comparer.values(comparer.eager)
        for key, (mean, most) in comparer.explained.items():
            if key not in comparer.lost and (size := _size(values.get(key))):
                recent = self._allowed.setdefault(key, collections.deque(maxlen=_REMEMBERED))
                swing = _swing(values[key])
                recent.append((swing * mean / size, swing * most / size))

    def errors(self, comparer: RunComparer, seen: Observation) -> dict[Key, float]:
        """Each value's error, as a multiple of what is allowed it. Above 1, it is in doubt."""
        if seen.error or seen.backward_error:
            return {("exception", "the call"): _ENDLESS}
        errors = {}
        # A step that is lost in half precision's rounding shows only in that nothing moved.
        tensors = (each for each in comparer.eager.changes if isinstance(each, TensorData))
        unmoved = {each.name for each in tensors if seen.is_live and not each.written()}
        for key, pair in comparer.pairs(comparer.eager, seen).items():
            error = self._error(key, *pair) if comparable(*pair) else _ENDLESS * differs(*pair)
            if error and key[1] in unmoved:
                error = max(error, math.nextafter(1, 2))
            elif 1 < error < _ENDLESS and not differs(*pair):
                error = 1.0
            errors[key] = error
        return errors

    def _error(self, key: Key, eager: torch.Tensor, compiled: torch.Tensor) -> float:
        squares = most = 0.0
        for _, (ours, theirs) in chunks(eager, compiled):
            gap = (wide(theirs) - wide(ours)).abs()
            if not math.isfinite(here := float(gap.amax())):
                # Masks are infinite on both sides, but a value that is all NaN shows nothing.
                gap = gap.where(ours != theirs, 0)
                if not math.isfinite(here := float(gap.amax())):
                    return _ENDLESS
            if here:
                squares, most = squares + _squares(gap, here), max(most, here)
        if not (rtol := RESULT.relative(eager.dtype)):
            return _ENDLESS * differs(eager, compiled)
        if not most:
            return 0.0
        size, recent, swing = _size(eager), self._allowed.get(key, ()), _swing(eager)
        allowed = [size * max([swing * rtol, *(each[n] for each in recent)]) for n in (0, 1)]
        if not size:
            return _ENDLESS
        mean = math.sqrt(squares / eager.numel())
        return min(max(mean / allowed[0], most / allowed[1]), _ENDLESS)


def _swing(value: torch.Tensor) -> float:
    """How much rounding errors may swing between steps. Half precision has less room to spare."""
    return 4 if value.itemsize >= 4 else 1.5


def _squares(sizes: torch.Tensor, most: float) -> float:
    """The sum of the squares, which float32 may be too narrow to hold."""
    if not 1e-12 < most < 1e12:
        sizes = sizes.double()
    return float(sizes.dot(sizes))


def _size(value: Any) -> float:
    """Its ordinary size. Where only a few rows are not zero, some elements cannot show that."""
    if not (isinstance(value, torch.Tensor) and value.numel()):
        return 0.0
    some = magnitude(spread(value))
    if 2 * int(some.count_nonzero()) < len(some) < value.numel():
        some = magnitude(value.reshape(-1))
    if (most := float(some.amax())) >= HUGE:
        return ordinary_size(some)
    return math.sqrt(_squares(some, most) / len(some))
