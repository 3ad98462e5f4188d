"""The preview's work, which is done in the subprocess."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from jitlab.core.capture.assemble.kernels import inductor_kernels
from jitlab.core.capture.compile_log import LoggedProgram
from jitlab.core.capture.parse.graphs import PrintedGraph
from jitlab.core.capture.parse.inductor_output import phase_of, read_program
from jitlab.core.capture.provenance.from_fx import FxLinker
from jitlab.core.capture.provenance.relate import relate_stage
from jitlab.core.errors import first_line
from jitlab.core.replay import graph_spec, rebuild
from jitlab.core.replay.processes import Activity, Parent
from jitlab.core.report import Kernel, Location, Node, Phase, Stage
from jitlab.core.report.measurements import Comparison
from jitlab.core.torch_api import pickling
from jitlab.core.torch_api.fx_nodes import read_nodes
from jitlab.kernels import compiler, internals, listings
from jitlab.kernels.preview.gpus import GPUS
from jitlab.kernels.preview.inductor_program import InductorProgram
from jitlab.kernels.preview.jitlab_program import GeneratorProgram
from jitlab.kernels.preview.programs import PortableProgram
from jitlab.kernels.preview.verify import against_eager
from jitlab.kernels.rules import DECOMPOSED


@dataclass
class Previewed:
    """One graph. Its kernels' `origins` are Dynamo sites, and they have no locations yet."""

    kernels: list[Kernel] = field(default_factory=list)
    programs: dict[Phase, bytes] = field(default_factory=dict)
    """Pickled, since loading one would define its custom operators again."""
    comparisons: list[Comparison] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def preview(
    parent: Parent,
    graphs: dict[str, graph_spec.GraphSpec],
    arch: str,
    generator: str,
    settings: dict[str, Any],
    run: bool,
) -> dict[str, Previewed]:
    from jitlab.kernels.preview import fake_gpu, interpreter

    fake_gpu.pretend(GPUS[arch])
    works = {name: _Work(graph, arch) for name, graph in graphs.items()}
    for done, (name, work) in enumerate(works.items()):
        parent.tell(Activity(f"Generating Triton for graph {name}", 0.4 * done / len(works)))
        work.attempt(f"{generator} could not generate it", work.generate, generator, settings)
    kernels = [(w, k) for w in works.values() for k in w.result.kernels if k.language == "triton"]
    for done, (work, kernel) in enumerate(kernels):
        parent.tell(Activity(f"Compiling `{kernel.name}`", 0.4 + 0.6 * done / len(kernels)))
        work.attempt(f"Triton could not compile `{kernel.name}`", work.lower, kernel)
    if run:
        for name, work in works.items():
            parent.tell(Activity(f"Interpreting graph {name}"))
            interpreter.start()
            work.attempt("it could not be interpreted", work.verify)
    return {name: work.result for name, work in works.items()}


