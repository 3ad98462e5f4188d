"""What a run of a cell or script is compared by: its calls' results, variables and gradients."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from jitlab.core.measure.correctness.run_once import cotangent
from jitlab.core.targets.call_wrappers import untraced
from jitlab.core.trials.state.pieces import is_dense

_MOST_CALLS = 64
"""Of each target. Later ones show in the variables and in the last call's gradients."""
_MOST_ITEMS = 1000
_DEPTH = 4


def values_in(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of each tensor, gradient and plain value, by its path."""
    found: dict[str, Any] = {}
    for path, value in (pair for item in variables.items() for pair in _parts(*item)):
        if not isinstance(value, torch.Tensor):
            found[path] = value
        elif is_dense(value) and not torch.nn.parameter.is_lazy(value):
            found[path] = value.detach().clone()
            if value.requires_grad and (value.is_leaf or value.retains_grad):
                found[f"{path}.grad"] = None if value.grad is None else value.grad.clone()
    return found


def _parts(path: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    inner: Mapping[str, Any] = {}
    if isinstance(value, torch.Tensor | bool | int | float | str | None):
        yield path, value
    elif isinstance(value, np.generic | np.ndarray):
        yield path, value.copy() if value.ndim else value.item()
    elif isinstance(value, torch.nn.Module):
        inner = {f".{k}": v for k, v in (*value.named_parameters(), *value.named_buffers())}
        for prefix, module in value.named_modules():
            owner = f".{prefix}." if prefix else "."
            inner |= {owner + k: v for k, v in vars(module).items() if not k.startswith("_")}
    elif isinstance(value, torch.optim.Optimizer):
        inner = {".state": list(value.state.values())}
    elif isinstance(value, Mapping):
        inner = {f"[{key!r}]": each for key, each in value.items() if type(key) in (str, int)}
    elif isinstance(value, list | tuple | collections.deque):
        yield f"len({path})", len(value)
        inner = {f"[{n}]": each for n, each in zip(range(_MOST_ITEMS), value, strict=False)}
    if depth:
        for step, each in inner.items():
            yield from _parts(path + step, each, depth - 1)


class CallLog:
    """The calls that a program makes of its targets, apart from those within each other."""

    def __init__(self) -> None:
        self.results: dict[str, Any] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._last: dict[str, tuple[Callable[[], Any], Any, Any]] = {}
        self._is_inside = False

    @untraced
    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        self._is_inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_inside = False
        self._counts[name] += 1
        if self._counts[name] <= _MOST_CALLS:
            self.results |= values_in({f"call {self._counts[name]} of {name}": result})
        again = torch.set_grad_enabled(torch.is_grad_enabled())(lambda: function(*args, **kwargs))
        self._last[name] = again, (args, kwargs), result
        return result

    def repeat_last_calls(self) -> None:
        for again, _, _ in self._last.values():
            again()

    def gradients(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Those of each target's last result, where the program has not run its backward."""
        found: dict[str, Any] = {}
        for name, (_, arguments, result) in self._last.items():
            named = (*variables.items(), ("its arguments", arguments))
            inputs = _differentiable(pair for item in named for pair in _parts(*item))
            inputs = {path: each for path, each in inputs.items() if each.is_leaf}
            roots = _differentiable(_parts(name, result))
            if not (inputs and roots):
                continue
            sent = [cotangent(path, root) for path, root in roots.items()]
            try:
                gradients = torch.autograd.grad(
                    [*roots.values()], [*inputs.values()], sent, materialize_grads=True
                )
            except RuntimeError:  # The program's own backward has freed the graph.
                continue
            found |= {f"grad({name} by {p})": g for p, g in zip(inputs, gradients, strict=True)}
        return found


def _differentiable(parts: Iterator[tuple[str, Any]]) -> dict[str, torch.Tensor]:
    tensors = ((path, each) for path, each in parts if isinstance(each, torch.Tensor))
    return {path: each for path, each in tensors if each.requires_grad and is_dense(each)}
