"""One private run of a changed program, held against the original in eager."""

import itertools
import statistics
from dataclasses import dataclass

import torch

from jitlab.core.capture.journal import report_of
from jitlab.core.errors import first_line
from jitlab.core.findings.breaks import is_deliberate
from jitlab.core.findings.compile_warnings import numpy_draw
from jitlab.core.measure.correctness.chance import EAGERS_NUMBERS, retyped
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.run_once import Observation
from jitlab.core.report import Finding, Report
from jitlab.core.report.experiments import Tally
from jitlab.core.report.report import families
from jitlab.core.source.locations import place
from jitlab.core.targets.explain_exceptions import explain_late
from jitlab.core.torch_api.compiled_calls import CompileCounter, cache_lookups
from jitlab.core.torch_api.settings import patched
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.fix import differences
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.eager_work import CompiledShare
from jitlab.experiments.fix.printed import NUMBER, printing, unlike_lines
from jitlab.experiments.fix.programs import Program

_NOT_PROBLEMS = (
    "cache-miss",
    "capture-incomplete",
    "unrolled-loop",
    "repeated-graph",
    "memory-view",
    "memory-peak",
)
"""No change that `fix` knows is for these."""
_NEEDLESS_RECOMPILES = ("new-size", "tied-sizes", "learning-rate")
_TIMING_S, _MOST_TIMED = 0.05, 25

ProblemKey = tuple[str, str, str]


@dataclass
class Run:
    change: Change
    report: Report
    problems: dict[ProblemKey, Finding]
    """The causes that call for a fix, the gravest first."""
    fault: str
    """How it differs from the original in eager. It is empty if it does not."""
    time_s: float | None = None
    compiled_share: float | None = None
    is_quick: bool = False
    """It made no kernels, so it has yet to be run with the program's own backend."""
    callers: frozenset[tuple[str, int]] = frozenset()
    """The files and lines that call the compiled code, and are not compiled themselves."""

    def tally(self) -> Tally:
        report, sizes = self.report, dict[object, int]()
        graphs = [graph for graph in report.graphs if not graph.failed]
        for graph in (each for each in graphs if "dynamo" in each.stages):
            nodes = graph.stages["dynamo"].all_nodes()
            size = sum(node.op.startswith("call") and node.shape is not None for node in nodes)
            sizes[graph.frame] = max(size, sizes.get(graph.frame, 0))
        breaks = sum(not is_deliberate(found) for found in report.breaks)
        codes = [finding.code for finding in self.problems.values()]
        counts = len(graphs), breaks, len(report.recompiles), sum(sizes.values())
        return Tally(*counts, codes, self.time_s, self.compiled_share)


