"""One call, taken apart into the tensors that a graph gets and the key that picks the graph.

The key has the call's structure, which tensors are the same object, and each tensor's dtype, device
and `requires_grad`. The static hasher adds shapes and strides. The dynamic one adds the rank, the
stride order and which sizes are 0 or 1. A static argument counts by type and value, so `1`, `1.0`
and `True` differ.

A function that changes an input which shares storage with another, or that depends on a storage
offset, is also compiled for those exact sizes and offsets.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jitlab.aot.static_keys import StaticKey
from jitlab.core.report.guards import Change, GuardGroup
from jitlab.core.torch_api.aot.source_tracker import AotError
from jitlab.core.torch_api.aot.tracing import pytree

STRUCTURE = "the structure of `{}`"
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Fact(NamedTuple):
    """One part of a cache key."""

    source: str
    cause: Change
    subject: str
    """What it is about, in words, with `{}` for the source."""
    value: object
    group: GuardGroup = "argument"


Key = tuple[Fact, ...]


class Parameters:
    """The names of a function's parameters, and which of them are static."""

    def __init__(self, function: Callable[..., Any], static: frozenset[int]) -> None:
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Most of torch's operators have no signature.
            declared = []
        self.positional = [each.name for each in declared if each.kind in _POSITIONAL]
        self.rest = next((each.name for each in declared if each.kind == each.VAR_POSITIONAL), "")
        self.static = static
        if (
            declared
            and not self.rest
            and (beyond := [i for i in static if i >= len(self.positional)])
        ):
            raise AotError(
                f"`static_argnums` has {beyond[0]}, but the function's positional parameters are "
                f"({', '.join(self.positional)}), counted from 0."
            )

    def name(self, place: int | str) -> str:
        if isinstance(place, str):
            return place
        if place < len(self.positional):
            return self.positional[place]
        return f"{self.rest or 'args'}[{place - len(self.positional)}]"

    def position(self, place: int | str) -> int | None:
        if isinstance(place, int):
            return place
        return self.positional.index(place) if place in self.positional else None


class AotCall:
    """A call's tensors and cache key. With `dynamic`, a shape counts only by how it broadcasts."""

    def __init__(
        self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any], dynamic: bool
    ) -> None:
        self._parameters = parameters
        self._arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        self._indices: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        """A tensor that is passed twice is here once."""
        self.names: list[str] = []
        self.dynamic: list[bool] = []
        self.facts = list(_global_state())
        passed = ", ".join(f"{p}=" if isinstance(p, str) else "_" for p in self._arguments)
        self.facts.append(Fact("arguments", "keys", "the form of the call", f"({passed})"))
        for place, value in self._arguments.items():
            if self._is_static(place):
                self._add_static(parameters.name(place), value)
            else:
                self._add_tensors(place, value, dynamic)

    def _is_static(self, place: int | str) -> bool:
        return self._parameters.position(place) in self._parameters.static

    def _add_static(self, name: str, value: Any) -> None:
        if any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value)):
            raise AotError(
                f"The static argument `{name}` holds a tensor, whose data cannot be a cache key. "
                "Pass tensors in arguments that are not in `static_argnums`."
            )
        try:
            hash(value)
        except TypeError as error:
            raise AotError(
                f"The static argument `{name}` cannot be a cache key ({error}). Pass a hashable "
                "value, such as a tuple for a list, or a frozen dataclass for a dict."
            ) from None
        self.facts.append(Fact(name, "value", "`{}`", StaticKey.of(value)))

    def _add_tensors(self, place: int | str, value: Any, dynamic: bool) -> None:
        name = self._parameters.name(place)
        leaves, structure = pytree.tree_flatten_with_path(value)
        form = _form(structure, tuple(leaf is None for _, leaf in leaves))
        self.facts.append(Fact(name, "type", STRUCTURE, form))
        for path, leaf in leaves:
            inner = name + pytree.keystr(path)
            if isinstance(leaf, torch.Tensor):
                self.add_tensor(inner, leaf, dynamic)
            elif leaf is not None:
                beside_tensors = any(isinstance(other, torch.Tensor) for _, other in leaves)
                raise AotError(
                    f"`{inner}` is of type {type(leaf).__name__}, not a tensor, so its first "
                    f"value would be compiled in for good. {self._way_out(place, beside_tensors)}"
                )

    def _way_out(self, place: int | str, beside_tensors: bool) -> str:
        position = self._parameters.position(place)
        if beside_tensors:
            return "Pass it as a tensor, or as an argument of its own that is in `static_argnums`."
        if position is None:
            return (
                "Pass it as a tensor, bind it with `functools.partial`, or make it a positional "
                "parameter that is in `static_argnums`."
            )
        wanted = tuple(sorted({*self._parameters.static, position}))
        return f"Pass it as a tensor, or use `static_argnums={wanted}` to compile once per value."

    def add_tensor(
        self, name: str, tensor: torch.Tensor, dynamic: bool, group: GuardGroup = "argument"
    ) -> None:
        if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_nested:
            plain = type(tensor) in _PLAIN_TENSORS
            kind = (
                ("nested" if tensor.is_nested else tensor.layout)
                if plain
                else type(tensor).__name__
            )
            raise AotError(
                f"`{name}` is a {kind} tensor, and `jitlab.aot` takes only plain dense ones. "
                "Convert it, or use `jitlab.jit`."
            )
        index = self._indices.setdefault(id(tensor), len(self.tensors))
        if index < len(self.tensors):
            same = f"`{self.names[index]}`"
            self.facts.append(Fact(name, "aliasing", "the tensor that `{}` repeats", same, group))
            return
        self.tensors.append(tensor)
        self.names.append(name)
        self.dynamic.append(dynamic)
        self.facts += (Fact(name, *aspect, group) for aspect in _aspects(tensor, dynamic))

    def stand_in(self, value: Any, tensors: Sequence[torch.Tensor]) -> Any:
        """`value`, with `tensors` in the place of this call's own."""
        return pytree.tree_map_only(torch.Tensor, lambda t: tensors[self._indices[id(t)]], value)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = {
            place: value if self._is_static(place) else self.stand_in(value, tensors)
            for place, value in self._arguments.items()
        }
        args = tuple(value for place, value in given.items() if isinstance(place, int))
        return args, {place: value for place, value in given.items() if isinstance(place, str)}


