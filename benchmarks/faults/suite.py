"""Plants faults in a compiled training step, and checks it with and without them."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

import jitlab
from benchmarks.faults.training import Training
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.examination import Examination
from jitlab.core.report import Check
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial

BEYOND_ROUNDING = 10
"""A fault exceeds rounding if it moves a value by this many times its healthy error."""
SIZES = {"small": (1e-5, 1e-4, 1e-3, 1e-2), "large": (0.03, 0.1, 0.3, 1.0)}
SHAPES = ("scaled", "one element", "one row", "noise", "not updated")


class Planted(NamedTuple):
    kind: str
    name: str
    size: str
    shape: str
    ratio: float
    """The largest change that it made, over the value's healthy error."""
    outcome: str


class _Remembering(RunComparer):
    """Makes each reference run once, since they are the same for all the faults in one call."""

    def __init__(self, trial):
        super().__init__(trial, backward=False)
        self._runs = {}

    def start_afresh(self):
        """Each fault is judged as the first would be, with no samples counted yet."""
        self._doubts.clear()
        self._sampled_phrases.clear()
        self._decided_by_rounding.clear()
        self.lost.clear()

    @contextlib.contextmanager
    def eager_again(self, sample, seen):
        if sample not in self._runs:
            with super().eager_again(sample, seen) as (values, coarser):
                self._runs[sample] = copy.deepcopy(values), coarser
        yield self._runs[sample]


class Suite:
    def __init__(self, model: str, dtype: torch.dtype, backend: str) -> None:
        torch.manual_seed(0)
        self._training = training = Training(model, dtype)
        self._step = jitlab.jit(lambda x, y: training.step(x, y), backend=backend)
        self._step(*training.batch())

    def healthy(self, seed: int) -> Check:
        self._training.restart(seed)
        return jitlab.check(self._step, self._training.batch())

    def faulty(self, seed: int, share: float = 1.0) -> Iterator[Planted]:
        """A small and a large fault in each value, or in a `share` of them.

        The verdict is `check`'s, without its search for the culprit, which compiles again.
        """
        training, chance = self._training, random.Random(seed)
        training.restart(seed)
        batch = training.batch()
        subject = Subject(self._step)
        with contextlib.closing(subject), Trial(subject, batch, None) as trial:
            before = _copies(training.values((torch.zeros(()), torch.zeros(()))))
            errors = self._healthy_errors(trial, batch)
            comparer = _Remembering(trial)
            for key, error in errors.items():
                for size in SIZES if chance.random() < share else ():
                    fault = _Fault(training, key, before[key], size, chance)
                    with _planted(training, fault):
                        comparer.start_afresh()
                        outcome = Examination(comparer, subject.compiled()).conclude().outcome
                    if fault.change:
                        ratio = fault.change / error if error else float("inf")
                        yield Planted(*key, size, fault.shape, ratio, outcome)

    def _healthy_errors(self, trial, batch) -> dict[tuple[str, str], float]:
        """How far each value is from the same model's in float64, in eager or compiled.

        It is at least one unit in the last place of the largest element. jitlab has no part in it.
        """
        training = self._training
        twin, eager = training.in_dtype(torch.float64), copy.deepcopy(training)
        start = copy.deepcopy(training)
        wide = [each.double() if each.is_floating_point() else each for each in batch]
        exact = _copies(twin.values(twin.step(*wide)))
        runs = [eager.values(eager.step(*batch)), training.values(self._step(*batch))]
        errors = {}
        # A float64 model is its own twin, so its error is a float32 twin's, scaled down.
        coarse = {}
        if next(training.net.parameters()).dtype == torch.float64:
            single = start.in_dtype(torch.float32)
            narrow = [each.float() if each.is_floating_point() else each for each in batch]
            coarse = _copies(single.values(single.step(*narrow)))
        for key, value in exact.items():
            errors[key] = max(float((_copies(run)[key] - value).abs().max()) for run in runs)
            if key in coarse:
                errors[key] = max(errors[key], float((coarse[key] - value).abs().max()) * 2**-29)
            dtype = torch.as_tensor(runs[0][key]).dtype
            if dtype.is_floating_point:
                kind = torch.finfo(dtype)
                size = max(float(value.abs().max()), kind.smallest_normal)
                errors[key] = max(errors[key], kind.eps * size)
        trial.state.restore()
        return errors


class _Fault:
    def __init__(self, training, key, before, size, chance) -> None:
        self._training, self._key, self._before = training, key, before
        self._size, self._seed = chance.choice(SIZES[size]), chance.getrandbits(32)
        # An output or a gradient has no earlier value to keep.
        self.shape = chance.choice(SHAPES[:-1] if key[0] in ("output", "gradient") else SHAPES)
        self.change = 0.0

    def __call__(self, values) -> None:
        value = values[self._key]
        old = _copies({0: value})[0]
        whole = not torch.as_tensor(value).is_floating_point()
        new = self._damaged(old, 1 if whole else self._size)
        if isinstance(value, torch.Tensor):
            new = value.copy_(new).double()
        else:
            self._training.python[self._key[1]] = type(value)(new)
        self.change = float((new - old).abs().max())

    def _damaged(self, value, size):
        generator = torch.Generator().manual_seed(self._seed)
        step, new = size * value.abs().max(), value.clone()
        if self.shape == "not updated":
            return self._before
        if self.shape == "noise":
            return value + step * (2 * torch.rand(value.shape, generator=generator) - 1)
        if self.shape == "one element":
            new.view(-1)[self._seed % value.numel()] += step
        elif self.shape == "one row" and value.dim():
            new[self._seed % len(value)] *= 1 + size
        else:
            new *= 1 + size
        return new


@contextlib.contextmanager
def _planted(training, fault):
    type(training).__fault__ = fault
    try:
        yield
    finally:
        type(training).__fault__ = None


def _copies(values):
    return {
        key: torch.as_tensor(value, dtype=torch.float64).clone(
            memory_format=torch.contiguous_format
        )
        for key, value in values.items()
    }
