"""A value on which compiled code and eager disagree, with the evidence on its rounding so far.

Of a large tensor, the first sample clears nearly every element. Statistics are kept only for those
that it leaves in doubt, and for some from all over the tensor.
"""

import itertools
import math

import torch

from jitlab.core.measure.correctness import rounding_error
from jitlab.core.measure.correctness.rounding_error import RoundingError, Standing, Stepped
from jitlab.core.measure.correctness.tolerance import (
    CHUNK,
    RESULT,
    SMALL,
    distance,
    largest,
    magnitude,
    spread,
    spread_index,
)

_MOST_SUSPECTS = 256
"""Of a chunk. Where it has more, the worst stand for the rest."""


class Doubt:
    def __init__(self, eager: torch.Tensor, compiled: torch.Tensor) -> None:
        self._eager = eager
        self._compiled: torch.Tensor | None = compiled
        """It is let go once the suspects are chosen."""
        self._index: torch.Tensor | None = None
        self.error: RoundingError | None = None
        """None until there is a sample."""
        self.eager_error: float | None = None
        self.compiled_error: float | None = None
        """The largest distances from float64, in the whole tensor."""

    @property
    def is_whole(self) -> bool:
        """Whether every element has its statistics, so that they can judge any other run too."""
        return self._eager.numel() <= SMALL

    def add(self, sample: torch.Tensor, coarser: float) -> None:
        if self.error is None:
            self.error = self._start(sample, rounding_error.ONE_SIDE)
        self.error.add(self.kept(sample), coarser)

    def add_exact(self, exact: torch.Tensor, compiled: torch.Tensor) -> None:
        if self.error is None:
            self.error = self._start(exact, 1)
        self.error.add_exact(self.kept(exact).clone())
        self.eager_error, self.compiled_error = (
            _farthest(each, exact) for each in (self._eager, compiled)
        )
        self.error.worst = max(self.error.worst, self.eager_error)

    def judge(self, compiled: torch.Tensor, scale: float, step: Stepped) -> Standing:
        if self.error is None:
            return "beyond"
        before, by_noise = (
            self.kept(each) if each is not None and each.shape == compiled.shape else None
            for each in (step.before, step.by_noise)
        )
        kept = self.kept(compiled)
        if self.is_whole and self.error.exact is not None:
            self.compiled_error = largest(distance(kept, self.error.exact))
        return self.error.judge(kept, scale, Stepped(before, step.precision, by_noise))

    def unexplained(self) -> torch.Tensor | None:
        """A mask of the elements at fault, if all of them have been judged."""
        return self.error.unexplained if self.error and self.is_whole else None

    def kept(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._index is None:
            return tensor.reshape(-1).cpu()
        return tensor.take(self._index.to(tensor.device)).cpu()

    def _start(self, sample: torch.Tensor, share: float) -> RoundingError:
        """`share` of the sample's distance from eager is its error."""
        compiled, self._compiled = self._compiled, None
        assert compiled is not None
        if self.is_whole:
            return RoundingError(self._eager)
        count, width = self._eager.numel(), _width(self._eager.shape)
        eager, compiled, sample = (t.reshape(-1, width) for t in (self._eager, compiled, sample))
        rows, columns, worst = _errors_by_row_and_column(eager, sample, share)
        rtol, typical = RESULT.relative(eager.dtype), RESULT.typical(spread(eager))
        stored = torch.finfo(eager.dtype).eps / 2 if rtol else 0.0
        found = [spread_index(count)]
        for block in _blocks(eager):
            ours, gap = eager[block], distance(compiled[block], eager[block])
            peers = torch.outer(rows[block], columns).mul_(rounding_error.PEER_LEEWAY)
            own = distance(sample[block].cpu(), ours).mul_(share).nan_to_num_(posinf=0)
            own = own.maximum(magnitude(ours).mul_(stored))
            allowed = peers.clamp_(max=own * rounding_error.UNLUCKY_LEEWAY)
            allowed = allowed.clamp_(min=own.mul_(rounding_error.OWN_LEEWAY))
            excess = gap.sub_(allowed.clamp_(max=rounding_error.LEEWAY * worst)).view(-1)
            if excess.amax() > 0:
                places = excess.clamp_(min=0).nonzero().view(-1)
                floor = RESULT.allowance(ours.reshape(-1)[places], rtol, typical)
                places = places[excess[places] > floor]
                found.append(block.start * width + _worst(places, excess, allowed.view(-1)))
        self._index = index = torch.cat(found)
        error = RoundingError(self.kept(eager), None, len(found[0]), count)
        error.worst, error.peers = worst, rows[index // width] * columns[index % width]
        return error


def _width(shape: torch.Size) -> int:
    """The length of a row, when the tensor is folded into the matrix that is nearest a square."""
    widths = [1, *itertools.accumulate(reversed(shape), lambda a, b: a * b)]
    narrow = (each for each in widths if each <= 16 * CHUNK)
    return min(narrow, key=lambda each: (abs(math.log(each * each / shape.numel())), each))


def _blocks(matrix: torch.Tensor) -> list[slice]:
    height = max(CHUNK // matrix.shape[1], 1)
    return [slice(start, start + height) for start in range(0, len(matrix), height)]


def _errors_by_row_and_column(
    eager: torch.Tensor, sample: torch.Tensor, share: float
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Two vectors whose outer product is each element's likely error, and the worst error.

    A gradient is a sum of outer products, so its errors follow its rows and its columns.
    """
    rows, columns, worst = [], torch.zeros(()), 0.0
    for block in _blocks(eager):
        error = distance(sample[block].cpu(), eager[block]).nan_to_num_(posinf=0)
        rows.append(error.mean(1))
        columns = columns + error.sum(0)
        worst = max(worst, float(error.amax()))
    means = torch.cat(rows)
    if eager.shape[1] == 1:  # A vector's elements are all each other's peers.
        means = spread(means).median().expand(len(means))
    return share * means, (columns / columns.mean()).nan_to_num(0), share * worst


def _worst(places: torch.Tensor, excess: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    """The places whose excess is the largest, as it is and beside what is allowed there."""
    if len(places) <= _MOST_SUSPECTS:
        return places
    measures = excess[places], excess[places] / allowed[places]
    chosen = (each.topk(_MOST_SUSPECTS // 2, sorted=False).indices for each in measures)
    return places[torch.cat([*chosen]).unique()]


def _farthest(values: torch.Tensor, exact: torch.Tensor) -> float:
    pairs = zip(values.reshape(-1).split(CHUNK), exact.reshape(-1).split(CHUNK), strict=True)
    return max(largest(distance(ours, theirs)) for ours, theirs in pairs)
