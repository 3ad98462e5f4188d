"""Reads the allocator's events with the tracer's notes: what each storage held, and who held it.

A time is an index into the events.
"""

import bisect
import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from jitlab.core.measure.memory import tracer
from jitlab.core.measure.memory.makers import GraphMakers, Maker, SourceMakers
from jitlab.core.measure.memory.tracer import Site, View
from jitlab.core.report import Phase
from jitlab.core.report.memory import HeldAs
from jitlab.core.source import locations
from jitlab.core.torch_api import allocator

_COMPILED = "CompiledFunctionBackward"
"""The autograd node of a graph from AOTAutograd."""


@dataclass
class Hold:
    """One reason for a storage to be alive."""

    kind: HeldAs
    why: str
    start: int
    end: int
    view: View | None = None


@dataclass
class Content:
    """What a storage holds, from its allocation or reuse until the next."""

    nbytes: int
    start: int
    end: int
    maker: Maker
    phase: Phase
    site: Site | None
    graph: GraphMakers | None
    is_gradient: bool
    operator: str
    """The outermost operator that was running when it was allocated."""
    is_named: bool = False
    is_freed_by_backward: bool = False
    holds: list[Hold] = field(default_factory=list)


class Moment(NamedTuple):
    phase: Phase
    doing: str


class _Range(NamedTuple):
    entered: allocator.Enter
    start: int
    site: Site | None


