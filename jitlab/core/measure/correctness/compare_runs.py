"""Holds any compiled run of a call against its eager run, and rules out false alarms."""

import contextlib
import functools
import random
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitlab.core.errors import JitlabError, first_line
from jitlab.core.measure.correctness.compare_values import (
    allow_for_rounding,
    comparable,
    compare,
    excuse,
)
from jitlab.core.measure.correctness.float64_reference import SAMPLES, Float64Reference, Sample
from jitlab.core.measure.correctness.optimizers import Optimizers
from jitlab.core.measure.correctness.rounding_error import RoundingError, Standing, Stepped
from jitlab.core.measure.correctness.run_once import GENERATORS, Key, Observation, Outline, observe
from jitlab.core.measure.correctness.tolerance import distance, magnitude, ordinary_size
from jitlab.core.report.measurements import Comparison
from jitlab.core.torch_api import devices
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial

_SEEDS = (1, 2, 3)
_FEWEST_STUCK = 8
"""With fewer elements, rounding may be all that kept each of them from moving."""

Pairs = dict[Key, tuple[Any, Any]]


class RunComparer:
    """The further eager runs that a disagreement calls for are made only then."""

    def __init__(self, trial: Trial, backward: bool, samples: Sequence[Sample] = SAMPLES) -> None:
        if trial.device.type == "mps":
            raise JitlabError(
                "Results are compared in float64, which MPS lacks. Make the call on the CPU."
            )
        self.trial, self._samples = trial, samples
        self.eager = observe(trial, trial.subject.reference, backward)
        self.backward = backward and self.eager.backward_error is None
        self.optimizers = Optimizers(trial.state)
        self.random = self.eager.drew
        """Whether the call draws random numbers, be it within `fork_rng`."""
        self.float64_error: Exception | None = None
        """Why a float64 reference that was needed could not be made."""
        self.lost: set[Key] = set()
        """What is not comparable because it is lost in eager's own error."""
        self._errors: dict[Key, RoundingError | None] = {}
        """Those that have had every sample. None where the reference has no such value."""
        self._scales: dict[str, float] = {}
        self._decided_by_rounding: set[Key] = set()

    def observe(self, variant: Variant) -> Observation:
        return observe(self.trial, variant, self.backward)

    def verdicts(self, seen: Observation, only: Collection[Key] = ()) -> dict[Key, Comparison]:
        """A comparison of each value, or of those in `only`."""
        if error := seen.error or seen.backward_error:
            subject = "the call" if seen.error else "backward"
            text = f"Compiled, {subject} raises, and in eager it does not. {first_line(error)}"
            return {("exception", subject): Comparison(subject, "exception", "different", text)}
        pairs = self._pairs(self.eager, seen)
        pairs = {key: pair for key, pair in pairs.items() if key in only or not only}
        found = {key: compare(key[1], key[0], *pair) for key, pair in pairs.items()}
        self._allow_for_rounding(found, pairs, seen)
        for key, (eager, compiled) in pairs.items():
            if key in self._before and _is_stuck(self._before[key], eager, compiled):
                text = f"`{key[1]}` changes in eager, and compiled it stays exactly as it was."
                found[key] = Comparison(key[1], key[0], "different", text, found[key].max_error)
            elif found[key].agreement == "equal" and _is_all_nan(eager):
                excuse(found[key], "it is all NaN, in eager too")
                self.lost.add(key)
        for key in self._decided_by_rounding & differing(found):
            excuse(found[key], "rounding alone can change it")
            self.lost.add(key)
        if differing(found):
            for key in self._unsteady & differing(found):
                excuse(found[key], "two eager runs disagree on it")
        return found

    def _allow_for_rounding(
        self, found: dict[Key, Comparison], pairs: Pairs, seen: Observation
    ) -> None:
        suspects = {key for key in differing(found) if comparable(*pairs[key])}
        errors = {key: self._errors[key] for key in suspects & self._errors.keys()}
        standings: dict[Key, Standing] = {}

        def judge(key: Key) -> Standing:
            error = errors[key]
            if error is None:
                return "beyond"
            return error.judge(pairs[key][1], self._scale(key), self._step(key, error.exact))

        if unknown := suspects - errors.keys():
            exact = self._reference(None, seen, pairs)
            for key in unknown:
                eager = pairs[key][0]
                fits = _shaped_like(exact.get(key), eager)
                errors[key] = RoundingError(eager, exact[key]) if fits else None
            del exact
            # One sample at a time, since each is as large as all the gradients in float64.
            for number, sample in enumerate(self._samples):
                if not (unsettled := {key: e for key in unknown if (e := errors[key])}):
                    break
                values = self._reference(sample, seen, pairs)
                for key, error in unsettled.items():
                    if _shaped_like(values.get(key), error.eager):
                        error.add(values[key], sample.coarser)
                    if number and (standing := judge(key)) not in ("beyond", "lost"):
                        standings[key] = standing
                        unknown.remove(key)
            self._errors |= {key: errors[key] for key in unknown}
        for key in suspects:
            if reference := errors[key]:
                standing = standings.get(key) or judge(key)
                allow_for_rounding(found[key], standing, reference, pairs[key][1])
                if standing == "lost":
                    self.lost.add(key)

    def reference_run(self, sample: Sample | None) -> Observation:
        """The eager call in float64: exact, or with a `sample` of rounding."""
        eager = self.trial.subject.reference
        watching = self.optimizers.watching(exact=sample is None)
        # Attention in plain operators would draw other numbers for its dropout.
        is_fused = self.random or has_float64_attention(self.trial.device)
        with contextlib.nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):
            return observe(self.trial, eager, self.backward, Float64Reference(sample), watching)

    def _reference(self, sample: Sample | None, seen: Observation, pairs: Pairs) -> dict[Key, Any]:
        run = self.reference_run(sample)
        self.random |= run.drew
        if sample is None:
            self.float64_error = run.error or run.backward_error
        if run.error:
            return {}
        values = run.including([*run.changes, *self.eager.changes, *seen.changes], self.trial.state)
        for key, (eager, compiled) in pairs.items():
            # A count or a shape that came out as compiled code has it, with only rounding changed.
            if key in values and _outline(eager) != _outline(values[key]) == _outline(compiled):
                self._decided_by_rounding.add(key)
        return values

    def _step(self, key: Key, exact: torch.Tensor) -> Stepped:
        by_noise = self.optimizers.stepped_by_noise(key[1])
        precision = self.optimizers.step_precision.get(key[1])
        if precision is None or key not in self._before:
            return Stepped(0.0, by_noise, power=2)
        step = distance(exact, self._before[key]).nan_to_num(posinf=0)
        # Weight decay may cancel the rest of an element's step, but not its error.
        return Stepped(precision * (step + step.mean() / 2), by_noise, power=1)

    def _scale(self, key: Key) -> float:
        """The size of the other gradients, for a gradient, or else that of the inputs."""
        if key[0] == "gradient":
            peers = [value for (aspect, _), value in self._eager_values.items() if aspect == key[0]]
        else:
            peers = [tensor for _, tensor in self.trial.arguments.named]
        if key[0] not in self._scales:
            plain = (t for t in peers if type(t) is torch.Tensor and t.layout == torch.strided)
            sizes = (ordinary_size(magnitude(t)) for t in plain if t.is_floating_point())
            self._scales[key[0]] = max(sizes, default=0.0)
        return self._scales[key[0]]

    @functools.cached_property
    def _eager_values(self) -> dict[Key, Any]:
        return self.eager.including(list(self.eager.changes), self.trial.state)

    @functools.cached_property
    def _before(self) -> dict[Key, torch.Tensor]:
        """What the tensors and numbers that eager changes were before the call."""
        values = Observation().including(list(self.eager.changes), self.trial.state)
        return {k: v for k, v in values.items() if comparable(v, self._eager_values.get(k))}

    def depending_on_chance(self, variant: Variant, seen: Observation) -> tuple[set[Key], set[Key]]:
        """What comes out otherwise when the generators start elsewhere: in eager, and compiled."""
        eager: set[Key] = set()
        compiled: set[Key] = set()
        for seed in _SEEDS:
            self._reseed(seed)  # The run that follows puts the generators back.
            eager |= self._unequal(self.eager, self.observe(self.trial.subject.reference))
            self._reseed(seed)
            compiled |= self._unequal(seen, self.observe(variant))
        # Where a generator ends up follows the seed, whether or not anything else does.
        streams = {("state", stream.name) for stream in self.trial.state.streams} | {GENERATORS}
        return eager - streams, compiled - streams

    @functools.cached_property
    def _unsteady(self) -> set[Key]:
        """What depends on the clock, on uninitialised memory or on state out of reach."""
        again = self.observe(self.trial.subject.reference)
        return self._unequal(self.eager, again)

    def _unequal(self, first: Observation, second: Observation) -> set[Key]:
        pairs = self._pairs(first, second).items()
        return differing({key: compare(key[1], key[0], *pair) for key, pair in pairs})

    def _pairs(self, first: Observation, second: Observation) -> Pairs:
        changed = list(first.changes | second.changes)
        left, right = (each.including(changed, self.trial.state) for each in (first, second))
        pairs = {}
        for key in filter(self._is_shared, left | right):
            # No gradient and zeros say the same, except in `.grad`, where an optimizer tells.
            present = left[key] if key in left else right[key]
            absent = torch.zeros_like(present) if key[1].startswith("grad(") else "absent"
            pair = left.get(key, absent), right.get(key, absent)
            same_outline = all(isinstance(each, Outline) for each in pair) and pair[0] == pair[1]
            about_another = key[0] == "aliasing" or key[1].startswith("type(")
            if not same_outline and (not about_another or (key in left and key in right)):
                pairs[key] = pair
        return pairs

    def _is_shared(self, key: Key) -> bool:
        """Another callable has parameters and state of its own, which have no counterpart."""
        if self.trial.subject.against is None or key[0] in ("output", "aliasing"):
            return True
        name = key[1][5:-1] if key[1].startswith("grad(") else key[1]
        owners = (name[: part.start()] for part in re.finditer(r"[.\[]|$", name))
        return not self.trial.shared_names.isdisjoint(owners)

    def _reseed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        reached = (value for _, value in self.trial.state.objects.values())
        for generator in (*devices.generators(), *reached):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)


def has_float64_attention(device: torch.device) -> bool:
    """Whether its fused attention does. If not, the reference would keep that kernel's rounding."""
    return device.type == "cpu"


def differing(verdicts: dict[Key, Comparison]) -> set[Key]:
    return {key for key, each in verdicts.items() if each.agreement == "different"}


def _is_stuck(before: torch.Tensor, eager: Any, compiled: Any) -> bool:
    """Whether eager moves many elements and compiled code none, however small the steps are."""
    if not comparable(before, compiled) or distance(compiled, before).any():
        return False
    moved = int(distance(eager, before).count_nonzero())
    return moved >= _FEWEST_STUCK and moved > 0.75 * before.numel()


def _is_all_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.numel() and value.isnan().all())


def _outline(value: Any) -> object:
    return value.shape if isinstance(value, torch.Tensor) else value


def _shaped_like(value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == tensor.shape
