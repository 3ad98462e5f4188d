"""One private run of a changed program, held against the original in eager."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jitlab.core.errors import first_line
from jitlab.core.findings.breaks import is_deliberate
from jitlab.core.findings.compile_warnings import numpy_draw
from jitlab.core.measure.correctness.compare_runs import RunComparer
from jitlab.core.measure.correctness.run_once import GENERATORS, Observation
from jitlab.core.report import Finding, Report
from jitlab.core.report.experiments import Tally
from jitlab.core.report.report import families
from jitlab.core.torch_api.settings import patched
from jitlab.core.trials.trial import Trial, silence
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.programs import CallProgram, Outcome, Program

_NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")
_NOT_PROBLEMS = ("capture-incomplete",)
_NEEDLESS_RECOMPILES = ("new-size", "tied-sizes", "learning-rate")

ProblemKey = tuple[str, str, str]


@dataclass
class Run:
    change: Change
    report: Report
    problems: dict[ProblemKey, Finding]
    """The causes that call for a fix, the gravest first."""
    fault: str
    """How it differs from the original in eager. It is empty if it does not."""
    time_s: float | None

    def tally(self) -> Tally:
        report, sizes = self.report, dict[object, int]()
        graphs = [graph for graph in report.graphs if not graph.failed]
        for graph in (each for each in graphs if "dynamo" in each.stages):
            nodes = graph.stages["dynamo"].all_nodes()
            size = sum(node.op.startswith("call") and node.shape is not None for node in nodes)
            sizes[graph.frame] = max(size, sizes.get(graph.frame, 0))
        breaks = sum(not is_deliberate(found) for found in report.breaks)
        codes = [finding.code for finding in self.problems.values()]
        return Tally(
            len(graphs), breaks, len(report.recompiles), sum(sizes.values()), codes, self.time_s
        )


class Runner:
    """Runs the original in eager once, and then any change to it compiled."""

    def __init__(self, program: Program, trial: Trial) -> None:
        self.program, self.trial = program, trial
        with _printing() as printed:
            self._comparer = RunComparer(trial, backward=isinstance(program, CallProgram))
        self._printed = printed.getvalue()
        if error := self._comparer.eager.error:
            raise trial.raised(error) from error

    def run(self, change: Change) -> Run:
        comparer = self._comparer
        # Inductor has a generator of its own, whose numbers could not be compared.
        chance = {"torch._inductor.config.fallback_random": True} if comparer.random else {}
        with patched(chance), _printing() as printed:
            seen, outcome = self.program.run(change, self.trial, comparer.observe)
        with silence():
            fault = self._difference(seen, outcome, bool(change.texts)) or self._printed_difference(
                printed.getvalue()
            )
        if change.alters and not (seen.error or seen.backward_error):
            fault = ""
        problems = _problems(outcome.report)
        if fault and not seen.error and numpy_draw(outcome.report):
            fault = "Compiled, `np.random` draws other numbers, so its results cannot be compared."
            return Run(change, outcome.report, problems, fault, outcome.time_s)
        if fault and not any(finding.severity == "error" for finding in problems.values()):
            code = "compile-error" if seen.error or seen.backward_error else "mismatch"
            problems = {(code, "", ""): Finding(code, "error", fault)} | problems
        return Run(change, outcome.report, problems, fault, outcome.time_s)

    def _difference(self, seen: Observation, outcome: Outcome, is_edited: bool) -> str:
        if error := seen.error or seen.backward_error:
            return f"It raises {first_line(error)}"
        verdicts = self._comparer.verdicts(seen)
        verdicts.pop(GENERATORS, None)  # Inductor drops a draw that nothing uses.
        unset = tuple(f"result[{name!r}]" for name in outcome.unset)
        judged = [each for each in verdicts.values() if not each.subject.startswith(unset)]
        # A rewritten branch gives a copy of what the original handed through, and says so.
        judged = [each for each in judged if not (is_edited and each.aspect == "aliasing")]
        wrong = [each.text for each in judged if each.agreement == "different"]
        outputs = [each for each in judged if each.aspect == "output"]
        if outputs and all(each.agreement == "not-comparable" for each in outputs):
            wrong.append(f"Its results cannot be compared with eager's. {outputs[0].text}")
        if not wrong or isinstance(self.program, CallProgram):
            return "".join(wrong[:1])
        return re.sub(r"`result\[(['\"])(.*?)\1\]`", r"`\2`", wrong[0])

    def _printed_difference(self, printed: str) -> str:
        if not (differing := list(_unlike_lines(self._printed, printed))):
            return ""
        with _printing() as again:
            self._comparer.observe(self.trial.subject.eager)
        unsteady = {number for number, _, _ in _unlike_lines(self._printed, again.getvalue())}
        for number, eager, compiled in differing:
            if number not in unsteady or _NUMBER.sub("", eager) != _NUMBER.sub("", compiled):
                return f"It prints {compiled[:60]!r} where eager prints {eager[:60]!r}."
        return ""


@contextlib.contextmanager
def _printing() -> Iterator[io.StringIO]:
    with silence(), contextlib.redirect_stdout(io.StringIO()) as printed:
        yield printed


def _unlike_lines(first: str, second: str) -> Iterator[tuple[int, str, str]]:
    """The lines that differ by more than rounding and the names of autograd nodes."""
    texts = (re.sub(r"grad_fn=<\w+>", "grad_fn", each).splitlines() for each in (first, second))
    for number, lines in enumerate(itertools.zip_longest(*texts, fillvalue="")):
        left, right = (_NUMBER.split(line.replace(" ", "")) for line in lines)
        if left[::2] != right[::2] or not all(map(_is_near, left[1::2], right[1::2])):
            yield number, lines[0], lines[1]


def _is_near(left: str, right: str) -> bool:
    decimals = max(len(each.partition(".")[2]) for each in (left, right))
    last_digit = 0 if "e" in left or not decimals else 1.5 * 10**-decimals
    return math.isclose(float(left), float(right), rel_tol=2e-4, abs_tol=max(last_digit, 1e-6))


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