class Lifetimes:
    def __init__(
        self,
        events: Sequence[allocator.Event],
        notes: Sequence[tracer.Note],
        source: SourceMakers,
        graphs: Mapping[int, GraphMakers | None],
    ) -> None:
        # `graphs` says which graph runs from each `Boundary` on, by the number of that note.
        self.contents: list[Content] = []
        self.moments: dict[int, Moment] = {}
        """By the time of each change."""
        self.alive: dict[int, Content] = {}
        """By address."""
        self.end, self._time = len(events) + 1, 0
        self._source, self._graphs = source, graphs
        self._phase: Phase = "forward"
        self._site: Site | None = None
        self._graph: GraphMakers | None = None
        self._ranges: list[_Range] = []
        self._note_times: list[int] = []
        self._makers: dict[Site | None, Maker] = {}
        self._first_nodes: list[int] = []
        self._node_sites: list[tuple[Site | None, GraphMakers | None]] = []
        """Where the autograd nodes from each of `_first_nodes` on were made."""
        self._variables: dict[tuple[int, str], list[Hold]] = {}
        self._saved: dict[int, list[Hold]] = collections.defaultdict(list)
        for self._time, event in enumerate(events):
            match event:
                case allocator.Enter():
                    self._ranges.append(_Range(event, self._time, self._site))
                case allocator.Leave():
                    self._leave(self._ranges.pop())
                case allocator.Change(nbytes, address):
                    self._change(nbytes, address)
                case allocator.Mark(number):
                    self._note_times.append(self._time)
                    self._graph = graphs.get(number, self._graph)
                    self._read(notes[number])

    def outlives(self, name: str, view: View, kind: HeldAs, why: str) -> None:
        """Name a storage that is alive when the call has ended."""
        if content := self.alive.get(view.address):
            if kind == "gradient" or not content.is_named:
                content.maker, content.is_named = content.maker._replace(label=name), True
            content.holds.append(Hold(kind, why, content.start, self.end, view))

    def _backward(self) -> _Range | None:
        return next(
            (r for r in reversed(self._ranges) if r.entered.autograd_node is not None), None
        )

    def _operator(self) -> _Range | None:
        """The outermost operator that is running."""
        named = (r for r in self._ranges if r.entered.name and r.entered.autograd_node is None)
        return next(named, None)

    def _maker_at(self, site: Site | None, graph: GraphMakers | None) -> Maker:
        if site not in self._makers:
            in_graph = graph.at(site) if graph and site and site.kind != "source" else None
            self._makers[site] = in_graph or self._source.at(site)
        return self._makers[site]

    def _maker_of_node(self, number: int) -> Maker | None:
        index = bisect.bisect_right(self._first_nodes, number) - 1
        return self._maker_at(*self._node_sites[index]) if index >= 0 and number >= 0 else None

    def _maker(self) -> Maker:
        """What is being computed now."""
        maker, backward = self._maker_at(self._site, self._graph), self._backward()
        operator = self._operator()
        if backward and backward.site is self._site:  # No Python of its own is running.
            name, number = backward.entered
            forward = self._maker_of_node(number or 0)
            if forward and forward.label and _COMPILED not in name:
                return forward._replace(label=f"backward of {forward.label}")
            if _COMPILED in name and operator and operator.entered.name == "aten::zeros":
                return maker._replace(label="zeros, as the gradient of an unused result")
            return maker._replace(label=name.rpartition("::")[2])
        return maker._replace(label=maker.label or (operator.entered.name if operator else ""))

    def _change(self, nbytes: int, address: int) -> None:
        maker = self._maker()
        if self._backward() or nbytes > 0:  # Clearing up after a backward is still part of it.
            self._phase = "backward" if self._backward() else "forward"
        self.moments[self._time] = Moment(self._phase, maker.label)
        if nbytes > 0:
            self._begin(address, nbytes, maker._replace(label=maker.label or "a buffer"))
        elif content := self.alive.pop(address, None):
            content.end, content.is_freed_by_backward = self._time, self._backward() is not None
            if not content.holds and self._is_within_its_maker(content):
                self._call_it_working_space(content)

    def _is_within_its_maker(self, content: Content) -> bool:
        """Whether the expression, or the node of backward, that allocated it is still running."""
        if backward := self._backward():
            return content.site is self._site and backward.start < content.start
        return content.site is self._site and content.phase == "forward"

    def _call_it_working_space(self, content: Content) -> None:
        """One call of the user's, such as an optimizer's step, may run many operators."""
        label, operator = content.maker.label, content.operator.rpartition("::")[2]
        content.holds.append(
            Hold("workspace", f"working space of `{label}`", content.start, content.end)
        )
        is_one_operator = (running := self._operator()) and running.start < content.start
        if operator and not (is_one_operator or content.graph):
            content.maker = content.maker._replace(label=f"{operator.lstrip('_')} in {label}")

    def _begin(self, address: int, nbytes: int, maker: Maker) -> Content:
        backward, operator = self._backward(), self._operator()
        phase: Phase = "backward" if backward else "forward"
        is_gradient = backward is not None and backward.site is self._site
        content = Content(
            nbytes, self._time, self.end, maker, phase, self._site, self._graph, is_gradient,
            operator.entered.name if operator else "",
        )  # fmt: skip
        self.contents.append(content)
        self.alive[address] = content
        return content

    def _leave(self, ended: _Range) -> None:
        name, number = ended.entered
        if number is None:
            return
        self._close(self._saved.pop(number, ()))
        if _COMPILED in name:
            why = "a gradient, which the compiled backward hands over at its end"
            for content in (each for each in self.alive.values() if each.start > ended.start):
                content.holds.append(Hold("gradient", why, content.start, self._time))

    def _close(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            hold.end = self._time

    def _hold(self, view: View, kind: HeldAs, why: str, from_start: bool = True) -> list[Hold]:
        """A hold on the storage behind `view`, if the call allocated that."""
        if (content := self.alive.get(view.address)) is None:
            return []
        start = content.start if from_start else self._time
        content.holds.append(Hold(kind, why, start, self.end, view))
        return content.holds[-1:]

    def _read(self, note: tracer.Note) -> None:
        match note:
            case tracer.At(site, next_node):
                self._site = site
                self._first_nodes.append(next_node)
                self._node_sites.append((site, self._graph))
            case tracer.Stored():
                self._store(note)
            case tracer.Found(views, code):
                for name, view in views.items():
                    why = f"in `{name.partition('[')[0]}`, in `{_function(code)}`"
                    self._close(self._hold(view, "variable", why))
            case tracer.Returned(views):
                for name, view in views.items():
                    self._hold(view, "result", f"returned as `{name}`")
            case tracer.SavedBy(number, name, views):
                for view in views:
                    self._saved[number] += self._hold(view, "saved", self._need(number, name, view))

    def _need(self, number: int, name: str, view: View) -> str:
        content = self.alive.get(view.address)
        if _COMPILED not in name:
            maker = self._maker_of_node(number)
            of = f", the backward of `{maker.label}`" if maker and maker.label else ""
            return f"saved for `{name}`{of}"
        if content and content.graph and (needs := content.graph.needed_for(content.maker.node)):
            others = " and others" if needs[1:] else ""
            return f"saved for the backward of `{needs[-1]}`{others}"
        return "saved for a compiled graph's backward"

    def _store(self, note: tracer.Stored) -> None:
        self._close(self._variables.pop((note.frame, note.name), ()))
        holds = self._variables[note.frame, note.name] = []
        for name, view in note.views.items():
            if (content := self.alive.get(view.address)) is None:
                continue
            if note.kind == "source":
                is_first = note.assigned and not content.holds
                self._name_in_source(content, name, view, note)
                why = f"in `{note.name}`, in `{_function(note.code)}`"
                holds += self._hold(view, "variable", why, from_start=is_first)
                continue
            maker = self._graph.of_variable(note.name) if self._graph else None
            if note.spare_since is not None:
                content = self._reuse(view.address, note.spare_since, maker or Maker(note.name))
            if (
                maker
                and name == note.name
                and not content.is_named
                and content.graph is self._graph
            ):
                content.maker, content.is_named = maker, True
            holds += self._hold(view, "buffer", "the compiled graph is not done with it")

    def _name_in_source(self, content: Content, name: str, view: View, note: tracer.Stored) -> None:
        """A storage goes by the first variable that is assigned the whole of it."""
        is_whole = name == note.name and 2 * view.nbytes > content.nbytes
        if note.assigned and is_whole and not content.is_named and name.isidentifier():
            content.maker, content.is_named = content.maker._replace(label=name), True
            if content.site and content.site.kind != "graph" and content.phase == "forward":
                self._makers[content.site] = content.maker

    def _reuse(self, address: int, spare_since: int, maker: Maker) -> Content:
        old = self.alive[address]
        old.end = self._time
        since = self._note_times[min(spare_since, len(self._note_times) - 1)]
        for hold in old.holds:
            hold.end = min(hold.end, since)
        why = f"dead, but kept for its memory to hold `{maker.label}`"
        old.holds.append(Hold("buffer", why, since, old.end))
        location = maker.location or self._source.at(self._site).location
        return self._begin(address, old.nbytes, maker._replace(location=location))


def _function(code: CodeType) -> str:
    name = locations.place(locations.start_of(code)).function
    return code.co_qualname.rpartition("<locals>.")[2] if name == code.co_name else name