class _Work:
    def __init__(self, graph: graph_spec.GraphSpec, arch: str) -> None:
        self.graph, self.arch = graph, arch
        self.result = Previewed()
        self._programs: dict[Phase, PortableProgram] = {}
        self._compiled: Callable[..., Any] | None = None

    def attempt(self, failure: str, step: Callable[..., None], *args: Any) -> None:
        """One graph or kernel that fails must not cost the others."""
        try:
            step(*args)
        except Exception as error:
            self.result.problems.append(f"{failure}. {first_line(error)}")

    def generate(self, generator: str, settings: dict[str, Any]) -> None:
        try:
            self._generate(generator, settings)
        except Exception as error:
            if not self.graph.symbols:
                raise
            sizes = ", ".join(f"{s} = {known.example}" for s, known in self.graph.symbols.items())
            self.graph = replace(self.graph, inputs=self.graph.example_inputs(), symbols={})
            self.result, self._programs = Previewed(), {}
            self._generate(generator, settings)
            self.result.problems.append(
                f"its kernels are for the recorded sizes alone ({sizes}), as {generator} could not "
                f"generate it with those left open. {first_line(error)}"
            )

    def _generate(self, generator: str, settings: dict[str, Any]) -> None:
        from jitlab.kernels.preview import fake_gpu

        module = rebuild.module_of(self.graph.body)
        traced = read_nodes(module)
        self._linker = FxLinker(traced)
        # The lines are known only to the user's process, so each site stands at none.
        self._traced = {s: Node(s, "", "", location=Location("", 0), origin=s) for s in traced}
        with rebuild.compiling(self.graph) as inputs:
            if generator == "inductor":
                add = functools.partial(self._add_inductor, settings)
                self._compiled = fake_gpu.compile_for_gpu(module, inputs, settings, add)
            else:
                forward = functools.partial(self._add_own, "forward")
                backward = functools.partial(self._add_own, "backward")
                backend = internals.differentiate(forward, backward, DECOMPOSED)
                self._compiled = backend(module, inputs)

    def _add_inductor(self, settings: dict[str, Any], lowered: Any) -> Callable[[list[Any]], Any]:
        program = InductorProgram(
            code=lowered.code, arch=self.arch, settings=settings, constants=lowered.constants
        )
        nodes = [Node(node.name, node.op, str(node.target)) for node in lowered.module.graph.nodes]
        logged = LoggedProgram(phase_of(lowered.code), lowered.code, steps=lowered.steps)
        kernels = inductor_kernels(logged, PrintedGraph(Stage("", nodes)), "", {})
        # Inductor's own list also covers a kernel that only writes into another's buffer.
        listed = read_program(lowered.code).definitions
        apart = {name for step in lowered.steps if step.library for name in step.nodes}
        for kernel in (kernel for kernel in kernels if kernel.name in listed):
            kernel.nodes = [n for n in listed[kernel.name].nodes if n not in apart] or kernel.nodes
        return self._add(program, kernels, lowered.module)

    def _add_own(self, phase: Phase, aten: fx.GraphModule, _: Any) -> Callable[[list[Any]], Any]:
        with internals.real_tensors():
            compilation = compiler.generate(aten, triton=True, guarded=phase == "forward")
        namespace = compilation.driver.namespace | {
            "generated_kernels": {k.name: replace(k, nests=[]) for k in compilation.kernels},
            "example_inputs": graph_spec.example_inputs(aten),
        }
        program = GeneratorProgram.of(compilation.driver.code, namespace, self.arch)
        return self._add(program, listings.kernels(compilation, phase), aten)

    def _add(
        self, program: PortableProgram, kernels: list[Kernel], aten: fx.GraphModule
    ) -> Callable[[list[Any]], Any]:
        sites = self._sites_of(aten)
        for kernel in kernels:
            kernel.origins = [sites[node] for node in kernel.nodes if node in sites]
            # These refer to a graph and a program that the report does not hold.
            kernel.nodes, kernel.stage, kernel.program_lines = [], "", []
            kernel.preview = self.arch
        self.result.kernels += kernels
        if kernels:
            self._programs[kernels[0].phase] = program
            with internals.real_tensors():
                self.result.programs[kernels[0].phase] = pickling.dumps(program)
        load = functools.cache(program.load)

        def call(inputs: list[Any]) -> Any:
            return load()["call"](inputs)

        internals.takes_a_list(call)
        return call

    def _sites_of(self, aten: fx.GraphModule) -> dict[str, str]:
        """A program names the nodes of a subgraph without their path."""
        nodes = read_nodes(aten)
        stage = Stage("", [Node(name, each.op, "", [*each.inputs]) for name, each in nodes.items()])
        links = self._linker.link(nodes)
        relate_stage(stage, links, self._traced)
        return {n.name.rpartition(".")[2]: n.origin for n in reversed(stage.nodes) if n.origin}

    def lower(self, kernel: Kernel) -> None:
        program = self._programs[kernel.phase]
        kernel.artifacts, kernel.launch = program.lower(kernel.name, kernel.code)

    def verify(self) -> None:
        if self._compiled is not None:
            self.result.comparisons = against_eager(self.graph, self._compiled)
