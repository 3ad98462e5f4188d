"""The message that torch logs for a graph break."""

import re
from dataclasses import dataclass
from typing import Literal

from jitlab.core.source.locations import Frame, frames_in

_TITLE = re.compile(
    r"^(?:Graph Break Reason: |[\w.]+\.(?:Unsupported|UserError): )?"
    r"(\S.*)\n(?:  Higher Order.*\n)?  Expl",
    re.M,
)
_FIELD = re.compile(r"^  (Explanation|Hint|Developer debug context): ?(.*)", re.MULTILINE)
_CALLEES = [
    re.compile(r"module: (.*?), qualname: ([\w.<>]+)"),
    re.compile(r"builtin (\w+) "),
    re.compile(r"<function ([\w.<>]+) at "),
    re.compile(r"method: <\w*Logger .*?>\.(\w+)"),
]
_SECOND = "*** While handling this graph break, another graph break occurred: ***"


@dataclass
class LoggedBreak:
    reason: str
    code: str
    explanation: str
    hints: list[str]
    context: str
    stack: list[Frame]
    outcome: Literal["resumed", "skipped", "not-resumed"]
    obstacle: str
    """What kept Dynamo from resuming, such as "graph break in loop"."""

    @property
    def callee(self) -> str:
        """The function that torch's context names. It stands in where no frame was seen."""
        found = next(filter(None, (each.match(self.context) for each in _CALLEES)), None)
        if found is None:
            return ""
        name = ".".join(part for part in found.groups() if part and not part.startswith("<"))
        return f"logging.Logger.{name}" if self.code == "gb0291" else name


def read_break(payload: str) -> LoggedBreak:
    """A logged break, or the message of the `Unsupported` error that one raises."""
    message, _, rest = payload.partition("\nUser code traceback:\n")
    stack = frames_in(re.split(r"^(?:Traceback \(most|NoneType: None)", rest, flags=re.M)[0])
    first, _, second = message.partition(_SECOND)
    title, obstacle = _TITLE.search(first), _TITLE.search(second)
    untitled = first.rpartition("Graph Break Reason: ")[2].strip().split("\n\n")
    fields = _FIELD.findall(first)
    named = dict(fields)
    code = re.search(r"/(gb\d+)\.html", first)
    outcome: Literal["resumed", "skipped", "not-resumed"] = "resumed"
    if "skipping the rest of the function" in first:
        outcome = "not-resumed"
    elif re.search("Skipping the function|will skip tracing", first):
        outcome = "skipped"
    lead = untitled[1] if untitled[1:] and untitled[0].endswith(":") else untitled[0]
    return LoggedBreak(
        reason=title[1] if title else lead.split("\n")[0],
        code=code[1] if code else "",
        explanation=named.get("Explanation", ""),
        hints=[text for name, text in fields if name == "Hint"],
        context=named.get("Developer debug context", ""),
        stack=stack,
        outcome=outcome,
        obstacle=obstacle[1] if obstacle else "",
    )
