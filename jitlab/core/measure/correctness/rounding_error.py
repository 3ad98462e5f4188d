"""How far rounding alone can move each element of a tensor, and whether a difference is within it.

The evidence is samples, which are eager runs that round in other places, and perhaps a float64
reference. Only running statistics of them are kept.

Each element has its own allowance, so a mask of -1e9 hides nothing beside it. An element that jumps
in a coarser sample, as at a ReLU's input near zero, may jump in compiled code too. A value whose
error is about a quarter of its size, as in a chaotic loop, is lost, and no verdict is given on it.
"""

import math
from typing import Literal, NamedTuple

import torch

from jitlab.core.measure.correctness.tolerance import (
    RESULT,
    WITHIN_OPERATOR,
    distance,
    largest,
    magnitude,
    ordinary_size,
    rms,
)

Standing = Literal["beyond", "within", "zero", "stepped-by-noise", "lost"]
"""A "zero" value is nothing but rounding error on both sides. A "lost" one is drowned in it."""

OWN_LEEWAY = 24
"""Times an element's own error. It is large because few samples can be small by luck."""
LEEWAY = 4
"""Times the worst error in the tensor, and times the elements' own in root mean square."""
PEER_LEEWAY = 16
"""Times the error of the elements that are like it. Among millions, luck reaches half of this."""
UNLUCKY_LEEWAY = 1024
"""Times an element's own error, at most, for what its peers' errors allow it."""
_UNSEEN_LEEWAY = 256
"""Times an element's own error, at most, for what an operator loses within itself."""
ONE_SIDE = 0.7
"""A sample's distance from eager holds the rounding errors of both. This part is one side's."""
_JUMP = 8
"""An error this many times an element's usual one comes from a near tie that fell the other way."""
_LONE_JUMP = 64
"""Likewise, where the tensor as a whole shows none, as when `1 + tanh(x)` has one bit left."""
_TIES = 256
"""Errors of this many units in the last place may all be from near ties."""
_LOST = 0.25
"""With errors of this part of the values, a wrong result could not be told from a right one."""
_NEGLIGIBLE = 1e-3
_NEGLIGIBLE_ANYHOW = 1e-12
"""In float64 the samples have errors of their own, which hide whether the others grow."""
_NOISE_LEEWAY = 16
"""A value that is only noise depends on the order of a sum, so it has this much more room."""


class Stepped(NamedTuple):
    """What more there is to know of a tensor that an optimizer holds."""

    before: torch.Tensor | None = None
    """The values of a parameter before its step."""
    precision: float = 0.0
    """The relative error that its step may have."""
    by_noise: torch.Tensor | None = None
    """The elements whose gradient float64 has shown to be only rounding error."""


NOT_STEPPED = Stepped()


