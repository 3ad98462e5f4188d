"""`jitlab show` and `jitlab diff`."""

import argparse
import os
import sys
from pathlib import Path

from jitlab.cli.as_json import summary_json
from jitlab.core import baseline
from jitlab.core.errors import UsageError, unknown
from jitlab.core.findings._codes import CODES
from jitlab.core.loading import diff, load, load_processes
from jitlab.core.report import Finding, Report
from jitlab.widgets import diff as diff_view
from jitlab.widgets import ranks, static
from jitlab.widgets.findings import findings_text, openable
from jitlab.widgets.markup import printable
from jitlab.widgets.units import count

_PATH = "a saved report, a TORCH_TRACE log, or a folder of either"
_SEVERITIES = {"error": {"error"}, "warning": {"error", "warning"}}


def add_show_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=_PATH)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the whole inspector")
    parser.add_argument(
        "--fail-on",
        action="extend",
        type=lambda codes: codes.split(","),
        default=[],
        metavar="CODE",
        help="exit with status 1 if there is a finding with this code, or of at least this "
        "severity (warning, error); repeat it, or separate codes with commas",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the summary and the findings as JSON"
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="exit with status 1 if there is a break, a recompile, a limit or a mismatch that FILE "
        "does not have, or if code in it is no longer compiled",
    )
    parser.add_argument("--update", action="store_true", help="write the baseline's file")
    parser.set_defaults(command=_show)


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help=_PATH)
    parser.add_argument("b", help="another")
    parser.add_argument(
        "-p", "--patch", action="store_true", help="list every change, with its code"
    )
    parser.add_argument(
        "--trust", action="store_true", help="open a saved .pt2 program, which can run its code"
    )
    parser.set_defaults(command=_diff)


def _show(arguments: argparse.Namespace) -> int:
    if arguments.html and not arguments.html.name.lower().endswith((".html", ".htm")):
        raise UsageError(f"`--html` takes a file that ends in .html, not {arguments.html}.")
    if arguments.update and not arguments.baseline:
        raise UsageError("`--update` writes a baseline. Name its file with `--baseline FILE`.")
    report = load(arguments.path)
    # A misspelt code would let everything pass.
    known = {*CODES, *_SEVERITIES, *(finding.code for finding in report.findings)}
    codes = [code.strip() for code in arguments.fail_on]
    if misspelt := [code for code in codes if code not in known]:
        raise unknown("finding code", misspelt[0], known)

    new, verdict = _against_baseline(report, arguments) if arguments.baseline else (None, "")
    if arguments.json:
        _print(summary_json(report, new))
    else:
        _print(static.text(report, openable))
        if report.ranks:
            _print(ranks.text(report))
    if arguments.html:
        report.save(arguments.html)
    if verdict:
        print(printable(f"jitlab: {verdict}"), file=sys.stderr)
    severities = {severity for code in codes for severity in _SEVERITIES.get(code, ())}
    if codes and report.gaps:  # What the report lacks may be the very finding that is asked about.
        codes.append("capture-incomplete")
    failing = [f.code for f in report.findings if f.code in codes or f.severity in severities]
    if failing:
        listed = ", ".join(dict.fromkeys(failing))
        print(f"jitlab: failed on {count(len(failing), 'finding')} ({listed})", file=sys.stderr)
    return 1 if failing or new else 0


def _against_baseline(report: Report, arguments: argparse.Namespace) -> tuple[list[Finding], str]:
    """What is new, and what to say of that. With `--update`, it becomes the baseline."""
    file = arguments.baseline.expanduser()
    known = baseline.read(file)
    reports = load_processes(report, Path(arguments.path).expanduser())
    entries = baseline.entries_of(reports)
    if arguments.update:
        if doubts := baseline.doubts(reports):
            raise UsageError(f"An incomplete report makes no baseline. {doubts[0].message}")
        known.run = entries
        known.save(file)
        compiled = count(sum(entries.get(baseline.COMPILED, {}).values()), "compiled function")
        return [], f"wrote {file}, with {compiled}."
    if known.run is None:
        raise UsageError(f"There is no baseline of a run in {file}. `--update` writes one.")
    if new := baseline.news(known.run, reports):
        heading = f"failed on {count(len(new), 'finding')} that {file} does not have."
        return new, f"{heading} `--update` accepts them.\n{findings_text(new, openable)}"
    verdict = f"nothing is new since {file}."
    if gone := baseline.gone(known.run, entries):
        verdict += f" It has {count(gone, 'problem')} that this run lacks: `--update` drops those."
    return [], verdict


def _diff(arguments: argparse.Namespace) -> int:
    found = diff(arguments.a, arguments.b, trust=arguments.trust)
    _print(diff_view.sheet_of(found, patches=arguments.patch).text())
    return 0


def _print(text: str) -> None:
    """A terminal's encoding may lack a report's characters."""
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As under `| head`. The exit status must still be the findings'.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
