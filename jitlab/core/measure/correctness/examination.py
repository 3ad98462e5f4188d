"""One compiled run of a call, held against eager, and the verdict that follows."""

import gc
from collections.abc import Callable

import torch

from jitlab.core.errors import first_line
from jitlab.core.measure.correctness.compare_runs import RunComparer, differing
from jitlab.core.measure.correctness.compare_values import excuse
from jitlab.core.measure.correctness.run_once import GENERATORS, Key, awaits_gradient
from jitlab.core.report.measurements import (
    NOTHING_COMPILED,
    Check,
    CheckOutcome,
    Comparison,
    Culprit,
)
from jitlab.core.torch_api import compiled_calls
from jitlab.core.trials.subject import Options, Variant
from jitlab.core.trials.trial import silence

_UNREMARKABLE = 1e-5
"""A difference that `torch.testing.assert_close` passes in any case."""
_FEW = 0.1
"""The part of the stepped parameters that may be lost in rounding, in a check that passes."""

ONE_NODE = Culprit(
    "aotautograd",
    "AOTAutograd makes the whole graph one autograd node, so no gradient passes from one of its "
    "outputs through another.",
    "Split the function at that tensor, or take its gradient with a hook inside the function, or "
    'use `backend="eager"`.',
)


class Examination:
    """One compiled run of the call, and what follows from it. `options` are the variant's."""

    def __init__(
        self,
        comparer: RunComparer,
        variant: Variant,
        options: Options | None = None,
        after_run: Callable[[], object] = lambda: None,
    ) -> None:
        self.comparer, self.variant = comparer, variant
        self._subject = comparer.trial.subject
        self.options = self._subject.options if options is None else options
        graphs = compiled_calls.graphs_made()
        with compiled_calls.cache_lookups() as hits:
            self.seen = comparer.observe(variant)
        after_run()
        self._ran_compiled = compiled_calls.graphs_made() > graphs or any(hits)
        self._ran_compiled |= self._subject.is_shipped
        with silence():
            self._verdicts = comparer.verdicts(self.seen)
        self._notes: list[str] = []

    @property
    def differs(self) -> bool:
        return bool(differing(self._verdicts))

    def conclude(self) -> Check:
        comparer, eager, seen = self.comparer, self.comparer.eager, self.seen
        cut = [] if seen.error else [name for name in eager.feeders if name not in seen.feeders]
        if self.differs and comparer.random and not (seen.error or seen.backward_error):
            self._allow_for_chance()
        comparisons = list(self._verdicts.values())
        for name, strides in eager.strides.items():
            if not self.differs and seen.strides.get(name, strides) != strides:
                self._notes.append(
                    f"`{name}` has the strides {seen.strides[name]} compiled and {strides} in "
                    "eager, so a `view` of it that works in one may fail in the other."
                )
        doubts = [] if self.differs else self._doubts()
        outcome: CheckOutcome = "inconclusive" if doubts else "match"
        caveats = [*doubts, *comparer.trial.state.caveats]
        if eager.backward_error and not any(each.aspect == "gradient" for each in comparisons):
            why = first_line(eager.backward_error)
            # A training step has run its own backward, and there is no other to compare.
            if not comparer.trial.runs_backward:
                caveats.append(f"Gradients were not compared, as backward raises in eager: {why}")
        if self.differs and (error := comparer.float64_error):
            why = first_line(error)
            caveats.append(f"This may be rounding, as the float64 reference failed: {why}")
        return Check(
            target=self._subject.name,
            backend=self._subject.backend,
            ok=not (self.differs or doubts),
            outcome="mismatch" if self.differs else outcome,
            comparisons=comparisons,
            cut_outputs=cut,
            notes=self._notes + _remarks(comparisons, bool(doubts)),
            caveats=caveats,
            location=comparer.trial.location,
            call=comparer.trial.describe(),
            private=not self._subject.parts,
        )

    def _doubts(self) -> list[str]:
        """Why a fault could have gone unseen."""
        if not self._ran_compiled:
            return [NOTHING_COMPILED]
        excused = {k: v for k, v in self._verdicts.items() if v.agreement == "not-comparable"}
        lost = [key for key in excused if key in self.comparer.lost]
        # Adam makes a whole step of a gradient that rounding decides, in eager too. Where that
        # drowns only a few tensors, the others still show whether the step is right.
        optimizers = self.comparer.optimizers
        stepped = optimizers.step_precision
        if sum(name in stepped for _, name in lost) <= _FEW * len(stepped):
            lost = [key for key in lost if not optimizers.holds(key[1])]
        if lost:
            return [_with_the_rest([excused[key] for key in lost])]
        values = {key for key in self._verdicts if key[0] != "aliasing"}
        results = {key for key in values if self._is_numeric_output(key)} or values
        returned = self.comparer.eager.values.get(("output", "result"))
        if not results or (len(values) == 1 and isinstance(returned, str) and returned == "None"):
            return ["The call returns nothing and changes nothing that can be compared."]
        if results <= excused.keys():
            return [_with_the_rest([excused[key] for key in excused if key in results])]
        return []

    def _is_numeric_output(self, key: Key) -> bool:
        return key[0] == "output" and isinstance(self.comparer.eager.values.get(key), torch.Tensor)

    def look_for_awaited_gradients(self, result: Check) -> None:
        """Make `result` a mismatch if the program asks for the gradient of a cut output."""
        if not result.cut_outputs or not self.comparer.backward:
            return
        # An earlier call's output that is still alive shows what the program does with it.
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        awaited = {(type(t.grad_fn), t.output_nr) for t in tensors if awaits_gradient(t)}
        for name in result.cut_outputs:
            if name in self.comparer.eager.awaited or self.seen.sources.get(name) in awaited:
                result.comparisons.append(cut_gradient(name))
                result.ok, result.outcome = False, "mismatch"
                result.culprit = result.culprit or ONE_NODE

    @property
    def wrong(self) -> set[Key]:
        return differing(self._verdicts)

    def _allow_for_chance(self) -> None:
        comparer, subject = self.comparer, self._subject
        streams = {("state", stream.name) for stream in comparer.trial.state.own_streams}
        keys = differing(self._verdicts) - streams
        in_eager, compiled = comparer.depending_on_chance(self.variant, self.seen)
        # If the seed changes nothing, the call sets its own, and any value may be a random one.
        if in_eager | compiled:
            # What follows the seed in eager alone is frozen, and so is wrong. Inductor does drop a
            # draw that nothing uses, which leaves the generator alone.
            frozen = keys & (in_eager - compiled)
            keys &= compiled if frozen and not compiled else in_eager | compiled | {GENERATORS}
        if not keys:
            return
        # Inductor has a generator of its own, so equal end states would prove nothing of it.
        variant, seen, options = self.variant, self.seen, self.options
        if options.get("backend", "inductor") == "inductor":
            settings = {**(options.get("options") or {}), "fallback_random": True}
            options = {k: v for k, v in options.items() if k != "mode"} | {
                "backend": "inductor",
                "options": settings,
            }
            variant = subject.variant(options)
            seen = comparer.observe(variant)
        others = comparer.verdicts(seen)
        for key in keys:
            if key in others and (
                seen.streams == comparer.eager.streams or key not in differing(others)
            ):
                self._verdicts[key] = others[key]
            elif key not in others and not (seen.error or seen.backward_error):
                del self._verdicts[key]  # On eager's stream there is nothing to tell apart.
            else:
                excuse(self._verdicts[key], "compiled code draws other random numbers than eager")
        if variant is not self.variant and any(
            self._verdicts.get(key) is others.get(key) for key in keys
        ):
            self._notes.append(
                "The call has random ops, and Inductor draws other numbers than eager from the "
                "same seed. That is no bug. What depends on them was compared on eager's stream, "
                "in a second compile with `fallback_random=True`."
            )
        if keys & differing(self._verdicts):
            self.variant, self.seen, self.options = variant, seen, options


