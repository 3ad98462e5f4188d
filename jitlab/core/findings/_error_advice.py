"""Whose fault an error is, and what to do about it."""

from typing import NamedTuple

from jitlab.core.findings._words import listed, quoted
from jitlab.core.report import Cause
from jitlab.core.report.causes import ErrorKind
from jitlab.core.report.problems import Fault

_REPORT = "Report it to PyTorch with a small example."
_CHECK = (
    "`%jit_check` on the call, or `jitlab.check`, tries it in eager and narrows the fault down."
)


class Advice(NamedTuple):
    """`{name}` is what was compiled. `{said}` is the `Cause`'s `detail` as a sentence."""

    fault: Fault
    summary: str
    fix: str = ""


_ADVICE: dict[ErrorKind, Advice] = {
    "no-compiler": Advice(
        "setup",
        "`{name}` was traced, but this machine has no working C++ compiler to build its kernels.",
        "Install g++ or clang (`apt install g++`, or `xcode-select --install` on macOS), or "
        "point `CXX` at one. `--backend aot_eager` needs no compiler.",
    ),
    "no-headers": Advice(
        "setup",
        "The kernels of `{name}` need Python's C headers, which are not installed.",
        "Install them (`apt install python3-dev`). `--backend aot_eager` needs none.",
    ),
    "no-triton": Advice(
        "setup",
        "The GPU kernels of `{name}` need a working Triton and a GPU that it supports.",
        "Install the `triton` release that matches torch. `--backend aot_eager` needs none.",
    ),
    "eager-error": Advice(
        "code", "{expression} fails in eager too. {said}{operands}", "Correct this line."
    ),
    "operator-error": Advice(
        "unknown",
        "{expression} fails when the compiler works out its result's shape. {said}{operands}",
    ),
    "raised": Advice("unknown", "`{name}` raises an exception while it is traced: {said}"),
    "runtime-error": Advice("unknown", "`{name}` raised while its compiled code ran. {said}"),
    "double-backward": Advice(
        "compiler",
        "A gradient of `{name}` was taken with `create_graph=True`{on_line} and then "
        "differentiated again. A compiled backward graph has no backward of its own, so double "
        "backward is unsupported.",
        "Compile `{name}` with `--backend eager`, or leave it uncompiled.",
    ),
    "donated-buffers": Advice(
        "compiler",
        "The backward of `{name}` was compiled to overwrite its saved tensors (donated buffers), "
        "so a later backward cannot use `retain_graph=True` or `create_graph=True`.",
        "Set `torch._functorch.config.donated_buffer = False` before compiling.",
    ),
    "second-backward": Advice(
        "unknown",
        "This is a second backward through one call of `{name}`. Compiled, all its outputs share "
        "one autograd node, so a backward from any of them frees what the others need.",
        "Add the losses and call `backward()` once, or give the first `retain_graph=True`.",
    ),
    "saved-overwritten": Advice(
        "unknown",
        "A tensor that the backward of `{name}` needs has been changed in place. {said}",
        "Make that operation out of place: `y = y + 1`, not `y += 1`. If it changes an argument "
        "or a result outside `{name}`, change a `clone()`: compiled code may save other tensors "
        "than eager does.",
    ),
    "mutated-view": Advice(
        "compiler",
        "{expression} changes a result of `{name}` in place. That result is a view made inside "
        "the compiled graph, and autograd does not let such a view be changed.",
        "Make the change out of place, or `clone()` the result first.",
    ),
    "checkpoint-recompile": Advice(
        "compiler",
        "`{name}` was recompiled between a checkpointed forward and its backward ({detail}). The "
        "recomputation then ran the new graph, which saves other tensors than the first did.",
        "Compile with `--dynamic`, so that one graph serves all the calls, or move the "
        "`checkpoint` call inside the compiled function.",
    ),
    "result-strides": Advice(
        "unknown",
        "{expression} needs a contiguous layout, which this result of `{name}` does not have. "
        "The compiler may lay a result out otherwise than eager does.",
        "Use `reshape` in the place of `view`, or call `.contiguous()` first.",
    ),
    "traced-strides": Advice(
        "unknown",
        "{expression} needs a layout that its operand does not have while it is traced. The "
        "compiler may predict other strides for a result than eager gives it. {said}",
        "Use `reshape` in the place of `view`.",
    ),
    "missed-handler": Advice(
        "compiler",
        "{expression} raises, and the `except` around it never sees that: a graph has no "
        "handlers, and an error on fake tensors ends the compile. {said}",
        "Test for the case with an `if` on shapes, or use a form that does not raise, such as "
        "`linalg.cholesky_ex`. Or move the `try` into a function marked `torch.compiler.disable`.",
    ),
    "cut-output": Advice(
        "compiler",
        "{expression} asks for the gradient of one result of `{name}` with respect to another. "
        "Compiled, the whole graph is one autograd node, so no gradient passes between its "
        "outputs.",
        "Split the function at that tensor, and compile the two parts apart.",
    ),
    "overwritten-output": Advice(
        "compiler",
        "{expression} uses a result of `{name}` that a later call has overwritten: a CUDA graph "
        "reuses its outputs' memory.",
        "`clone()` the result before the next call, or compile without CUDA graphs.",
    ),
    "limit": Advice(
        "compiler",
        "`{name}` needs another compile, and may neither have one nor fall back to eager.",
        "Remove the cause of the recompiles, or raise `torch._dynamo.config.recompile_limit`.",
    ),
    "pinned-dynamic": Advice(
        "code",
        "{expression} fixes {detail} to one value, by using it as a Python number or matching it "
        "with a fixed size, but it is marked with `mark_dynamic`{at_related}.",
        "Write this line with tensor operations, such as `torch.arange(n)` for `range(n)`, so "
        "that the size can stay open. If it must equal the size of a weight or a constant, it "
        "cannot vary: do not mark it.",
    ),
    "dynamic-range": Advice(
        "code",
        "{expression} holds only for some values of {detail}, but that is marked with "
        "`mark_dynamic`{at_related} for all.",
        "Give `mark_dynamic` a `min` and a `max` within which this line always goes the same "
        "way, or use `maybe_mark_dynamic`.",
    ),
    "fake-data": Advice(
        "code",
        "{expression} reads a tensor's memory while the compiler traces it with fake tensors, "
        "which have none.",
        "Wrap the code that needs real data in a `torch.library.custom_op`, with a fake kernel "
        "that only makes an empty result. A backward that needs it calls a second custom "
        "operator.",
    ),
    "fake-leak": Advice(
        "code",
        "{expression} mixes a real tensor with the compiler's fake ones, in code that Dynamo "
        "does not look into.",
        "Pass every tensor that this code uses as an argument, and do not keep any between "
        "calls. Or drop `allow_in_graph`.",
    ),
    "no-fake-kernel": Advice(
        "code",
        "`{callee}` has no fake kernel, so the compiler cannot know the shape of its result.",
        "Give it one with `torch.library.register_fake`, which returns an empty tensor of the "
        "right shape.",
    ),
    "own-code": Advice(
        "code",
        "The compiler called your own code, and {expression} raised there. {said}",
        "Correct that line. Its tensors may be fake ones, with no data and with symbolic sizes.",
    ),
    "aliased-inputs": Advice(
        "compiler",
        "`{name}` changes an argument in place that shares memory with another. {said}",
        "Pass a `clone()` for one of them, or pass their base and take the views inside.",
    ),
    "forward-mode": Advice(
        "compiler",
        "`{name}` is compiled into one autograd node, which supports neither forward-mode "
        "differentiation nor `torch.func` transforms.",
        "Apply the transform inside the compiled function, or leave `{name}` uncompiled.",
    ),
    "no-autograd": Advice(
        "code",
        "`{callee}` gets a tensor that requires grad, but has no backward. Compiling traces "
        "backward even if it is never run.",
        "Give it one with `torch.library.register_autograd`, or `detach()` its arguments.",
    ),
    "fake-mismatch": Advice(
        "code",
        "The fake kernel of `{callee}`{at_related} promises a wrong result: {said}",
        "Make the two agree in shape, dtype and strides. For strides, end the real kernel with "
        "`.contiguous()` and have the fake one return `new_empty(shape)`.",
    ),
    "undeclared-mutation": Advice(
        "code",
        "`{callee}`{at_related} writes to its argument `{detail}`, but does not declare that, so "
        "the compiler may drop or reorder it.",
        'Declare it with `mutates_args=("{detail}",)`, or work on a `clone()`.',
    ),
    "undeclared-alias": Advice(
        "code",
        "`{callee}`{at_related} returns memory that belongs to one of its arguments, which a "
        "custom operator may not.",
        "Return a `clone()`.",
    ),
    "traced-again": Advice(
        "code",
        "`{name}` is compiled, and neither `torch.jit.trace` nor `torch.fx` can trace through "
        "compiled code.",
        "Trace the original: `jitlab.unjit({name})` gives it back. Or use `torch.export.export`.",
    ),
    "lazy-dynamic": Advice(
        "compiler",
        "{expression} makes a lazy layer create its weights while it is traced, from a size that "
        "is symbolic.",
        "Call the model once before compiling it, or give the layer its sizes, as `nn.Linear` "
        "has them.",
    ),
    "forward-transform": Advice(
        "compiler",
        "{expression} differentiates in forward mode, which the compiler fails to trace here. "
        "{said}",
        "Use reverse mode, `jacrev` or `vjp`, in the place of `jacfwd` or `jvp`. Or move the "
        "transform into a function marked `torch.compiler.disable`.",
    ),
    "transform": Advice(
        "unknown",
        "{expression} is a `torch.func` transform, which the compiler fails to trace here. {said}",
    ),
    "inference-tensor": Advice(
        "compiler",
        "{expression} uses a tensor that was made under `inference_mode` in a way that compiled "
        "code cannot. {said}",
        "Use `torch.no_grad()` in the place of `torch.inference_mode()`, here and where that "
        "tensor is made.",
    ),
    "forbidden-call": Advice(
        "code",
        "{expression} gives the compiler an instruction from within the code that it is compiling.",
        "Move that line before the call, outside the compiled function.",
    ),
    "overlapping-write": Advice(
        "compiler",
        "`{name}` writes in place to a tensor whose elements share memory, as those of an "
        "`expand` do. Compiled code writes the whole tensor back, and cannot do that for such a "
        "one.",
        "`clone()` the expanded tensor before writing to it, or make the operation out of place.",
    ),
    "unsaved-overwrite": Advice(
        "code",
        "{expression} changes in place a tensor{at_related} that backward needs. Compiling "
        "traces backward at once, even if it is never run.",
        "Make that operation out of place: `y = y + 1`, not `y += 1`. For inference, call it "
        "under `torch.no_grad()`.",
    ),
    "overwritten-argument": Advice(
        "compiler",
        "{expression} changes an argument of `{name}` in place. The compiled backward has saved "
        "that very tensor, and so finds it overwritten.",
        "Make the operation out of place, and return the result. Or `clone()` the argument first.",
    ),
    "tensor-subclass": Advice(
        "unknown",
        "The compiler failed on {expression}, likely because it works on a `{callee}`, a subclass "
        "of `Tensor` that it supports only in part. {said}",
        "Use a plain tensor here, and write the subclass's methods as functions. Or move the "
        "lines that use it into a function marked `torch.compiler.disable`.",
    ),
    "fast-path": Advice(
        "compiler",
        "{expression} takes the fused inference path of torch's attention layers, for which the "
        "compiler mispredicts the result. {said}",
    ),
    "dropped-cast": Advice(
        "compiler",
        "Inductor keeps values in float32 within a kernel, so it leaves out a rounding to half "
        "precision that eager does.",
    ),
    "layout": Advice(
        "compiler",
        "The fault comes with the channels-last layout that Inductor chooses for convolutions. "
        "{said}",
    ),
    "symbolic-float": Advice(
        "compiler",
        "The fault comes with a Python float that the compiler has left open, as it does for one "
        "that changes. {said}",
    ),
    "option": Advice("compiler", "{expression} goes wrong only with {callee}. {said}"),
    "compiler-pass": Advice(
        "compiler",
        "The fault is in the pass `{callee}`{at_related}: it goes when that is switched off. "
        "{said}",
    ),
    "decomposition": Advice(
        "compiler",
        "The fault is in the decomposition of `{callee}`{at_related}: it goes when that is not "
        "used. {said}",
    ),
    "lowering": Advice(
        "compiler",
        "The fault is in the code that Inductor generates for `{callee}`{at_related}. {said}",
    ),
    "compiler-error": Advice("unknown", "The compiler failed on `{name}`: {said}"),
}
_PARTS = ("compiler-pass", "decomposition", "lowering")