@functools.lru_cache(maxsize=256)
def _form(structure: pytree.TreeSpec, absent: tuple[bool, ...]) -> StaticKey:
    """The nesting of an argument, with `_` for each tensor, as in `(_, None)`."""
    outline = pytree.tree_unflatten([None if gap else ... for gap in absent], structure)
    return StaticKey((structure, absent), repr(outline).replace("Ellipsis", "_"))


def _aspects(tensor: torch.Tensor, dynamic: bool) -> Iterator[tuple[Change, str, Hashable]]:
    shape, strides = tuple(tensor.shape), tensor.stride()
    yield "dtype", "`{}.dtype`", tensor.dtype
    yield "device", "`{}.device`", tensor.device
    yield "requires-grad", "`{}.requires_grad`", tensor.requires_grad
    yield "rank", "`{}.ndim`", len(shape)
    if dynamic:
        pattern = ", ".join(str(size) if size < 2 else "any" for size in shape)
        stepped = [dim for dim, size in enumerate(shape) if size > 1]
        yield "size", "the broadcast pattern of `{}`", f"({pattern})"
        yield (
            "stride",
            "the stride order of `{}`",
            tuple(sorted(stepped, key=lambda d: -strides[d])),
        )
    else:
        yield "size", "`{}.shape`", shape
        yield "stride", "`{}.stride()`", strides
    if tensor.is_conj():
        yield "other", "`{}.is_conj()`", True
    if tensor.is_neg():
        yield "other", "`{}.is_neg()`", True


def _global_state() -> Iterator[Fact]:
    state: dict[str, Hashable] = {
        "grad mode": "on" if torch.is_grad_enabled() else "off",
        "inference mode": "on" if torch.is_inference_mode_enabled() else "off",
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "deterministic mode": "on" if torch.are_deterministic_algorithms_enabled() else "off",
    }
    for device in ("cpu", "cuda", "mps", "xpu"):
        if torch.is_autocast_enabled(device):
            state[f"autocast on {device}"] = torch.get_autocast_dtype(device)
    return (Fact("torch", "state", name, value, "torch") for name, value in state.items())
