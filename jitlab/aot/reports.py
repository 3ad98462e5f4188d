"""A compile cache as a journal: a compile for each entry, and its key in the place of guards."""

import functools
import inspect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from jitlab.aot.callables import Function, Module
from jitlab.aot.calls import STRUCTURE, AotCall, Fact, Key
from jitlab.core.capture.compile_log import CompileLog, FrameLog, GraphLog, GuardLog, LoggedGraph
from jitlab.core.capture.journal import Journal, Observers
from jitlab.core.capture.parse.guard_failures import describe, read_miss
from jitlab.core.capture.parse.guards import read_guards
from jitlab.core.capture.parse.source_names import Names
from jitlab.core.capture.provenance.from_fx import FxLinker
from jitlab.core.report import (
    Guard,
    GuardFailure,
    Location,
    TargetInfo,
)
from jitlab.core.source.locations import Frame, current_stack, is_library, locate, start_of
from jitlab.core.torch_api.aot.fake_inputs import SizeGuard, evaluate
from jitlab.core.torch_api.aot.tracing import AotProgram, Toolchain
from jitlab.core.torch_api.facts import NodeFacts
from jitlab.core.torch_api.trace_records import LoggedSymbol, Outcome

_COMPARED = 8
"""A miss is explained against this many of the newest entries."""
_MEMORY = "where the tensors lie in memory (offsets, overlap, being a leaf)"


@dataclass
class CacheEntry:
    id: str
    key: Key
    program: AotProgram
    names: Names

    def failure(self, key: Key, tensors: Sequence[torch.Tensor]) -> GuardFailure:
        """Why this entry does not fit a call."""
        if key != self.key:
            return _changed(self.id, self.key, key)
        for guard in self.program.sizes.each:
            if not evaluate(guard.code, tensors):
                miss = read_miss(self.id, guard.code, lambda code: str(evaluate(code, tensors)))
                return GuardFailure(
                    self.id, self.names.plain(miss.changed), miss.cause, describe(miss, self.names),
                    guard.code, "argument", miss.expected, miss.actual, self._line_of(guard),
                )  # fmt: skip
        return GuardFailure(self.id, "memory", "aliasing", f"{_MEMORY} changed", "")

    def _line_of(self, guard: SizeGuard) -> Location | None:
        # torch cuts the start off each file's name. A range has a remark for either end.
        files = {code.co_filename for code in self.program.codes}
        named = re.findall(r"([^#(]+?):(\d+) in (\w+)", guard.remark)
        return locate([
            Frame(file, int(line), function)
            for end, line, function in named
            for file in files
            if file.endswith(end.strip())
        ])  # fmt: skip

    def guards(self) -> list[Guard]:
        guards = [
            Guard(fact.source, "CACHE_KEY", f"{_subject(fact)} is {_words(fact)}", "", fact.group)
            for fact in sorted(self.key, key=lambda fact: fact.group != "argument")
            if (fact.subject, str(fact.value)) != (STRUCTURE, "_") and str(fact.value)
        ]
        if self.program.placement is not None or self.program.mutated or self.program.uses_offsets:
            guards.insert(0, Guard("memory", "CACHE_KEY", f"{_MEMORY} is the same", "", "argument"))
        for size in self.program.sizes.each:
            (guard,) = read_guards(f"+- SHAPE_ENV: {size.code}", self.names, lambda *_: None)
            guard.location = self._line_of(size)
            guards.insert(0 if guard.location else len(guards), guard)
        return guards


def _subject(fact: Fact) -> str:
    return fact.subject.format(fact.source)


def _words(fact: Fact | None) -> str:
    if fact is None:
        return "none"
    return (
        fact.value.__name__
        if inspect.isclass(fact.value)
        else str(fact.value).removeprefix("torch.")
    )


