"""Builds the report's `Graph` for one compile."""

import re
from collections.abc import Callable

from jitlab.core.capture.compiles import Compile, LoggedProgram, PublishedProgram, noting_gaps
from jitlab.core.capture.kernels import inductor_kernels, published_kernels
from jitlab.core.capture.places import is_jitlab, is_resume, locate, place
from jitlab.core.capture.stages import Stages, relate_backward
from jitlab.core.capture.text.graphs import PrintedGraph
from jitlab.core.capture.text.guards import Locate, read_guards
from jitlab.core.capture.text.programs import phase_of
from jitlab.core.report import Graph, Kernel, Location, Phase, Report, Stage, Symbol


def function_name(compiled: Compile) -> str:
    """The user's name for the frame. A wrapper goes by the name of what it wraps."""
    root = compiled.stack[-1]
    wrapper = is_jitlab(root.file) or root.file.endswith("external_utils.py")
    if wrapper and compiled.target:
        return compiled.target
    owner = compiled.names.aliases.get("self")
    function = place(root).function
    return f"{owner}.{function}" if owner else function


def symbols_of(compiled: Compile) -> list[Symbol]:
    symbols = []
    for record in compiled.symbols:
        fields = record.fields
        value = fields.get("val", "")
        example = int(value) if re.fullmatch(r"-?\d+", value) else None
        if example is None and re.fullmatch(r"-?\d*\.\d+(e[-+]?\d+)?", value):
            example = float(value)  # type: ignore[assignment]
        source = compiled.names.plain(fields.get("source") or "a tensor's data")
        bounds = fields["vr"].replace("int_oo", "inf").replace("oo", "inf")
        symbols.append(Symbol(fields["symbol"], source, example, bounds, locate(record.stack)))
    return symbols


def build_graph(compiled: Compile, report: Report, locate_guard: Locate) -> Graph:
    """A part that cannot be read is left out, and noted among the gaps of `report`."""
    assert compiled.metrics is not None
    graph = Graph(
        id=compiled.id,
        function=function_name(compiled),
        location=locate(compiled.stack),
        target=compiled.target,
        frame=compiled.frame,
        backend=compiled.backend,
        guard_s=compiled.guard_s,
        original_bytecode=compiled.bytecode[0],
        bytecode=compiled.bytecode[1],
        cached=compiled.cached,
        failed=not compiled.succeeded,
    )
    if compiled.torch_id.startswith("!"):
        graph.kind = "compiled-autograd"
    elif is_resume(compiled.stack[-1].function):
        graph.kind = "resume"
    forward_s = compiled.metrics["entire_frame_compile_time_s"] or 0.0
    graph.phases = compiled.phases.split(forward_s, compiled.backward_s)
    graph.compile_s = sum(graph.phases.values())

    def part(what: str, fill: Callable[[], object]) -> None:
        with noting_gaps(report, f"{what} of graph {compiled.id}"):
            fill()

    part("the symbols", lambda: graph.symbols.extend(symbols_of(compiled)))
    guards = compiled.guards
    part(
        "the guards", lambda: graph.guards.extend(read_guards(guards, compiled.names, locate_guard))
    )
    graph.stages["dynamo"] = Stage(compiled.dynamo)
    part("the stages", lambda: _Lowering(compiled, graph).fill())
    return graph


class _Lowering:
    """Fills in the stages and kernels. DDP's optimizer splits a graph, so each may come twice."""

    def __init__(self, compiled: Compile, graph: Graph) -> None:
        self.compiled, self.graph = compiled, graph
        self.stages = Stages(compiled, locate(compiled.stack[:-1]) or graph.location)
        self.examples = {s.name: s.example for s in graph.symbols if isinstance(s.example, int)}

    def fill(self) -> None:
        graph, dynamo = self.graph, self.stages.dynamo
        graph.stages["dynamo"] = dynamo.stage
        devices = [tensor.device for tensor in dynamo.types.values()]
        graph.device = next((d for d in devices if d != "cpu"), devices[0] if devices else "")

        forward: PrintedGraph | None = None
        for logged in self.compiled.graphs:
            if logged.stage == "optimised":
                continue
            printed = self.stages.read(logged)
            self._add_stage(logged.stage, printed.stage)
            if logged.stage == "forward":
                forward = printed
            elif logged.stage == "backward" and forward is not None:
                graph.saved += relate_backward(forward, printed.stage, self.examples)
            elif logged.stage == "joint":
                printed.stage.phase = "joint"

        for program in self.compiled.programs:
            if isinstance(program, LoggedProgram):
                self._add_inductor(program)
            else:
                self._add_published(program)
        graph.backward_pending = "backward" in graph.stages and list(graph.programs) == ["forward"]

    def _add_stage(self, name: str, stage: Stage) -> str:
        stage.phase = "backward" if "backward" in name else stage.phase
        unique = _unused(name, " (part {})", self.graph.stages)
        self.graph.stages[unique] = stage
        return unique

    def _add_inductor(self, program: LoggedProgram) -> None:
        phase = phase_of(program.text)
        optimised, name = PrintedGraph(Stage("")), ""
        if program.optimised is not None:
            optimised = self.stages.read(program.optimised)
            name = self._add_stage(f"optimised {phase}", optimised.stage)
        self._add_program(
            phase, program.text, inductor_kernels(program, optimised, name, self.examples)
        )

    def _add_published(self, program: PublishedProgram) -> None:
        for name, stage in program.stages.items():
            self._add_stage(name, self.stages.adopt(stage))
        self._add_program(program.phase, program.text, published_kernels(program, self.stages))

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
        self.graph.kernels += kernels


def _unused(name: str, suffix: str, taken: "set[str] | dict[str, Stage]") -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = name + suffix.format(number)
    return candidate
