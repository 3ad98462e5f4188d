"""Calls that the user has not made, with which a change is attacked before it is kept."""

import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from jitlab.core.measure.correctness.run_once import cotangent, differentiable
from jitlab.core.source.locations import is_library
from jitlab.core.torch_api.tensor_internals import has_plain_storage, tree_leaves, tree_map_only
from jitlab.core.trials.trial import Trial
from jitlab.experiments.fix.made_up import OTHER_VALUES

Mode = Callable[[Trial], contextlib.AbstractContextManager[Any]]
Value = Callable[[int, torch.Tensor], torch.Tensor]
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_FLAGS = "With every flag switched over"
_OTHER_SIDE = "On the other side of the branch"
_MOST_ALONE = 3
"""So many arguments are also varied one at a time."""


class Probe(NamedTuple):
    name: str
    """It begins a sentence."""
    value: Value | None = None
    """What becomes of each tensor among the arguments, given its number."""
    rows: Callable[[int], list[int]] | None = None
    """Which rows are taken of each argument that is as long as the first."""
    mode: Mode = lambda trial: nullcontext()
    other_numbers: bool = False
    other_flags: bool = False
    all_trained: bool = False
    in_compiled: bool = True
    """Whether it is worth a compile of its own. An edit gets every probe in eager."""
    can_be_blended: bool = False
    """It has the given call's forms and finite values, so there are inputs between two such."""

    def varied(self, number: int, tensor: torch.Tensor) -> torch.Tensor:
        return self.value(number, tensor) if self.value else tensor

    def call(self, trial: Trial, fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
        """All that the varied call gives, by name. An absent gradient is None, and not zeros."""
        given = list({id(t): t for t in tree_leaves((args, kwargs)) if _is_data(t)}.values())
        length = next((len(each) for each in given if each.dim()), None)
        made = {id(each): self._argument(n, each, length) for n, each in enumerate(given)}
        if self.value and not given:
            self._vary_state(trial)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), (args, kwargs))
        if self.other_numbers:
            args, kwargs = tree_map_only(float, lambda each: each * 0.75, (args, kwargs))
            for attributes, name in _attributes(_modules(trial), float):
                attributes[name] *= 0.75
        if self.other_flags:
            args, kwargs = tree_map_only(bool, operator.not_, (args, kwargs))
        found: dict[str, Any] = {f"argument {n}": each for n, each in enumerate(made.values(), 1)}
        leaves = {name: each for name, each in found.items() if each.requires_grad}
        for name, held in trial.state.tensors:
            is_parameter = isinstance(held, torch.nn.Parameter) and held.is_floating_point()
            if held.is_leaf and (held.requires_grad or (self.all_trained and is_parameter)):
                leaves[name] = held.requires_grad_()
        with self.mode(trial), _flags_switched(trial) if self.other_flags else nullcontext():
            found["result"] = result = fn(*args, **kwargs)
        roots = differentiable(result, trial.state.objects)
        found["what requires grad"] = ", ".join(roots) or "nothing"
        gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if roots and leaves and not trial.runs_backward:
            sent = [cotangent(name, root) for name, root in roots.items()]
            with trial.backward_autocast():
                gradients = trial.backward([*roots.values()], [*leaves.values()], sent)
        return found | {f"grad({n})": each for n, each in zip(leaves, gradients, strict=True)}

    def _argument(self, number: int, tensor: torch.Tensor, length: int | None) -> torch.Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            new = tensor.detach().clone()
            if self.rows and tensor.dim() and len(tensor) == length:
                new = new[self.rows(length or 0)]
            new = self.varied(number, new)
            if not new.is_floating_point():
                return new
            new.requires_grad_(tensor.requires_grad or self.all_trained)
            # Code may write to an argument that is computed, and not to a leaf.
            return new if tensor.is_leaf and not self.all_trained else new.clone()

    def _vary_state(self, trial: Trial) -> None:
        """A statement has no arguments, and finds its inputs among the variables."""
        for number, (name, tensor) in enumerate(trial.state.tensors):
            if _is_data(tensor) and name not in trial.state.buffers:
                tensor.data = self.varied(number, tensor.detach().clone())


def _is_data(value: Any) -> bool:
    return type(value) is torch.Tensor and has_plain_storage(value)


def _modules(trial: Trial) -> Iterator[torch.nn.Module]:
    reached = (value for _, value in trial.state.objects.values())
    return (each for each in reached if issubclass(type(each), torch.nn.Module))


def _attributes(objects: Iterable[object], kind: type) -> Iterator[tuple[dict[str, Any], str]]:
    for attributes in map(vars, objects):
        found = (name for name, each in attributes.items() if type(each) is kind)
        yield from ((attributes, name) for name in found if name != "training" and name[0] != "_")


