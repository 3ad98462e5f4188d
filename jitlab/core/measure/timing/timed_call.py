"""Runs a trial's call over and over, each time from the same state, with the clock on it.

Putting the state back is off the clock but cools the caches, so a short step with an optimizer runs
up to eight times in a row. If the first call builds something lasting, such as an optimizer's
state, the second is timed.
"""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.graph import get_gradient_edge

from jitlab.core.errors import JitlabError, first_line
from jitlab.core.garbage import no_collections
from jitlab.core.measure.correctness.run_once import cotangent, differentiable, flatten
from jitlab.core.measure.timing.machine import own_waiting, page_faults
from jitlab.core.torch_api import compiled_calls, compiler_parts, profiler
from jitlab.core.torch_api.tensor_internals import tree_leaves
from jitlab.core.trials.state import pieces
from jitlab.core.trials.subject import Subject, Variant
from jitlab.core.trials.trial import Trial

T = TypeVar("T")
_STREAK = 3
_ON_META = "Its results are on the `meta` device, which computes nothing. Only Python was timed."


class Block(NamedTuple):
    """Some calls in a row. The figures are per call."""

    time_s: float
    page_faults: float
    waited_s: float
    """The part of `time_s` that the calling thread spent waiting for a core."""


class TimedCall:
    """A call that has been rehearsed in eager mode, which shows what it reaches and changes."""

    def __init__(self, trial: Trial, backward: bool) -> None:
        self.trial, self.backward = trial, backward
        self._inputs = [tensor for _, tensor in trial.inputs]
        self._cotangents: dict[str, torch.Tensor] = {}
        self._state = trial.state
        self.dirty: list[pieces.Restorable] = []
        """What the call changes. It is put back, off the clock, before each call."""
        self.in_a_row = 1
        """How many calls of a block may follow each other before `dirty` is put back."""
        self.notes: list[str] = []
        self.holds_outputs = True
        """Whether the results live through backward. A CUDA graph that was recorded while they did
        not, refuses that."""
        self._find_device()
        self.clock = trial.clock
        self._rehearse()
        self.skips_first_call = self._settle()
        self.learn()
        if self.skips_first_call:
            self.notes.append(
                "The first call sets up state that later ones reuse. A later one is timed."
            )

    def _find_device(self) -> None:
        """With no GPU's tensor in reach, the call may yet make some, and must be waited for."""
        trial, devices = self.trial, set[torch.device]()
        if trial.clock.is_gpu or not torch.accelerator.is_available():
            return

        def see(result: Any) -> None:
            devices.update(each.device for each in tree_leaves(result) if torch.is_tensor(each))

        try:
            with compiler_parts.watching_results(see):
                trial.run(trial.subject.eager)
        except Exception as error:  # Some code refuses to run under a dispatch mode.
            self.notes.append(
                f"The devices that it works on are not all known: {first_line(error)}"
            )
        finally:
            trial.state.restore()
        trial.set_devices(devices)

    def _settle(self) -> bool:
        """If the first call built something for good, such as a table or an optimizer's state,
        have every later one start from there."""
        lasting = torch.nn.Module | torch.optim.Optimizer
        passing = {name for name, arg in self.trial.arguments.named if not isinstance(arg, lasting)}
        built = {
            piece.name
            for piece in self._state.changes()
            if isinstance(piece, pieces.Variable | pieces.Entries)
            and re.split(r"[.\[]", piece.name)[0] not in passing
        }
        if not built:
            return False
        settled = self.trial.snapshot()
        try:
            self._rehearse()
        except JitlabError:
            # It cannot be called twice in a row, so the first call is the one to time.
            return False
        if built - {piece.name for piece in settled.changes()}:
            self._state = settled
        return self._state is settled

    def _rehearse(self) -> None:
        subject = self.trial.subject
        used = self._run_eagerly(subject)
        if subject.against:
            try:
                used |= self._run_eagerly(subject.against)
            except JitlabError:  # The subject may have used up what they share.
                self.trial.state.restore()
                used |= self._run_eagerly(subject.against)
        if self.backward:
            self._inputs = [tensor for tensor in self._inputs if id(tensor) in used]

    def _run_eagerly(self, subject: Subject) -> set[int]:
        """Returns the `id` of each input that gets a gradient."""
        trial = self.trial
        try:
            result = trial.run(subject.eager)
        except Exception as error:
            raise trial.raised(error, subject) from error
        if _is_all_meta(result, trial) and _ON_META not in trial.state.caveats:
            trial.state.caveats.append(_ON_META)
        if not self.backward:
            return set()
        try:
            with subject.eager.stance():
                gradients = self._differentiate(result)
        except RuntimeError as error:
            if not trial.runs_backward:
                raise trial.raised(error, subject) from error
            gradients = ()  # Its own backward has freed what this one would need.
        used = {id(t) for t, grad in zip(self._inputs, gradients, strict=False) if grad is not None}
        if not used and not trial.runs_backward:
            raise trial.nothing_to_differentiate()
        if not used:
            self.backward = False
            self.notes.append(trial.own_backward_note())
        return used

    def learn(self) -> None:
        """Add what the last call changed to `dirty`."""
        changed = {*self.dirty, *self._state.changes()}
        self.dirty = [piece for piece in self._state.pieces if piece in changed]

    def prepare(self, variant: Variant) -> Callable[[], object]:
        """One call, to be made within `variant.stance()`."""
        for piece in self.dirty:
            piece.restore()
        fn, (args, kwargs) = variant.fn, self.trial.arguments.fresh()
        if self.backward:
            return lambda: self._differentiate(fn(*args, **kwargs))
        return lambda: fn(*args, **kwargs)

    def block(self, variant: Variant, calls: int) -> Block:
        def repeat() -> None:
            for _ in range(length):
                work()

        length = self.in_a_row if self.dirty else calls
        calls = max(1, round(calls / length)) * length
        seconds, faults, waited_s = 0.0, 0, 0.0
        with variant.stance(), no_collections(), own_waiting() as waited:
            for _ in range(calls // length):
                work = self.prepare(variant)
                faults -= page_faults()
                start, before = time.perf_counter(), waited()
                time_s = self.clock.time(repeat)
                # A wait between reading the count and the clock has not delayed the call.
                wait_s, off_clock_s = waited() - before, time.perf_counter() - start - time_s
                faults += page_faults()
                seconds += time_s
                waited_s += max(wait_s - off_clock_s, 0.0)
        return Block(seconds / calls, faults / calls, waited_s / calls)

    def once(self, variant: Variant) -> float:
        """The time of one call, to be made within `variant.stance()`."""
        return self.clock.time(self.prepare(variant))

    def activity(self, variant: Variant) -> profiler.Activity:
        # Counting FLOPs reads sizes, which a nested tensor refuses, loudly.
        nested = any(tensor.is_nested for _, tensor in self.trial.state.tensors)
        with variant.stance():
            work = self.prepare(variant)
            with profiler.activity(self.clock.cuda, flops=not nested) as seen:
                work()
        return seen

    def by_input(self, gradients: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
        """What a call with backward returns, by the name of each input."""
        names = {id(tensor): name for name, tensor in self.trial.inputs}
        return {names[id(t)]: grad for t, grad in zip(self._inputs, gradients, strict=False)}

    def trains(self) -> bool:
        """Whether the call changes parameters that an optimizer steps."""
        changed = {id(piece.tensor) for piece in self.dirty if isinstance(piece, pieces.TensorData)}
        reached = (each for _, each in self._state.objects.values())
        optimizers = (each for each in reached if isinstance(each, torch.optim.Optimizer))
        groups = (group for each in optimizers for group in each.param_groups)
        return any(id(parameter) in changed for group in groups for parameter in group["params"])

    def misses_in_a_row(self, variant: Variant, calls: int) -> list[int] | None:
        """For each of some calls with nothing put back between, the frames that find no graph.

        It is None for a call that cannot be repeated so, like one that empties a list.
        """
        misses = []
        with variant.stance():
            work = self.prepare(variant)
            try:
                for _ in range(calls):
                    with _without_compiling(variant), compiled_calls.cache_lookups() as hits:
                        work()
                    misses.append(hits.count(False))
            except Exception:
                if not misses:
                    raise
                return None
            finally:
                if calls > 1:
                    self.learn()
        return misses

    def _differentiate(self, result: Any) -> Sequence[torch.Tensor | None]:
        roots = differentiable(result, self.trial.state.objects)
        if not (roots and self._inputs):
            return ()
        for name, root in roots.items():
            if name not in self._cotangents or self._cotangents[name].shape != root.shape:
                self._cotangents[name] = cotangent(name, root)
        sent = [self._cotangents[name] for name in roots]
        if self.holds_outputs:
            return self.trial.backward([*roots.values()], self._inputs, sent)
        edges = [get_gradient_edge(root) for root in roots.values()]
        del result, roots, root
        return torch.autograd.grad(edges, self._inputs, sent, allow_unused=True)


def _is_all_meta(result: Any, trial: Trial) -> bool:
    parts = flatten("result", result, trial.state.objects)
    tensors = [part for _, part in parts if isinstance(part, torch.Tensor)]
    return bool(tensors) and all(each.is_meta for each in tensors)


def _without_compiling(variant: Variant) -> contextlib.AbstractContextManager[Any]:
    if variant.eager:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("eager_on_recompile")
    return stance


def streak(call: Callable[[], T], is_long: bool) -> list[T]:
    """The results of a few calls in a row. A short call's first only wins the caches back."""
    with no_collections():
        return [call()] if is_long else [call() for _ in range(1 + _STREAK)][1:]
