"""The kernels of one generated program, each tied to the graph nodes that it computes."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from jitlab.core.capture.compile_log import LoggedProgram
from jitlab.core.capture.parse.graphs import PrintedGraph, sites
from jitlab.core.capture.parse.inductor_output import read_program
from jitlab.core.capture.parse.programs import KernelCall, PrintedProgram
from jitlab.core.capture.parse.tensors import evaluate
from jitlab.core.capture.provenance.kernel_nodes import work_of_calls
from jitlab.core.capture.provenance.relate import relate_kernel
from jitlab.core.report import Kernel, Stage
from jitlab.core.report.kernels import library_flops


def inductor_kernels(
    logged: LoggedProgram, graph: PrintedGraph, stage: str, examples: Mapping[str, int]
) -> list[Kernel]:
    """The kernels of a program. It computes `graph`, whose stage is named `stage`."""
    program = read_program(logged.text)
    nodes, holders = dict(sites(graph.stage)), _holders(graph.stage)
    work = work_of_calls(program, graph, logged.steps, examples)

    apart = {name for steps in work for step in steps if step.library for name in step.nodes}
    kernels: dict[str, Kernel] = {}
    computed_by: dict[str, list[str]] = {}
    for (call, new), steps in zip(_kernel_calls(program), work, strict=True):
        kernel = kernels.setdefault(new.name, new)
        # The comment above a Triton kernel lists its nodes, even if it only writes in place.
        listed = program.definitions[call.name].nodes if call.generated and kernel is new else []
        computed = [site for step in steps for site in step.nodes]
        path = next((site[: site.rfind(".") + 1] for site in computed), "")
        computed[:0] = (path + name for name in listed if path + name not in apart)
        computed = [site for site in computed if site in nodes]
        if kernel is new:
            kernel.stage = stage
            kernel.nbytes = _total(step.nbytes for step in steps)
            kernel.flops = _total(step.flops for step in steps)
            if not call.generated and computed:
                called = nodes[computed[0]]
                operands = [nodes[path + name].shape for name in called.inputs]
                size = functools.partial(evaluate, examples=examples)
                kernel.flops = library_flops(called.target, called.shape, operands, size)
        kernel.program_lines.append(call.line)
        kernel.calls.append([holders.get(site.partition(".")[0], site) for site in computed])
        kernel.nodes = list(dict.fromkeys([*kernel.nodes, *kernel.calls[-1]]))
        computed_by.setdefault(kernel.name, []).extend(computed)
    order = {name: index for index, name in enumerate(nodes)}
    for kernel in kernels.values():
        kernel.calls = kernel.calls if len(kernel.calls) > 1 else []
        kernel.nodes.sort(key=order.__getitem__)
        own = sorted(computed_by[kernel.name], key=order.__getitem__)
        relate_kernel(kernel, [nodes[site] for site in own])
    return list(kernels.values())


def _holders(stage: Stage) -> dict[str, str]:
    """The node that runs each subgraph. A subgraph's kernels have it for their node."""
    users = {name: node.name for node in reversed(stage.nodes) for name in node.inputs}
    bodies = (node for node in stage.nodes if node.target in stage.subgraphs)
    return {node.target: users.get(node.name, node.name) for node in bodies}


def bare_kernels(code: str) -> list[Kernel]:
    """The kernels of a program whose graph is not known."""
    kernels: dict[str, Kernel] = {}
    for call, new in _kernel_calls(read_program(code)):
        kernels.setdefault(new.name, new).program_lines.append(call.line)
    return list(kernels.values())


def _kernel_calls(program: PrintedProgram) -> Iterator[tuple[KernelCall, Kernel]]:
    """Each call, with a new `Kernel` for what it calls. Each library call has a name of its own."""
    uses: Counter[str] = Counter()
    for call in program.calls:
        if call.generated:
            definition = program.definitions[call.name]
            yield call, Kernel(call.name, program.phase, definition.language, definition.code)
        else:
            name = f"{call.name}_{uses[call.name]}" if uses[call.name] else call.name
            yield call, Kernel(name, program.phase, "library", call.code)
            uses[call.name] += 1


def _total(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
