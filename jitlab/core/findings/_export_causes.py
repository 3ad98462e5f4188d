"""The kind of an error from `torch.export` or AOTInductor, from its type and torch's words."""

import re

from jitlab.core.findings import _error_causes
from jitlab.core.findings._words import sentence
from jitlab.core.report import Cause
from jitlab.core.report.causes import ExportKind

# The first pattern found in "Type: message" decides. Its group, if any, is the cause's callee.
_KINDS: list[tuple[str, ExportKind]] = [
    (r"Found <class '([\w.<>]+)'> in output|<class '([\w.<>]+)'>.* not a valid output|"
     r"unrecognized type \w+\((\w+)\) at output", "output-type"),
    (r"(?:Unsupported input type |inputs with type `)<class '([\w.<>]+)'>|"
     r"value `.*?` .*?which is of type <class '([\w.<>]+)'>", "input-type"),
    (r"`dynamic_shapes`|dynamic_shapes\[", "dynamic-shapes"),
    (r"not in range \[|Expected input .* to be (?:[<>]=|equal)", "dim-outside"),
    (r"attributes? (self\..*?) (?:was|were) assigned during export|Mutating module attribute (\w+)",
     "attribute-write"),
    (r"Cannot access data pointer|numpy\(\) is not supported for tensor subclass|"
     r"data is not allocated yet", "export-data"),
]  # fmt: skip
OF_THE_CALL = ("dynamic-shapes", "dim-outside", "input-type", "output-type", "export-setup")
"""No line of the model is at fault for these."""
OF_A_SIZE = ("fixed-dim", "size-one-dim", "dim-range", "equal-dims")
_NEEDS_A_VALUE = re.compile(r"Could not (guard on data-dependent|extract specialized)")
_NO_FAKE = re.compile(
    r"no fake impl registered for <\w+\(([\w:.]+)\)>|^(\w+\.\w+\.\w+)$|(\w+::\w+): attempted",
    re.MULTILINE,
)
_SHARED = ("no-compiler", "no-headers", "no-triton", "fake-leak", "lowering", "operator-error")


def operator_name(text: str) -> str:
    return re.sub(r"^(?!aten\.)(\w+)\.(\w+)\.default$", r"\1::\2", text)


def classify(cause: Cause, error: str, text: str, is_build: bool) -> bool:
    """Fill in the kind and the detail of `cause`. It is false for what would be a graph break."""
    text = text.partition("The error above occurred when")[0]
    if _NEEDS_A_VALUE.search(text) and not is_build:
        return False
    said = cause.detail = sentence(text) or text.strip().partition("\n")[0]
    for words, kind in _KINDS if not is_build else ():
        if found := re.search(words, text, re.DOTALL):
            cause.kind, cause.callee = kind, next(filter(None, found.groups()), "")
            if kind.endswith("-type"):  # The detail keeps the class's full name.
                cause.detail, cause.callee = cause.callee, cause.callee.rpartition(".")[2]
            return True
    lacks_fake = error == "UnsupportedOperatorException" or "fake impl" in text
    if lacks_fake and (operator := _NO_FAKE.search(text)):
        cause.kind = "no-fake-kernel"
        cause.callee = operator_name(next(filter(None, operator.groups())))
        return True
    if not _error_causes.classify(cause, error, text):
        return False
    if cause.kind not in _SHARED or (is_build and cause.kind == "operator-error"):
        cause.kind = "build-error" if is_build else "export-error"
        is_typed = error in ("Unsupported", "InductorError", "TorchRuntimeError")
        cause.detail = cause.detail if is_typed else f"{error}: {said}".rstrip(": ")
    return True
