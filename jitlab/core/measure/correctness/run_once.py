"""Runs a call once, and writes down all that it returned and changed."""

import contextlib
import enum
import types
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from jitlab.core.measure.correctness import python_numbers, returned_values
from jitlab.core.measure.correctness.float64_reference import Float64Reference
from jitlab.core.measure.correctness.tolerance import spread
from jitlab.core.measure.correctness.unused_outputs import Sources, sources_of
from jitlab.core.report.measurements import Aspect
from jitlab.core.torch_api import cuda_graphs, tensor_internals
from jitlab.core.trials.state import object_members, pieces
from jitlab.core.trials.state.children import children, members
from jitlab.core.trials.state.reach import autograd_nodes
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial

Key = tuple[Aspect, str]
Named = tuple[str, torch.Tensor]
OnCompared = Callable[[Sequence[Any]], None]
"""Is given the call's own tensors, as each becomes a value that will be compared."""
GENERATORS: Key = ("state", "the random number generator")
TANGENT = "the tangent of "
NUMBERS = ("a number", "a list of numbers")
"""The phrases for the types that are compared as tensors, though their dtype is not known."""
_MOST_RETURNED = 1 << 24
"""Once compiled functions have returned this many elements, only some of the others are kept."""
_SPELT_OUT = (torch.dtype, torch.device, torch.layout, enum.Enum, type, bytearray)


class Outline(str):
    """The phrase for a container. It is worth a word only where the two sides' differ."""


ITERATOR = Outline("an iterator")


class _Listed(np.ndarray[Any, Any]):
    """The floats of a list, which are compared together."""


@dataclass
class Observation:
    """Each value is a private copy of a tensor, or a phrase that describes something else."""

    values: dict[Key, Any] = field(default_factory=dict)
    changes: dict[pieces.Restorable, dict[Key, Any]] = field(default_factory=dict)
    returned: dict[Key, Any] = field(default_factory=dict)
    """What compiled functions returned on the way, but for tensors that are in the result."""
    returned_differentiable: bool = False
    is_live: bool = False
    """Its tensors are the call's own, and hold only until the state next changes."""
    streams: list[object] = field(default_factory=list)
    """Where the random number generators stood afterwards."""
    drew: bool = False
    strides: dict[str, list[int]] = field(default_factory=dict)
    """Of each output, in the dimensions where they matter."""
    feeders: list[str] = field(default_factory=list)
    """See `feeders`."""
    awaited: list[str] = field(default_factory=list)
    """The outputs whose own gradient the call asks for."""
    sources: dict[str, tuple[type, int]] = field(default_factory=dict)
    """Each output's kind of autograd node, and its number among that node's outputs."""
    parameters: Sources = field(default_factory=dict)
    differentiable: bool = False
    error: Exception | None = None
    backward_error: Exception | None = None

    def including(self, changed: Sequence[pieces.Restorable], state: Snapshot) -> dict[Key, Any]:
        """All the values, with those of the pieces that only another run changed."""
        values: dict[Key, Any] = {}
        for piece in changed:
            if piece not in self.changes:
                found = _read(piece, state, None)
                values |= found if self.is_live else _copies(found, {})
        # A name that was rebound means its new tensor, whatever became of the old one.
        for piece in sorted(self.changes, key=lambda p: not isinstance(p, pieces.TensorData)):
            values |= self.changes[piece]
        return self.values | values | self.returned

    def copied(self) -> "Observation":
        """One that holds when the state is put back."""
        made: dict[object, torch.Tensor] = {}
        changes = {piece: _copies(values, made) for piece, values in self.changes.items()}
        values, returned = _copies(self.values, made), {**self.returned}
        return replace(self, values=values, changes=changes, returned=returned, is_live=False)

    def forget(self, keys: Collection[Key]) -> None:
        """Frees these values."""
        for values in (self.values, self.returned, *self.changes.values()):
            for key in values.keys() & keys:
                del values[key]


def observe(
    trial: Trial, variant: Variant, backward: bool, on_compared: OnCompared = lambda _: None
) -> Observation:
    """Run the call and put everything back."""
    with live_run(trial, variant, backward, on_compared=on_compared) as run:
        return run.copied()


@contextlib.contextmanager
def live_run(
    trial: Trial,
    variant: Variant,
    backward: bool,
    mode: tensor_internals.TorchDispatchMode | None = None,
    around: contextlib.AbstractContextManager[None] | None = None,
    on_compared: OnCompared = lambda _: None,
) -> Iterator[Observation]:
    """Run the call, and put everything back when the block ends. Nothing is copied for it.

    Under a `Float64Reference`, the values are its float64 ones.
    """
    seen = None
    try:
        yield (seen := run_on(trial, variant, backward, mode, around, on_compared))
    finally:
        if seen:  # The caller's variable may outlive the block, and must not keep the gradients.
            seen.values, seen.changes, seen.returned = {}, {}, {}
        trial.state.restore()


