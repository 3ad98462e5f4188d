"""`exported`, `fixed-size`, `size-assumed` and `training-mode`: the terms of an export."""

import re
from collections.abc import Iterator

from jitlab.core.findings._export_advice import name_dimensions, subject
from jitlab.core.findings._words import listed, quoted
from jitlab.core.report import Cause, Evidence, Finding, Graph, Location, Report
from jitlab.core.report.exports import OPEN_INT, UNKNOWN_SIZE, Dimension, Export
from jitlab.core.report.report import Severity

_MOST_NAMED = 6
_DROPOUT = r"aten\.(\w+_)?dropout_?\.default\(\w+, (?!0(\.0)?,)[\d.e-]+, True\)"
_BATCH_NORM = r"aten\.batch_norm\.default\((\w+, ){3}(?!None)(\w+, ){2}True"
_TRAINING = {
    "dropout draws random numbers": _DROPOUT,
    "batch norm uses each batch's statistics": _BATCH_NORM,
}


def rule(report: Report) -> Iterator[Finding]:
    for graph in report.graphs:
        if (export := graph.export) is None:
            continue
        evidence = Evidence("guards", graph.id)
        found = [
            *_training(graph),
            *_fixed(export, report),
            *_assumed(graph, export, report),
            _summary(graph, export),
        ]
        for finding in found:
            finding.evidence = finding.evidence or evidence
            finding.location = finding.location or graph.location
        yield from found


def _summary(graph: Graph, export: Export) -> Finding:
    if not export.signature:
        message = "The log has an export, but neither its graph nor whether it succeeded."
        fix = "torch logs those with `TORCH_DTRACE` in the place of `TORCH_TRACE`."
        return Finding("exported", "info", message, fix=fix)
    by_size: dict[int | str, list[Dimension]] = {}
    for each in (each for each in export.dimensions if not each.is_fixed):
        by_size.setdefault(each.name if each.size == UNKNOWN_SIZE else each.size, []).append(each)
    name = subject(graph.function)
    # A package may assume more of the sizes than its export does, which another finding says.
    is_narrower = any(each.by == "inductor" for each in export.conditions)
    verb = "is built" if graph.kernels and not is_narrower else "is exported"
    finding = Finding("exported", "info", "")
    if by_size:
        ranges = [_range(size, alike) for size, alike in by_size.items()]
        rest = " Every other size is fixed." if any(d.is_fixed for d in export.dimensions) else ""
        finding.message = f"{name} {verb} for {listed(ranges, _MOST_NAMED)}.{rest}"
    else:
        inputs = [p for p in export.signature if p.kind == "input" and p.shape is not None]
        shapes = listed([f"`{p.name}` is {list(p.shape or ())}" for p in inputs], _MOST_NAMED)
        finding.message = f"{name} {verb} for the example's sizes alone{shapes and ': '}{shapes}."
        if export.dimensions and not any(each.declared for each in export.dimensions):
            finding.fix = "To leave a size open, name it in `dynamic_shapes`."
    plain = [port for port in export.signature if port.value]
    if values := [f"`{p.name}={p.value}`" for p in plain if p.value != OPEN_INT]:
        finding.message += f" It has {listed(values, _MOST_NAMED)} built in."
    if numbers := [f"`{p.name}`" for p in plain if p.value == OPEN_INT]:
        finding.message += f" It leaves {listed(numbers, _MOST_NAMED)} open."
    return finding


def _range(size: int | str, alike: list[Dimension]) -> str:
    first = alike[0]
    others = [f"`{each.name}`" for each in alike if each.name != size]
    name = f"`{size}` ({', '.join(others[:3])})" if others else f"`{size}`"
    if first.high is not None:
        return f"{name} from {first.low or 0:,} to {first.high:,}"
    return f"any {name}" + (f" from {first.low:,}" if (first.low or 0) > 2 else "")


def _fixed(export: Export, report: Report) -> Iterator[Finding]:
    by_line: dict[tuple[Location | None, int | str], list[Dimension]] = {}
    for each in (each for each in export.dimensions if each.declared and each.is_fixed):
        by_line.setdefault((each.culprit, each.size), []).append(each)
    for (culprit, size), alike in by_line.items():
        names, it = name_dimensions(alike, "fixed-dim"), "them" if alike[1:] else "it"
        opening = f"{names} {'were' if alike[1:] else 'was'} left open, but"
        finding = Finding("fixed-size", "warning", "", alike[0].location, culprit=culprit)
        finding.cause = Cause("fixed-dim", report.source_line(culprit), names, detail=str(size))
        if culprit is None and size in (0, 1):
            finding.cause.kind = "size-one-dim"
            finding.message = (
                f"{opening} export fixes {it} to the example's {size}, as it does any 0 or 1."
            )
            finding.fix = "Export with an example in which the size is at least 2."
        elif culprit and re.search(r"torch[/\\]nn[/\\]modules[/\\]", culprit.file):
            line = quoted(report.source_line(alike[0].location), "its code")
            finding.severity = "info"
            finding.message = f"{opening} {line} fixes {it} to {size}, within a layer of torch's."
        else:
            line = quoted(report.source_line(culprit), "this line" if culprit else "its code")
            finding.message = f"{opening} {line} fixes {it} to {size}."
            finding.fix = (
                "If that is not meant, use the tensor's own size there and not a number, and keep "
                "it out of `len`, `int` and `range`. With `Dim.DYNAMIC`, export raises where a "
                "size is fixed."
            )
        yield finding


def _assumed(graph: Graph, export: Export, report: Report) -> Iterator[Finding]:
    by_line: dict[Location | None, list[str]] = {}
    branches = [each for each in export.conditions if each.by == "branch"]
    for each in branches:
        by_line.setdefault(each.culprit, []).append(f"`{each.text}`")
    for culprit, conditions in by_line.items():
        location = next(each.location for each in branches if each.culprit == culprit)
        line = quoted(report.source_line(culprit).rstrip(":"))
        is_check = line.startswith("`assert")
        message = (
            f"{line} depends on a size, and only the branch that the example took was exported. "
            f"The program is right only where {listed(conditions)}, which a package does not "
            "check."
        )
        fix = "Check that before each call" + (
            "." if is_check else ", or keep both sides with `torch.cond`."
        )
        severity: Severity = "info" if is_check else "warning"
        yield Finding("size-assumed", severity, message, location, fix, culprit=culprit)
    # The others are about its loops' bounds, in terms that mean nothing to the user.
    limits = (each for each in export.conditions if re.fullmatch(r"[^ ()*]+ <=? \d+", each.text))
    if conditions := [f"`{each.text}`" for each in limits if each.by == "inductor"]:
        message = (
            f"{subject(graph.function)} was built on AOTInductor's assumption that "
            f"{listed(conditions)}, which was not declared. The package does not check it."
        )
        fix = "If other sizes can occur, `check` the package at one of them."
        yield Finding("size-assumed", "info", message, fix=fix)


def _training(graph: Graph) -> Iterator[Finding]:
    if (traced := graph.stages.get("dynamo")) is None:
        return
    lines = traced.code.split("\n")
    for what, pattern in _TRAINING.items():
        nodes = [
            n for n in traced.nodes if n.code_line and re.search(pattern, lines[n.code_line - 1])
        ]
        if nodes:
            message = f"{subject(graph.function)} is exported as it runs in training: its {what}."
            fix = "Call `.eval()` on it before the export. A program cannot be switched afterwards."
            evidence = Evidence("pipeline", graph.id)
            yield Finding("training-mode", "warning", message, nodes[0].location, fix, evidence)
