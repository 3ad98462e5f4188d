"""A report where no script runs: plain text, and HTML with the findings and the code."""

from collections.abc import Iterator

from markupsafe import Markup

from jitlab.core.report import Graph, Report
from jitlab.widgets import repair, summary
from jitlab.widgets.findings import Place, findings_html, findings_text
from jitlab.widgets.markup import details, panel, printable, prose, tag
from jitlab.widgets.units import count, nbytes

CODE_LIMIT = 100_000
"""Characters of code in the HTML form, which a notebook stores with every output."""
_IN_A_NOTEBOOK = (
    "This is the static form. For the full inspector, open the notebook in JupyterLab with jitlab "
    'installed, or run `jitlab.report().save("run.html")` and open that file in a browser.'
)


def text(report: Report, place: Place = str) -> str:
    lines = ["  ".join([summary.title(report), *summary.facts(report)])]
    if report.findings:
        lines.append(findings_text(report.findings, place))
    if report.repair:
        lines.append(repair.sheet_of(report.repair).text())
    lines += [f"Left alone: {name.name} ({name.reason})" for name in report.left_alone]
    return printable("\n".join(lines))


def html(report: Report, note: str = "") -> str:
    """The static HTML. `note` says how to get the full inspector, if not in the usual way."""
    facts = tag("span", " ", " · ".join(summary.facts(report)), kind="muted")
    parts = [tag("p", tag("b", summary.title(report)), facts), findings_html(report.findings)]
    for name in report.left_alone:
        parts.append(tag("p", prose(f"Left alone: `{name.name}` ({name.reason})"), kind="muted"))
    if report.repair:
        parts += repair.sheet_of(report.repair).html()
    parts += _code(report)
    parts.append(tag("p", prose(note or _IN_A_NOTEBOOK), kind="muted"))
    return panel(*parts)


def _code(report: Report) -> Iterator[Markup]:
    room = CODE_LIMIT
    left_out = 0
    for graph in report.graphs:
        shown = []
        for heading, code in _listings(graph):
            if len(code) > room:
                left_out += 1
                continue
            room -= len(code)
            shown.append(details(heading, tag("pre", code)))
        if shown:
            guards = count(len(graph.guards), "guard")
            facts = ", ".join(filter(None, [graph.function, guards, summary.source_of(graph)]))
            yield details(f"Graph {graph.id}: {facts}", *shown)
    if left_out:
        listings = count(left_out, "listing")
        note = f"This static form holds {nbytes(CODE_LIMIT)} of code and leaves out {listings}."
        yield tag("p", note, kind="muted")


def _listings(graph: Graph) -> Iterator[tuple[str, str]]:
    for name in ("dynamo", "forward", "backward"):
        if name in graph.stages:
            title = "Exported" if graph.export and name == "dynamo" else name.capitalize()
            yield f"{title} graph", graph.stages[name].code
    for kernel in graph.kernels:
        edited = ", edited" if kernel.edited else ""
        yield f"{kernel.name} ({kernel.phase}, {kernel.language}{edited})", kernel.code
