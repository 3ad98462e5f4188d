"""What Python hands to the view in `labextension/`, whose types are generated from these."""

import base64
import gzip
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, Literal

import msgspec

from jitlab.core.errors import JitlabError
from jitlab.core.report import Bench, Evidence, Finding, Profile, Report, TargetInfo
from jitlab.core.report.base import Data
from jitlab.widgets import static, summary
from jitlab.widgets.units import nbytes

MIME_TYPE = "application/vnd.jitlab.report+json"
STORED_LIMIT = 2_000_000
"""The largest packed report, in bytes, that a notebook stores whole."""


class Chart(Data):
    of: Literal["bench", "profile"]
    index: int
    """Which of the report's benches or profiles it draws."""
    figure: str
    """A plotly figure as JSON."""


class Content(Data):
    """Everything that the inspector draws."""

    report: Report
    charts: list[Chart] = []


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


def pack(report: Report) -> str:
    encoded = msgspec.json.encode(Content(report, list(_charts(report))))
    return base64.b64encode(gzip.compress(encoded, compresslevel=6, mtime=0)).decode()


def _charts(report: Report) -> Iterator[Chart]:
    for index, bench in enumerate(report.benches):
        yield from (Chart("bench", index, figure) for figure in _figures(bench))
    for index, profile in enumerate(report.profiles):
        yield from (Chart("profile", index, figure) for figure in _figures(profile))


def _figures(result: Bench | Profile) -> list[str]:
    from jitlab.widgets import charts  # plotly is slow to import, and most reports need none.

    # The view supplies a template for its theme.
    return [figure.update_layout(template={}).to_json() for figure in charts.figures(result)]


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
