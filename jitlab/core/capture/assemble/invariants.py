"""Checks a compile's report against torch's own account of that compile.

A record that torch has renamed is simply never heard, and the report would then look clean. So each
kind of record is expected wherever something else shows that it must have been written.
"""

import re
from collections import Counter
from collections.abc import Iterator

from jitlab.core.capture.compile_log import CompileLog, LoggedProgram
from jitlab.core.capture.parse.guards import TENSOR
from jitlab.core.report import Graph, Report


def missing_parts(compiled: CompileLog, report: Report) -> list[str]:
    """The gaps in `report`, which was assembled from `compiled`."""
    missing = list(_of_export(compiled) if compiled.export else _of_tracing(compiled, report))
    # torch counts operations only for a compile that succeeded.
    if compiled.outcome and compiled.outcome.operation_count and report.graphs:
        missing += [*_of_graph(compiled, report.graphs[0]), *_of_lowering(compiled)]
    cause = "this torch does not log that as jitlab expects"
    return [f"{what} of compile {compiled.id} ({cause})" for what in missing]


def _of_tracing(compiled: CompileLog, report: Report) -> Iterator[str]:
    outcome = compiled.outcome
    assert outcome is not None
    # Dynamo starts over for other reasons too, but only a break comes with an explanation.
    broke = any("Explanation:" in reason for reason in outcome.restarts)
    # A branch on a tensor needs no second trace, but its code goes on in a resume function too.
    broke |= "__resume_at_" in compiled.frame.bytecode[1]
    gave_up = outcome.error == "Unsupported" and not (compiled.error.raised or report.limits)
    gave_up &= "functorch tracing" not in outcome.message  # That is refused before it is traced.
    if (broke or gave_up) and not compiled.breaks:
        yield "the graph breaks"
    if not all(found.reason for found in report.breaks):
        yield "the reason for a graph break"
    if outcome.restarts and not compiled.graphs.attempt:
        yield "the restart"
    if outcome.operation_count and not compiled.graphs.dynamo:
        yield "the graph"
    if outcome.recompile_reason and not compiled.guards.misses:
        yield "the reason for the recompile"
    # torch logs no error for a compile that it refuses before it begins, nor for `aot_compile`.
    is_unlogged = compiled.was_refused or compiled.precompiled or report.limits
    if report.failures and not (compiled.error.traceback or is_unlogged):
        yield "the traceback"


def _of_export(compiled: CompileLog) -> Iterator[str]:
    assert compiled.export is not None and compiled.outcome is not None
    graphs = compiled.graphs
    if compiled.export.is_build and compiled.succeeded and compiled.outcome.seconds:
        stages = {each.stage for each in graphs.aten}
        yield from (
            f"the {stage} graph" for stage in ("forward", "optimised") if stage not in stages
        )
        if not graphs.programs or len(compiled.export.files) % 2:
            yield "the kernels"


def _of_graph(compiled: CompileLog, graph: Graph) -> Iterator[str]:
    assert compiled.outcome is not None
    # A `guard_filter_fn` may leave a tree with no branch.
    if not compiled.guards.tree or ("source=" in compiled.guards.tree and not graph.guards):
        yield "the guards"
    if compiled.outcome.seconds and not compiled.times.phases.seconds:
        yield "the phases"
    nodes = graph.stages["dynamo"].nodes
    live = [facts for site, facts in compiled.graphs.nodes.items() if facts.op and "." not in site]
    if len(nodes) < len(live):
        yield "some of the nodes"
    has_stacks = any(facts.stack_trace for facts in compiled.graphs.nodes.values())
    if live and "# File:" in compiled.graphs.dynamo and not has_stacks:
        yield "the lines of the nodes"
    inputs = [facts for facts in live if facts.op == "placeholder"]
    if inputs and not any(facts.source for facts in inputs):
        yield "the names of the inputs"
    sizes = {size for node in nodes for size in node.shape or () if isinstance(size, str)}
    used = {name for size in sizes for name in re.findall(r"\b[su]\d+\b", size)}
    if used - {symbol.name for symbol in graph.symbols}:
        yield "the symbols"
    if graph.symbols and not compiled.guards.pinned and _has_pinned_size(compiled):
        yield "the line that fixed a size"


def _has_pinned_size(compiled: CompileLog) -> bool:
    """Whether a size that began as a symbol is a number in its tensor's guard."""
    fixed = {
        f"{guard['source']}.size()[{index}]"
        for guard in TENSOR.finditer(compiled.guards.tree)
        for index, size in enumerate(guard["size"][1:-1].split(", "))
        if size.isdigit()
    }
    return any(symbol.source in fixed for symbol in compiled.graphs.symbols)


def _of_lowering(compiled: CompileLog) -> Iterator[str]:
    assert compiled.outcome is not None
    graphs = compiled.graphs
    stages = Counter("inference" if each.is_inference else each.stage for each in graphs.aten)
    programs = [each for each in graphs.programs if isinstance(each, LoggedProgram)]
    is_distributed = compiled.settings.rank is not None
    ran_aot_autograd = "AOTAutograd" in compiled.times.phases.seconds or compiled.times.cached
    if ran_aot_autograd and not stages["forward"] + stages["inference"]:
        yield "the forward graph"
    for stage in ("joint", "forward", "backward"):
        if stages[stage] < max(stages["joint"], stages["backward"], stages["forward"]):
            yield f"the {stage} graph"
    if stages["forward"] + stages["inference"] > 1 and not graphs.split and is_distributed:
        yield "the parts"
    if (compiled.outcome.ran_inductor or stages["optimised"]) and not programs:
        yield "the kernels"
    if not all(program.optimised for program in programs):
        yield "the optimised graph"
    if any(each.replayed for each in graphs.aten) and not compiled.times.cached:
        yield "the cache hit"
    asked = [each.lookup.cache for each in compiled.cache.lookups if each.lookup.state != "off"]
    # Inductor's hits have no event when they are a part of AOTAutograd's.
    lacks_inductors = compiled.times.cached and programs and "Inductor" not in asked
    if Counter(compiled.cache.announced) - Counter[str](asked) or lacks_inductors:
        yield "the lookups in the disk caches"
