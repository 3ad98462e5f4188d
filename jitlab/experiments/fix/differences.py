"""In what the original and a changed program differ, in one call."""

import re
from typing import Any

import torch

from jitlab.core.errors import first_line
from jitlab.core.measure.correctness.compare_runs import Pairs, RunComparer, differing
from jitlab.core.measure.correctness.compare_values import comparable
from jitlab.core.measure.correctness.run_once import GENERATORS, Key, Observation
from jitlab.core.measure.correctness.tolerance import distance, largest, magnitude
from jitlab.core.report.measurements import Comparison
from jitlab.experiments.fix.printed import NUMBER

Differences = dict[object, str]
"""For each thing that differs, words that go on from the probe's name."""

_LEAST_GRADIENT = 0.05
"""The gradients that are sent back are near one, and saturation leaves only their rounding."""


def of_a_given_call(comparer: RunComparer, seen: Observation, is_edited: bool) -> str:
    """One sentence on what rules a change out, so that it is not even offered."""
    if error := seen.error or seen.backward_error:
        return f"It raises {first_line(error).rstrip('.')}."
    verdicts = comparer.verdicts(seen)
    keys = _differing(verdicts)
    if is_edited and keys:
        pairs = comparer.pairs(comparer.eager, seen, keys)
        keys -= {key for key, pair in pairs.items() if _is_worth_offering(key, *pair)}
    if keys:
        return next(each.text for key, each in verdicts.items() if key in keys)
    outputs = [each for each in verdicts.values() if each.aspect == "output"]
    if outputs and all(each.agreement == "not-comparable" for each in outputs):
        return f"Its results cannot be compared with eager's. {outputs[0].text}"
    return ""


def _differing(verdicts: dict[Key, Comparison]) -> set[Key]:
    return differing(verdicts) - {GENERATORS}  # The compiler drops a draw that nothing uses.


def _is_worth_offering(key: Key, eager: object, compiled: object) -> bool:
    """Whether an edit only gives a copy, or zeros for no gradient."""
    if key[0] == "gradient" and isinstance(eager, str):
        return isinstance(compiled, torch.Tensor) and not compiled.any()
    return key[0] == "aliasing"


def of_errors(first: Exception | None, second: Exception | None) -> Differences:
    if second and not first:
        return {"error": f"it raises, and the original does not: {first_line(second)}"}
    if first and not second:
        return {"error": f"it does not raise {first_line(first)}"}
    said = [(type(each), NUMBER.sub("", first_line(each))) for each in (first, second) if each]
    if first and second and said[0] != said[1]:
        return {"error": f"it raises {first_line(second)}, and not {first_line(first)}"}
    return {}


def of_values(comparer: RunComparer, seen: Observation, slight: float) -> Differences:
    """A difference of under `slight` of a value's size is left out."""
    verdicts = comparer.verdicts(seen)
    keys = _differing(verdicts)
    if slight and keys:
        pairs = comparer.pairs(comparer.eager, seen)
        keys = {key for key in keys if not _is_within(slight, key, pairs)}
    return {key: _worded(each.text) for key, each in verdicts.items() if key in keys}


def _worded(text: str) -> str:
    # The probe's result is a dict of what the user would call each value.
    text = re.sub(r"""result\[(['"])(.*?)\1\]""", r"\2", text)
    text = text.replace(" compiled", " with the change").replace("in eager", "without it")
    return text[0].lower() + text[1:]


def _is_within(share: float, key: Key, pairs: Pairs) -> bool:
    """A gradient is measured against the largest of all, and any other value against itself."""
    eager, compiled = pairs[key]
    if not (comparable(eager, compiled) and eager.is_floating_point()):
        return False
    size = _size(eager)
    if _is_gradient(key):
        size = max(_LEAST_GRADIENT, *(_size(pairs[k][0]) for k in pairs if _is_gradient(k)))
    return float(distance(compiled, eager).max()) <= share * size


def _is_gradient(key: Key) -> bool:
    return "grad(" in key[1]


def _size(value: Any) -> float:
    return largest(magnitude(value)) if isinstance(value, torch.Tensor) else 0.0
