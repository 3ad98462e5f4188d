"""Compares a previewed graph, run under Triton's interpreter, with eager.

jitlab keeps none of the user's tensors, so the inputs are normal floats and integers of 0 and 1.
Results that depend on random numbers are not compared.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from jitlab.core.measure.correctness.compare_values import (
    allow_for_rounding,
    comparable,
    compare,
    excuse,
)
from jitlab.core.measure.correctness.doubt import Doubt
from jitlab.core.measure.correctness.float64_reference import Float64Reference
from jitlab.core.measure.correctness.rounding_error import NOT_STEPPED
from jitlab.core.measure.correctness.rounding_samples import SAMPLES, Rerounding, Sample
from jitlab.core.replay import rebuild
from jitlab.core.replay.graph_spec import GraphSpec, Layout
from jitlab.core.replay.sample_inputs import all_finite, made_up
from jitlab.core.report.measurements import Aspect, Comparison

Seen = dict[tuple[str, Aspect], Any]


def against_eager(graph: GraphSpec, compiled: Callable[..., Any]) -> list[Comparison]:
    """Outputs, mutated inputs and gradients, on made-up inputs. `{N}` in a subject is input N."""
    eager = rebuild.module_of(graph.body)
    # Under a logarithm or a root, negative inputs would leave only NaNs to compare.
    positive = not all_finite(_observe(graph, eager, False).values())
    expected, actual = _observe(graph, eager, positive), _observe(graph, compiled, positive)
    reseeded = _observe(graph, eager, positive, seed=1)

    @functools.cache
    def reference(sample: Sample | None) -> tuple[Seen, float]:
        """The values in float64, or those of a sample of rounding, with its coarseness."""
        mode = Rerounding(sample) if sample else Float64Reference()
        return _observe(graph, eager, positive, mode=mode), getattr(mode, "coarser", 1)

    comparisons = []
    for key in expected | actual:
        pair: tuple[Any, Any] = expected.get(key), actual.get(key)
        comparison = compare(*key, *pair)
        if comparison.agreement == "different" and comparable(*pair):
            if compare(*key, pair[0], reseeded.get(key)).agreement != "equal":
                excuse(comparison, "it depends on random numbers, which a kernel draws differently")
            elif key in (exact := reference(None)[0]):
                doubt = Doubt(*pair)
                doubt.add_exact(exact[key], pair[1])
                for values, coarser in map(reference, SAMPLES):
                    doubt.add(values[key], coarser)
                allow_for_rounding(comparison, doubt.judge(pair[1], 1.0, NOT_STEPPED), doubt, *pair)
        comparisons.append(comparison)
    return comparisons


def _observe(
    graph: GraphSpec,
    function: Callable[..., Any],
    positive: bool,
    seed: int = 0,
    mode: Float64Reference | Rerounding | None = None,
) -> Seen:
    """Under a `Float64Reference`, the values are its float64 ones."""
    with mode or contextlib.nullcontext():
        seen = _run(graph, function, positive, seed)
    read = mode.of if isinstance(mode, Float64Reference) else torch.detach
    return {k: read(v) if isinstance(v, torch.Tensor) else v for k, v in seen.items()}


def _run(graph: GraphSpec, function: Callable[..., Any], positive: bool, seed: int) -> Seen:
    layouts = graph.example_inputs()
    before, inputs = made_up(layouts, positive), made_up(layouts, positive)
    leaves = {}
    for number, layout in enumerate(layouts):
        if isinstance(layout, Layout) and layout.requires_grad:
            leaves[number] = inputs[number].requires_grad_()
            inputs[number] = leaves[number] if layout.is_leaf else leaves[number].clone()

    torch.manual_seed(seed)
    with rebuild.modes_of(graph):
        outputs = list(function(*inputs))
    seen: Seen = {(f"output {n}", "output"): value for n, value in enumerate(outputs)}
    for number, (old, new) in enumerate(zip(before, inputs, strict=True)):
        if isinstance(new, torch.Tensor) and not torch.equal(old, new):
            seen[f"{{{number}}}", "mutation"] = new

    roots = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    if roots and leaves:
        sent = made_up(
            [Layout(r.shape, r.contiguous().stride(), r.dtype, "cpu") for r in roots], False
        )
        gradients = torch.autograd.grad(roots, [*leaves.values()], sent, materialize_grads=True)
        for number, gradient in zip(leaves, gradients, strict=True):
            seen[f"{{{number}}}.grad", "gradient"] = gradient
    return seen
