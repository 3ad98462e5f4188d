"""`jitlab show --json`: a report's summary and findings, for an editor or a coding agent."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from jitlab.core.report import Finding, Report


def summary_json(report: Report, new: Sequence[Finding] | None) -> str:
    """`new` is what a baseline does not have, if there is one."""
    summary = {
        "backends": sorted({graph.backend for graph in report.graphs} - {""}),
        "graphs": len(report.graphs),
        "breaks": len(report.breaks),
        "recompiles": len(report.recompiles),
        "kernels": len(report.kernels),
        "compile_s": round(sum(graph.compile_s for graph in report.graphs), 3),
    }
    whole = {"title": report.title, "summary": summary, "findings": _listed(report.findings)}
    if report.repair and report.repair.patch:
        whole["patch"] = report.repair.patch
    if new is not None:
        whole["new"] = _listed(new)
    return json.dumps(whole)


def _listed(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [_fields(finding, findings) for finding in findings]


def _fields(finding: Finding, findings: Sequence[Finding]) -> dict[str, Any]:
    fields = {
        name: msgspec.to_builtins(getattr(finding, name))
        for name in ("code", "severity", "message", "location")
    }
    if finding.culprit and finding.culprit != finding.location:
        fields["culprit"] = msgspec.to_builtins(finding.culprit)
    optional = {
        "source": finding.culprit_source,
        "kind": finding.cause and finding.cause.kind,
        "cost": finding.cost and finding.cost.text,
    }
    fields |= {name: value for name, value in optional.items() if value}
    if finding.caused_by in findings:
        fields["caused_by"] = findings.index(finding.caused_by)
    remedies = (msgspec.to_builtins(each) | {"tested": each.tested} for each in finding.remedies)
    return fields | {"remedies": list(remedies)}
