"""Builds the report's `Graph` for one compile."""

import copy
import re

from jitlab.core.capture.assemble.compile_time import divide_time
from jitlab.core.capture.assemble.ddp_splits import StagePiece, count_passed_on, join, program_parts
from jitlab.core.capture.assemble.disk_caches import disk_cache_of
from jitlab.core.capture.assemble.kernels import inductor_kernels
from jitlab.core.capture.assemble.saved import count_copied_inputs, relate_backward
from jitlab.core.capture.assemble.stages import Stages
from jitlab.core.capture.compile_log import CompileLog, LoggedProgram, PublishedProgram
from jitlab.core.capture.parse.graphs import PrintedGraph
from jitlab.core.capture.parse.guards import Locate, read_guards
from jitlab.core.capture.provenance.aten_labels import copy_labels
from jitlab.core.capture.provenance.relate import relate_kernel
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Graph, Kernel, Location, Phase, Report, Saved, Stage, Symbol
from jitlab.core.report.exports import UNNAMED_MODULE
from jitlab.core.source.locations import is_jitlab, is_resume, locate, place
from jitlab.core.torch_api import triton


def function_name(compiled: CompileLog) -> str:
    """The user's name for the frame. A wrapper goes by the name of what it wraps."""
    if compiled.frame.name:
        return compiled.frame.name
    if compiled.export:
        return UNNAMED_MODULE
    root = compiled.frame.stack[-1]
    wrapper = is_jitlab(root.file) or root.file.endswith("external_utils.py")
    if wrapper and compiled.target:
        return compiled.target
    owner = compiled.frame.names.aliases.get("fn" if wrapper else "self")
    if wrapper and owner:
        return owner
    function = compiled.frame.function or place(root).function
    owner = compiled.frame.class_name if owner in (None, "self") else owner
    return f"{owner}.{function}" if owner else function


def symbols_of(compiled: CompileLog) -> list[Symbol]:
    symbols = []
    for name, source, value, bounds, stack in compiled.graphs.symbols:
        example = int(value) if re.fullmatch(r"-?\d+", value) else None
        if example is None and re.fullmatch(r"-?\d*\.\d+(e[-+]?\d+)?", value):
            example = float(value)  # type: ignore[assignment]
        source = compiled.frame.names.plain(source or "a tensor's data")
        symbols.append(Symbol(name, source, example, bounds, locate(stack)))
    return symbols


def _frame_of(compiled: CompileLog) -> str:
    """torch's id for the frame, with the suffix of its first version if a reset has reused it."""
    first = f"{compiled.frame_id}/0"
    oldest = compiled if compiled.torch_id == first else compiled.earlier.get(first, compiled)
    return compiled.frame_id + "".join(oldest.id.partition("#")[1:])


def build_graph(compiled: CompileLog, report: Report, locate_guard: Locate) -> Graph:
    """The graph of a compile. A part that cannot be read is noted in the gaps of `report`."""
    assert compiled.outcome is not None
    graph = Graph(
        id=compiled.id,
        function=function_name(compiled),
        location=locate(compiled.frame.stack),
        target=compiled.target,
        frame=_frame_of(compiled),
        backend=compiled.settings.backend,
        guard_s=compiled.guards.check_s,
        original_bytecode=compiled.frame.bytecode[0],
        bytecode=compiled.frame.bytecode[1],
        cached=compiled.times.cached,
        eager_saved_nbytes=compiled.graphs.eager_saved_nbytes,
        precompiled=compiled.precompiled,
        failed=not compiled.succeeded,
        entered=function_name(compiled.first) if compiled.follows else "",
    )
    if compiled.export:
        graph.kind, graph.frame = "export", compiled.id
    elif compiled.is_compiled_autograd:
        graph.kind = "compiled-autograd"
    elif is_resume(compiled.frame.stack[-1].function):
        graph.kind = "resume"
    graph.phases = compiled.times.phases.split(compiled.outcome.seconds, compiled.times.backward_s)
    graph.compile_s = sum(graph.phases.values())
    if compiled.graphs.dynamo:
        graph.stages["dynamo"] = Stage(compiled.graphs.dynamo)
    with noting_gaps(report, f"the symbols of graph {compiled.id}"):
        graph.symbols = symbols_of(compiled)
    with noting_gaps(report, f"the guards of graph {compiled.id}"):
        printed = read_guards(compiled.guards.tree, compiled.frame.names, locate_guard)
        graph.guards = printed + compiled.guards.worded
    with noting_gaps(report, f"the stages of graph {compiled.id}"):
        if compiled.graphs.dynamo or compiled.graphs.aten:
            _StageBuilder(compiled, graph).fill()
    if not compiled.export:
        with noting_gaps(report, f"the start-up costs of graph {compiled.id}"):
            graph.cache = disk_cache_of(compiled, graph)
            if "dynamo" in graph.stages:
                divide_time(compiled, graph)
    if compiled.is_compiled_autograd:
        _call_it_backward(graph)
    return graph


