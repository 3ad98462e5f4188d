"""Hooks and custom `autograd.Function`s: user code that torch calls back."""

from typing import Literal

from jitlab.core.report.base import Data, Location

HookKind = Literal[
    "forward-pre", "forward", "backward-pre", "backward", "tensor", "post-accumulate"
]
Placement = Literal["forward-graph", "backward-graph", "own-graph", "eager", "skipped"]


class Hook(Data):
    name: str
    kind: HookKind
    owner: str
    """The module or tensor that it is on, as the user would write it; "*" for a global hook."""
    placement: Placement
    location: Location | None = None
    graph: str | None = None
    stage: str = ""
    nodes: list[str] = []
    """The nodes that it became, in that stage of that graph."""
    note: str = ""
    """Why it runs where it does."""
    removed: bool = False
    target: str | None = None


class CustomFunction(Data):
    """A `torch.autograd.Function` that a target applies."""

    name: str
    forward_traced: bool
    backward_traced: bool
    location: Location | None = None
    graph: str | None = None
    subgraphs: list[str] = []
    """Its forward and backward bodies among the Dynamo stage's subgraphs."""
    target: str | None = None
