"""At the records of an export or a build, these read what the records leave out."""

import ast
import inspect
import itertools
import sys
import traceback
import weakref
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from jitlab.core.capture.compile_log import CompileLog, ExportLog, LoggedProgram, Scene
from jitlab.core.capture.export_records import add_program, start_build
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.live.frame_names import module_name
from jitlab.core.capture.live.scene import (
    frames_in_traceback,
    position_of,
    read_scene,
    running_frame,
)
from jitlab.core.capture.provenance.from_fx import FxLinker
from jitlab.core.source import syntax
from jitlab.core.source.locations import (
    Frame,
    current_stack,
    frames_in,
    frames_of,
    is_library,
    is_plumbing,
    start_of,
)
from jitlab.core.torch_api import exporting, frames, inductor, traced_frames
from jitlab.core.torch_api.fx_nodes import read_nodes
from jitlab.core.torch_api.trace_records import EXPORT_LAMBDA, Outcome
from jitlab.core.torch_api.traced_frames import TracedFrame

_logs: weakref.WeakKeyDictionary[ExportedProgram, CompileLog] = weakref.WeakKeyDictionary()
"""The latest log of each program that was seen to be exported or built."""
_kept = WeakIdKeyDictionary()
"""For a program or a module, the journal of the cell that last exported it."""


def keep_with_exported(journal: Journal) -> None:
    """Have `journal` live for as long as a module that it saw exported, or a program, does."""
    programs = [program for program, log in list(_logs.items()) if journal in log.journals]
    modules = [log.frame.owner and log.frame.owner() for log in journal.compiles]
    _kept.update((each, journal) for each in (*programs, *modules) if each is not None)


def _export_of(compiled: CompileLog) -> ExportLog:
    assert compiled.export is not None
    return compiled.export


def _known_names(module: torch.nn.Module) -> dict[str, Any]:
    """The user's names for things, with one for `module` first.

    Their locals are not read, since Python would then hold those until their function returns.
    """
    callers = (frame for frame, _ in traceback.walk_stack(exporting.entry_frame()))
    caller = next((frame for frame in callers if not is_plumbing(frame.f_code.co_filename)), None)
    known = {} if caller is None else dict(caller.f_globals)
    spot = caller and syntax.spot_at(caller.f_code.co_filename, position_of(caller))
    match spot and spot.node:
        case ast.Call(callee, [first, *_]) if ast.unparse(callee).endswith("export"):
            if syntax.is_reference(first):
                return {ast.unparse(first): module} | known | {ast.unparse(first): module}
    return {module_name(module, known) or type(module).__name__: module} | known


def _callers() -> list[Frame]:
    """The stack down to the line that has called torch."""
    stack = current_stack()
    return stack[: max((n + 1 for n, f in enumerate(stack) if not is_plumbing(f.file)), default=0)]


def read_call(compiled: CompileLog) -> None:
    call, export, frame = exporting.running_export(), _export_of(compiled), compiled.frame
    export.strict, export.was_watched = call.strict, True
    compiled.settings.backend = "strict export" if call.strict else "export"
    frame.name, frame.owner = next(iter(_known_names(call.module))), weakref.ref(call.module)
    methods = (inspect.unwrap(type(module).forward) for module in call.module.modules())
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    callers = _callers()
    frame.stack = (*callers, *(map(start_of, codes[:1]) if codes else callers[-1:]))
    frame.keep_source(codes)
    export.inputs = exporting.inputs_of_call(call)
    frame.names.aliases = {f"flat_args[{n}]": each.name for n, each in enumerate(export.inputs)}


def read_program(compiled: CompileLog, program: ExportedProgram) -> None:
    export, name = _export_of(compiled), compiled.frame.name
    # Only the call tells what was declared, and only the program what became of a number.
    final = exporting.inputs_of_program(program)
    export.inputs = [
        given._replace(value=each.value)
        for given, each in zip(export.inputs or final, final, strict=True)
    ]
    compiled.graphs.nodes = {
        site: facts._replace(module=f"{name}.{facts.module}".rstrip("."))
        for site, facts in read_nodes(program.graph_module).items()
    }
    add_program(compiled, exporting.printed(program))
    _logs[program] = compiled


def log_of(program: ExportedProgram) -> CompileLog:
    """What was seen of `program`, or else what it tells by itself."""
    if (seen := _logs.get(program)) is not None:
        return seen
    compiled = CompileLog("export", "export", export=ExportLog(), outcome=Outcome())
    compiled.frame.name, compiled.settings.backend = exporting.class_name(program), "export"
    read_program(compiled, program)
    del _logs[program]
    first = next((f.stack_trace for f in compiled.graphs.nodes.values() if f.stack_trace), "")
    compiled.frame.stack = tuple(frames_in(first))
    return compiled


def read_build(build: CompileLog) -> CompileLog | None:
    """It returns the log of the export that is being built."""
    program, path = exporting.running_build()
    exported = None if program is None else log_of(program)
    start_build(build, exported)
    _export_of(build).package = path
    if program is not None:
        build.graphs.linker = FxLinker(build.graphs.nodes)
        _logs[program] = build
    if not _export_of(build).was_watched:
        build.frame.stack = (*_callers(), *build.frame.stack[-1:])
    return exported


def link_wrapper(compiled: CompileLog) -> None:
    program = compiled.graphs.programs[-1]
    assert isinstance(program, LoggedProgram)
    program.steps = inductor.read_schedule(exporting.running_lowering())


def read_obstacle_scene(compiled: CompileLog) -> None:
    entry = exporting.entry_frame()
    within = itertools.takewhile(lambda frame: frame is not entry, frames.running())
    _export_of(compiled).obstacles[-1].scene = _scene(compiled, [*map(running_frame, within)][::-1])


def read_error_scene(compiled: CompileLog) -> None:
    if compiled.succeeded or (error := sys.exception()) is None:
        return
    compiled.error.traceback = "".join(traceback.format_exception(error))
    if _export_of(compiled).is_build:
        compiled.error.node_stack = frames_in(traced_frames.stack_of_subject(error))
        raised = (
            frames_of(traceback.walk_tb(e.__traceback__)) for e in traced_frames.chain_of(error)
        )
        own = [frame for stack in raised for frame in stack if not is_library(frame.file)]
        compiled.error.own_stack = [frame for frame in own if frame not in compiled.frame.stack]
        return
    _export_of(compiled).violated = exporting.unreported_violation(error)
    inner = list(frames_in_traceback(error))
    if traced_frames.is_from_dynamo(error):  # It traces `torch.cond` in any export.
        inner += traced_frames.frames_behind(error) or traced_frames.frames_named_by(error)
    compiled.error.scene = _scene(compiled, inner)
    compiled.error.scene.cause.within = traced_frames.body_being_traced(error)


def _scene(compiled: CompileLog, within: list[TracedFrame]) -> Scene:
    own = [each for each in within if not is_plumbing(each.code.co_filename)]
    own = [each for each in own if (each.code.co_filename, each.code.co_name) != EXPORT_LAMBDA]
    scene = read_scene(own, _known_names(exporting.running_export().module))
    scene.stack = [*compiled.frame.stack[:-1], *scene.stack]
    return scene
