"""Hooks and custom `autograd.Function`s: user code that torch calls back."""

from typing import Literal

from jitlab.core.report.base import Data, Location

HookKind = Literal[
    "forward-pre", "forward", "backward-pre", "backward", "tensor", "post-accumulate"
]
Placement = Literal["forward-graph", "backward-graph", "own-graph", "eager", "skipped"]


class FrozenValue(Data):
    """A Python value that traced backward code read during forward, and that then changed."""

    source: str
    used: str
    """Its value during forward, which the gradient was computed with."""
    current: str
    """Its value during backward, which eager would have used."""
    location: Location | None = None
    """The line that reads it."""


class Hook(Data):
    name: str
    kind: HookKind
    owner: str
    """The module or tensor that it is on, as the user would write it; "*" for a global hook."""
    placement: Placement
    location: Location | None = None
    """The line that registers it; failing that, where it is defined."""
    graph: str | None = None
    stage: str = ""
    nodes: list[str] = []
    """The nodes that it became, in that stage of that graph."""
    note: str = ""
    """Why it runs where it does."""
    removed: bool = False
    target: str | None = None
    skipped_in: Location | None = None
    """The call that should have run it."""
    frozen: list[FrozenValue] = []


class CustomFunction(Data):
    """A `torch.autograd.Function` that a target applies."""

    name: str
    forward_traced: bool
    backward_traced: bool
    location: Location | None = None
    """The line that applies it."""
    graph: str | None = None
    subgraphs: list[str] = []
    """Its forward and backward bodies among the Dynamo stage's subgraphs."""
    note: str = ""
    """Why a part of it was not traced."""
    target: str | None = None
    frozen: list[FrozenValue] = []
