"""Generated kernels and library calls."""

from typing import Literal

from jitlab.core.report.base import Data, Location, Phase


class Kernel(Data):
    name: str
    """Unique within one phase of one graph. A generated kernel has this name in its program."""
    phase: Phase
    language: Literal["c++", "c", "triton", "library"]
    code: str
    """For a library call, the line of the program that makes it."""
    graph: str = ""
    locations: list[Location] = []
    origins: list[str] = []
    """The Dynamo nodes whose work it does."""
    nodes: list[str] = []
    """The nodes that it computes, in the stage named by `stage`."""
    stage: str = ""
    program_lines: list[int] = []
    """The lines of `Graph.programs[phase]` that call it, from 1."""
    note: str = ""
    """Why fusion stopped here, or why this op is a library call."""
    nbytes: int | None = None
    """Estimated bytes read and written per call."""
    flops: int | None = None
    """Estimated arithmetic operations per call."""
    artifacts: dict[str, str] = {}
    """Lower forms of the code, such as "ttir", "ttgir" and "ptx"."""
    launch: dict[str, int] = {}
    """On a GPU: block sizes, warps, registers and shared memory."""
    preview: str | None = None
    """The GPU architecture, for a kernel that was generated for show and never ran there."""
    edited: bool = False
