"""Looks for a first script that fails as the user's call does: of a graph, or of the source."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jitlab.core.errors import first_line
from jitlab.core.progress import OnProgress
from jitlab.core.torch_api.options import for_torch
from jitlab.experiments.reduce import graph_cases, setup, source_cases
from jitlab.experiments.reduce.carried_values import CarriedValues
from jitlab.experiments.reduce.carry import Carrier
from jitlab.experiments.reduce.case import Call, Case, Function, Modes
from jitlab.experiments.reduce.definitions import Unwritable
from jitlab.experiments.reduce.graph_cases import RecordedGraph
from jitlab.experiments.reduce.original import Original
from jitlab.experiments.reduce.setup import Setup
from jitlab.experiments.reduce.shrink import Found
from jitlab.experiments.reduce.steps import Steps
from jitlab.experiments.reduce.symptoms import Symptom
from jitlab.experiments.reduce.trials import Trials

_SLICE = 40
"""A long graph is first tried this many steps at a time. That costs no more than all at once."""
_SAME_STREAM = "torch._inductor.config.fallback_random = True"


class FirstCase:
    def __init__(
        self, original: Original, symptom: Symptom, trials: Trials, progress: OnProgress
    ) -> None:
        self._original, self._trial = original, original.trial
        self._trials, self._progress = trials, progress
        self.symptom = symptom
        """What the scripts must show. A whole graph may show a mismatch in a way of its own."""
        self.is_in_tracing = False
        self.operations = 0
        """How many there were in the graphs, or in the source, that the search began with."""
        self.obstacles: list[str] = []
        self._carrier = Carrier()

    def find(self) -> Found | None:
        self._progress("Tracing the call", self._trials.fraction)
        graphs = self._record()
        found = None if self.is_in_tracing else self._in_graphs(graphs)
        found = found or self._in_source()
        self.obstacles = list(dict.fromkeys([*self._carrier.left_out, *self.obstacles]))
        return found

    def _record(self) -> list[RecordedGraph]:
        graphs: list[RecordedGraph] = []
        variant = graph_cases.recording(self._trial, graphs)
        in_backward = self.symptom.in_backward
        if self.symptom.kind in ("death", "hang"):
            probe = self._original.verdict_in_a_copy(lambda: variant, in_backward)
            if isinstance(probe, Symptom) and probe.kind in ("death", "hang"):
                self.is_in_tracing = True
                return []
        traced = self._original.verdict(
            variant, in_backward, options={"backend": "eager"}, is_rough=True
        )
        self.is_in_tracing = isinstance(traced, Symptom) and self.symptom.is_like(traced)
        targets = (part.target for part in self._trial.subject.parts if part.target)
        specs = (each.graphs.spec for t in targets for each in t.journal.compiles)
        for spec in filter(None, specs):
            for graph in graphs:
                try:
                    graph.recall(spec)
                except (RuntimeError, IndexError) as error:
                    why = first_line(error)
                    self.obstacles.append(f"An earlier call could not be made up: {why}")
        return [graph for graph in graphs if graph.runs]

    def fatal_symptom(self) -> Symptom | None:
        """How a whole graph's script kills its process or its GPU context, if one does."""
        for case in self._cases_of(self._record()):
            symptom = self._trials.run(case).symptom
            if symptom and symptom.is_fatal:
                return replace(symptom, in_backward=self.symptom.in_backward)
        return None

    def _cases_of(self, graphs: list[RecordedGraph]) -> list[Case]:
        cases = []
        for graph in graphs:
            try:
                function, calls = graph.function(self._carrier)
                self.operations += len(function.operations({}))
                sequences = [(calls[0], each) for each in reversed(calls[1:])] + [(calls[0],)]
                cases += [self._case(function, each, function.trace.modes) for each in sequences]
            except Unwritable as error:
                self.obstacles.append(str(error))
        return cases

    def _in_graphs(self, graphs: list[RecordedGraph]) -> Found | None:
        cases = self._cases_of(graphs)
        for number, case in enumerate(cases, start=1):
            for text, part in _parts_of(case):
                self._progress(
                    f"Trying {text} of graph {number} of {len(cases)}", self._trials.fraction
                )
                if found := self._fails(part, is_whole=part is case):
                    return found
        return None

    def _in_source(self) -> Found | None:
        try:
            for function, calls, modes in source_cases.functions(self._trial, self._carrier):
                self._progress("Trying the function's source", self._trials.fraction)
                cases = [self._case(function, calls[:n], modes) for n in range(1, len(calls) + 1)]
                if self.symptom.kind == "exception":
                    # Whether plain `torch.compile` was given this cannot be read from it.
                    whole = cases[-1].options | {"fullgraph": "True"}
                    cases.append(replace(cases[-1], options=whole))
                if found := next(filter(None, map(self._fails, cases)), None):
                    self.operations = len(function.operations(found.case.definitions))
                    return found
        except Unwritable as error:
            self.obstacles.append(str(error))
        return None

    def _fails(self, case: Case, is_whole: bool = False) -> Found | None:
        outcome = self._trials.run(case)
        while outcome.effect_line:
            carried = CarriedValues(case)
            if not (effects := carried.statements_at(outcome.effect_line)):
                break
            case = carried.without(effects)
            outcome = self._trials.run(case)
        symptom = outcome.symptom
        # What follows a graph may turn its wrong value into a NaN, a shape or a Python number.
        is_wrong = symptom is not None and symptom.kind == self.symptom.kind == "mismatch"
        if symptom and is_whole and is_wrong and not self.symptom.is_like(symptom):
            self.symptom = replace(self.symptom, marks=symptom.marks)
        if self.symptom.is_like(symptom):
            return Found(case, outcome)
        if symptom:
            self.obstacles.append(f"A script failed in another way: {symptom.text}")
        elif outcome.invalid and (is_whole or not isinstance(case.function, Steps)):
            self.obstacles.append(f"A script did not run in eager: {outcome.invalid}")
        return None

    def _case(self, function: Function, calls: Any, modes: Modes) -> Case:
        options, made = self._options, self._setup
        needs_backward = self.symptom.in_backward or self._trial.runs_backward
        return Case(
            function,
            tuple[Call, ...](calls),
            dict(self._carrier.definitions),
            options,
            made,
            modes,
            "random" if needs_backward else "",
            self.symptom.kind == "mismatch"
            and any(m.nature == "aliasing" for m in self.symptom.marks),
        )

    @functools.cached_property
    def _setup(self) -> tuple[Setup, ...]:
        made = setup.of_process(self._carrier, self._trial.subject.options)
        if self._original.forward.random and self.symptom.kind == "mismatch":
            made.append(Setup(_SAME_STREAM, "eager's random numbers", "comparison"))
        return tuple(made)

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        given, spell = for_torch(self._trial.subject.options), self._carrier.spell
        codes: dict[str, Any] = {}
        for name, value in given.items():
            if name == "options" and value:
                codes[name] = {key: spell(each) for key, each in value.items()}
            elif value is not None and (name, value) not in (
                ("backend", "inductor"),
                ("fullgraph", False),
            ):
                codes[name] = spell(value)
        return codes


def _parts_of(case: Case) -> Iterator[tuple[str, Case]]:
    function = case.function
    assert isinstance(function, Steps)
    steps = function.kept
    for start in range(0, len(steps), _SLICE) if len(steps) > 1.5 * _SLICE else ():
        part = function.keeping(steps[start : start + _SLICE])
        yield f"steps {start + 1} to {start + _SLICE}", replace(case, function=part)
    yield "all", case
