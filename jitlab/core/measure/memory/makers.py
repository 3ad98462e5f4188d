"""Names what made a storage: the user's expression, or the node of a graph."""

import ast
import dis
import functools
import linecache
from collections.abc import Mapping
from types import CodeType
from typing import NamedTuple

from jitlab.core.capture.parse.graphs import viewed
from jitlab.core.capture.provenance.aten_labels import Values
from jitlab.core.measure.memory.tracer import Site
from jitlab.core.report import Graph, Location, Phase
from jitlab.core.source import locations
from jitlab.core.source.expressions import last_name, shortened, spelled


class Maker(NamedTuple):
    """The fields of a `Held` that say where it comes from."""

    label: str
    location: Location | None = None
    module: str = ""
    library_line: Location | None = None
    graph: str | None = None
    stage: str = ""
    node: str = ""


class SourceMakers:
    """Names code that runs as Python."""

    def __init__(self, objects: Mapping[int, tuple[str, object]], call: Location | None) -> None:
        self._objects, self._call = objects, call

    def at(self, site: Site | None) -> Maker:
        """The label is empty where the source cannot be read."""
        sites = []
        while site is not None:
            sites.append(site)
            site = site.caller
        written = [each for each in sites if each.kind == "source" and each.positions]
        stack = [_frame(each) for each in reversed(written)]
        module = self._objects.get(sites[0].module or 0, ("",))[0] if sites else ""
        label = _expression(written[0].code, written[0].positions) if written else ""
        if module and sites[0].kind == "module" and (not written or sites[1] is not written[0]):
            label = f"{last_name(module)}(…)"  # One of torch's modules has called it.
        elif sites and sites[0].kind in ("graph", "program"):
            label = ""
        is_library = stack and locations.is_library(stack[-1].file)
        library_line = locations.place(stack[-1]) if is_library else None
        return Maker(label, locations.locate(stack) or self._call, module, library_line)


def _frame(site: Site) -> locations.Frame:
    line = site.positions and site.positions.lineno
    return locations.Frame(site.code.co_filename, line or 0, site.code.co_name)


def _expression(code: CodeType, positions: dis.Positions | None) -> str:
    first, last, start, end = positions or (None,) * 4
    lines = [
        line.encode() for line in linecache.getlines(code.co_filename)[(first or 1) - 1 : last]
    ]
    if start is None or not lines:
        return ""
    lines[-1] = lines[-1][:end]
    text = b"".join(lines)[start:].decode(errors="replace")
    for form in (f"({text})", text):  # The first may span lines; the second may be `x += y`.
        try:
            statement = ast.parse(form).body[0]
        except (SyntaxError, IndexError):
            continue
        return shortened(statement.value if isinstance(statement, ast.Expr) else statement)
    return ""


class GraphMakers:
    """Names the variables of the code that runs one phase of a graph."""

    def __init__(self, graph: Graph, phase: Phase) -> None:
        self._graph, self._phase = graph, phase
        stages = (f"optimised {phase}", phase, "dynamo")
        self._stage = next(name for name in stages if name in graph.stages)
        self._traced = {node.name: node for node in graph.stages["dynamo"].nodes}
        self._values = Values(graph.stages[self._stage], graph.stages["dynamo"])
        self._kernels = {
            line: kernel
            for kernel in graph.kernels
            for line in kernel.program_lines
            if kernel.phase == phase
        }
        self._needed_for: dict[str, list[str]] = {}
        for saved in graph.saved if phase == "forward" else ():
            if saved.name in self._values.nodes:
                base = viewed(self._values.nodes[saved.name], self._values.nodes)[-1]
                self._needed_for.setdefault(base.name, []).extend(saved.needed_for)

    def of_variable(self, name: str) -> Maker | None:
        held = self._graph.buffers.get(self._phase, {}).get(name, name)
        # A backend names the other buffers of a node after it, as in `mm_t0`.
        while held and held not in self._values.nodes:
            held = held.rpartition("_")[0]
        if (node := self._values.nodes.get(held)) is None:
            return None
        label, node = self._values.label(node), self._values.named(node)
        if node.op == "placeholder" and name in self._graph.buffers.get(self._phase, {}):
            label = f"copy of {label}"
        traced = self._traced.get(node.origin or "")
        stack = [at for at in traced.stack if not locations.is_torch(at.file)] if traced else []
        library_line = stack[-1] if stack and locations.is_library(stack[-1].file) else None
        place = node.location, spelled(node.module), library_line
        return Maker(label, *place, self._graph.id, self._stage, node.name)

    def at(self, site: Site) -> Maker | None:
        """What the line at `site` computes."""
        line = (site.positions and site.positions.lineno) or 0
        kernel = self._kernels.get(line) if site.kind == "program" else None
        names = kernel.nodes[-1:] if kernel and len(kernel.program_lines) == 1 else []
        names = [*_assigned(site.code).get(line, ()), *names]
        return next(filter(None, map(self.of_variable, names)), None)

    def needed_for(self, node: str) -> list[str]:
        """The operations whose backward needs the storage of a node."""
        if node not in self._values.nodes:
            return []
        base = viewed(self._values.nodes[node], self._values.nodes)[-1]
        return list(dict.fromkeys(self._needed_for.get(base.name, ())))


@functools.lru_cache(maxsize=4)
def _assigned(code: CodeType) -> dict[int, list[str]]:
    """The first variable that each line assigns. FX's code goes on to clear others."""
    found: dict[int, list[str]] = {}
    for each in dis.get_instructions(code):
        if each.opname.startswith("STORE_FAST") and each.positions and each.positions.lineno:
            name = each.argval[0] if isinstance(each.argval, tuple) else each.argval
            found.setdefault(each.positions.lineno, [name])
    return found