def run_on(
    trial: Trial,
    variant: Variant,
    backward: bool,
    mode: tensor_internals.TorchDispatchMode | None = None,
    around: contextlib.AbstractContextManager[None] | None = None,
    on_compared: OnCompared = lambda _: None,
) -> Observation:
    """Run the call, and leave the state as it ends."""
    seen, state = Observation(is_live=True), trial.state
    reference = mode if isinstance(mode, Float64Reference) else None
    returns = _Returns(trial, reference, on_compared)
    with mode or contextlib.nullcontext(), around or contextlib.nullcontext():
        try:
            result = trial.run(variant, returns.watching)
        except Exception as error:
            return Observation(error=error)
        parts = list(flatten("result", result, state.objects))
        outputs = [(name, part) for name, part in parts if isinstance(part, torch.Tensor)]
        seen.streams = [stream.position() for stream in state.streams]
        generators = _generators(state)
        seen.drew = any(s.changed() for s in state.streams) or getattr(mode, "drew", False)
        seen.feeders = feeders(outputs)
        seen.parameters = sources_of(outputs, trial.inputs) if variant.eager else {}
        seen.awaited = [name for name, t in outputs if awaits_gradient(t)]
        seen.sources = {n: (type(t.grad_fn), t.output_nr) for n, t in outputs if t.grad_fn}
        seen.differentiable = torch.is_grad_enabled() and any(
            output.requires_grad for _, output in outputs
        )
        gradients: list[Named] = []
        if backward and seen.differentiable:
            try:
                # A recorded backward demands that the same outputs are freed as when it was
                # recorded, and all of them are held here.
                with variant.stance(), trial.backward_autocast(), cuda_graphs.bypassed(False):
                    gradients = _gradients(trial, outputs)
            except Exception as error:
                seen.backward_error = error
    named = (*parts, *_tangents(outputs))
    seen.values = {("output", name): _plain(part, reference) for name, part in named}
    seen.values |= {("gradient", name): _plain(each, reference) for name, each in gradients}
    seen.values |= generators | {("output", k): v for k, v in _types(parts)}
    seen.strides = {
        name: [step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1]
        for name, t in outputs
        if pieces.is_dense(t) and t.numel()
    }
    seen.values |= aliasing(outputs, state.tensors)
    seen.changes = {piece: _read(piece, state, reference) for piece in state.changes()}
    seen.returned = returns.apart_from([output for _, output in outputs])
    seen.returned_differentiable = returns.require_grad
    on_compared([output for _, output in outputs])
    on_compared([v for values in (seen.values, *seen.changes.values()) for v in values.values()])
    return seen


