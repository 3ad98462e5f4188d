"""What each kind of obstacle to an export means, and how to be rid of it."""

from collections.abc import Mapping, Sequence

from jitlab.core.findings import _error_advice, breaks
from jitlab.core.findings._error_advice import Wording
from jitlab.core.findings._remedies import prose
from jitlab.core.findings._words import in_library, listed, quoted
from jitlab.core.report import Break, Cause, Location, Report
from jitlab.core.report.causes import BreakKind, ExportKind
from jitlab.core.report.exports import UNNAMED_MODULE, Dimension
from jitlab.core.source import syntax

_PLAIN = "Wrap `{name}` in a module whose `forward` {} tensors, or tuples and dicts of them"

_ADVICE: dict[ExportKind, Wording] = {
    "fixed-dim": Wording(
        "unknown",
        "{callee} is declared dynamic, but {expression} fixes it to {detail}.",
        "If the line writes that number out, take it from the tensor, or use `-1`. If it needs "
        "a Python int, as `len`, `int` and `range` do, use `x.shape[0]` and tensor operations such "
        "as `torch.arange`. If the size must match a weight, take it out of `dynamic_shapes`.",
    ),
    "size-one-dim": Wording(
        "unknown",
        "{callee} is declared dynamic, but the example has a size of 0 or 1 there, which export "
        "takes to be fixed.",
        "Export with an example in which it is at least 2. The program then takes 1 as well.",
    ),
    "dim-range": Wording(
        "unknown",
        "{callee} cannot take all of its declared range: {expression} needs {detail}.",
        "Declare only the sizes that the line allows{suggested}, or rewrite it to hold for all.",
    ),
    "equal-dims": Wording(
        "unknown",
        "{callee} are declared independent, but {expression} ties them to each other.",
        "Declare them with one `Dim`{suggested}.",
    ),
    "dim-outside": Wording(
        "unknown",
        "the example does not fit `dynamic_shapes`. {said}",
        "Export with an example within the ranges, and with equal sizes where they share a `Dim`.",
    ),
    "dynamic-shapes": Wording(
        "unknown",
        "`dynamic_shapes` does not fit its arguments. {said}",
        "Give it an entry for each argument, in the same structure, with `None` for a static one.",
    ),
    "input-type": Wording(
        "unknown",
        "it is given a `{callee}`, which export cannot take apart into tensors.",
        _PLAIN.replace("{}", "takes") + ", or register a dataclass with "
        "`torch.export.register_dataclass`.",
    ),
    "output-type": Wording(
        "unknown",
        "it returns a `{callee}`, which export cannot take apart into tensors.",
        _PLAIN.replace("{}", "returns") + ". Register a dataclass with "
        "`torch.export.register_dataclass`.",
    ),
    "attribute-write": Wording(
        "unknown",
        "it assigns to `{callee}`, and a program keeps no Python state.",
        "Register it with `register_buffer`, and update it in place with `copy_`.",
    ),
    "export-data": Wording(
        "unknown",
        "{expression} reads a tensor's memory, and export's fake tensors have none.",
        "Write it with torch's operations. Or wrap it in a `torch.library.custom_op` with a fake "
        "kernel, which must then be registered wherever the program runs.",
    ),
    "export-error": Wording(
        "unknown",
        "{expression} raises while it is traced. {said}",
        "Rewrite the line with plain tensor operations, or put it in a `torch.library.custom_op` "
        "with a fake kernel.",
    ),
    "export-setup": Wording(
        "unknown",
        "torch raises outside of its `forward`. {said}",
        "Try it with plain tensors as arguments and results, and with no `dynamic_shapes`.",
    ),
    "build-error": Wording(
        "unknown",
        "AOTInductor raised on it. {said}",
        "The exported program still runs, as `program.module()`.",
    ),
}
_FOR_A_LIBRARY: dict[str, str] = {
    "fixed-dim": "That line is a library's, so take the size out of `dynamic_shapes`, unless an "
    "argument or a setting of the model avoids the line.",
    "dim-range": "Declare only the sizes that the line allows{suggested}.",
}
_FOR_A_BRANCH = (
    "Drop the branch, and write what holds for every size: padding or slicing by zero does "
    "nothing. If the two sides really differ, choose with `torch.cond`, or declare only the sizes "
    "that take this side{suggested}."
)
_EDITS: dict[BreakKind, str] = {
    "loop-exit": "Run a fixed number of steps, use `torch.while_loop`, or export the body alone",
    "value-check": "State what must hold, as in `torch._check((~x.isnan().any()).item())`, which "
    "the program then asserts as it runs. Or make the check before the model is called",
    "data-dependent-size": "If the answer is always the same, state it on the line before with "
    "`torch._check`, which the program then asserts. Otherwise keep the shapes fixed, and mask",
    "tensor-as-key": "Stack the choices, or their results, into one tensor and index that",
}


