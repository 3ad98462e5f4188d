"""Turns Python's calls and returns during one pass into its steps.

A frame that Dynamo rewrote makes no calls for what it inlined, so its trace is spliced in.
"""

from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.gaps import noting_gaps
from jitlab.core.hooks import tensor_hooks, traced_calls
from jitlab.core.hooks.backward_marks import Marks
from jitlab.core.hooks.dynamo_sources import Scope
from jitlab.core.hooks.passes import BACKENDS_MODULE, WHAT, Passes, SeenPass, SeenStep
from jitlab.core.hooks.registry import GLOBAL, registry_of
from jitlab.core.hooks.scan import name_of_module
from jitlab.core.hooks.traced_calls import TracedCalls
from jitlab.core.report import Phase
from jitlab.core.report.hooks import HookKind
from jitlab.core.source.locations import current_stack, locate
from jitlab.core.torch_api import dynamo, frames, hook_calls
from jitlab.core.torch_api.hook_tables import (
    find_forward_hook,
    tensor_tables,
)

_MOST_EVENTS = 1_000_000
_MOST_STEPS = 20_000


@dataclass
class _Running:
    """A frame that has not returned: a hook's, a module's `forward`, or a compiled one."""

    frame_id: int
    step: SeenStep | None = None
    compiled: CompileLog | None = None
    calls_others: bool = False
    first_node: int = 0
    spliced: SeenStep | None = None
    """The first of the steps that a compiled frame inlined."""
    inputs: dict[int, str] = field(default_factory=dict)
    """The names of the tensors on which a compiled frame registers hooks, by their ids."""