def _call_it_backward(graph: Graph) -> None:
    """torch compiles a graph of compiled autograd as the forward of an inference graph."""
    if "forward" in graph.programs:
        graph.programs["backward"] = graph.programs.pop("forward")
        graph.buffers["backward"] = graph.buffers.pop("forward", {})
    for stage in graph.stages.values():
        stage.phase = "backward"
    for kernel in graph.kernels:
        kernel.phase = "backward"


class _StageBuilder:
    """Fills in the stages and kernels. They come once for each part, if DDP split the graph."""

    def __init__(self, compiled: CompileLog, graph: Graph) -> None:
        self.compiled, self.graph = compiled, graph
        self.stages = Stages(compiled, locate(compiled.frame.stack[:-1]) or graph.location)
        self.examples = {s.name: s.example for s in graph.symbols if isinstance(s.example, int)}
        self.pieces: dict[str, list[StagePiece]] = {}

    def fill(self) -> None:
        graph, traced = self.graph, self.stages.traced
        if "dynamo" in graph.stages:
            graph.stages["dynamo"] = traced.stage
        devices = [tensor.device for tensor in traced.types.values()]
        graph.device = next((d for d in devices if d != "cpu"), devices[0] if devices else "")

        forward: PrintedGraph | None = None
        forwards = 0
        for logged in self.compiled.graphs.aten:
            if logged.stage == "optimised":
                continue
            part = forwards - (logged.stage == "backward")
            printed = self.stages.read(logged, part)
            self._add_stage(logged.stage, StagePiece(part, printed.stage))
            if logged.stage == "forward":
                forward, forwards = printed, forwards + 1
            elif logged.stage == "backward" and forward is not None:
                self._add_saved(
                    relate_backward(forward, printed.stage, traced.stage, self.examples)
                )
            elif logged.stage == "joint":
                printed.stage.phase = "joint"

        parts = program_parts(self.compiled, [p.part for p in self.pieces.get("backward", ())])
        for program, part in zip(self.compiled.graphs.programs, parts, strict=True):
            if isinstance(program, LoggedProgram):
                self._add_inductor(program, part)
            else:
                self._add_published(program, part)
        graph.stages |= {name: join(pieces) for name, pieces in self.pieces.items()}
        graph.backward_pending = "backward" in graph.stages and list(graph.programs) == ["forward"]

    def _add_stage(self, name: str, piece: StagePiece) -> None:
        piece.stage.phase = "backward" if "backward" in name else piece.stage.phase
        for earlier in self.pieces.get(piece.stage.phase, ()):
            if earlier.part == piece.part:
                copy_labels(piece.stage, earlier.stage)
        self.pieces.setdefault(name, []).append(piece)

    def _add_saved(self, saved: list[Saved]) -> None:
        pieces = self.pieces["forward"]
        pieces[-1].saved = saved
        self.graph.saved += saved
        count_passed_on(pieces, self.stages.traced.stage)

    def _add_inductor(self, program: LoggedProgram, part: int) -> None:
        phase = program.phase
        optimised, name = PrintedGraph(Stage("")), ""
        if program.optimised is not None:
            optimised, name = self.stages.read(program.optimised, part), f"optimised {phase}"
        kernels = inductor_kernels(program, optimised, name, self.examples)
        if name:
            self._add_stage(name, StagePiece(part, optimised.stage, kernels))
        if part == 0:
            values = (pair for step in program.steps or () for pair in step.values)
            self.graph.buffers[phase] = dict(values)
            if phase == "forward":
                count_copied_inputs(self.graph.saved, program.text, self.graph.buffers[phase])
        for kernel in kernels:
            triton.describe(kernel, (program.namespace or {}).get(kernel.name))
        self._add_program(phase, program.text, kernels)

    def _add_published(self, program: PublishedProgram, part: int) -> None:
        kernels, traced = copy.deepcopy(program.kernels), self.stages.sites
        for kernel in kernels:
            relate_kernel(kernel, (traced[site] for site in kernel.origins if site in traced))
        for name, stage in program.stages.items():
            self._add_stage(name, StagePiece(part, self.stages.adopt(stage)))
        for kernel in kernels:
            for piece in self.pieces.get(kernel.stage, ()):
                piece.kernels += [kernel] if piece.part == part else []
        self._add_program(program.phase, program.text, kernels)

    def _add_program(self, phase: Phase, text: str, kernels: list[Kernel]) -> None:
        before = self.graph.programs.get(phase, "")
        self.graph.programs[phase] = before + text
        taken = {kernel.name for kernel in self.graph.kernels if kernel.phase == phase}
        fallback: list[Location] = [self.graph.location] if self.graph.location else []
        for kernel in kernels:
            kernel.graph = self.graph.id
            kernel.name = _unused(kernel.name, "_part{}", taken)
            kernel.program_lines = [line + before.count("\n") for line in kernel.program_lines]
            kernel.locations = kernel.locations or fallback
            for field, value in self.compiled.graphs.edited.get((phase, kernel.name), {}).items():
                setattr(kernel, field, value)
        self.graph.kernels += kernels


def _unused(name: str, suffix: str, taken: set[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = name + suffix.format(number)
    return candidate
