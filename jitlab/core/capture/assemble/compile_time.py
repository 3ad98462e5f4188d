"""Divides a compile's time among the modules and lines that it traced."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.report import Graph, Location, Node
from jitlab.core.report.startup import MOST_TRACING_S, TimeShare
from jitlab.core.source.locations import is_torch

_MOST_SHARES = 8
_MANY_STEPS = 8
"""A line may well hold one operation a few times, as `a + b + c` does."""
_SMALLEST_BLOCK = 2
"""Modules with fewer operations are not called blocks, however many are alike."""


class _Operation(NamedTuple):
    node: Node
    path: tuple[str, ...]
    seconds: float
    is_telling: bool
    """Whether it is known to be its module's, and so counts when modules are compared."""


def divide_time(compiled: CompileLog, graph: Graph) -> None:
    nodes = [node for node in graph.stages["dynamo"].nodes if node.op.startswith("call")]
    seconds = _seconds(graph, nodes)
    operations = [
        _Operation(node, tuple(filter(None, module.split("."))), seconds[node.name], is_telling)
        for node, module, is_telling in _modules(compiled, graph, nodes)
    ]
    graph.time_by_module = _costliest(_by_module(operations, 0, len(operations)))
    graph.time_by_line = _costliest(_by_line(operations))


def _costliest(shares: Iterator[TimeShare]) -> list[TimeShare]:
    return sorted(shares, key=lambda share: -share.seconds)[:_MOST_SHARES]


def _seconds(graph: Graph, nodes: list[Node]) -> dict[str, float]:
    """Each phase is shared evenly among what it worked on, and so among the origins of that."""
    seconds = dict.fromkeys((node.name for node in nodes), 0.0)

    def origins(fits: Callable[[str], bool]) -> list[list[str]]:
        stages = (stage for name, stage in graph.stages.items() if fits(name))
        return [[n.origin or ""] for s in stages for n in s.all_nodes() if n.op.startswith("call")]

    def kernels(is_library: bool) -> list[list[str]]:
        return [k.origins for k in graph.kernels if (k.language == "library") == is_library]

    traced = origins("dynamo".__eq__)
    lowered = origins(lambda name: name in ("forward", "backward"))
    work = {
        "AOTAutograd": lowered,
        "Inductor": origins(lambda name: name.startswith("optimised")),
        "building kernels": kernels(is_library=False),
        "autotuning": kernels(is_library=True),
    }
    for phase, spent in graph.phases.items():
        if phase == "tracing":
            spent = min(spent, MOST_TRACING_S * len(traced))
        items = ([o for o in item if o in seconds] for item in work.get(phase) or traced)
        known = list(filter(None, items))
        for item in known:
            for origin in item:
                seconds[origin] += spent / len(known) / len(item)
    return seconds


def _modules(
    compiled: CompileLog, graph: Graph, nodes: list[Node]
) -> Iterator[tuple[Node, str, bool]]:
    """A log names no module, so there an operation goes with the last parameter that was used.

    After a parameter that is in no numbered block, it goes with the parent of that one's module.
    """
    facts = compiled.graphs.nodes
    if any(each.op for each in facts.values()):
        yield from ((node, node.module, True) for node in nodes)
        return
    owners = {
        node.name: re.sub(r"\[(\d+)\]", r".\1", node.label).rpartition(".")[0]
        for node in graph.stages["dynamo"].nodes
        if node.name in facts and "._parameters[" in facts[node.name].source
    }
    module = ""
    for node in nodes:
        owner = next(filter(None, map(owners.get, node.inputs)), "")
        yield node, owner or module, bool(owner)
        if owner:
            module = owner if re.search(r"\.\d+\b", owner) else owner.rpartition(".")[0]


def _by_module(operations: list[_Operation], depth: int, total: int) -> Iterator[TimeShare]:
    """The shares of the module at `depth` of these paths: its own, and those of its children."""
    children = collections.defaultdict(list)
    for each in operations:
        children[each.path[depth : depth + 1]].append(each)
    name = _spelt(operations[0].path[:depth]) if operations else ""
    if (own := children.pop((), None)) and name:
        yield _share(f"{name}.forward" if children else name, own)
    alike = collections.defaultdict(list)
    for key, child in children.items():
        work = [(o.path[depth + 1 :], o.node.target, o.node.shape) for o in child if o.is_telling]
        is_block = name and key[0].isdigit() and len(work) >= _SMALLEST_BLOCK
        alike[tuple(work) if is_block else key].append(child)
    for first, *others in alike.values():
        if others:
            yield _share(name, [o for child in (first, *others) for o in child], 1 + len(others))
            continue
        parts = list(_by_module(first, depth + 1, total))
        if len(first) > total / 2 or any(part.repeats > 1 for part in parts):
            yield from parts
        else:
            yield _share(_spelt(first[0].path[: depth + 1]), first)


def _spelt(path: tuple[str, ...]) -> str:
    return re.sub(r"\.(\d+)\b", r"[\1]", ".".join(path))


def _share(name: str, operations: list[_Operation], repeats: int = 1) -> TimeShare:
    seconds = sum(each.seconds for each in operations)
    return TimeShare(name, seconds, len(operations), repeats, operations[0].node.location)


def _by_line(operations: list[_Operation]) -> Iterator[TimeShare]:
    lines: dict[Location, list[_Operation]] = {}
    for each in operations:
        frames = (frame for frame in reversed(each.node.stack) if not is_torch(frame.file))
        if line := next(frames, each.node.location):
            lines.setdefault(line, []).append(each)
    for line, made in lines.items():
        runs = collections.Counter((o.node.target, o.path, *o.node.stack) for o in made)
        seconds = sum(each.seconds for each in made)
        steps = min(runs.values())
        yield TimeShare(str(line), seconds, len(made), steps if steps >= _MANY_STEPS else 1, line)