def cut_gradient(name: str) -> Comparison:
    """The difference for a cut output whose gradient is asked for."""
    text = (
        f"The gradient of `{name}` is asked for, but in eager other outputs are computed from "
        "it, and compiled, none of their gradient reaches it: its `.grad` is None or too small."
    )
    return Comparison(f"{name}.grad", "gradient", "different", text)


def _with_the_rest(alike: list[Comparison]) -> str:
    """The text of the first, and the number of the others."""
    return alike[0].text + (f" The same goes for {len(alike) - 1} more." if alike[1:] else "")


def _remarks(comparisons: list[Comparison], inconclusive: bool) -> list[str]:
    """What is right, but would mislead a comparison made by hand."""
    remarks = []
    if changed := [f"`{each.subject}`" for each in comparisons if each.aspect == "mutation"]:
        names = ", ".join(changed[:3]) + (f" and {len(changed) - 3} more" if changed[3:] else "")
        remarks.append(f"The call mutates {names}. Each side started from the same values.")
    rounded = [each for each in comparisons if each.agreement == "rounding"]
    for found in (
        [each for each in rounded if (each.max_error or 0) > _UNREMARKABLE],
        [each for each in comparisons if each.agreement == "not-comparable" and not inconclusive],
    ):
        if found:
            remarks.append(_with_the_rest(found))
    return remarks
