"""Assembles one compile into the part of a report that it accounts for."""

import re

from jitlab.core.capture.assemble.breaks import eager_frame, followed_site, read_breaks
from jitlab.core.capture.assemble.export_failures import export_failures
from jitlab.core.capture.assemble.exports import export_graph
from jitlab.core.capture.assemble.failures import failure_of_compile
from jitlab.core.capture.assemble.graph import build_graph
from jitlab.core.capture.assemble.invariants import missing_parts
from jitlab.core.capture.assemble.recompiles import (
    SOURCE_COMMENT,
    GuardLines,
    limit_of,
    recompile_of,
)
from jitlab.core.capture.compile_log import BreakLog, CompileLog
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Break, Environment, Report, Source
from jitlab.core.source.locations import Frame, is_jitlab, is_library

_RECOVERED = ("Unsupported", "UserError")
_AT_LIMIT = re.compile(r"recompile.limit|cache.size.limit|fail_on_recompile|Hard failure", re.I)


def compile_report(compiled: CompileLog) -> Report:
    if compiled.report is None:
        settings = compiled.settings
        report = Report(environment=Environment(config=settings.config, rank=settings.rank))
        if not compiled.was_interrupted:  # Nothing of it is kept, and the next call begins again.
            with noting_gaps(report, f"compile {compiled.id}"):
                (_fill_export if compiled.export else _fill)(report, compiled)
            with noting_gaps(report, f"the checks of compile {compiled.id}"):
                report.gaps += missing_parts(compiled, report)
        compiled.report = report
    return compiled.report


def _fill(report: Report, compiled: CompileLog) -> None:
    assert compiled.outcome is not None
    error, message = compiled.outcome.error, compiled.outcome.message
    if not compiled.frame.stack:  # torch logs no start for a compile that it refuses.
        earlier = next(iter(compiled.earlier.values()), None)
        compiled.frame.stack = earlier.frame.stack[-1:] if earlier else (Frame("?", 0, "?"),)
    _add_sources(report, compiled)
    kept = compiled.error.raised or error not in _RECOVERED
    if kept and (compiled.graphs.dynamo or compiled.graphs.aten):
        report.graphs.append(build_graph(compiled, report, GuardLines(compiled).find))
        report.graphs[0].follows = followed_site(compiled)
    _add_breaks(report, compiled, compiled.breaks)

    if _AT_LIMIT.search(message):
        report.limits.append(limit_of(compiled))
        if not is_library((root := compiled.frame.stack[-1]).file):
            report.eager.append(
                eager_frame(compiled, root, "limit", "the recompile limit was reached")
            )
    elif (compiled.was_refused or (report.graphs and not error)) and (
        recompile := recompile_of(compiled)
    ):
        report.recompiles.append(recompile)
    if error is None:
        return
    recovered = error.rpartition(".")[2] in (*_RECOVERED, "RecompileLimitExceeded")
    if compiled.error.raised or not recovered:
        report.failures.append(failure_of_compile(compiled))
    elif not (report.limits or report.eager):
        skipped = f"Skipping the function\n\n{message}"
        _add_breaks(report, compiled, [BreakLog(skipped, compiled.error.scene)])


def _fill_export(report: Report, compiled: CompileLog) -> None:
    assert compiled.export is not None
    for each in (compiled, *compiled.export.drafts):
        _add_sources(report, each)
    if compiled.succeeded or compiled.export.is_build:
        report.graphs.append(export_graph(compiled, report))
    report.failures += export_failures(compiled)


def _add_sources(report: Report, compiled: CompileLog) -> None:
    lines = {file: dict(numbered) for file, numbered in compiled.frame.lines.items()}
    for file, line, _, code in SOURCE_COMMENT.findall(compiled.graphs.dynamo):
        lines.setdefault(file, {}).setdefault(int(line), code)
    for file, numbered in lines.items():
        if not is_jitlab(file):
            report.sources[file] = Source(numbered, library=is_library(file))


def _add_breaks(report: Report, compiled: CompileLog, logs: list[BreakLog]) -> None:
    for scene in (log.scene for log in logs if log.scene):
        report.modules |= scene.modules
    for found in read_breaks(compiled, logs):
        if isinstance(found, Break):
            report.breaks.append(found)
        else:
            report.eager.append(found)
