"""One finding, with what a rewrite needs to know of the code around it."""

import re
from dataclasses import dataclass

from jitlab.core.report import Break, Cause, Finding, Location, Report
from jitlab.core.report.base import original_file
from jitlab.core.source.edits import Text
from jitlab.core.source.locations import is_jitlab, is_library, is_plumbing, is_torch
from jitlab.core.source.syntax import Spot
from jitlab.experiments.fix.runs import Run, Runner


@dataclass
class Problem:
    finding: Finding
    run: Run
    runner: Runner

    @property
    def cause(self) -> Cause:
        return self.finding.cause or Cause()

    @property
    def report(self) -> Report:
        return self.run.report

    @property
    def found_break(self) -> Break | None:
        return next((each for each in self.report.breaks if each.cause == self.cause), None)

    def text_of(self, file: str) -> Text | None:
        """A file as it stands after the changes so far. torch's and Python's are never edited."""
        file = original_file(file)
        if is_torch(file) or is_jitlab(file) or is_plumbing(file):
            return None
        text = self.run.change.texts.get(file) or self.runner.program.text_of(file)
        # A library that knows nothing of torch, such as SciPy, is better called from outside.
        is_foreign = is_library(file) and not re.search(r"^(import|from) torch\b", text.code, re.M)
        return text if text.code and not is_foreign else None

    def at(self, location: Location | None) -> tuple[Text, list[Spot]] | None:
        """The text that holds `location`, and the nodes on that line."""
        text = self.text_of(location.file) if location else None
        return (text, text.spots(location.line)) if text and location else None

    @property
    def home(self) -> Text | None:
        """The text that makes the targets."""
        program = self.runner.program
        places = (
            target.journal.target and target.journal.target.location for target in program.targets
        )
        file = program.own.file if program.own else next((p.file for p in places if p), "")
        return self.text_of(file) if file else None
