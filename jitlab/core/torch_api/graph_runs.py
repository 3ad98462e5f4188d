"""Which compiled graphs a block runs, and when: those of targets and of plain `torch.compile`."""

import bisect
import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import orig_code_map
from torch.autograd.function import BackwardCFunction

from jitlab.core.torch_api import dynamo, dynamo_cache, tensor_internals


class LiveGraph(NamedTuple):
    compile_id: str
    code: CodeType
    """The code that it was traced from."""


class GraphRun(NamedTuple):
    graph: LiveGraph
    backward: bool
    start: Any
    end: Any


class GraphRecorder:
    """`runs` are those of the latest `recording()`."""

    def __init__(self, mark: Callable[[], Any]) -> None:
        self.runs: list[GraphRun] = []
        self.inputs: dict[LiveGraph, list[tuple[int, ...] | int | None]] = {}
        """Of each graph's first run: a tensor's shape, an integer, or None for anything else."""
        self._mark = mark
        self.look_for_graphs()
        self._first_nodes: list[int] = []
        self._makers: list[LiveGraph | None] = []
        """The graph that made the autograd nodes from each of `_first_nodes` on."""

    def look_for_graphs(self) -> None:
        """A graph that is compiled after this is not recorded."""
        self._slots = list(_slots())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.runs, self._first_nodes, self._makers = [], [], []
        with contextlib.ExitStack() as undo:
            for graph, slot in self._slots:
                undo.callback(setattr, slot, "cell_contents", slot.cell_contents)
                slot.cell_contents = self._forward(graph, slot.cell_contents)
            # A hook on the node would do, but each new hook makes every target look for hooks.
            for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
                undo.callback(setattr, BackwardCFunction, name, vars(BackwardCFunction)[name])
                setattr(BackwardCFunction, name, self._backward(vars(BackwardCFunction)[name]))
            yield

    def _forward(self, graph: LiveGraph, run: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if graph not in self.inputs:
                self.inputs[graph] = list(map(_size, args))
            self._nodes_are_from(graph)
            start = self._mark()
            result = run(*args, **kwargs)
            self.runs.append(GraphRun(graph, False, start, self._mark()))
            self._nodes_are_from(None)
            return result

        return forward

    def _nodes_are_from(self, graph: LiveGraph | None) -> None:
        self._first_nodes.append(tensor_internals.next_autograd_node())
        self._makers.append(graph)

    def _backward(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        def backward(node: Any, *gradients: Any) -> Any:
            start = self._start_backward()
            result = apply(node, *gradients)
            self._end_backward(node, start)
            return result

        # After a graph break at `backward()`, all this runs while Dynamo is on.
        dynamo.never_trace(backward.__code__)
        for helper in (self._start_backward, self._end_backward):
            dynamo.never_trace(helper.__code__, nor_its_calls=True)
        return backward

    def _start_backward(self) -> Any:
        return self._mark()

    def _end_backward(self, node: Any, start: Any) -> None:
        end, number = self._mark(), tensor_internals.autograd_node_number(node)
        index = bisect.bisect_right(self._first_nodes, number) - 1
        graph = self._makers[index] if index >= 0 else None
        if graph and hasattr(node._forward_cls, "_aot_id"):
            self.runs.append(GraphRun(graph, True, start, end))


@contextlib.contextmanager
def wrapped(around: Callable[[LiveGraph, Callable[[], Any], Sequence[Any]], Any]) -> Iterator[None]:
    """On this thread, `around(graph, run, inputs)` runs each graph that is already compiled."""
    thread = threading.get_ident()

    def through(graph: LiveGraph, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return run(*args, **kwargs)
        return around(graph, lambda: run(*args, **kwargs), args)

    with contextlib.ExitStack() as undo:
        for graph, slot in _slots():
            undo.callback(setattr, slot, "cell_contents", slot.cell_contents)
            slot.cell_contents = functools.partial(through, graph, slot.cell_contents)
        yield


def failed_run(error: BaseException) -> tuple[str, list[Any]] | None:
    """The compile id and the inputs of the graph whose run has raised `error`, if one has."""
    graphs = {id(slot.cell_contents): graph for graph, slot in _slots()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_wrapper = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        if is_wrapper and (graph := graphs.get(id(frame.f_locals.get("fn")))):
            return graph.compile_id, list(frame.f_locals["args"])
    return None


def _slots() -> Iterator[tuple[LiveGraph, CellType]]:
    """Each cached graph, with the variable from which torch's wrapper of it calls it.

    That wrapper has switched Dynamo off, so whatever is put there is not traced.
    """
    seen = set()
    for code in {id(code): code for code in list(orig_code_map.values.values())}.values():
        for cached in dynamo_cache.cached_graphs(code):
            namespace = cached.scope()["G"]
            for name in cached.entry.code.co_names:
                slot = _slot(namespace.get(name)) if name.startswith("__compiled_fn") else None
                if slot is not None and id(slot) not in seen:
                    seen.add(id(slot))
                    yield LiveGraph(cached.compile_id, code), slot


def _slot(function: Any) -> CellType | None:
    while hasattr(function, "__code__"):
        variables = function.__code__.co_freevars
        if function.__globals__.get("__name__") == "torch._dynamo.eval_frame" and "fn" in variables:
            slot: CellType = function.__closure__[variables.index("fn")]
            return slot
        function = getattr(function, "__wrapped__", None)
    return None


def _size(value: Any) -> tuple[int, ...] | int | None:
    if isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.nn.Parameter) or value.is_nested else (*value.shape,)
    return value if isinstance(value, int) else None


@contextlib.contextmanager
def inductor_programs() -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Yields a list that, after the block, has the code and globals of each program that ran."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.output_code import CompiledFxGraph

    found: list[tuple[str, dict[str, Any]]] = []
    codes: dict[str, str] = {}
    call = CompiledFxGraph.__call__

    def noting(self: Any, inputs: Any) -> Any:
        codes[self.cache_key] = self.source_code
        return call(self, inputs)

    CompiledFxGraph.__call__ = noting  # type: ignore[method-assign]
    try:
        yield found
    finally:
        CompiledFxGraph.__call__ = call  # type: ignore[method-assign]
    modules = {getattr(module, "key", ""): module for module in PyCodeCache.modules}
    found += [(code, vars(modules[key])) for key, code in codes.items() if key in modules]
