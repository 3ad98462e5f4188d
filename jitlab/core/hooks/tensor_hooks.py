"""Tensor hooks that the compiled code itself registers."""

import inspect
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.hooks.callbacks import Callback, of_code, of_traced
from jitlab.core.hooks.dynamo_sources import Scope
from jitlab.core.hooks.registration_calls import METHODS, registrations_at, registrations_in
from jitlab.core.hooks.registry import HookRegistry, SeenHook
from jitlab.core.report import Location
from jitlab.core.report.hooks import HookKind
from jitlab.core.source.locations import Frame, current_stack, frames_in, is_torch, locate
from jitlab.core.torch_api import versions
from jitlab.core.torch_api.dynamo_trace import DynamoTrace, InputHook
from jitlab.core.torch_api.fx_nodes import defers_hook, hook_body, live_sites
from jitlab.core.torch_api.hook_tables import TENSOR_TABLES, Table


class Intermediate(NamedTuple):
    """A hook on a tensor that the graph computes."""

    owner: str
    callback: Callback
    location: Location | None
    body: str
    """Its subgraph. Empty where it is left for compiled autograd to trace."""
    frames: set[Frame]
    module: Callable[[], Any] = lambda: None
    """Gives that subgraph, while it lives."""


def intermediates(compiled: CompileLog, module: Any, trace: DynamoTrace) -> Iterator[Intermediate]:
    """The hooks that a Dynamo graph registers on the tensors that it computes."""
    met: Counter[tuple[Frame, ...]] = Counter()
    for site, node in live_sites(module):
        body, deferred = hook_body(node) or versions.possible_hook_body(node), defers_hook(node)
        if not (body or deferred):
            continue
        stack = [
            f for f in frames_in(compiled.graphs.nodes[site].stack_trace) if not is_torch(f.file)
        ]
        on_line = registrations_at(stack[-1]) if stack else []
        written = on_line[met[tuple(stack)] % len(on_line)] if on_line else None
        met[tuple(stack)] += 1
        if written is None and versions.is_function_body(body):
            continue
        callback, frames = Callback(written.hook if written else "hook"), []
        if deferred:
            callback = of_traced(trace.deferred_hook(node))
        else:
            body = site.removesuffix(node.name) + body
            frames = _frames_within(compiled, body, len(stack)) or _guarded_within(trace, stack)
            traced = map(of_code, trace.codes()) if frames else ()
            callback = next((c for c in traced if c.is_in(frames[:1])), callback)
        owner = _owner(compiled, site, written.owner if written else node.name)
        hook = Intermediate(owner, callback, locate(stack), body, set(frames))
        yield hook._replace(module=weakref.ref(module.get_submodule(body))) if body else hook


def _frames_within(compiled: CompileLog, body: str, depth: int) -> list[Frame]:
    """The lines of a subgraph's operations, without the `depth` calls that led to it."""
    traces = (
        facts.stack_trace
        for site, facts in compiled.graphs.nodes.items()
        if site.startswith(f"{body}.")
    )
    stacks = ([f for f in frames_in(trace) if not is_torch(f.file)] for trace in traces)
    return [frame for stack in stacks for frame in stack[depth:]]


def _guarded_within(trace: DynamoTrace, call: list[Frame]) -> list[Frame]:
    """A hook that left no operation shows only in the guards on what it read."""
    frames = []
    for _, stack in trace.guard_stacks():
        if call and call[-1] in stack:
            frames += stack[stack.index(call[-1]) + 1 :]
    return [frame for frame in frames if not is_torch(frame.file)]


def _owner(compiled: CompileLog, site: str, variable: str) -> str:
    """Every layer of a class calls its tensor the same."""
    module = compiled.frame.names.plain(compiled.graphs.nodes[site].module)
    return f"{module}.{variable}" if module else variable


def entries(registry: HookRegistry, hooks: list[Intermediate]) -> Iterator[SeenHook]:
    repeats: Counter[tuple[str, Callback]] = Counter()
    for hook in hooks:
        key = (hook.owner, hook.callback)
        yield registry.note("tensor", *key, repeats[key], hook.location)
        repeats[key] += 1


def note_intermediates(
    registry: HookRegistry, compiled: CompileLog, hooks: list[Intermediate]
) -> Iterator[SeenHook]:
    for hook, seen in zip(hooks, entries(registry, hooks), strict=True):
        seen.traced_in, seen.body = compiled, hook.body
        yield seen


def note_inputs(
    registry: HookRegistry,
    compiled: CompileLog,
    kept: list[InputHook],
    removed: list[InputHook],
    scope: Scope,
) -> None:
    # Dynamo registers a hook on an input or parameter for real, after the graph has run.
    repeats: Counter[Any] = Counter()
    for index, (method, source, function) in enumerate([*kept, *removed]):
        key = (METHODS[method], compiled.frame.names.plain(source), of_traced(function))
        seen = registry.note(*key, repeats[key])
        repeats[key] += 1
        value = scope.get(source)
        if index >= len(kept):
            seen.is_withdrawn = True
        elif seen.handle_id is None and isinstance(value, torch.Tensor):
            seen.table = _future_table(value, TENSOR_TABLES[seen.kind])


def _future_table(tensor: torch.Tensor, name: str) -> Callable[[], Table | None]:
    """A tensor has no table until its first hook."""
    held = weakref.ref(tensor)
    return lambda: getattr(held(), name, None)


def written_registration(
    frame: FrameType, kind: HookKind, module: str
) -> tuple[str, Location | None]:
    """The owner and line of the hook that torch's `frame` is registering, within `module`."""
    callers = (each for each, _ in traceback.walk_stack(frame))
    caller = next((each for each in callers if not is_torch(each.f_code.co_filename)), frame)
    at = inspect.getframeinfo(caller, 0)
    sites = [s for s in registrations_at(Frame(at.filename, at.lineno, "")) if s.kind == kind]
    exact = (s for s in sites if at.positions and s.end_column == at.positions.end_col_offset)
    owner = next((site.owner for site in (*exact, *sites)), "a tensor")
    return f"{module}.{owner}" if module else owner, locate(current_stack())


def note_break(registry: HookRegistry, stack: list[Frame]) -> None:
    """A registration at which the graph broke happens in Python, on a real tensor."""
    for index, frame in enumerate(stack):
        site = next(iter(registrations_at(frame)), None) if not is_torch(frame.file) else None
        if site is not None and site.kind in TENSOR_TABLES:
            inside = [f for f in stack[index + 1 :] if not is_torch(f.file)]
            name = inside[0].function if inside else site.hook
            seen = registry.note(site.kind, site.owner, Callback(name), 0, site.location)
            seen.left_eager = (
                "Dynamo could not trace it, so the graph breaks where it is registered."
            )
            return


def note_skipped_frame(registry: HookRegistry, start: Frame, last_line: int) -> None:
    for site in registrations_in(start.file):
        if site.kind in TENSOR_TABLES and start.line <= site.start.line <= last_line:
            seen = registry.note(site.kind, site.owner, Callback(site.hook), 0, site.location)
            seen.left_eager = "The function that registers it is not compiled."
