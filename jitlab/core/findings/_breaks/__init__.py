"""Each kind of graph break is one record: torch's ids, a test on the facts, words and remedies."""

import re

from jitlab.core.findings._breaks import (
    branches,
    deliberate,
    effects,
    gradients,
    numbers,
    unsupported,
)
from jitlab.core.findings._breaks.record import UNTRACED_CALLS, Record, Seen
from jitlab.core.findings._words import sentence
from jitlab.core.report import Break

DELIBERATE = tuple(record.kind for record in deliberate.RECORDS)
RECORDS = [
    *deliberate.RECORDS,
    *unsupported.FIRST,
    *numbers.BEFORE_BRANCHES,
    *effects.RECORDS,
    *branches.RECORDS,
    *gradients.RECORDS,
    *numbers.RECORDS,
    *unsupported.RECORDS,
]
"""The first that fits decides, and the last fits all."""


def record_of(found: Break) -> Record:
    """A break that has its kind already, as in a saved report, keeps it."""
    seen = Seen(found)
    own = [record for record in RECORDS if record.kind == found.cause.kind] or RECORDS
    return next((record for record in own if record.fits(seen)), own[0])


def what_it_does(found: Break) -> str:
    record, cause = record_of(found), found.cause
    text, operand = record.does, next(filter(record.about, cause.operands), None)
    if operand is None:  # "a value, a sparse tensor," says no more than its second half.
        text = re.sub(r"\{operand\}, (a [^,]+),", r"\1,", text)
    elif operand.name.rpartition(".")[2] == cause.expression.rpartition(".")[2]:
        text = text.replace("uses {operand}, ", "is ")  # The expression is the operand itself.
    within = cause.within.rpartition(".")[2]
    in_function = any(frame.function in ("forward", "backward") for frame in found.stack[-1:])
    body = "an `autograd.Function`" if in_function else "a traced body, such as a hook"
    said = found.context if "TypeError" in found.reason else found.explanation
    detail = sentence(re.sub(r"^TypeError <.*?>: ", "", said)).rstrip(".")
    raised = re.match(r"raised exception (\w+)", found.context)
    return text.format(
        operand=f"`{operand.name}`" if operand else _UNNAMED.get(record.kind, "a tensor"),
        within=f"`{within}`" if within else body,
        detail=f" ({detail})" if detail else "",
        raised=f" (`{raised[1]}`)" if raised else "",
        untraced=_untraced(found),
    )


_UNNAMED = {"side-effect": "outside state", "data-dependent-size": "a size or number"}


def _untraced(found: Break) -> str:
    named = re.search(r"qualname: (?:\S*<locals>\.)?([\w.]+|<lambda>)", found.context)
    callee = named[1] if named else found.cause.callee
    if callee and Seen(found).id in UNTRACED_CALLS:
        if found.cause.expression.startswith(f"{callee}("):
            return "is a call that Dynamo does not trace"
        return f"calls `{callee}`, which Dynamo does not trace"
    said = sentence(found.explanation).rstrip(".")
    if not said or re.fullmatch(r"(This is )?currently not supported", said, re.IGNORECASE):
        return f"cannot be traced. Dynamo does not support this: {found.reason.rstrip('.')}"
    return f"cannot be traced. Dynamo says: {said}"