class Runner:
    """Runs the original in eager once, and then any change to it compiled."""

    def __init__(self, program: Program, trial: Trial) -> None:
        self.program, self.trial = program, trial
        self._originals: list[_Original] = []
        self.is_retyped = False
        """Inductor's own random numbers give the unchanged program a result of another form."""
        self._share, errors = CompiledShare(trial), []
        for call in program.calls():
            program.turn_to(call, trial)
            trial.survey_again()
            with printing() as printed:
                comparer = RunComparer(trial, backward=True)
            if error := comparer.eager.error:
                errors.append(error)
                program.notes.append(
                    f"In eager, {call} raises, and was left out: {first_line(error)}"
                )
            else:
                self._originals.append(_Original(call, comparer, printed.getvalue()))
        if not self._originals:
            raise trial.raised(errors[0]) from errors[0]

    def first_run(self) -> Run:
        """The run with no change. Where the user's own graphs are healthy, it compiles nothing."""
        report = self.program.real_report()
        if report and report.graphs and not _problems(report):
            written = self.trial.subject.as_written()
            with torch.compiler.set_stance("eager_on_recompile"), cache_lookups() as hits:
                observed = self._observe(written)
            if hits and all(hits) and not self._fault(observed, Change()):
                return Run(Change(), report, {}, "")
        draws = self._is_random and "inductor" in self.trial.subject.backend
        self.is_retyped = draws and not self.program.is_export and bool(self._retyping(Change()))
        return self.run(Change())

    @property
    def _is_random(self) -> bool:
        return any(each.comparer.random for each in self._originals)

    def run(self, change: Change, quick: bool = False) -> Run:
        # Inductor has a generator of its own, whose numbers could not be compared.
        chance = EAGERS_NUMBERS if self._is_random else {}
        with patched(chance), self.program.compiled(change, quick) as (variant, journals):
            observed = self._observe(variant)
            error = observed[-1][0].error or observed[-1][0].backward_error
            if error:
                explain_late(error)
            with variant.stance():  # Without its edits, the graphs would seem to be of old code.
                report = report_of(journals)
            stacks = (first.frame.stack[:-1] for each in journals for first in each.compiles[:1])
            callers = frozenset((each.file, place(each).line) for each in itertools.chain(*stacks))
            time_s = None if error else self._time_s(variant)
            share = None if time_s is None or self.program.is_export else self._share.of(variant)
        fault = "" if change.alters and not error else self._fault(observed, change)
        fault = fault or (self._retyping(change) if self.is_retyped else "")
        problems = _problems(report)
        if fault and not error and numpy_draw(report):
            fault = "Compiled, `np.random` draws other numbers, so its results cannot be compared."
        elif fault and not any(finding.severity == "error" for finding in problems.values()):
            code = "compile-error" if error else "mismatch"
            problems = {(code, "", ""): Finding(code, "error", fault)} | problems
        return Run(change, report, problems, fault, time_s, share, quick, callers)

    def _observe(self, variant: Variant) -> list[tuple[Observation, str]]:
        """What each call gives and prints, up to the first that raises."""
        observed = []
        for original in self._originals:
            self.program.turn_to(original.call, self.trial)
            with printing() as printed:
                seen = original.comparer.observe(variant)
            observed.append((seen, printed.getvalue()))
            if seen.error or seen.backward_error:
                break
        return observed

    def _fault(self, observed: list[tuple[Observation, str]], change: Change) -> str:
        for original, (seen, printed) in zip(self._originals, observed, strict=False):
            self.program.turn_to(original.call, self.trial)
            with silence():
                fault = differences.of_a_given_call(original.comparer, seen, bool(change.texts))
                fault = fault or original.printed_difference(printed)
            if fault:
                return f"{fault} That is in {original.call}." if self._originals[1:] else fault
        return ""

    def _retyping(self, change: Change) -> str:
        """What has another dtype with the backend's own random numbers, which `run` leaves out."""
        with self.program.compiled(change) as (variant, _):
            observed = self._observe(variant)
        pairs = zip(self._originals, observed, strict=False)
        found = (retyped(original.comparer, seen) for original, (seen, _) in pairs)
        return next((each.text for verdicts in found for each in verdicts.values()), "")

    def _time_s(self, variant: Variant) -> float | None:
        """The time of the last call, unless it fails or compiles when it is repeated."""
        times: list[float] = []
        args, kwargs = self.trial.arguments.fresh()
        with variant.stance(), silence(), CompileCounter() as compiles:
            try:
                while not compiles.count and sum(times) < _TIMING_S and len(times) < _MOST_TIMED:
                    times.append(self.trial.clock.time(lambda: variant.fn(*args, **kwargs)))
            except Exception:  # It has used something up, and so has no time to show.
                times = []
        self.trial.state.restore()
        return (
            statistics.median(times) / self.program.repeats
            if times and not compiles.count
            else None
        )


@dataclass
class _Original:
    """What one call of the unchanged program does in eager."""

    call: str
    comparer: RunComparer
    printed: str

    def printed_difference(self, printed: str) -> str:
        if not (differing := list(unlike_lines(self.printed, printed))):
            return ""
        with printing() as again:
            self.comparer.observe(self.comparer.trial.subject.eager)
        unsteady = {number for number, _, _ in unlike_lines(self.printed, again.getvalue())}
        for number, eager, compiled in differing:
            if number not in unsteady or NUMBER.sub("", eager) != NUMBER.sub("", compiled):
                return f"It prints {compiled[:60]!r} where eager prints {eager[:60]!r}."
        return ""


def _problems(report: Report) -> dict[ProblemKey, Finding]:
    """A problem's key has no line number, since edits move lines."""
    found: dict[ProblemKey, Finding] = {}
    for family in families(report.findings):
        finding, kind = family[0], family[0].cause.kind if family[0].cause else ""
        matters = any(each.severity != "info" for each in family) or kind in _NEEDLESS_RECOMPILES
        if matters and finding.code not in _NOT_PROBLEMS:
            expression = (finding.cause and finding.cause.expression) or finding.culprit_source
            found[finding.code, kind, expression] = finding
    return found
