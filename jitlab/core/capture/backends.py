"""How a backend tells the report about its own passes and kernels."""

from typing import Any

import torch.fx
from torch._guards import CompileContext

from jitlab.core.capture.compiles import Compile, PublishedProgram
from jitlab.core.capture.listener import listener
from jitlab.core.capture.live.observer import linkers
from jitlab.core.report import Kernel, Phase, Stage


def _current() -> Compile | None:
    compile_id = CompileContext.current_compile_id()
    return None if compile_id is None else listener.compile_of(str(compile_id))


def listening() -> bool:
    """Whether the compile under way is being recorded."""
    return _current() is not None


def origin(node: torch.fx.Node) -> str | None:
    """The Dynamo node that a node of the forward or backward graph comes from."""
    compiled = _current()
    return linkers[compiled].site(node) if compiled and compiled in linkers else None


def publish(
    phase: Phase,
    *,
    stages: dict[str, Stage],
    kernels: list[Kernel],
    code: str,
    namespace: dict[str, Any],
) -> None:
    """Add to the graph being compiled. Locations are filled in from each `origin`."""
    if compiled := _current():
        compiled.programs.append(PublishedProgram(phase, stages, kernels, code, namespace))
        compiled.digest = None
