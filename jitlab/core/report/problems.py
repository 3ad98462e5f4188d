"""What went other than straight through the compiler."""

from typing import Literal

from msgspec import field

from jitlab.core.report.base import Data, Location
from jitlab.core.report.causes import Cause, Remedy

Fault = Literal["code", "setup", "compiler", "unknown"]


class Break(Data):
    """One site at which Dynamo had to end a graph, however often torch logged it."""

    reason: str
    location: Location | None = None
    stack: list[Location] = []
    """Outermost first, library frames included."""
    code: str = ""
    """torch's id for this kind of break, such as "gb0170"."""
    explanation: str = ""
    hints: list[str] = []
    context: str = ""
    """torch's detail: the operator, function or value concerned."""
    target: str | None = None
    culprit: Location | None = None
    """The line at fault, library code included."""
    cause: Cause = field(default_factory=Cause)
    site: str = ""
    """Its key, which whatever follows from it has as `follows`."""
    follows: str = ""
    """The break without which its frame would not have been compiled apart."""
    has_tensor_work: bool = True
    """Whether the code that it interrupts does any, as far as is known."""
    eager_share: float | None = None
    """The part of a call's tensor work that it left eager, if that was counted."""


class EagerCode(Data):
    """Lines that Dynamo gave up on. They run as plain Python."""

    location: Location
    last_line: int
    cause: Literal["skipped", "not-resumed", "limit", "error"]
    reason: str
    target: str | None = None
    call: Location | None = None
    """The user's line that led here."""
    follows: str = ""
    obstacle: Literal["loop", "try", "with", "stock", "unknown"] = "unknown"
    """What kept Dynamo from resuming after the break."""
    has_tensor_work: bool = True


class SkippedFrame(Data):
    """A function that Dynamo was offered, and did not begin to trace."""

    location: Location
    reason: str
    """In torch's words."""
    call: Location | None = None
    modes: list[str] = []
    """The dispatch modes that were active, under which Dynamo compiles nothing."""
    is_disabled: bool = False
    """Dynamo was switched off for the whole process."""
    target: str | None = None


class UnusedWrapper(Data):
    """What `torch.compile` returned within a block, and was never called."""

    backend: str
    location: Location | None = None
    """The line that made it."""


class CompilerWarning(Data):
    """A warning that torch gave while it compiled."""

    text: str
    category: str
    location: Location | None = None
    culprit: Location | None = None
    target: str | None = None


class StaleCode(Data):
    """A function that a graph inlined, and that has been replaced since with no guard noticing."""

    function: str
    graph: str
    location: Location | None = None
    target: str | None = None


class Failure(Data):
    """An exception from the compiler or from compiled code."""

    type: str
    message: str
    fault: Fault
    """Whose it is: the user's code, their machine's set-up, or a limit or bug of the compiler."""
    summary: str
    fix: str = ""
    location: Location | None = None
    traceback: str = ""
    target: str | None = None
    culprit: Location | None = None
    cause: Cause = field(default_factory=Cause)
    is_of_export: bool = False
    """It stands in the way of an export, or of a build by AOTInductor."""
    remedies: list[Remedy] = []
    """`fix` is made from them."""

    @property
    def blame(self) -> str:
        return {
            "code": "The fault is in your code.",
            "setup": "The fault is in this machine's set-up, not in your code.",
            "compiler": "This is a limit of the compiler.",
            "unknown": "",
        }[self.fault]
