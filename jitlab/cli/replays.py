"""`jitlab run --check`, `--bench` and `--fix` work on the calls that the script has made."""

import argparse
import os
import sys
from pathlib import Path

from jitlab.cli.patch_file import write_patch
from jitlab.core.errors import Interrupted
from jitlab.core.measure.recorded_calls import measure_calls
from jitlab.core.report import Bench, Check, Report
from jitlab.core.report.disk import FileError
from jitlab.core.report.experiments import Repair
from jitlab.core.source.edits import Text
from jitlab.core.trials.recording.recorder import CallRecorder
from jitlab.experiments.fix.search import fix_recorded
from jitlab.widgets.markup import printable


def measure_script(
    name: str, calls: CallRecorder, arguments: argparse.Namespace
) -> list[Check | Bench]:
    found, notes = calls.replayable()
    if not (found or notes):
        notes = ["The script's own process made no call into compiled code."]
    asked = arguments.check, arguments.bench, arguments.allow_effects
    return list(measure_calls(name, found, notes, *asked, _say))


def repair_script(
    script: Path,
    calls: CallRecorder,
    report: Report,
    patch: Path,
    folder: Path,
    allow_effects: bool,
    given: str | None,
) -> Repair:
    """The patch's file names are relative to `folder`. A `given` one is judged, and no other."""
    own, namespace = Text.read(str(script)), vars(sys.modules["__main__"])
    try:
        result = fix_recorded(own, namespace, calls, report, allow_effects, _say, given)
    except Interrupted as stop:
        print(repr(stop.result), file=sys.stderr)
        raise
    for each in result.edited if result.patch else ():
        name = os.path.relpath(each.file, folder)
        for old, new in (
            (f"--- {each.file}", f"--- a/{name}"),
            (f"+++ {each.file}", f"+++ b/{name}"),
        ):
            result.patch = str(result.patch).replace(f"{old}\n", f"{new}\n")
    print(repr(result), file=sys.stderr)
    plans = [(patch, result.edited)]
    plans += [(patch.with_suffix(".offered.patch"), each.edited) for each in result.of("offered")]
    for path, edited in (plan for plan in plans if plan[1]):
        try:
            _say(f"wrote {path}. {write_patch(edited, path, script.parent, folder)}")
        except FileError as error:  # The report still has the repair.
            _say(str(error))
    return result


def _say(text: str, fraction: float | None = None) -> None:
    print(printable(f"jitlab: {text}"), file=sys.stderr)
