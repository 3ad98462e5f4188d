"""One call, ready to be run any number of times, eagerly or compiled, and to leave no trace."""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.errors import JitlabError, UsageError, first_line
from jitlab.core.report.measurements import Call
from jitlab.core.source import locations
from jitlab.core.targets import inner_calls
from jitlab.core.torch_api import (
    compiled_calls,
    cuda_graphs,
    dynamo,
    lazy_backward,
    tensor_internals,
)
from jitlab.core.trials.clock import Clock, device_among
from jitlab.core.trials.describe_call import describe_call
from jitlab.core.trials.effects.guard import EffectError, Guard, Stopped
from jitlab.core.trials.effects.outputs import outputs_dropped
from jitlab.core.trials.effects.system_calls import imported_writers, system_calls_stopped
from jitlab.core.trials.effects.tripwires import use_of, wired
from jitlab.core.trials.modes import autocast_now, under_way
from jitlab.core.trials.state.arguments import Arguments
from jitlab.core.trials.state.other_threads import shared_with_threads
from jitlab.core.trials.state.pieces import Variable
from jitlab.core.trials.state.reach import Reach, autograd_nodes
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.core.trials.stop_button import StopButton
from jitlab.core.trials.subject import Stance, Subject, Variant

_one_trial = threading.RLock()
"""Trials take turns, since the stance, the generators and `sys.stdout` belong to the process."""

_UNREPLAYED = (
    "CUDA graphs were not replayed, as that would overwrite results of theirs that you still hold. "
    "To time them, first delete those results and set `.grad` to None."
)