class RoundingError:
    """The first `typical` elements stand for `count` in all. Any others were picked as suspects."""

    def __init__(
        self,
        eager: torch.Tensor,
        exact: torch.Tensor | None = None,
        typical: int | None = None,
        count: int | None = None,
    ) -> None:
        self.eager = eager.reshape(-1)
        self.exact: torch.Tensor | None = None
        self._typical = slice(typical)
        self._weight = count / typical if count and typical else 1.0
        self._rtol = RESULT.relative(eager.dtype)
        self._eps = torch.finfo(eager.dtype).eps if self._rtol else 0.0
        self.samples = 0
        self._length = self._largest = self._second = self._jumps = magnitude(self.eager).zero_()
        self._grows = self._is_all_ties = False
        self.worst = 0.0
        """The largest error that a fine sample has had, among these elements or any others."""
        self.peers: torch.Tensor | None = None
        """For each element, the error of those in its row and its column."""
        self.unexplained = self._length.bool()
        """The elements at fault, when `judge` has last said "beyond"."""
        if exact is not None:
            self.add_exact(exact)

    def add_exact(self, exact: torch.Tensor) -> None:
        """Eager's own distance from float64 is one more sample."""
        self.exact = exact.reshape(-1)
        self._count(distance(self.eager, self.exact))

    def add(self, sample: torch.Tensor, coarser: float = 1) -> None:
        """A sample that is `coarser` times as coarse as eager counts only where it meets a tie."""
        error = distance(sample.reshape(-1), self.eager).mul_(ONE_SIDE)
        if coarser == 1:
            self._count(error)
            return
        usual = self._usual()
        growth = rms(error[self._typical]) / (rms(usual[self._typical]) or math.inf)
        self._grows |= growth > 1 + (coarser - 1) / 8
        # Twice the rounding tips twice the ties, and their errors add up as a root. Where ties
        # make nearly all of the error, compiled code that rounds a little worse is like this.
        is_large = rms(usual[self._typical]) > _TIES * self._eps * rms(
            magnitude(self.eager[self._typical])
        )
        if is_large and coarser > LEEWAY and 0 < growth < 1.5 * math.sqrt(coarser):
            self._is_all_ties = True
            self._count(error)
            return
        # Few elements can grow that much by luck.
        luck = 1.5 + 6 / math.sqrt(len(error[self._typical]))
        worst = max(self.worst, largest(usual))
        has_tie = growth > luck * coarser or largest(error) > max(luck, LEEWAY) * coarser * worst
        least = (2 if has_tie else _LONE_JUMP) * coarser * usual
        self._jumps = self._jumps.maximum(error.where(error > least, 0))

    def _count(self, error: torch.Tensor) -> None:
        error = error.to(self._length.dtype)
        self.samples += 1
        self.worst = max(self.worst, largest(error))
        self._length = self._length.hypot(error)
        self._second = self._second.maximum(self._largest.minimum(error))
        self._largest = self._largest.maximum(error)

    @property
    def _centre(self) -> torch.Tensor:
        return self.eager if self.exact is None else self.exact

    def _usual(self) -> torch.Tensor:
        """Each element's error in root mean square."""
        mean = self._length / math.sqrt(max(self.samples, 1))
        return mean.maximum(stored_error(self._centre, self.eager.dtype).to(mean.dtype))

    def explained(self) -> tuple[float, float]:
        """The difference that passes with no near tie: in root mean square, and at most."""
        usual = self._usual()
        return LEEWAY * rms(usual[self._typical]), LEEWAY * max(self.worst, largest(usual))

    def judge(self, compiled: torch.Tensor, scale: float, step: Stepped = NOT_STEPPED) -> Standing:
        """`scale` is the size of what the value was computed from."""
        compiled = compiled.reshape(-1)
        gap = distance(compiled, self.eager)
        if gap.isinf().any():
            # Whatever rounding could do, the program works in eager and fails compiled.
            self.unexplained = self.eager.isfinite() & ~compiled.isfinite()
            if self.unexplained.any():
                return "beyond"
        size, measured = magnitude(self._centre), self._usual()
        zero = self._zero(size, measured, scale)
        usual = measured.where(~zero, _NOISE_LEEWAY * measured)
        by_noise, slack = torch.zeros_like(zero), torch.zeros(())
        if step.by_noise is not None:
            by_noise = step.by_noise
            # The optimizer may keep that gradient's square.
            power = 2 if step.before is None else 1
            usual = usual.where(~by_noise, _NOISE_LEEWAY**power * measured)
        if step.before is not None:
            moved = distance(self._centre, step.before).nan_to_num(posinf=0)
            # Weight decay may cancel the rest of an element's step, but not its error.
            slack = step.precision * (moved + moved[self._typical].mean() / 2)
        error = gap if self.exact is None else gap.minimum(distance(compiled, self.exact))
        excess = (error - self._floor(usual) - slack).clamp_(min=0).nan_to_num_(0, math.inf)
        # Where rounding can overflow, anything can come out.
        unbounded = ~(usual + self._jumps).isfinite()
        if self._exceeds(excess.where(~unbounded, 0), usual):
            return "beyond"
        if self.exact is None and step.before is not None:
            # Such a gradient is judged for itself, and shows here as a step that rounding decides.
            by_noise = gap.maximum(measured) > (moved / _JUMP).maximum(size * self._rtol * _JUMP)
        if (excess[unbounded] > 0).any() or self._drowned(gap, size, measured, ~(zero | by_noise)):
            return "lost"
        if step.before is not None and by_noise[self._typical].any():
            return "stepped-by-noise"
        return "zero" if zero.all() else "within"

    def _zero(self, size: torch.Tensor, usual: torch.Tensor, scale: float) -> torch.Tensor:
        """The gradient of a bias before a norm is zero, and so is the sum of centred values.

        Chaos is not mistaken for that: its errors do not grow with coarser rounding.
        """
        zero = size < (0 if self.exact is None else _NEGLIGIBLE * usual)
        noise = rms(usual[self._typical])
        negligible = max(_NEGLIGIBLE / _NOISE_LEEWAY, self._eps if self.exact is None else 0)
        limit = scale * (negligible if self._grows else _NEGLIGIBLE_ANYHOW / _NOISE_LEEWAY)
        is_lost = rms(size[self._typical]) < (LEEWAY if self._eps > 1e-4 else _NOISE_LEEWAY) * noise
        if is_lost and noise < limit:
            zero = torch.ones_like(zero)
        return zero & usual.isfinite() & bool(self._eps)

    def _floor(self, usual: torch.Tensor) -> torch.Tensor:
        """What an element may be off by before its own error is looked at."""
        centre, inner = self._centre, WITHIN_OPERATOR.relative(self.eager.dtype)
        some = centre[self._typical]
        unseen = WITHIN_OPERATOR.allowance(centre, inner, WITHIN_OPERATOR.typical(some))
        unseen = unseen.minimum(_UNSEEN_LEEWAY * usual).where(usual > 0, unseen)
        return RESULT.allowance(centre, self._rtol, RESULT.typical(some)).maximum(unseen)

    def _exceeds(self, excess: torch.Tensor, usual: torch.Tensor) -> bool:
        if not excess.any():
            return False
        usual = usual.maximum(self._jumps / 2)
        worst = max(self.worst, largest(usual))
        peers = usual[self._typical].median() if self.peers is None else self.peers
        allowed = (UNLUCKY_LEEWAY * usual).minimum(PEER_LEEWAY * peers).maximum(OWN_LEEWAY * usual)
        if self._is_all_ties:  # Any element may meet the next one.
            allowed, usual = allowed.clamp_(min=LEEWAY * worst), usual.maximum(peers)
        outside = excess > allowed.clamp_(max=LEEWAY * worst)
        self.unexplained = outside if outside.any() else excess > LEEWAY * usual
        if outside.any() and not self._are_like_the_ties_met(excess, usual, outside):
            return True
        ratios = (excess / usual).where(~outside & (excess > 0), 0).clamp_(max=OWN_LEEWAY)
        return rms(ratios[self._typical]) > LEEWAY

    def _are_like_the_ties_met(
        self, excess: torch.Tensor, usual: torch.Tensor, outside: torch.Tensor
    ) -> bool:
        """Ties that one sample alone has met show how many more there are that none has."""
        if self.samples < LEEWAY - 1:
            return False
        stored = stored_error(self._centre, self.eager.dtype)
        ordinary = self._second.maximum(2 * stored)
        lone = self._largest.where(self._largest > _JUMP * ordinary, 0)
        met = lone.maximum(self._jumps) / ONE_SIDE

        def how_many(mask: torch.Tensor) -> float:
            return float(mask.sum() + (self._weight - 1) * mask[self._typical].sum())

        # A jump among large elements must not excuse one among small elements.
        usual = usual if self.peers is None else usual.maximum(self.peers)
        return (
            how_many(outside) <= how_many(met > 0)
            and float(excess[outside].max()) <= 2 * largest(met)
            and bool((excess / usual)[outside].max() <= 2 * (met / ordinary)[met > 0].max())
        )

    def _drowned(
        self, gap: torch.Tensor, size: torch.Tensor, usual: torch.Tensor, among: torch.Tensor
    ) -> bool:
        if not self._eps:
            return float(gap[self._typical].bool().float().mean()) > _LOST
        own = usual / 2 if self.exact is None else distance(self.eager, self.exact)
        among = among[self._typical]
        if not among.any():
            return False
        # Masks and other huge values must not make the rest look well known.
        sizes, errors = size[self._typical][among], gap.maximum(own)[self._typical][among]
        relative = errors / (sizes + ordinary_size(sizes))
        return rms(relative.nan_to_num(nan=0).clamp(max=1e3)) > _LOST / 2


def stored_error(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Storing a result as `dtype` rounds it once more. Zero is stored exactly."""
    size = magnitude(values)
    if not RESULT.relative(dtype):
        return size.zero_()
    kind = torch.finfo(dtype)
    return size.sign().mul_(kind.tiny).maximum(size).mul_(kind.eps / 2)
