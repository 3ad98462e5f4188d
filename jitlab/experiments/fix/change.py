"""A change to the user's program, and a candidate for one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from jitlab.core.report import Report
from jitlab.core.source.edits import Splice, Text
from jitlab.core.trials.subject import Options
from jitlab.experiments.spelling import merged


class Batches(Protocol):
    def resized(self, arguments: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        """`first` has the arguments of the function's first recorded call."""


@dataclass(frozen=True)
class Change:
    texts: dict[str, Text] = field(default_factory=dict)
    """Each cell or file that is edited, by its name."""
    options: Options = field(default_factory=dict)
    """Arguments of `jit`, to be laid over those of the targets."""
    assignments: dict[str, str] = field(default_factory=dict)
    """For objects that exist already, the code of the value that the edits would give them."""
    names: list[str] = field(default_factory=list)
    """Other targets, in the place of the cell's own."""
    alters: bool = False
    """The program is meant to give other results, so they are not held against the original's."""
    batches: tuple[Batches, ...] = ()
    """The program's data would come in other sizes, and so the recorded calls are given those."""

    def then(self, more: "Change") -> "Change":
        return Change(
            self.texts | more.texts,
            merged(self.options, more.options),
            self.assignments | more.assignments,
            more.names or self.names,
            self.alters or more.alters,
            tuple(dict.fromkeys(self.batches + more.batches)),
        )


@dataclass(frozen=True)
class Candidate:
    what: str
    """The change, as a command: "Use `torch.cond`"."""
    change: Change
    alters: str = ""
    """How the program then behaves otherwise, even in the given calls. It is only ever offered."""
    inexact: str = ""
    """How a later call could tell, though the given ones cannot. It too is only offered."""
    alters_if: Callable[[Report], str] = lambda report: ""
    """How a later call could tell, given what the changed program compiles. It is then offered."""
    other_sides: Callable[[], Iterable[tuple[Change, Change]]] | None = None
    """If it rewrites a branch, the program with that test reversed: without it, and with it."""

    def marked(self) -> Change:
        """Its change, which says whether the results are meant to differ."""
        return replace(self.change, alters=bool(self.alters))


class Declined(Exception):
    """A rewrite that fits the code could be wrong for some call."""

    def __init__(self, what: str, reason: str) -> None:
        super().__init__(reason)
        self.what, self.reason = what, reason


def edit(text: Text, splices: Sequence[Splice], **more: object) -> Change:
    return Change({text.file: text.edited(splices)}, **more)  # type: ignore[arg-type]