def _changed(graph: str, cached: Key, wanted: Key) -> GuardFailure:
    """The first difference between two keys. Those that follow it are often its consequences."""
    before, now = ({_subject(fact): fact for fact in key} for key in (cached, wanted))
    pair = next(pair for pair in itertools.zip_longest(wanted, cached) if pair[0] != pair[1])
    # A fact that only some keys have, such as autocast, has displaced the other of the two.
    fact = min(
        filter(None, pair),
        key=lambda f: (before.get(_subject(f)) == now.get(_subject(f)), f.cause == "dtype"),
    )
    subject = _subject(fact)
    expected, actual = _words(before.get(subject)), _words(now.get(subject))
    change = f" from {expected} to {actual}" if expected and actual and expected != actual else ""
    text = f"{subject} changed{change}"
    return GuardFailure(graph, fact.source, fact.cause, text, "", fact.group, expected, actual)


def _name(function: object) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


class History:
    """The entries of one cache, oldest first."""

    def __init__(self, subject: Function, toolchain: Toolchain, hasher_type: str) -> None:
        self.entries: list[CacheEntry] = []
        self._code = subject.code()
        self._definition = [start_of(self._code)] if self._code else []
        self._target = target = TargetInfo(
            name=subject.name,
            kind="module" if isinstance(subject, Module) else "function",
            backend=f"aot ({_name(toolchain.fw_compiler)})",
            status="waiting",
            location=locate([*current_stack(), *self._definition]),
            options={
                "fw_compiler": _name(toolchain.fw_compiler),
                "bw_compiler": _name(toolchain.bw_compiler),
                "partition_fn": _name(toolchain.partition_fn),
                "decompositions": str(len(toolchain.decompositions)),
                "hasher_type": hasher_type,
            },
            modules={path: type(module).__name__ for path, module in subject.modules().items()},
        )
        self.journal = Journal(Observers(), target)

    def add(self, key: Key, program: AotProgram, call: AotCall) -> CacheEntry:
        names = Names({f"t{index}": name for index, name in enumerate(call.names)})
        entry = CacheEntry(f"0/{len(self.entries)}", key, program, names)
        compiled = CompileLog(entry.id, entry.id, self._target.name)
        stack = (*current_stack(), *self._definition)
        compiled.frame = FrameLog(stack, name=self._target.name, names=names)
        codes = filter(None, [self._code, *program.codes])
        compiled.frame.keep_source(code for code in codes if not is_library(code.co_filename))
        compiled.settings.backend = self._target.backend
        failures = [e.failure(key, call.tensors) for e in reversed(self.entries[-_COMPARED:])]
        compiled.guards = GuardLog(worded=entry.guards(), worded_failures=failures)
        compiled.graphs = _graphs_of(program)
        compiled.times.phases.seconds = program.phases
        compiled.outcome = Outcome(cached_versions=len(self.entries))
        # A backward is compiled when it first runs, and that adds a phase.
        program.on_backward = functools.partial(setattr, compiled, "report", None)
        self.journal.compiles.append(compiled)
        self.entries.append(entry)
        return entry

    def clear(self) -> None:
        self.entries.clear()
        self.journal.compiles.clear()


def _graphs_of(program: AotProgram) -> GraphLog:
    """A program's graphs. With no Dynamo, each forward node is a traced operation of its own."""
    first = next(iter(program.listings.values())).nodes
    traced = {name: facts for name, facts in first.items() if not facts.is_backward}
    # An exact trace may have merged inputs that overlap into their base.
    inputs = (
        name for name in traced if name.startswith(("primals", "arg")) and not first[name].inputs
    )
    if program.placement is None:
        traced |= {name: NodeFacts(source=f"t{index}") for index, name in enumerate(inputs)}
    graphs, linker = GraphLog(nodes=traced), FxLinker(traced)
    for stage, (text, nodes) in program.listings.items():
        named = {name: facts._replace(ancestors=(name,)) for name, facts in nodes.items()}
        graphs.aten.append(LoggedGraph(stage, text, linker.link(named)))
    for name, source in program.symbols.items():
        graphs.symbols.append(LoggedSymbol(name, source, str(program.examples[name])))
    return graphs
