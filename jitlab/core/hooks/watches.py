"""Where the watch of a call, and that of the backward which follows it, begins and ends."""

import itertools
import sys
import weakref
from types import FrameType
from typing import Any

import torch

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.capture.live import frame_events
from jitlab.core.gaps import noting_gaps
from jitlab.core.hooks.pass_watch import PassWatch
from jitlab.core.hooks.passes import MOST_CALLS, WHAT, Passes, SeenPass, SeenStep
from jitlab.core.hooks.registry import registry_of
from jitlab.core.hooks.relay import Relay
from jitlab.core.hooks.scan import scan_parameters
from jitlab.core.source.locations import is_jitlab, is_torch
from jitlab.core.targets.call_wrappers import entry_frame, running_target
from jitlab.core.targets.target import Target
from jitlab.core.torch_api import dynamo, frames, hook_calls
from jitlab.core.torch_api.hook_tables import TENSOR_TABLES, Table

_PROFILER = "A profiler was running, and Python has room for only one."
_COMPILED = "Compiled autograd ran it."


def watch_call(target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Watch the first call in a cell or with a new hook, and then a few more for a backward."""
    passes = target.journal.parts.of(Passes)
    if passes.note_hooks(registry_of(target.journal)):
        passes.backward, passes.calls_left = [], MOST_CALLS
    elif target.prepared_at == -1:
        passes.calls_left = MOST_CALLS
    if not passes.calls_left:
        return
    if dynamo.current_compile_id() is None:
        frame_events.forget_pauses()
    if _may_run_hooks(target) and _is_unwatched(target) and (entry := entry_frame(target)):
        CallWatch(target).follow(entry)


def watch_result(target: Target, result: Any) -> None:
    """A call that could run no hook was not followed, but its caller may yet hook its result."""
    if not _may_run_hooks(target) and _is_unwatched(target):
        CallWatch(target).end_with(result)


def watch_recompiled_call(compiled: CompileLog) -> None:
    """A new graph may run other hooks. Watch this call if it is not too late, or else the next."""
    target = running_target()
    if target is None or compiled.is_compiled_autograd or not _may_run_hooks(target):
        return
    is_new = compiled.guards.tree or not compiled.earlier
    if is_new and _is_unwatched(target) and (entry := entry_frame(target)):
        passes = target.journal.parts.of(Passes)
        passes.calls_left = MOST_CALLS
        if passes.note_hooks(registry_of(target.journal)):
            passes.backward = []
        if _is_at_start(target, compiled, entry):
            CallWatch(target).follow(entry)
        else:
            target.prepare_again()


def _may_run_hooks(target: Target) -> bool:
    """Whether a hook is known, or a part of the call runs in Python and so may register one."""
    ended = (each for each in target.journal.compiles if each.outcome)
    has_hooks = bool(registry_of(target.journal).hooks_seen)
    return has_hooks or any(each.breaks or not each.guards.tree for each in ended)


def _is_unwatched(target: Target) -> bool:
    watches = (each for each in frame_events.followers() if isinstance(each, PassWatch))
    is_measured = target.private or target.around is not None
    return not is_measured and all(each.journal is not target.journal for each in watches)


def _is_at_start(target: Target, compiled: CompileLog, entry: FrameType) -> bool:
    """Whether the frame that was compiled is the first thing that the call runs."""
    firsts = [getattr(each, "__code__", None) for each in (target.entered, target.root)]
    between = itertools.takewhile(lambda frame: frame is not entry, frames.running())
    # Dynamo's own frames, and the logging that leads here, are the innermost.
    outer = itertools.dropwhile(lambda frame: frame.f_code.co_name != "_compile", between)
    return any(compiled.frame.live_code() is code for code in firsts) and all(
        (is_torch(frame.f_code.co_filename) or is_jitlab(frame.f_code.co_filename))
        and not hook_calls.has_used_hooks(frame)
        for frame in outer
    )


def stop_awaiting() -> None:
    """Compiled autograd would trace the marks that earlier calls left on their nodes."""
    for journal in list(listener.held):
        for call in list(journal.parts.of(Passes).awaiting):
            call.marks.spend()


class CallWatch(PassWatch):
    """One call of a target. The autograd graph that it made keeps this alive, and no more."""

    def __init__(self, target: Target) -> None:
        super().__init__(target.journal, "forward")
        self._target = weakref.ref(target)
        self._entry = self.first_node = 0
        self._inner: list[SeenPass] = []
        """The backward passes that the call ran itself."""
        self._backward: tuple[int, BackwardWatch] | None = None
        self.passes.awaiting.add(self)

    def follow(self, entry: FrameType) -> None:
        """Hear Python's calls until `entry` returns."""
        self._entry, self.first_node = id(entry), hook_calls.next_node_number()
        self.passes.calls_left -= 1
        if not frame_events.follow(self):
            self.end(_PROFILER)

    def hear(self, frame: FrameType, event: str, value: Any) -> None:
        if self._backward is None:
            super().hear(frame, event, value)
        elif event == "return" and id(frame) == self._backward[0]:
            self._backward[1].end()
            self._backward = None

    def on_call(self, frame: FrameType) -> None:
        if frame.f_code.co_name == hook_calls.RUNS_BACKWARD and self.passes.running is None:
            self._backward = id(frame), BackwardWatch(self.journal)
            self._inner.append(self._backward[1].seen)
        else:
            super().on_call(frame)

    def on_return(self, frame: FrameType, value: Any) -> None:
        super().on_return(frame, value)
        if id(frame) == self._entry:
            self.end_with(value)

    def end_with(self, result: Any) -> None:
        for tensor, node in hook_calls.computed_tensors(result, self.first_node):
            self.marks.mark_node(node, None)
            if (table := hook_calls.noting_table(tensor)) is not None:
                table.listeners.append(self._on_hooked_result)
        self.end()

    def _on_hooked_result(self, tensor: torch.Tensor) -> None:
        with noting_gaps(self.journal.notes, "the hooks"):
            self.note_registration(tensor, "tensor", sys._getframe(2))
            self.passes.note_hooks(self.registry)
            self.journal.touch()

    def end(self, unseen: str = "") -> None:
        super().end(unseen)
        passes = self.passes
        passes.forward = [self.seen]
        passes.note_hooks(self.registry)
        if self.seen.unseen:
            self.marks.spend()
            passes.backward = [SeenPass("backward", None, unseen="Its forward was not followed.")]
        elif dynamo.compiles_backward():
            traced = [each for each in passes.backward if each.is_compiled]
            passes.backward = traced or [SeenPass("backward", None, unseen=_COMPILED)]
        elif self._inner:
            passes.backward = self._inner
        elif self.marks.are_needed and passes.calls_left > 0 and (target := self._target()):
            target.prepare_again()
            return
        passes.calls_left = 0

    def reach(self, step: SeenStep | None, frame: FrameType | None = None) -> None:
        if self.passes.running is None and self.is_over and hook_calls.is_in_backward():
            BackwardWatch(self.journal).outlast_call()
        if (backward := self.passes.running) is not None:
            backward.calls[self] = None
            backward.reach(step, frame)


class BackwardWatch(PassWatch):
    """One backward pass. Checkpoints run forward hooks in it, so it hears Python's calls too."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal, "backward")
        self.calls: dict[CallWatch, None] = {}
        """The watched calls that the pass has come to."""
        self._follows_call = False
        self._relayed: list[tuple[Table, int]] = []
        self.passes.running = self
        if dynamo.compiles_backward():
            self.end(_COMPILED)
        else:
            self._relay_tensor_hooks()
            self.reach(None)

    def outlast_call(self) -> None:
        """End with the pass, which no watched call surrounds."""
        self._follows_call = True

        def callback() -> None:
            ending()

        dynamo.never_trace(callback.__code__, nor_its_calls=True)
        ending = weakref.finalize(callback, self.end)
        hook_calls.after_backward(callback)

    def _relay_tensor_hooks(self) -> None:
        scan_parameters(self.registry)
        for seen in list(self.registry.hooks_seen.values()):
            table = (seen.table() if seen.kind in TENSOR_TABLES else None) or {}
            for handle_id, hook in list(table.items()):
                if isinstance(hook, Relay) and self.passes in hook.listeners:
                    continue
                if each := self.registry.find(seen.kind, seen.owner, table, handle_id):
                    self.marks.relay_tensor_hook(table, handle_id, SeenStep(each))
                    self._relayed.append((table, handle_id))

    def reach(self, step: SeenStep | None, frame: FrameType | None = None) -> None:
        if self.is_over:
            return
        # On a GPU, autograd has a thread of its own.
        if self not in frame_events.followers() and not frame_events.follow(self):
            self.seen.unseen = _PROFILER
        if step is not None:
            self.add(step, frame)

    def end(self, unseen: str = "") -> None:
        if self.is_over:
            return
        with noting_gaps(self.journal.notes, WHAT):
            self.passes.running = None
            self.marks.spend()
            super().end(unseen)
            for table, handle_id in self._relayed:
                if isinstance(relay := table.get(handle_id), Relay):
                    del relay.listeners[self.passes]
                    if not relay.listeners:
                        hook_calls.put_hook(table, handle_id, relay.hook)
            if self._follows_call:
                for call in self.calls:
                    call.marks.spend()
                calls = sorted(self.calls, key=lambda call: call.first_node)
                self.passes.forward = [call.seen for call in calls]
                self.passes.backward, self.passes.calls_left = [self.seen], 0
                self.passes.note_hooks(self.registry)
        self._relayed.clear()
        self.calls.clear()
