"""Inductor's schedule, its loaded programs and its disk cache."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jitlab.core.torch_api import versions
from jitlab.core.torch_api.facts import ScheduleStep

_NOT_ARITHMETIC = {"load", "store", "constant", "index_expr", "store_reduction", "masked"}


def read_schedule(lowering: Any) -> list[ScheduleStep]:
    """The steps of a `GraphLowering` that has just generated its program, and of its subgraphs."""
    scheduled, sizevars = lowering.scheduler.nodes, lowering.sizevars
    values = versions.symbol_values(sizevars.shape_env)

    def example(size: Any) -> int:
        # Reading a hint adds no guard. A size that depends on data has none, and counts as 0.
        hint = sizevars.shape_env.replace(size).xreplace(values)
        return int(hint) if isinstance(hint, int) or hint.is_number else 0

    # A library call's `origins` also hold every view and elementwise op that feeds it.
    library_nodes = {
        node.name
        for group in scheduled
        for part in group.get_nodes()
        if part.is_extern() and (node := _called_node(part.node)) is not None
    }
    steps = [_step(group, lowering.graph, library_nodes, example) for group in scheduled]
    for inner in _subgraphs(scheduled):
        steps += (step._replace(values=()) for step in read_schedule(inner))
    return steps


def _subgraphs(scheduled: list[Any]) -> list[Any]:
    """The lowerings of the bodies of `cond`, of loops and of nested regions. Each comes once."""
    from torch._inductor.ir import Subgraph

    calls = (part.node for group in scheduled for part in group.get_nodes() if part.is_extern())
    bodies = (each for call in calls for each in vars(call).values() if type(each) is Subgraph)
    lowerings = {id(body.graph): body.graph for body in bodies}
    return [each for each in lowerings.values() if getattr(each, "scheduler", None)]


def _step(
    group: Any, graph: Any, library_nodes: set[str], example: Callable[[Any], int]
) -> ScheduleStep:
    parts = [part for part in group.get_nodes() if part.node is not None]
    origins = {
        origin.name: origin
        for part in parts
        for origin in part.node.get_origins()
        if origin.op == "call_function" and origin.graph is graph
    }
    library = group.is_extern()
    overwritten = tuple(name for buffer in group.get_outputs() for name in buffer.get_mutations())
    if library and (called := _called_node(parts[0].node)) is not None:
        nodes = [called.name]
    elif library and overwritten and origins:
        nodes = [max(origins.values()).name]  # Nodes compare by their place in the graph.
    else:
        nodes = [name for name in origins if library or name not in library_nodes]
    flops = None if library else sum(_flops(part, example) for part in parts)
    nbytes = int(group.get_read_write_buffers_sizes())
    made = ((buffer.get_name(), _node_of(buffer.node)) for buffer in group.get_outputs())
    values = tuple((name, node.name) for name, node in made if node is not None)
    if not library and all(_computes_nothing(part) for part in parts):
        return ScheduleStep([], [], library, values=values)
    buffers = list(group.get_buffer_names())
    return ScheduleStep(buffers, nodes, library, nbytes, flops, overwritten, values)


def _called_node(call: Any) -> Any:
    """A call with several results, such as attention, has no `origin_node`."""
    return call.origin_node or getattr(call, "fx_node", None)


def _computes_nothing(part: Any) -> bool:
    """As for `empty`, whose buffer some other kernel fills."""
    return type(part.node).__name__ == "ComputedBuffer" and bool(part.node.is_no_op())


def _node_of(buffer: Any) -> Any:
    """One of several results of a reduction has no node of its own, only the reduction's."""
    return buffer.get_origin_node() or max(buffer.origins, default=None)


def _flops(part: Any, example: Callable[[Any], int]) -> int:
    if part.is_template():
        return int(part.estimate_flops() or 0)
    body = getattr(part, "_body", None)
    if body is None:
        return 0
    per_point = sum(count for op, count in body.op_counts.items() if op not in _NOT_ARITHMETIC)
    return int(per_point * math.prod(map(example, body.var_ranges.values())))


def loaded_program(path: str) -> dict[str, Any]:
    """The globals of the generated module in that file."""
    from torch._inductor.codecache import PyCodeCache

    for module in reversed(PyCodeCache.modules):
        if module.__file__ == path:
            return vars(module)
    raise LookupError(f"Inductor has not loaded {path!r}")


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def write_to_cache(path: Path, content: bytes) -> None:
    from torch._inductor.codecache import write_atomic

    write_atomic(str(path), content, make_dirs=True)
