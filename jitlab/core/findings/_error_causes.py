"""The kind of an error, from its type and torch's words. Experiments may then correct it."""

import re

from jitlab.core.findings._error_kinds import RECORDS
from jitlab.core.findings._words import sentence
from jitlab.core.report import Cause, Operand
from jitlab.core.report.causes import ErrorKind

_QUOTED_SOURCE = re.compile(
    r"\n(from user code|User code traceback|Original traceback|Found from|User Stack|While "
    r"executing).*",
    re.DOTALL,
)
_FAKE_CALL = re.compile(
    r"failed to run FX node with fake tensors: call_\w+ (?P<op>.*?)\(\*\((?P<args>.*)\), \*\*.*?"
    r"\): got (?P<type>\w+)\(['\"]?(?P<detail>.*?)['\"]?\)\s*$",
    re.DOTALL | re.MULTILINE,
)
_WRAPPING = re.compile(r"^(backend='\w+' raised:\s*|\w*(Error|Exception): )+")
_LONGEST = 200


def known_kind(error: str, text: str) -> ErrorKind | None:
    """The user's own source, which torch quotes at the end of a message, is not looked at."""
    said = _QUOTED_SOURCE.sub("", text)
    # An error that wraps another begins with that one's class.
    wrapped = re.match(r"(?:backend='\w+' raised:\s*)?((?:[\w.]+: )*)", said)
    classes = {error.rpartition(".")[2], *re.findall(r"(\w+): ", wrapped[1] if wrapped else "")}
    for kind, record in RECORDS.items():
        if classes & {*record.types} or (record.words and re.search(record.words, said, re.DOTALL)):
            return kind
    return None


def tensor_subclass(cause: Cause) -> Operand | None:
    """An operand that is an instance of a subclass of `Tensor`."""
    tensors = (each for each in cause.operands if each.shape is not None)
    return next((each for each in tensors if each.type not in ("Tensor", "Parameter")), None)


def numpy_operand(cause: Cause) -> Operand | None:
    return next((each for each in cause.operands if each.kind.startswith("numpy")), None)


def classify(cause: Cause, error: str, text: str) -> bool:
    """Fill in the kind and the detail of `cause`. It is false for a graph break that was raised."""
    kind = known_kind(error, text)
    cause.detail = sentence(_WRAPPING.sub("", text.strip()))
    if " " not in cause.detail:  # A bare key or attribute says nothing without its error's type.
        cause.detail = sentence(text) or text.strip().partition("\n")[0][:_LONGEST]
    if call := _FAKE_CALL.search(text):
        op = re.findall(r"(?:function|method) (\w+)|([\w.]+)>?$", call["op"])
        sizes = [f"[{size.rstrip(',')}]" for size in re.findall(r"size=\(([^)]*)\)", call["args"])]
        cause.callee = "".join(op[0]) if op else cause.callee
        cause.detail = sentence(call["detail"].replace("\\n", "\n"))
        if sizes and kind in (None, "result-strides"):
            cause.detail = f"On tensors of shape {' and '.join(sizes)}: {cause.detail}"
        kind = "operator-error" if kind in (None, "result-strides", "mutated-view") else kind
        kind = "traced-strides" if "Cannot view a tensor with shape" in text else kind
    elif raised := re.search(
        r"Observed (\w* ?)?[Ee]xception.*raised exception (.*)", text, re.DOTALL
    ):
        kind, cause.detail = "raised", sentence(raised[2].partition("\n")[0])
    if target := re.search(r"target: (\S+)", text):
        cause.callee = target[1]
        cause.detail = sentence(text.partition("target: ")[0].replace("LoweringException: ", ""))
        cause.detail = cause.detail.rstrip(": ")
    is_break = cause.fullgraph and bool(
        re.search("Could not (guard on data|extract special)", text)
    )
    is_break |= error.rpartition(".")[2] in (
        "Unsupported",
        "UserError",
        "UncapturedHigherOrderOpError",
    )
    if through := re.search(r"backward through (\S+) but", text):
        cause.callee = through[1]
    cause.callee = re.sub(r"^(?!aten\.)(\w+)\.(\w+)\.default$", r"\1::\2", cause.callee)
    if "merging two branches" in text:
        return False
    cause.kind = kind or "compiler-error"
    if any(operand.kind == "lazy-module" for operand in cause.operands) and "SymInt" in text:
        cause.kind = "lazy-dynamic"
    return kind is not None or not is_break
