"""Checks, as a graph runs, for the two things that its guards miss: new hooks and frozen values."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.gaps import noting_gaps
from jitlab.core.hooks.dynamo_sources import Scope, local_root
from jitlab.core.hooks.frozen_values import Read, changes
from jitlab.core.hooks.module_hooks import InlinedModules
from jitlab.core.hooks.registry import registry_of
from jitlab.core.hooks.scan import closure_of
from jitlab.core.targets import call_wrappers
from jitlab.core.torch_api import dynamo
from jitlab.core.torch_api.graph_run_hook import GraphRunHook


def is_watched(compiled: CompileLog) -> bool:
    """Whether a target, or a block that is still open, wants to know what the graph's runs do."""
    return any(journal.target or journal.is_open for journal in compiled.journals)


class RuntimeCheck:
    """A graph's check. It is armed for one run, unless its subjects can change unnoticed."""

    def __init__(
        self,
        compiled: CompileLog,
        run_hook: GraphRunHook,
        modules: InlinedModules,
        reads: list[Read],
        fixed: set[str],
    ) -> None:
        # `fixed` are the frame's variables that hold the same module in every call.
        self._compiled = weakref.ref(compiled)
        self._run_hook = run_hook
        self._modules, self._reads = modules, reads
        self._varying = sorted(set(filter(None, map(local_root, modules.sources))) - fixed)
        self._surveyed: set[tuple[int, ...]] = set()
        self._surveyed_at = -1

    def arm(self) -> None:
        self._surveyed_at = -1
        self._run_hook.arm(self._on_run)

    def disarm(self) -> None:
        self._run_hook.disarm()

    def _on_run(self, frame: FrameType, outputs: Any) -> None:
        if self._surveyed_at != RemovableHandle.next_id:
            self._surveyed_at = RemovableHandle.next_id
            self._surveyed.clear()
        given = tuple(map(id, map(frame.f_locals.get, self._varying))) if self._varying else ()
        if given in self._surveyed and not self._reads:
            return
        compiled = self._compiled()
        if compiled is None or not is_watched(compiled):
            self.disarm()
            return
        journals = list(compiled.journals)
        # Plain `torch.compile` has no entry of jitlab's that could arm this again.
        recorded = any(journal.is_open for journal in journals)
        if not (recorded or self._varying or self._reads):
            self.disarm()
        with noting_gaps(compiled.notes, f"the hooks of graph {compiled.id}"):
            scope = Scope(frame.f_locals, frame.f_globals)
            if given not in self._surveyed:
                for journal in journals:
                    if self._modules.survey(registry_of(journal), compiled, scope):
                        journal.touch()
            self._surveyed.add(given)
            if self._reads and not dynamo.has_compiled_autograd():
                self._await_backward(frame, scope, outputs)

    def _await_backward(self, frame: FrameType, scope: Scope, outputs: Any) -> None:
        used = [scope.get(read.source) for read in self._reads]
        roots = filter(None, (local_root(read.source) for read in self._reads))
        # Until backward, this holds what eager's hook would hold through its closure.
        held = {root: scope.variables[root] for root in roots if root in scope.variables}
        target = call_wrappers.running_target()
        function = inspect.unwrap(target.entered) if target else None
        captured = frame.f_code.co_freevars

        def now() -> Scope:
            cells = {k: v for k, v in closure_of(function).items() if k in captured}
            return Scope(held | cells, namespace)

        namespace = scope.namespace
        check = functools.partial(_untraced_check, self, used, now)
        for node in set(_autograd_nodes(outputs)):
            node.register_prehook(check)

    def _on_backward(self, used: list[Any], now: Callable[[], Scope], gradients: Any) -> None:
        if (compiled := self._compiled()) is None:
            return
        with noting_gaps(compiled.notes, f"the hooks of graph {compiled.id}"):
            for read, value in changes(self._reads, used, now(), compiled.frame.names):
                for reader in read.readers:
                    reader.frozen[read.source] = value
                compiled.touch()


# Backward may be called from compiled code.
_untraced_check = torch.compiler.disable(RuntimeCheck._on_backward)


def _autograd_nodes(outputs: Any) -> Iterator[Any]:
    for output in outputs:
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            yield output.grad_fn