class _Returns:
    """Copies of what compiled functions return to plain Python within one run."""

    def __init__(
        self, trial: Trial, reference: Float64Reference | None, on_compared: OnCompared
    ) -> None:
        self._on_compared, self.require_grad = on_compared, False
        self._trial, self._reference, self._elements = trial, reference, 0
        self._found: dict[Key, tuple[weakref.ref[torch.Tensor], int | None, torch.Tensor]] = {}
        self._others: dict[Key, Any] = {}
        """Numbers, arrays and text."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        subject = self._trial.subject
        if subject.is_compiled or subject.against:
            return contextlib.nullcontext()
        return returned_values.watched(self._trial, self._see)

    def _see(self, call: str, value: Any) -> None:
        with tensor_internals.outside_dispatch_modes():
            parts = list(flatten(call, value, self._trial.state.objects))
            for name, part in parts:
                is_empty = isinstance(part, Outline) or (isinstance(part, str) and part == "None")
                if not (is_empty or isinstance(part, torch.Tensor)):
                    self._others["output", name] = _plain(part, None)
                    self._others |= {("output", k): v for k, v in _types([(name, part)])}
            tensors = [part for part in parts if tensor_internals.has_plain_storage(part[1])]
            self._on_compared([tensor for _, tensor in tensors])
            self.require_grad |= any(tensor.requires_grad for _, tensor in tensors)
            for name, tensor in (*tensors, *_tangents(tensors)):
                if isinstance(plain := _plain(tensor, self._reference), torch.Tensor):
                    copy = _copy(spread(plain) if self._elements > _MOST_RETURNED else plain)
                    self._elements += copy.numel()
                    version = tensor_internals.version(tensor)
                    self._found["output", name] = weakref.ref(tensor), version, copy

    def apart_from(self, outputs: list[torch.Tensor]) -> dict[Key, Any]:
        compared = {(id(each), tensor_internals.version(each)) for each in outputs}
        return self._others | {
            key: copy
            for key, (tensor, version, copy) in self._found.items()
            if (id(tensor()), version) not in compared
            or key[1].startswith(TANGENT)
            or ("output", TANGENT + key[1]) in self._found
        }


def _tangents(tensors: Sequence[Named]) -> Iterator[Named]:
    """Those of forward-mode AD, which exist only within a `dual_level`."""
    for name, tensor in tensors:
        if tensor_internals.has_plain_storage(tensor):
            tangent = forward_ad.unpack_dual(tensor).tangent
            yield from [] if tangent is None else [(TANGENT + name, tangent)]


def flatten(
    name: str, value: Any, known: Mapping[int, tuple[str, Any]], within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and floats in `value`, and a phrase for each other part of it.

    An object that is `known` from before the call is named, and not entered.
    """
    kind = type(value).__name__
    parts: list[tuple[str, Any]] = []
    if isinstance(value, torch.Tensor):
        yield name, value
        if id(value) not in known and id(value) not in within:
            parts += (each for each in children(name, value) if not each[0].startswith(f"{name}._"))
    elif isinstance(value, np.ndarray | np.generic | float):
        yield name, value
    elif type(value) in object_members.ATOMS or isinstance(value, _SPELT_OUT):
        yield name, repr(value)
    elif id(value) in known and not isinstance(value, tuple):
        yield name, f"`{known[id(value)][0]}` itself"
    elif id(value) in within:
        yield name, f"the {kind} that contains it"
    elif type(value) is list and (numbers := python_numbers.listed(value)) is not None:
        yield name, Outline(f"a {kind} of {len(value)}")
        yield f"{name}[:]", numbers.numpy().view(_Listed)
    elif isinstance(value, (dict, *object_members.SEQUENCES)):
        yield name, Outline(f"a {kind} of {len(value)}")
        parts += members(name, value)
    elif isinstance(value, Iterator):
        yield name, ITERATOR
    elif isinstance(value, types.FunctionType | types.MethodType):
        yield name, Outline(f"the function {value.__name__}")
    elif not object_members.is_record(value) and hasattr(value, "__array__"):
        yield name, np.asarray(value)
    elif not object_members.is_record(value) and object_members.has_equality(value):
        yield name, repr(value)  # A path, a date or a fraction, say.
    else:
        yield name, Outline(f"a {kind}")
        parts += children(name, value)
    for part_name, part in parts:
        yield from flatten(part_name, part, known, (*within, id(value)))


def differentiable(
    result: Any, known: Mapping[int, tuple[str, Any]] | None = None
) -> dict[str, torch.Tensor]:
    """The tensors in a call's result that require grad, by name."""
    plain = isinstance(result, torch.Tensor)
    parts = [("result", result)] if plain else flatten("result", result, known or {})
    return {name: t for name, t in parts if isinstance(t, torch.Tensor) and t.requires_grad}


def feeders(outputs: Sequence[Named]) -> list[str]:
    """The outputs that get gradient from another output, because it was computed from them."""
    edges = {edge for node in autograd_nodes(t for _, t in outputs) for edge in node.next_functions}
    return [name for name, t in outputs if t.grad_fn and (t.grad_fn, t.output_nr) in edges]


def awaits_gradient(output: torch.Tensor) -> bool:
    """Whether `retain_grad()` or a hook asks for the gradient of a computed tensor."""
    hooks = getattr(output, tensor_internals.HOOK_TABLES[0])
    return output.grad_fn is not None and bool(output.retains_grad or hooks)


def cotangent(name: str, output: torch.Tensor) -> torch.Tensor:
    """A gradient to send back from `output`. All ones would hide any fault behind a softmax."""
    if output.dim() == 0 or not pieces.is_dense(output):
        return torch.ones_like(output)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(output.shape, generator=generator, device="cpu").to(output.detach())


def _gradients(trial: Trial, outputs: Sequence[Named]) -> list[Named]:
    if not trial.inputs:
        return []
    roots = [output for _, output in outputs if output.requires_grad]
    sent = [cotangent(name, output) for name, output in outputs if output.requires_grad]
    inputs = [tensor for _, tensor in trial.inputs]
    # The history of a tensor from before the call must outlast this backward.
    retain = any(tensor.grad_fn is not None for tensor in inputs)
    try:
        found = trial.backward(roots, inputs, sent, retain)
    except RuntimeError as error:
        if "donated buffer" not in str(error):
            raise
        found = trial.backward(roots, inputs, sent)
    pairs = zip(trial.inputs, found, strict=True)
    return [(f"grad({name})", each) for (name, _), each in pairs if each is not None]