class PassWatch:
    """Hears the events of one pass. A subclass says where the pass begins and ends."""

    def __init__(self, journal: Journal, phase: Phase) -> None:
        self.journal, self.registry = journal, registry_of(journal)
        self.passes = journal.parts.of(Passes)
        self.seen = SeenPass(phase, locate(current_stack()))
        self.marks = Marks(journal, self.reach)
        self.is_over = False
        self._running: list[_Running] = []
        self._hooks: dict[int, tuple[int, SeenStep | None]] = {}
        """By the frame of a module's call, the id and the step of the hook that it has got to."""
        self._events = 0

    def reach(self, step: SeenStep | None, frame: FrameType | None = None) -> None:
        """Backward has come to something that this pass made."""
        raise NotImplementedError

    def end(self, unseen: str = "") -> None:
        self.is_over, self.seen.unseen = True, self.seen.unseen or unseen
        self._running.clear()
        # A builtin that only C code calls, as in a partial, makes no event.
        self.seen.known = [
            each
            for each in self.registry.hooks_seen.values()
            if each.phase == self.seen.phase
            and (each.callback.start.file or each.phase != "forward")
        ]
        if self.registry.hooks_seen:
            self.journal.touch()

    def add(self, step: SeenStep, frame: FrameType | None = None) -> None:
        """Note a step. What runs within a hook's `frame` is that hook's."""
        steps, running = self.seen.steps, self._compiled()
        if step.module == BACKENDS_MODULE and running and running.spliced:
            # What inlined hooks do in Python is put off until their graph has returned.
            steps.insert(len(steps) - steps[::-1].index(running.spliced) - 1, step)
        else:
            steps.append(step)
        if frame is not None:
            self._running.append(_Running(id(frame), step))

    def events_stopped(self) -> None:
        """Nothing that a watch holds depends on the events."""

    def hear(self, frame: FrameType, event: str, value: Any) -> None:
        self._events += 1
        try:
            if event == "call":
                self.on_call(frame)
            elif frame.f_code is hook_calls.MODULE_CALL:
                self._note_forward_hook(frame)  # A builtin has no frame of its own.
            if event == "return":
                self.on_return(frame, value)
        except Exception:
            with noting_gaps(self.journal.notes, WHAT):
                self.end("jitlab failed to follow it.")
                raise
        if self._events > _MOST_EVENTS or len(self.seen.steps) > _MOST_STEPS:
            self.end("It was too long to follow.")

    def on_call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        is_hook = False
        if caller is not None and id(caller.f_code) in hook_calls.CALLERS_OF_HOOKS:
            step = self._note_forward_hook(caller)
            # Dynamo's guards and its compiler are called from the same line, ahead of the hook.
            if is_hook := step is not None and hook_calls.is_calling_hook(caller):
                self._running.append(_Running(id(frame), step))
        compiled = traced_calls.compile_of(code)
        if code.co_name == "forward" and code.co_argcount and not is_hook:
            self._enter_forward(frame, frames.first_argument(frame))
        if compiled is not None:
            self._enter_compiled(frame, compiled)
        elif hook_calls.is_rewritten(code):
            self.seen.unseen = f"It ran `{code.co_name}`, which plain `torch.compile` had compiled."
        elif hook_calls.is_checkpoint(code):
            self.marks.recomputes = True
        elif hook_calls.REGISTRATIONS.get(id(code)) == "tensor":
            tensor = frames.first_argument(frame)
            if hook_calls.node_of(tensor) is not None:
                hook_calls.noting_table(tensor)

    def on_return(self, frame: FrameType, value: Any) -> None:
        code = frame.f_code
        while self._running and self._running[-1].frame_id == id(frame):
            self._leave(self._running.pop(), value)
        if code.co_name == "__init__":
            if frame.f_back is not None and frame.f_back.f_code is hook_calls.MODULE_CALL:
                self.marks.relay_module_hooks(frame, lambda module: self._name(module, frame))
        elif id(code) in hook_calls.CALLERS_OF_HOOKS:
            self._hooks.pop(id(frame), None)
        elif id(code) in hook_calls.REGISTRATIONS and value is not None:
            kind = hook_calls.REGISTRATIONS[id(code)]
            self.note_registration(frames.first_argument(frame), kind, frame)

    def _note_forward_hook(self, caller: FrameType) -> SeenStep | None:
        """The step of the hook that a module's call has got to. It is added when first seen."""
        module, hook_id = hook_calls.current_hook(caller)
        last_id, step = self._hooks.get(id(caller), (None, None))
        if hook_id is None or hook_id == last_id:
            return step
        step = None
        if found := find_forward_hook(module, hook_id):
            kind, is_global, table = found
            name = self._name(module, caller)
            if seen := self.registry.find(kind, GLOBAL if is_global else name, table, hook_id):
                self.add(step := SeenStep(seen, name))
        else:
            self.seen.unseen = "A hook was removed by an earlier one of the same module."
        self._hooks[id(caller)] = hook_id, step
        return step

    def _name(self, module: torch.nn.Module, frame: FrameType) -> str:
        if isinstance(module, torch.fx.GraphModule) and module not in self.registry.modules:
            return BACKENDS_MODULE
        return name_of_module(self.registry, module, type(module).__name__, frame.f_globals)

    def _innermost(self) -> _Running | None:
        return next((each for each in reversed(self._running) if each.step), None)

    def _compiled(self) -> _Running | None:
        return next((each for each in reversed(self._running) if each.compiled), None)

    def _enter_forward(self, frame: FrameType, subject: Any) -> None:
        if hook_calls.is_compiled_node(subject):
            if running := self._compiled():
                self.marks.mark_node(
                    subject, SeenStep(None, "", "backward-graph", running.compiled)
                )
        elif issubclass(type(subject), torch.nn.Module):
            name = self._name(subject, frame)
            if subject in self.registry.modules:
                self._call_module()
                self.add(SeenStep(None, name), frame)
                self._running[-1].first_node = hook_calls.next_node_number()

    def _call_module(self) -> None:
        """A module that calls others is no step of its own, unless it has a graph to itself."""
        outer = self._innermost()
        if outer and outer.step and not outer.step.hook and not outer.calls_others:
            outer.calls_others = True
            if outer.step.graph is None:
                self.seen.steps.remove(outer.step)

    def _enter_compiled(self, frame: FrameType, compiled: CompileLog) -> None:
        scope, outer = Scope(frame.f_locals, frame.f_globals), self._innermost()
        if compiled.breaks and dynamo.nests_breaks():
            self.seen.unseen = "With `nested_graph_breaks`, a module's call cannot be followed."
        graph = compiled if compiled.graphs.dynamo else None
        calls = list(traced_calls.resolve(self.registry, compiled, scope))
        work = outer and outer.step
        if work and work.hook:
            if graph and not work.graph:
                work.placement, work.graph = "own-graph", graph
        elif any(hook is None for *_, hook in calls):
            self._call_module()
        elif graph and work and outer and outer.frame_id == id(frame):
            work.placement, work.graph = "forward-graph", graph
        elif graph:
            self.add(SeenStep(None, work.module if work else "", "forward-graph", graph))
        steps = [
            SeenStep(hook, module, "forward-graph" if graph or hook else "eager", graph)
            for _, module, hook in calls
        ]
        self.seen.steps += steps
        sources = compiled.parts.of(TracedCalls).hooked_inputs
        inputs = {id(scope.get(each)): compiled.frame.names.plain(each) for each in sources}
        self._running.append(
            _Running(id(frame), compiled=compiled, spliced=next(iter(steps), None), inputs=inputs)
        )

    def _leave(self, running: _Running, result: Any) -> None:
        step = running.step
        if step and not (step.hook or step.graph or running.calls_others):
            for _, node in list(hook_calls.computed_tensors(result, running.first_node))[:1]:
                if not hook_calls.is_compiled_node(node):
                    self.marks.mark_node(node, SeenStep(None, step.module))

    def note_registration(self, tensor: torch.Tensor, kind: HookKind, frame: FrameType) -> None:
        """Note the hook that `frame`, which is torch's, has just put on `tensor`."""
        table = tensor_tables(tensor)[kind]
        if not table:
            return
        handle_id, running, outer = list(table)[-1], self._compiled(), self._innermost()
        step, is_computed = SeenStep(), hook_calls.node_of(tensor) is not None
        body = hook_calls.replayed_hook_body(frame.f_back)
        if body is not None and running and running.compiled:
            hooks = running.compiled.parts.of(TracedCalls).intermediates
            entries = zip(hooks, tensor_hooks.entries(self.registry, hooks), strict=True)
            step.hook = next((seen for hook, seen in entries if hook.module() is body), None)
            step.placement, step.graph = "backward-graph", running.compiled
            if step.hook:
                self.registry.bind(step.hook, table, handle_id)
        elif running and id(tensor) in running.inputs:
            step.hook = self.registry.find(kind, running.inputs[id(tensor)], table, handle_id)
        else:
            module = outer.step.module if outer and outer.step and is_computed else ""
            owner, location = tensor_hooks.written_registration(frame, kind, module)
            step.hook = self.registry.find(kind, owner, table, handle_id, location)
        # A leaf outlives the pass, so its hooks are relayed only while backward runs.
        if step.hook and is_computed:
            self.marks.relay_tensor_hook(table, handle_id, step)