@contextlib.contextmanager
def _flags_switched(trial: Trial) -> Iterator[None]:
    """Reverses each bool that the user's modules hold, or that their functions default to."""
    for module in (each for each in _modules(trial) if not _is_torchs(type(each))):
        # A kernel trusts these to fit the weights: an LSTM's writes past its buffers otherwise.
        bases = filter(_is_torchs, type(module).__mro__)
        fixed = {name for base in bases for name in getattr(base, "__constants__", ())}
        for attributes, name in _attributes([module], bool):
            attributes[name] ^= name not in fixed
    reached = (value for _, value in trial.state.objects.values())
    with contextlib.ExitStack() as undo:
        for function in (each for each in reached if type(each) is types.FunctionType):
            for name in () if is_library(function.__code__.co_filename) else _DEFAULTS:
                undo.callback(setattr, function, name, defaults := getattr(function, name))
                setattr(function, name, tree_map_only(bool, operator.not_, defaults))
        yield


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _other_phase(trial: Trial) -> contextlib.AbstractContextManager[Any]:
    """Evaluation with no gradients in the place of training, or the other way round."""
    was_training = any(each.training for each in _modules(trial))
    for module in _modules(trial):
        module.training = not was_training
    is_evaluated = was_training or (torch.is_grad_enabled() and not [*_modules(trial)])
    return torch.no_grad() if is_evaluated else torch.enable_grad()


def _autocast(trial: Trial) -> contextlib.AbstractContextManager[Any]:
    device = trial.device.type
    return torch.autocast(device, torch.bfloat16, not torch.is_autocast_enabled(device))


def _double(trial: Trial) -> contextlib.AbstractContextManager[Any]:
    for _, tensor in trial.state.tensors:
        if tensor.dtype == torch.float32 and tensor.is_leaf and has_plain_storage(tensor):
            tensor.data, tensor.grad = tensor.data.double(), None
    return nullcontext()


def _in_all(change: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    return lambda _, tensor: change(tensor)


def _in_one(only: int, change: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    return lambda number, tensor: change(tensor) if number == only else tensor


def _cast(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor


def _transposed_in_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


GIVEN = Probe("In the given call", can_be_blended=True)
OF_VALUES = [
    GIVEN,
    *(
        Probe(f"For {name}", _in_all(change), can_be_blended=name != "a NaN")
        for name, change in OTHER_VALUES.items()
    ),
]
"""These can use the given call's graphs."""
AUTOCAST = Probe("With autocast switched over", mode=_autocast)
_OTHER_PHASE = Probe("With training and gradients switched over", mode=_other_phase)
_EMPTY = Probe("For an empty batch", rows=lambda length: [])
_ALL_TRAINED = Probe("If all arguments and parameters require grad", all_trained=True)
"""It is compiled too: what crosses a break gets zeros for no gradient, and edits move breaks."""
_OF_FORMS = [
    _OTHER_PHASE,
    Probe("For a larger batch", rows=lambda length: [*range(length), *range(length)[::-1]]),
    _EMPTY,
    Probe("For a batch of one", rows=lambda length: [0][:length], in_compiled=False),
    AUTOCAST,
    Probe("In float64", _in_all(_cast(torch.float64)), mode=_double, in_compiled=False),
    Probe("For integers", _in_all(_cast(torch.int64)), in_compiled=False),
    Probe("For bools", _in_all(_cast(torch.bool)), in_compiled=False),
    _ALL_TRAINED,
    _ALL_TRAINED._replace(
        name=f"{_ALL_TRAINED.name}, and the arguments are negated", value=_in_all(torch.negative)
    ),
]
ON_THE_OTHER_SIDE = [
    Probe(_OTHER_SIDE),
    *(
        each._replace(name=f"{_OTHER_SIDE}, {each.name.lower()}")
        for each in (_OTHER_PHASE, _EMPTY, _ALL_TRAINED)
    ),
]
"""These are for two programs in which a test has been reversed."""


def all_probes(tensors: int, has_traced_bodies: bool) -> Iterator[Probe]:
    """Those for a call with so many `tensors` among its arguments."""
    alone = range(min(tensors, _MOST_ALONE) if tensors > 1 else 0)
    yield from OF_VALUES
    for number, name in itertools.product(alone, ("other values", "zeros")):
        value = _in_one(number, OTHER_VALUES[name])
        yield Probe(f"For {name} in argument {number + 1}", value, can_be_blended=True)
    yield Probe(_FLAGS, other_flags=True)
    for name in ("other values", "a NaN"):
        yield Probe(f"{_FLAGS} and {name}", _in_all(OTHER_VALUES[name]), other_flags=True)
    if not has_traced_bodies:
        yield from _OF_FORMS
        return
    # Such a body raises while it is traced if its sides differ in form, or a float is a symbol.
    yield Probe("When a Python float changes", other_numbers=True)
    yield Probe("For other strides", _in_all(_transposed_in_memory))
    for number in alone:
        yield Probe(f"With argument {number + 1} in float64", _in_one(number, _cast(torch.float64)))
    yield from (each._replace(in_compiled=True) if each.value else each for each in _OF_FORMS)
