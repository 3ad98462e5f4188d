"""`jitlab.triton_preview`."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jitlab.core.capture.parse.graphs import sites
from jitlab.core.capture.provenance.relate import relate_kernel
from jitlab.core.errors import JitlabError, UsageError, unknown
from jitlab.core.observers import OBSERVERS
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay.graph_spec import GraphSpec
from jitlab.core.replay.processes import require_timeout
from jitlab.core.replay.worker import Worker
from jitlab.core.report import Graph, Kernel, Phase, Report
from jitlab.core.report.base import detached
from jitlab.core.targets.adopted import compiled_for
from jitlab.core.targets.target import Compiled
from jitlab.kernels.preview import job
from jitlab.kernels.preview.gpus import GPUS
from jitlab.kernels.preview.inductor_program import settings_of
from jitlab.kernels.preview.result import Preview

TIMEOUT_S = 300.0
GENERATORS = ("inductor", "jitlab")


@dataclass
class Previews:
    """What the workbench needs of a target's latest preview."""

    programs: dict[tuple[str, Phase], bytes] = field(default_factory=dict)
    """Pickled, by graph and phase."""
    displaced: dict[tuple[str, ...], Kernel] = field(default_factory=dict)
    """The originals of the kernels that have been edited."""


def triton_preview(
    fn: Callable[..., Any],
    arch: str | None = None,
    *,
    backend: str | None = None,
    run: bool = False,
    timeout: float = TIMEOUT_S,
    progress: OnProgress = no_progress,
) -> Preview:
    """The Triton kernels that a GPU would get for each graph of a target, forward and backward.

    `arch` is "sm_80" or, by default, "sm_90". `backend` is "inductor" or "jitlab": by default the
    target's own, or else Inductor. `run` interprets the kernels and compares them with eager.
    With none of these, a target that ran on a GPU gives the kernels that really ran.

    Example::

        kernels = jitlab.triton_preview(step, arch="sm_80")
        print(kernels[0].code, kernels[0].artifacts["ptx"], kernels[0].launch["registers"])
    """
    target = compiled_for(fn, OBSERVERS)
    require_timeout(timeout)
    if arch is not None and arch not in GPUS:
        raise UsageError(f"Unknown architecture {arch!r}. Choose from {', '.join(GPUS)}.")
    if backend is not None and backend not in GENERATORS:
        raise unknown("kernel generator", backend, GENERATORS)
    if importlib.util.find_spec("triton") is None:
        raise JitlabError(
            "The preview needs Triton: `pip install triton`. It needs no GPU, but it is built for "
            "Linux only: elsewhere, use a Linux container or WSL."
        )
    report = target.report()
    graphs = [graph for graph in report.graphs if not graph.failed]
    if not graphs:
        raise UsageError(f"`{target.name}` has no graph. Call it first, or see its findings.")
    ran = [k for g in graphs if g.device.startswith("cuda") for k in g.kernels]
    if not (arch or backend or run) and any(kernel.language == "triton" for kernel in ran):
        return _as_they_ran(target, report, ran)

    own = graphs[0].backend if graphs[0].backend in GENERATORS else "inductor"
    arch = arch or "sm_90"
    preview = Preview(target.name, backend or own, arch)
    portable = _portable(target, graphs, preview)
    work = functools.partial(
        job.preview,
        graphs=portable,
        arch=arch,
        generator=preview.generator,
        settings=settings_of(target.options),
        run=run,
    )
    results: dict[str, job.Previewed] = {}
    if portable:
        with Worker() as worker:
            results = worker.run(work, timeout, progress)
    for graph in graphs:
        if graph.id in results:
            _add(preview, graph, results[graph.id])
    target.journal.parts.of(Previews).programs = {
        (graph, phase): program
        for graph, result in results.items()
        for phase, program in result.programs.items()
    }
    target.journal.notes.previews = list(map(detached, preview))
    target.journal.publish()
    return preview


def _as_they_ran(target: Compiled, report: Report, kernels: list[Kernel]) -> Preview:
    preview = Preview(target.name, report.graphs[0].backend, None)
    preview.add(kernels)
    # A time is that of the code that was profiled, which an edit may since have replaced.
    codes = {(kernel.graph, kernel.phase, kernel.name): kernel.code for kernel in kernels}
    for row in (row for latest in report.profiles[-1:] for row in latest.rows):
        if row.graph and row.phase and codes.get((row.graph, row.phase, row.name)) == row.code:
            preview.times_s[row.graph, row.phase, row.name] = row.time_s / row.calls
    return preview


def _portable(target: Compiled, graphs: list[Graph], preview: Preview) -> dict[str, GraphSpec]:
    taken = {compiled.id: compiled.graphs.spec for compiled in target.journal.compiles}
    found = {}
    for graph in graphs:
        portable = taken[graph.id] or GraphSpec(obstacle="it was not captured")
        if portable.obstacle:
            preview.problems.append(f"Graph {graph.id} has no preview: {portable.obstacle}.")
        else:
            found[graph.id] = portable
    return found


def _add(preview: Preview, graph: Graph, result: job.Previewed) -> None:
    dynamo = graph.stages["dynamo"]
    by_site = dict(sites(dynamo))
    for kernel in result.kernels:
        kernel.graph = graph.id
        relate_kernel(kernel, (by_site[site] for site in kernel.origins if site in by_site))
        if not kernel.locations and graph.location:
            kernel.locations = [graph.location]
    preview.add(result.kernels)

    inputs = [node.label or node.name for node in dynamo.nodes if node.op == "placeholder"]
    for comparison in result.comparisons:
        numbered, comparison.subject = comparison.subject, comparison.subject.format(*inputs)
        comparison.text = comparison.text.replace(numbered, comparison.subject)
    if result.comparisons:
        preview.comparisons[graph.id] = result.comparisons
    preview.problems += [f"Graph {graph.id}: {problem}" for problem in result.problems]