def aliasing(outputs: Sequence[Named], others: Sequence[Named]) -> dict[Key, str]:
    """For each output, a phrase on which of `others` and of the earlier outputs it overlaps."""
    by_storage: dict[Any, list[Named]] = {}
    for name, tensor in others:
        if pieces.is_dense(tensor):
            by_storage.setdefault(tensor.untyped_storage(), []).append((name, tensor))
    found: dict[Key, str] = {}
    for name, output in outputs:
        if pieces.is_dense(output):
            span = pieces.extent(output)
            neighbours = by_storage.setdefault(output.untyped_storage(), [])
            shared = dict.fromkeys(
                f"`{other}`"
                for other, tensor in neighbours
                if max(span.start, (its := pieces.extent(tensor)).start) < min(span.stop, its.stop)
            )
            found["aliasing", name] = (
                f"in the memory of {', '.join(shared)}" if shared else "in memory of its own"
            )
            neighbours.append((name, output))
    return found


def _types(parts: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Outline]]:
    """What each number or array is, since all of them are compared as tensors."""
    for name, part in parts:
        if isinstance(part, torch.Tensor):
            place = "" if part.is_cpu else f" on {part.device}"
            yield f"type({name})", Outline(f"a tensor{place}")
        elif isinstance(part, _Listed):
            yield f"type({name})", Outline(NUMBERS[1])
        elif not isinstance(part, str):
            yield f"type({name})", Outline("an array" if np.ndim(part) else NUMBERS[0])


def _generators(state: Snapshot) -> dict[Key, str]:
    """Where the call left the generators. Of the shared ones, only whether it drew counts."""
    drew = any(stream.changed() for stream in state.shared_streams)
    found: dict[Key, str] = {GENERATORS: Outline("advanced" if drew else "left as it was")}
    for stream in state.own_streams:
        found |= {("state", name): Outline(place) for name, place in stream.contents()}
    return found


def _read(
    piece: pieces.Restorable, state: Snapshot, reference: Float64Reference | None
) -> dict[Key, Any]:
    values: dict[Key, Any] = {}
    parts = [part for entry in piece.contents() for part in flatten(*entry, state.objects)]
    for name, part in (*parts, *_types(parts)):
        if name.endswith(".grad") and isinstance(part, str):
            continue  # It is None, which is compared as absent.
        if tensor_internals.BOOKKEEPING.search(name):
            continue
        aspect: Aspect = "state"
        if isinstance(part, torch.Tensor):
            aspect = "buffer" if name in state.buffers else "mutation"
            aspect = "gradient" if name.endswith(".grad") else aspect
        values[aspect, name] = _plain(part, reference)
    return values


def _plain(part: Any, reference: Float64Reference | None) -> Any:
    """A phrase as it is, and anything else as a dense tensor, which may be the part's memory."""
    if isinstance(part, float) and not isinstance(part, np.number):
        return torch.tensor(part, dtype=torch.float64, device="cpu")
    if isinstance(part, np.ndarray | np.generic):
        if part.dtype.kind not in "biufc":
            return repr(part.tolist())
        return torch.from_numpy(np.array(part))
    if not isinstance(part, torch.Tensor):
        return part
    if part.is_meta:
        return f"a meta tensor of shape {list(part.shape)}"
    if part.is_nested:
        return torch.cat([_plain(row, reference).flatten() for row in part.detach().unbind()])
    if inner := tensor_internals.inner_tensors(part):
        copies = [_plain(each, reference) for each in inner.values()]
        return copies[0] if len(copies) == 1 else torch.cat([each.flatten() for each in copies])
    if part.is_quantized:
        return part.dequantize()
    if tensor_internals.is_only_zeros(part):
        return torch.zeros(part.shape, dtype=part.dtype, device="cpu")
    return (reference.of(part) if reference else part.detach()).to_dense()


def _copies(values: dict[Key, Any], made: dict[object, torch.Tensor]) -> dict[Key, Any]:
    """A tensor that several pieces hold is copied once."""
    copies = dict(values)
    for key, value in values.items():
        if isinstance(value, torch.Tensor):
            memory = value.data_ptr() if tensor_internals.has_plain_storage(value) else id(value)
            place = key, memory, value.shape, value.stride(), value.dtype
            copies[key] = made[place] = made[place] if place in made else _copy(value)
    return copies


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the host, since a GPU's memory is scarce."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
