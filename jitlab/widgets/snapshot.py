"""What Python hands to the view in `labextension/`, whose types are generated from these."""

import base64
import gzip
from importlib.resources import files
from typing import Any

import msgspec

from jitlab.core.errors import JitlabError
from jitlab.core.feed import feed_of
from jitlab.core.report import Bench, Check, Evidence, Finding, Profile, Report, TargetInfo
from jitlab.core.report.base import Data, to_json
from jitlab.core.report.experiments import Tuning
from jitlab.core.report.files import VERSION
from jitlab.core.report.reduction import Reduction
from jitlab.core.report.report import Measurement
from jitlab.widgets import bench, check, profile, reduction, repair, static, summary, tuning
from jitlab.widgets.measured import MemoryChart, Sheet
from jitlab.widgets.units import nbytes

MIME_TYPE = "application/vnd.jitlab.report+json"
STORED_LIMIT = 2_000_000
"""The largest packed report, in bytes, that a notebook stores whole."""


class Content(Data):
    """Everything that the inspector draws."""

    version: int
    """The format version of `report` and of the sheets."""
    report: Report
    title: str
    facts: list[str]
    sheets: list[Sheet]
    """The measurements, the newest first."""
    repair: Sheet | None = None
    can_fix: bool = False
    """Whether a live report's cell can be run again to try fixes."""


class Snapshot(Data):
    """A notebook output. Its summary is plain, for the editor's markers and the side panel."""

    title: str
    facts: list[str]
    targets: list[TargetInfo] = []
    findings: list[Finding] = []
    cell_ids: dict[str, str] = {}
    """The notebook's id for the cell behind each `Location.file`."""
    marked_lines: dict[str, dict[int, str]] = {}
    """The text of each line that has a finding, by file. A marker needs it to be unchanged."""
    packed: str = ""
    """The `Content` as gzipped JSON in base64, unless that is above `STORED_LIMIT`."""
    note: str = ""
    opening: Evidence | None = None
    """What the inspector shows first, if not the pipeline."""
    widget: str = ""
    """The id of the widget that sends this output's updates while its kernel lives."""


def content(report: Report) -> bytes:
    """The `Content` of a report, as JSON."""
    sheets = [_sheet(result, report) for result in report.results()]
    whole = Content(VERSION, report, summary.title(report), summary.facts(report), sheets)
    whole.repair = repair.sheet_of(report.repair) if report.repair else None
    whole.can_fix = bool((feed := feed_of(report)) and feed.repair)
    return to_json(whole)


def pack(report: Report) -> str:
    return base64.b64encode(gzip.compress(content(report), compresslevel=6, mtime=0)).decode()


def _sheet(result: Measurement, report: Report) -> Sheet:
    if isinstance(result, Check) and not result.drift:
        return check.sheet_of(result)
    if isinstance(result, Reduction):
        return reduction.sheet_of(result)
    from jitlab.widgets import charts  # plotly is slow to import, and most reports need none.

    if isinstance(result, Check):
        sheet = check.sheet_of(result)
    elif isinstance(result, Tuning):
        sheet = tuning.sheet_of(result)
    else:
        sheet = bench.sheet_of(result) if isinstance(result, Bench) else profile.sheet_of(result)
    # The view supplies a template for its theme.
    sheet.charts = [each.update_layout(template={}).to_json() for each in charts.figures(result)]
    if isinstance(result, Profile) and result.memory:
        figure = charts.memory_figure(result.memory).update_layout(
            template={}, title=None, height=190, margin={"t": 10, "r": 10, "b": 45}
        )
        sheet.memory = MemoryChart(report.profiles.index(result), figure.to_json())
    return sheet


def output(report: Report, packed: str, widget: str, opening: Evidence | None) -> dict[str, Any]:
    """The forms of `report` that a notebook stores, by MIME type."""
    snapshot = Snapshot(
        title=summary.title(report),
        facts=summary.facts(report),
        targets=[msgspec.structs.replace(target, modules={}) for target in report.targets],
        findings=report.findings,
        cell_ids={file: text.cell_id for file, text in report.sources.items() if text.cell_id},
        opening=opening,
        widget=widget,
    )
    for finding in report.findings:
        if finding.location and finding.location.cell is not None:
            lines = snapshot.marked_lines.setdefault(finding.location.file, {})
            lines[finding.location.line] = report.source_line(finding.location)
    if len(packed) <= STORED_LIMIT:
        snapshot.packed = packed
    else:
        snapshot.note = (
            f"The notebook stores only a summary of this report, which takes {nbytes(len(packed))} "
            f"compressed (the limit is {nbytes(STORED_LIMIT)}). "
            'To keep all of it, use `jitlab.report().save("run.html")`.'
        )
    return {
        MIME_TYPE: msgspec.to_builtins(snapshot, str_keys=True),
        "text/html": static.html(report, snapshot.note),
        "text/plain": static.text(report),
    }


def script(name: str) -> str:
    """One of the scripts that `npm run build` makes."""
    path = files("jitlab.widgets") / "bundles" / name
    if not path.is_file():
        raise JitlabError(
            f"The inspector's {name} has not been built. "
            "Run `npm ci && npm run build` in labextension/, or install jitlab with pip."
        )
    return path.read_text(encoding="utf-8")
