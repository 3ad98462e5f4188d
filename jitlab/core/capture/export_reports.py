"""The report of an `ExportedProgram`, a `.pt2` file or a loaded package."""

import os
from pathlib import Path

from torch.export import ExportedProgram

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.merge import merge
from jitlab.core.capture.compile_log import CompileLog, ExportLog, LoggedProgram
from jitlab.core.capture.live.exports import log_of
from jitlab.core.capture.packages import PackagedModel, read_archive, read_unpacked
from jitlab.core.capture.parse import aoti_output
from jitlab.core.errors import UsageError
from jitlab.core.report import Report
from jitlab.core.report.base import detached
from jitlab.core.report.disk import FileError, is_pt2
from jitlab.core.torch_api import pt2
from jitlab.core.torch_api.facts import ExampleInput
from jitlab.core.torch_api.trace_records import Outcome

_UNRECORDED = (
    "A package holds no graph and no source lines. Build it within `jitlab.record()` or a `%%jit` "
    "cell, and they are kept for it on that machine."
)


def is_shipped(subject: object) -> bool:
    return is_pt2(subject) or isinstance(subject, ExportedProgram) or pt2.is_package(subject)


def report_of_shipped(subject: object, trust: bool = False) -> Report:
    if isinstance(subject, ExportedProgram):
        compiled = log_of(subject)
        parts = [Report(title=compiled.frame.name), compile_report(compiled), compiled.notes]
        return detached(merge(parts))
    if not isinstance(subject, str | os.PathLike):
        return report_of_model(model_behind(subject))
    path = Path(subject).expanduser()
    archive = read_archive(path)
    reports = [report_of_model(model) for model in archive.built]
    if archive.has_programs and not archive.built:
        if not trust:
            raise FileError(
                f"{path} is a saved program. torch opens one with pickle, which can run its code, "
                "so it was not opened. If you trust it, give `trust=True` (`--trust`)."
            )
        reports = [report_of_shipped(program) for program in load_programs(path)]
    for number, graph in enumerate((g for each in reports for g in each.graphs), start=1):
        graph.id = graph.frame = f"export {number}"
        for kernel in graph.kernels:
            kernel.graph = graph.id
        if graph.export and archive.built:
            graph.export.package = str(path)
    report = merge([Report(title=path.name), *reports], live=False)
    report.unfilled = {tab: text for each in reports for tab, text in each.unfilled.items()}
    return report


def load_programs(path: Path) -> list[ExportedProgram]:
    try:
        return pt2.load_programs(path)
    except Exception as error:
        raise FileError(f"torch cannot load {path}: {type(error).__name__}: {error}") from error


def report_of_model(model: PackagedModel) -> Report:
    if kept := model.kept_report():
        return kept
    compiled = CompileLog("export", "export", export=ExportLog(is_build=True), outcome=Outcome())
    compiled.frame.name, compiled.settings.backend = model.name, "AOTInductor"
    if aoti_output.is_aoti_program(model.code):
        compiled.graphs.programs.append(LoggedProgram("forward", model.code))
        names = pt2.input_names(aoti_output.read_call_spec(model.code))
        assert compiled.export is not None
        compiled.export.inputs = list(map(ExampleInput, names))
    else:
        compiled.notes.gaps.append(f"all of `{model.name}` (the package has no C++ sources)")
    report = merge([Report(title=model.name), compile_report(compiled), compiled.notes], live=False)
    report.unfilled = {"pipeline": _UNRECORDED, "kernels": _UNRECORDED}
    return report


def model_behind(package: object) -> PackagedModel:
    """A loaded package does not say where it is from, so it is looked for among all that are."""
    spec, weights = pt2.outline(package)
    loaded = (read_unpacked(folder) for folder in pt2.unpacked_folders())
    alike = {
        tuple(model.sources): model
        for model in loaded
        if aoti_output.read_call_spec(model.code) == spec
        and {each.name for each in aoti_output.read_constants(model.code)} == weights
    }
    if len(alike) != 1:
        reason = (
            "several loaded packages look the same from outside" if alike else "torch does not say"
        )
        raise UsageError(f"Which file this package is from is not known: {reason}. Give its path.")
    return next(iter(alike.values()))