class Wording(NamedTuple):
    fault: Fault
    summary: str
    fix: str


def word(cause: Cause, name: str) -> Wording:
    """`name` is that of the function or module that was compiled."""
    fault, summary, fix = _ADVICE[cause.kind]  # type: ignore[index]
    fields = {
        "name": name,
        "expression": quoted(cause.expression, f"`{name}`"),
        "callee": cause.callee or "An operator",
        "detail": cause.detail,
        "said": cause.detail and f"{cause.detail.rstrip('. ')}.",
        "at_related": f" ({cause.related})" if cause.related else "",
        "on_line": f" (line {cause.related.line})" if cause.related else "",
        "operands": _operands(cause),
    }
    summary, fix = summary.format_map(fields).strip(), fix.format_map(fields)
    if cause.kind in _PARTS and cause.related:
        return Wording("code", summary, "That code is your own: correct it, or do without it.")
    if any(each.kind == "eager" and each.cured for each in cause.experiments):
        failing = [e.change for e in cause.experiments if e.kind == "stage" and not e.cured]
        summary += " Its graph runs on eager's operators."
        summary += f" It fails with {listed(failing)} too." if failing else ""
        fault = "compiler" if fault == "unknown" else fault
    if not (fix or cause.experiments):
        return Wording(fault, summary, _CHECK)
    fix = fix or _ways_around(cause)
    is_open = cause.kind in ("compiler-error", "operator-error", "runtime-error")
    return Wording(fault, summary, f"{fix} {_CHECK}" if is_open else fix)


