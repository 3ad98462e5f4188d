"""How a backend tells the report about its own passes and kernels."""

from typing import Any

import torch.fx

from jitlab.core.capture.compile_log import PublishedProgram
from jitlab.core.capture.listener import listener
from jitlab.core.capture.provenance import disk_cache
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Kernel, Phase, Stage


def listening() -> bool:
    """Whether the compile under way is being recorded."""
    return listener.current() is not None


def origin(node: torch.fx.Node) -> str | None:
    """The Dynamo node that a node of the forward or backward graph comes from."""
    compiled = listener.current()
    linker = compiled.graphs.linker if compiled else None
    return linker.link_node(node) if linker else None


def publish(
    phase: Phase,
    *,
    stages: dict[str, Stage],
    kernels: list[Kernel],
    code: str,
    namespace: dict[str, Any],
) -> None:
    """Add to the graph being compiled. Locations are filled in from each `origin`."""
    if compiled := listener.current():
        compiled.graphs.programs.append(PublishedProgram(phase, stages, kernels, code, namespace))
        compiled.report = None
        with noting_gaps(compiled.notes, "the exact lines of the nodes on a later start"):
            disk_cache.save_links(compiled.graphs)