class Trial:
    """A context in which the call may be run. When it ends, all that the runs changed is undone.

    What could not be undone is stopped before it happens, and the trial then ends in an
    `EffectError`. The subject's `allow_effects` lets it happen. Unless it `waits`, a trial raises a
    `JitlabError` in the place of waiting for another thread's.
    """

    def __init__(
        self,
        subject: Subject,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        waits: bool = True,
        also: Sequence[tuple[str, Any]] = (),
    ) -> None:
        """`also` has further named objects that may be used within the trial."""
        self.subject, self._waits, self._also = subject, waits, list(also)
        self.stop_button, self._guard = StopButton(), Guard()
        self._left_alone: set[tuple[int, str]] = set()
        self.location = locations.locate(locations.current_stack())
        named = subject.against if subject.is_shipped and subject.against else subject
        self.arguments = Arguments(named.fn, args, kwargs)
        subject.require_fit(args, kwargs)
        self.runs_backward = False
        """Whether the call runs a backward pass of its own. Its first eager run shows that."""
        self._surveyed: set[Subject] = set()
        self._unreplayed: set[object] = set()
        self.autocast = autocast_now()
        self.backward_in_autocast = False
        """Whether a check's backward stays in the caller's autocast, against torch's advice."""

    def _look_around(self, undo: contextlib.ExitStack) -> None:
        found = self._reach(self._subjects())
        shared = self._leave_to_other_threads(found)
        if not self.subject.allow_effects:
            found.opaque |= imported_writers(found.objects)
            undo.enter_context(wired(found))
            found = self._without_opaque(found)
        self.state = Snapshot(found, self._left_alone)
        self.state.caveats += shared
        self._first = self.state
        self._take_stock()

    def _take_stock(self) -> None:
        self.set_devices(tensor.device for _, tensor in self.state.tensors)
        self.inputs = [
            (name, tensor)
            for name, tensor in self.state.tensors
            if tensor.requires_grad and not name.startswith("a leaf of")
        ]
        """What gradients are taken with respect to."""
        self._reentrant: bool | None = None
        self.shared_names = self._shared_names() if self.subject.against else set()
        """The names of the state that the subject and what it is held against both reach."""

    def _leave_to_other_threads(self, found: Reach) -> list[str]:
        """Refuse state that another thread may change, or with `allow_effects`, leave it alone."""
        shared = list(shared_with_threads(found))
        self._left_alone = {piece for _, _, piece in shared}
        for thread, name, _ in shared:
            fact = f"`{name}` is also in reach of the running thread `{thread.name}`"
            if self.subject.allow_effects:
                return [f"{fact}. Nothing that the two share is put back."]
            raise JitlabError(
                f"{fact}, and putting it back could erase what that thread writes. Let the thread "
                "end first. With `--allow-effects` (`allow_effects=True`), the call is repeated "
                "and nothing that the two share is put back."
            )
        return []

    def _without_opaque(self, found: Reach) -> Reach:
        """What is in reach with the tripwires in place. A tuple, say, cannot be given one."""
        found = self._reach(self._subjects()) if found.opaque else found
        for name, value in found.opaque.values():
            if found.is_mentioned(name):
                raise EffectError(f"The call may {use_of(name, value)}.")
        return found

    def set_devices(self, devices: Iterable[torch.device]) -> None:
        """Take the call to work on `devices`, and choose the clock for that."""
        self.device = device_among(devices)
        self.clock = Clock(self.device)

    def go_on(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None, repeats: bool) -> None:
        """Make these the call's arguments. If it `repeats`, runs start from the present state.

        The trial's end still puts back the first one.
        """
        self.arguments, self._also = Arguments(self.subject.fn, args, kwargs), []
        self.state = self._first  # So that the last step's copies are freed before the next's.
        if repeats:
            self.state = self.snapshot()
            self.state.caveats = self._first.caveats
            self._take_stock()

    def start_over(self) -> None:
        """Put back the state that the trial began with."""
        self.state = self._first
        self.state.restore()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._reach(self._subjects()), self._left_alone)

    def _subjects(self) -> list[Subject]:
        return [self.subject, self.subject.against] if self.subject.against else [self.subject]

    def _reach(self, subjects: list[Subject]) -> Reach:
        callees = [root for each in subjects for root in each.roots or [(each.name, each.fn)]]
        return Reach(
            [*self.arguments.named, *self.arguments.leaves.values(), *callees, *self._also]
        )

    def _shared_names(self) -> set[str]:
        reaches = []
        for subject in self._subjects():
            own = self._reach([subject])
            found = (self.state.objects[key] for key in own.objects.keys() & self.state.objects)
            # A class or a function goes by the name of the object that it was reached through.
            names = {n for n, it in found if isinstance(it, torch.nn.Module) or not callable(it)}
            variables = (piece.name for piece in own.pieces if isinstance(piece, Variable))
            reaches.append(names | {name for name in variables if name.isidentifier()})
        return set.intersection(*reaches)

    def timing_caveats(self) -> list[str]:
        return [*self.state.caveats, *([_UNREPLAYED] if self._unreplayed else [])]

    def describe(self) -> Call:
        return describe_call(self.subject, self.arguments)

    def __enter__(self) -> "Trial":
        with contextlib.ExitStack() as undo:
            self._take_turn()
            undo.callback(_one_trial.release)
            undo.enter_context(self.stop_button.listening())
            if cuda_graphs.has_live_outputs():
                self._unreplayed = undo.enter_context(cuda_graphs.bypassed())
            undo.enter_context(lazy_backward.left_open())
            inner_calls.stop()
            self._look_around(undo)
            undo.callback(under_way.reset, under_way.set(True))
            undo.callback(self.state.restore)
            if not self.subject.allow_effects:
                undo.enter_context(system_calls_stopped())
                undo.enter_context(outputs_dropped())
                undo.enter_context(self._guard.covering())
            self._undo = undo.pop_all()
        return self

    def _take_turn(self) -> None:
        if not _one_trial.acquire(blocking=self._waits):
            raise JitlabError("Another thread was being measured.")

    def __exit__(self, *error: Any) -> None:
        self.stop_button.hold()
        self._undo.__exit__(*error)

    @contextlib.contextmanager
    def effects_stopped(self) -> Iterator[None]:
        """A block for a call that jitlab has made up, whose effects nobody has allowed.

        An effect ends the block in an `EffectError`, and the trial goes on.
        """
        with contextlib.ExitStack() as undo:
            if self.subject.allow_effects:
                undo.enter_context(wired(self._reach(self._subjects())))
                undo.enter_context(system_calls_stopped())
                undo.enter_context(outputs_dropped())
            undo.enter_context(Guard().covering())
            yield

    @contextlib.contextmanager
    def backward_autocast(self) -> Iterator[None]:
        """The context for a backward that follows the call: a program has left autocast by then."""
        with contextlib.ExitStack() as stack:
            if not self.backward_in_autocast:
                for device in self.autocast:
                    stack.enter_context(torch.autocast(device, enabled=False))
            yield

    def run(self, variant: Variant, within: Stance = contextlib.nullcontext) -> Any:
        """`within` makes a context to enter once the variant's stance is in place."""
        try:
            return self._run_the_call(variant, within)
        finally:
            # The user's code may have swallowed either.
            self.stop_button.raise_if_pressed()
            if self._guard.error:
                raise Stopped

    def survey_again(self) -> None:
        """Have the next eager run show what it reaches, as the first one did."""
        self._surveyed.clear()

    def _run_the_call(self, variant: Variant, within: Stance) -> Any:
        args, kwargs = self.arguments.fresh()
        subject = next((each for each in self._subjects() if each.eager is variant), None)
        if subject is None or subject in self._surveyed:
            with variant.stance(), within():
                return variant.fn(*args, **kwargs)
        # The first eager run also shows what the call reaches, so that takes no run of its own.
        self._surveyed.add(subject)
        with subject.surveying(), compiled_calls.backward_passes() as passes, within():
            result = variant.fn(*args, **kwargs)
        self.runs_backward |= bool(passes)
        return result

    def backward(
        self,
        roots: list[torch.Tensor],
        inputs: list[torch.Tensor],
        sent: list[torch.Tensor],
        retain: bool = False,
    ) -> Sequence[torch.Tensor | None]:
        """The gradient of each of `inputs`. The first call must be for the eager side."""
        if self._reentrant is None:
            names = (node.name() for node in autograd_nodes(roots))
            self._reentrant = "CheckpointFunctionBackward" in names
        if not self._reentrant:
            return torch.autograd.grad(roots, inputs, sent, retain_graph=retain, allow_unused=True)
        # A reentrant checkpoint can only accumulate into `.grad`.
        torch.autograd.backward(roots, sent, retain_graph=retain)
        return [tensor.grad if tensor.is_leaf else None for tensor in inputs]

    def raised(self, error: Exception, subject: Subject | None = None) -> JitlabError:
        """The error for a call that fails with no compiler involved."""
        name = (subject or self.subject).name
        where = locations.locate(locations.frames_of(traceback.walk_tb(error.__traceback__)))
        return JitlabError(
            f"`{name}` raises in eager mode{f', at {where}' if where else ''}, "
            f"so there is nothing to measure: {type(error).__name__}: {error}"
        )

    @contextlib.contextmanager
    def blaming(self, what: str) -> Iterator[None]:
        """For runs after the first eager one, which succeeded. `what` says how they differ."""
        try:
            yield
        except JitlabError:
            raise
        except Exception as error:
            name = self.subject.name
            message = f"`{name}` runs once in eager mode, but raises {what}: {first_line(error)}"
            raise JitlabError(message) from error

    def own_backward_note(self) -> str:
        return (
            f"`{self.subject.name}` runs its own backward, which is measured with the rest of it. "
            "So `--backward` adds nothing."
        )

    def nothing_to_differentiate(self) -> UsageError:
        why = "no output requires grad. Call `requires_grad_()` on an input"
        if not torch.is_grad_enabled():
            why = "gradients are off here. Leave the `no_grad` or `inference_mode` block"
        return UsageError(
            f"`{self.subject.name}` has nothing to differentiate: {why}, or leave backward out."
        )


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drops what an extra run prints or warns of. Other threads still print."""
    with _one_trial:
        out, err = _Muted(sys.stdout), _Muted(sys.stderr)
        printers = dynamo.log_printers()
        for printer in printers:
            printer.addFilter(err.lets_through)
        try:
            with (
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        finally:
            # A handler made meanwhile, or another thread's own redirection, may keep them.
            out.thread = err.thread = None
            for printer in printers:
                printer.removeFilter(err.lets_through)


class _Muted:
    """A stream that drops what one thread writes to it, and what its backward does on a GPU."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> Any:
        return self._stream.write(text) if self.lets_through(text) else len(text)

    def lets_through(self, _: object) -> bool:
        if self.thread is None:
            return True
        return threading.get_ident() != self.thread and not tensor_internals.is_autograds_thread()

    def flush(self) -> None:
        if self.lets_through(None):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