def _operands(cause: Cause) -> str:
    tensors = [each for each in cause.operands if each.shape is not None][:3]
    if not tensors:
        return ""
    names = [f"`{each.name}`" for each in tensors]
    shapes = [str(list(each.shape or ())) for each in tensors]
    text = (
        f" Here {listed(names)} {'have the shapes' if names[1:] else 'has the shape'} "
        f"{listed(shapes)}"
    )
    if len({each.dtype for each in tensors}) > 1:
        text += f", and the dtypes {listed([each.dtype for each in tensors])}"
    subclasses = (each for each in tensors if each.type not in ("Tensor", "Parameter"))
    return text + "." + "".join(f" `{each.name}` is a `{each.type}`." for each in subclasses)


def _ways_around(cause: Cause) -> str:
    """What the experiments found to work, the way that gives up least first."""
    cures = [each for each in cause.experiments if each.cured]
    ways = [each.change for each in cures if each.kind in ("option", "setting")]
    parts = [f"It was tried, and works, with {', or with '.join(ways)}."] if ways else []
    if cause.kind == "option" and "dynamic" in cause.callee:
        parts.append("To keep some sizes open, mark only those with `torch._dynamo.mark_dynamic`.")
    if ways:
        return " ".join(parts)
    if cause.expression or cause.kind in _PARTS:
        drop = ", and drop `--fullgraph`" if cause.fullgraph else ""
        parts.append(f"Move this line into a function marked `torch.compiler.disable`{drop}.")
    if stages := [each.change for each in cures if each.kind == "stage"]:
        parts.append(f"It also works with {stages[-1]}, which generates no kernels.")
    return " ".join([*parts, _REPORT])
