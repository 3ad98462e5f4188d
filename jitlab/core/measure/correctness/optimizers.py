"""What a check must know of optimizers, which turn the smallest rounding errors into steps."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from jitlab.core.measure.correctness.compare_values import comparable
from jitlab.core.measure.correctness.run_once import Key
from jitlab.core.measure.correctness.tolerance import largest, magnitude
from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.pieces import Holder, is_dense
from jitlab.core.trials.state.snapshot import Snapshot

_FLOAT32_GAP = 4e-8
"""How far float32 may be from a number just below 1, such as `beta**step`."""
_ZERO = 1e-11
"""Below this part of the largest gradient, one that was computed in float64 is zero."""


class Optimizers:
    """The optimizers in a call's reach. Their tensors go by the names in the snapshot."""

    def __init__(self, state: Snapshot) -> None:
        self._state = state
        objects = state.objects.values()
        self._found = {n: each for n, each in objects if isinstance(each, torch.optim.Optimizer)}
        self.step_precision: dict[str, float] = {}
        """The relative error that each parameter's step may have."""
        for optimizer in self._found.values():
            for group in optimizer.param_groups:
                for parameter in filter(self._name, group["params"]):
                    precision = _step_precision(optimizer, group, parameter)
                    self.step_precision[self._name(parameter)] = precision
        self._parameter_of = {name: name for name in self.step_precision}
        self._zero: dict[str, torch.Tensor] = {}
        self._noisy: dict[str, torch.Tensor] = {}

    def _name(self, value: Any) -> str:
        return self._state.objects.get(id(value), ("",))[0]

    def holds(self, name: str) -> bool:
        """Whether `name` is a parameter that is stepped, or a tensor of an optimizer's state."""
        return name in self._parameter_of

    def are_set_up_by(self, changes: Iterable[object]) -> bool:
        """Whether the `changes` of a run give an optimizer its first state."""
        empty = {id(each.state) for each in self._found.values() if not each.state}
        return any(isinstance(each, Holder) and id(each.owner) in empty for each in changes)

    def gradient_of(self, name: str) -> Key:
        """The key of the gradient from which `name` is stepped."""
        return "gradient", f"{self._parameter_of[name]}.grad"

    @contextlib.contextmanager
    def stepping_on(self, values: Mapping[Key, Any]) -> Iterator[None]:
        """Each step takes the gradients among `values` in the place of its own."""

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                given: Any = values.get(("gradient", f"{self._name(parameter)}.grad"))
                if comparable(own := parameter.grad, given) and is_dense(own):
                    own.detach().copy_(given)

        with register_optimizer_step_pre_hook(before_step):
            yield

    def stepped_by_noise(self, name: str) -> torch.Tensor | None:
        """The elements of `name` whose parameter's gradient is nothing but rounding error."""
        parameter = self._parameter_of.get(name, "")
        return self._noisy.get(parameter)

    @contextlib.contextmanager
    def watching(self, exact: bool) -> Iterator[None]:
        """Notes the gradients that a reference run steps with. Only the `exact` run finds zeros."""

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if not (exact or self._zero):
                return
            stepped = (p for group in optimizer.param_groups for p in group["params"])
            with tensor_internals.outside_dispatch_modes():
                grads = {self._name(p): p.grad for p in stepped if p.grad is not None}
                self._note({n: g for n, g in grads.items() if is_dense(g)}, exact)

        def after_step(*_: object) -> None:
            for name, optimizer in self._found.items():
                states = object_members.entries(f"{name}.state", optimizer.state, attributes=False)
                for parameter, (path, state) in zip(optimizer.state, states, strict=True):
                    for key, _value in object_members.entries(path, state, attributes=False):
                        self._parameter_of[key] = self._name(parameter)

        with contextlib.ExitStack() as hooks:
            if self._found:
                hooks.enter_context(register_optimizer_step_pre_hook(before_step))
                hooks.enter_context(register_optimizer_step_post_hook(after_step))
            yield

    def _note(self, gradients: dict[str, torch.Tensor], exact: bool) -> None:
        scale = max((largest(magnitude(each)) for each in gradients.values()), default=0.0)
        for name, gradient in gradients.items():
            size = magnitude(gradient).cpu()
            if exact:
                self._zero[name] = size <= _ZERO * scale
            if name in self._zero:
                # An unused row of an embedding is zero in every run, and so has no noise.
                self._noisy[name] = self._zero[name] & (size > 0) | self._noisy.get(name, False)


def _step_precision(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: Any
) -> float:
    """A compiled optimizer works out `1 - beta**step` in float32, and an eager one in Python."""
    beta = max((float(each) for each in group.get("betas", ()) if each < 1), default=0.9)
    precision = _FLOAT32_GAP / (1 - beta)
    if isinstance(optimizer, torch.optim.RAdam):
        # It takes the difference of two numbers near `2 / (1 - beta)`, to get about `step`.
        step = float(optimizer.state.get(parameter, {}).get("step", 0))
        return precision * max(1.0, 2 / (1 - beta) / max(step, 5.0))
    return precision