def word(
    cause: Cause, name: str, suggested: Sequence[str] = (), is_library: bool = False
) -> Wording:
    """`suggested` has torch's new declarations of the sizes, and `is_library` is of the line."""
    if cause.kind not in _ADVICE:
        fault, summary, fix = _error_advice.word(cause, name)
        is_build = cause.kind in ("no-compiler", "no-headers", "no-triton", "lowering")
        if cause.kind in ("lowering", "operator-error"):  # Their advice is for `torch.compile`.
            fix = _ADVICE["build-error" if is_build else "export-error"].fix
        return Wording(
            fault,
            f"{subject(name)} cannot be {'built' if is_build else 'exported'}. {summary}",
            fix,
        )
    fault, summary, fix = _ADVICE[cause.kind]
    if is_library:
        fix = _FOR_A_LIBRARY.get(cause.kind, fix)
    elif cause.kind == "dim-range" and "if" in cause.syntax and "check" not in cause.syntax:
        fix = _FOR_A_BRANCH
    if cause.kind == "output-type" and "transformers.cache_utils." in cause.detail:
        fix = "Turn the cache off, with `use_cache=False`."
    fields = {
        "name": name,
        "expression": quoted(cause.expression, "this line" if cause.expression else "its code"),
        "callee": cause.callee,
        "detail": cause.detail.rstrip("."),
        "said": f"{cause.detail.rstrip('. ')}.",
        "suggested": f" (`{'; '.join(suggested)}`)" if suggested else "",
    }
    verb = "built" if cause.kind == "build-error" else "exported"
    summary = f"{subject(name)} cannot be {verb}: {summary.format_map(fields)}"
    return Wording(fault, summary, fix.format_map(fields))


def word_break(found: Break, lines: Report, name: str) -> tuple[str, str]:
    """The summary and the fix, for what `torch.compile` would have made a graph break of."""
    summary = f"{subject(name)} cannot be exported: {breaks.statement(found, lines)}."
    if found.cause.kind in _EDITS and not in_library(found.culprit, lines):
        if found.cause.kind == "data-dependent-size" and found.cause.expression.startswith("int("):
            return summary, "Read it with `.item()` and not `int()`, which keeps it a symbol."
        return summary, f"{_EDITS[found.cause.kind]}."
    return summary, prose(each for each in breaks.remedies_for(found, lines) if not each.settings)


def subject(name: str) -> str:
    """The start of a sentence about the module."""
    return "The model" if name == UNNAMED_MODULE else f"`{name}`"


def name_dimensions(dimensions: Sequence[Dimension], kind: ExportKind) -> str:
    """Each with its `Dim`, as in "`batch` (`x.shape[0]`)". Sizes that share one count once."""
    names: dict[str, str] = {}
    for each in dimensions:
        is_named = each.declared not in ("", "dynamic", "Dim.AUTO", "Dim.DYNAMIC")
        text = f"`{each.declared}` (`{each.name}`)" if is_named else f"`{each.name}`"
        names.setdefault(each.declared if is_named else each.name, text)
    return listed(list(names.values())) or ("two sizes" if kind == "equal-dims" else "a size")


def statement_at(location: Location, lines: Mapping[str, Mapping[int, str]]) -> str:
    """From a log, there is only the line that torch quoted."""
    quoted_line = lines.get(location.file, {}).get(location.line, "")
    return syntax.statement_at(location) or quoted_line.strip()
