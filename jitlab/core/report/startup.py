"""What a compile cost at start-up: where its time went, and what the disk caches did for it."""

from typing import Literal

from jitlab.core.report.base import Data, Location

CacheName = Literal["AOTAutograd", "Inductor"]
CacheState = Literal["hit", "miss", "bypass", "off"]
ChangeKind = Literal[
    "setting", "version", "size", "inputs", "line", "removed-line", "value", "graph", "range",
    "folder", "entry", "no-backward", "entry-or-backward", "not-stored", "unknown",
]  # fmt: skip
MOST_TRACING_S = 0.1
"""Tracing that takes longer than this for each operation is busy with other Python."""


class CacheLookup(Data):
    """One question to a disk cache. Inductor's is asked once for each program."""

    cache: CacheName
    state: CacheState
    reason: str = ""
    """For a bypass, the cache's own words."""
    settings: list[str] = []
    """The full names of the settings behind a bypass, or of those that switch the cache off."""
    location: Location | None = None
    """The line whose operation cannot be cached, or the definition of a setting's function."""


class CacheChange(Data):
    """One way in which a compile differs from that of the same code at the last start."""

    kind: ChangeKind
    name: str = ""
    """The setting, package, input or open size."""
    before: str = ""
    now: str = ""
    """Both are empty for a value that is neither a number nor a switch, which is not kept."""
    location: Location | None = None


class DiskCache(Data):
    """What torch's disk caches did for one graph."""

    state: Literal["hit", "partial", "miss", "bypass", "off"]
    """It is "partial" if one cache served the graph and another did not."""
    lookups: list[CacheLookup] = []
    changes: list[CacheChange] = []
    """Why it missed. The list is empty if no earlier start is known to have compiled the code."""


class TimeShare(Data):
    """The part of a compile's time that one module or line accounts for.

    torch times phases and not operations, so each phase is divided among the operations or kernels
    that it worked on.
    """

    name: str
    """The module's path, or the line's place. Blocks that are alike go by their parent's path."""
    seconds: float
    operations: int
    repeats: int = 1
    """How many blocks are alike, or how many times one module ran the line, if that is many."""
    location: Location | None = None
