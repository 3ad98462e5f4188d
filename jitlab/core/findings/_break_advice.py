"""What each kind of graph break means, and how to be rid of it."""

import re
from typing import NamedTuple

from jitlab.core.findings._words import sentence
from jitlab.core.report import Break, Cause, Operand
from jitlab.core.report.causes import BreakKind

_CONFIG = "torch._dynamo.config"
_OUTSIDE = "Move it out of the compiled function"


class Advice(NamedTuple):
    """In the texts, `{operand}` is the first operand of a kind in `about`, or else `unnamed`."""

    does: str
    edit: str = ""
    about: tuple[str, ...] = ("tensor", "parameter")
    unnamed: str = "a tensor"


_ADVICE: dict[BreakKind, Advice] = {
    "asked-for": Advice("ends the graph on purpose, as the code asks"),
    "backward-call": Advice("ends the graph on purpose: backward runs from its own compiled graph"),
    "optimizer": Advice(
        "ends the graph on purpose, within torch's optimizer: there is nothing to fix"
    ),
    "torch-internal": Advice("ends the graph on purpose, within torch: there is nothing to fix"),
    "branch": Advice(
        "branches on a tensor's value",
        "Compute both sides and choose with `torch.where`, or use `torch.cond` if a side is "
        "costly or may give NaN",
    ),
    "loop-exit": Advice(
        "branches on a tensor's value to end a loop",
        "Run a fixed number of steps, or keep the loop outside and compile its body",
    ),
    "value-check": Advice(
        "branches on a tensor's value, only to check it",
        "Make the check outside the compiled function or, to raise without a break, use "
        "`torch._assert_async(what_must_hold, message)`",
    ),
    "distribution-check": Advice(
        "validates a distribution's arguments, which a graph cannot do",
        "Make the distribution with `validate_args=False`",
    ),
    "random-branch": Advice(
        "branches on a random number that Dynamo traces as a tensor",
        "Draw the number outside and pass the choice in as a bool, or run both sides and choose "
        "with `torch.where`",
    ),
    "empty-shortcut": Advice(
        "branches on whether {operand} is empty, and its size depends on data",
        "Drop this shortcut, and let the code after it run on empty tensors too",
    ),
    "tensor-logic": Advice(
        "needs a tensor's value, for Python's `and` or `or`",
        "Use `&` and `|` for masks, and `is None` to test for a default",
    ),
    "data-dependent-size": Advice(
        "needs {operand} as a Python value, but that depends on a tensor's data",
        "Keep the shapes fixed and mask instead, or pass the number in as an int. If only a "
        "bound is needed, state it with `torch._check`",
        ("data-dependent",),
        "a size or number",
    ),
    "tensor-as-int": Advice(
        "uses {operand} where a Python number is needed",
        "Pass it in as a Python int, or keep the shape fixed and mask with `torch.arange(size) < "
        "n`",
        ("scalar",),
    ),
    "tensor-as-key": Advice(
        "looks something up in Python by a tensor's value",
        "Stack the choices, or their results, into one tensor and index that. Or choose outside "
        "the compiled function",
    ),
    "item": Advice(
        "turns a tensor into a Python value",
        "Keep it a tensor and convert it outside the compiled function",
    ),
    "int-list": Advice(
        "turns a tensor into Python values",
        "Keep it a tensor, or make the list outside the compiled function",
    ),
    "float-list": Advice(
        "turns a tensor of floats into Python values",
        "Keep it a tensor and convert it outside the compiled function",
    ),
    "tensor-comparison": Advice(
        "gives a Python value that depends on a tensor's data",
        "Use an operation that gives a tensor, such as `(a == b).all()` or `torch.isclose(a, "
        "b).all()`",
    ),
    "tensor-sort": Advice(
        "sorts in Python by tensors' values",
        "Stack the keys, and use `torch.argsort` or `torch.topk`",
    ),
    "masked-assignment": Advice(
        "assigns through a mask, and how many elements that selects depends on data",
        "Use `torch.where(mask, new, old)`",
    ),
    "dynamic-shape": Advice(
        "makes a tensor whose shape depends on data",
        "Keep the shape fixed by masking with `torch.where`",
    ),
    "missing-output-size": Advice(
        "makes a tensor whose shape depends on data, as no size is given",
        "Give it the size: `num_classes` for `one_hot`, `output_size` for `repeat_interleave`",
    ),
    "no-fake-shape": Advice(
        "makes a tensor whose shape depends on data, with an operator that the compiler cannot "
        "follow",
        _OUTSIDE,
    ),
    "print": Advice("prints or logs, which a graph cannot do", _OUTSIDE),
    "warning": Advice("gives a warning, which a graph cannot do", _OUTSIDE),
    "logging": Advice("logs a message", _OUTSIDE),
    "tensor-text": Advice(
        "turns a tensor's value into text",
        "Return the tensor, and print or log it outside the compiled function",
    ),
    "clock": Advice(
        "reads the clock, which a graph cannot do",
        "Time around the call, outside the compiled function",
    ),
    "seed": Advice(
        "sets a random seed", "Set the seed before the call, outside the compiled function"
    ),
    "python-random": Advice(
        "draws from Python's `random`",
        "Draw outside the compiled function and pass the result in, or draw a tensor with "
        "`torch.rand` and choose with `torch.where`",
    ),
    "random-fill": Advice(
        "fills a tensor with random numbers in place, in a form that Dynamo does not trace",
        "Make a new tensor with `torch.randint` or `torch.rand`",
    ),
    "outer-transform": Advice(
        "is called from within a `torch.func` transform, where Dynamo compiles nothing",
        "Compile a function that applies the transform, and not the function that is transformed",
    ),
    "generator": Advice(
        "uses a `torch.Generator`, which a graph cannot take",
        "Draw the numbers outside and pass them in, or drop `generator=` and use "
        "`torch.manual_seed` before the call",
    ),
    "lock": Advice("takes a lock", "Take the lock around the call, outside the compiled function"),
    "numpy-scalar": Advice(
        "uses {operand}, a NumPy scalar, which Dynamo traces as an array and not as a number",
        "Convert it where it is made, with `int(...)`, `float(...)` or `bool(...)`",
        ("numpy-scalar",),
        "a value",
    ),
    "numpy-function": Advice(
        "uses a part of NumPy that Dynamo cannot turn into torch operations",
        "Use the torch equivalent, or do this outside the compiled function",
    ),
    "sparse": Advice(
        "uses {operand}, a sparse tensor, and the compiler has no support for those",
        "Pass its indices and values as dense tensors and use `index_add`, or make it dense with "
        "`to_dense()` before the call",
        ("sparse",),
        "a value",
    ),
    "nested": Advice(
        "uses {operand}, a strided nested tensor, and the compiler has no support for those",
        "Build it outside with `layout=torch.jagged`, or pad it",
        ("nested",),
        "a value",
    ),
    "rnn": Advice(
        "uses {operand}, a built-in RNN, which Dynamo does not trace",
        "Call it from an uncompiled function, and compile the layers before and after it",
        ("rnn",),
        "a layer",
    ),
    "packed-sequence": Advice(
        "packs or unpacks sequences, whose shapes depend on their lengths",
        "Do that outside the compiled function, or keep the batch padded and mask it",
    ),
    "cumulative-batch-norm": Advice(
        "reads its count of batches as a Python number, because `momentum` is None",
        "Give the layer a number for `momentum`. Its running statistics then become moving "
        "averages",
    ),
    "script-module": Advice(
        "calls TorchScript, which Dynamo does not trace",
        "Use the original module, and not the scripted one",
    ),
    "no-fake": Advice(
        "calls an operator that has no fake kernel, so the compiler cannot know its result's shape",
        "Give it one with `torch.library.register_fake`",
    ),
    "new-parameter": Advice(
        "makes an `nn.Parameter`",
        "Make the layer or parameter once, in `__init__`, and not at each call. For a constant, "
        "use a plain tensor",
    ),
    "new-leaf": Advice(
        "makes a tensor start to require grad",
        "Do that before the call, and pass the tensor in, or differentiate with `torch.func.grad`",
    ),
    "retain-grad": Advice(
        "asks for the gradient of a value inside the graph",
        "Split the function at that tensor, and call `retain_grad()` between the two parts",
    ),
    "storage-change": Advice(
        "replaces or resizes the memory of {operand}",
        "Write into it with `copy_` under `torch.no_grad()`, or make a new tensor",
    ),
    "out-argument": Advice(
        "has an `out=` tensor that must be resized, or is not contiguous",
        "Drop `out=`, and use the result",
    ),
    "inference-check": Advice(
        "asks about inference mode",
        "Test `torch.is_grad_enabled()`, and run under `torch.no_grad()`",
    ),
    "memory-address": Advice(
        "needs an address, which a traced value does not have",
        "Compare with `is`, skip the line under `torch.compiler.is_compiling()`, or wrap the code "
        "in a `torch.library.custom_op`",
    ),
    "backward-hook": Advice(
        "calls a module that has a full backward hook", "Use a tensor hook on the module's output"
    ),
    "tensor-hook": Advice(
        "registers a hook that has side effects", "Make the hook a pure function of the gradient"
    ),
    "side-effect": Advice(
        "changes {operand} from within {within}, which may not change anything outside itself",
        "Return the value, and store it after {within} has returned",
        ("container", "object", "module"),
        "outside state",
    ),
    "body-aliasing": Advice(
        "has a body that changes one of its inputs in place, or returns one as it is",
        "Use operations that are out of place, and return `x.clone()` for `x`",
    ),
    "branch-mismatch": Advice(
        "has branches whose results differ in structure, dtype or layout",
        "Return the same number of tensors from both, alike in dtype, rank and strides",
    ),
    "custom-jvp": Advice(
        "applies an `autograd.Function` that defines `jvp` or `vjp`",
        "Remove that method if you do not use it, or decorate the class with "
        "`torch.compiler.allow_in_graph`",
    ),
    "duplicate-input": Advice(
        "gives an `autograd.Function` one tensor twice", "Pass `x.clone()` for one of them"
    ),
    "deepcopy": Advice(
        "makes a deep copy",
        "Use `.clone()` for a tensor, and copy anything else outside the compiled function",
    ),
    "definition": Advice("defines a class", "Define it once, outside the function"),
    "context-manager": Advice(
        "enters a context manager that Dynamo cannot trace",
        "Put the `with` around the call, outside the compiled function",
    ),
    "exception": Advice(
        "raised an exception while it was traced",
        "Once the error is fixed, compile the function again: Dynamo does not retry by itself. If "
        "the line runs without error, move it out of the compiled function",
    ),
    "misspelt": Advice("calls a method that tensors do not have", "Check its spelling"),
    "wrong-argument": Advice(
        "passes an argument that the traced form of the function does not take{detail}",
        "Pass only tensors and plain Python values, or move the call out of the compiled function",
    ),
    "backend-refusal": Advice("is in a graph that the backend refused{detail}", _OUTSIDE),
    "untraceable": Advice(
        "{untraced}",
        "Move the call out of the compiled function, and pass in its result. If it computes on "
        "tensors, register it with `torch.library.custom_op`",
    ),
}


def what_it_does(found: Break) -> str:
    return _filled(_ADVICE[_kind(found)].does, found)


def edit_for(found: Break) -> str:
    """The change to the line, or to what the user gives it."""
    cause = found.cause
    if cause.kind == "untraceable" and not _untraced_callee(found):
        return f"{_OUTSIDE}, or into a function marked `torch.compiler.disable`"
    made = _about(cause) if cause.kind == "numpy-scalar" else None
    if made and made.location:
        plain = next((t for t in ("int", "bool") if t in made.dtype), "float")
        return f"Convert it where it is made, at {made.location}: `{plain}({made.made_by})`"
    return _filled(_ADVICE[_kind(found)].edit, found)


def setting_for(found: Break) -> str:
    """A way out that leaves the line as it is, where one is known to work for these operands."""
    cause = found.cause
    match cause.kind:
        case "item" | "int-list" if "steers" not in cause.syntax:
            return f"set `{_CONFIG}.capture_scalar_outputs = True`"
        case "dynamic-shape" | "masked-assignment" if "steers" not in cause.syntax:
            return f"set `{_CONFIG}.capture_dynamic_output_shape_ops = True`"
        case "logging":
            method = re.search(r"method: <\w*Logger .*?>\.(\w+)", found.context)
            named = f"`logging.Logger.{method[1]}`" if method else "the logger's method"
            return f"drop the message by adding {named} to `{_CONFIG}.ignore_logging_functions`"
        case "print" if _can_be_put_off(cause):
            return (
                f"add `print` to `{_CONFIG}.reorderable_logging_functions` to have it run after "
                "the graph"
            )
        case "warning" if _can_be_put_off(cause):
            return (
                f"add `warnings.warn` to `{_CONFIG}.reorderable_logging_functions` to have it run "
                "after the graph"
            )
        case "warning":
            return (
                "drop the message by adding `warnings.warn` to "
                f"`{_CONFIG}.ignore_logging_functions`"
            )
        case "side-effect" if cause.within.endswith("checkpoint"):
            return (
                f"set `{_CONFIG}.skip_fwd_side_effects_in_bwd_under_checkpoint = True` to have it "
                "done in forward alone"
            )
        case "backward-hook" | "tensor-hook":
            return "use `--compiled-autograd`"
        case "rnn" if (layer := _about(cause)) and not _has_no_traced_backward(layer):
            return f"set `{_CONFIG}.allow_rnn = True`, which unrolls it over the sequence"
    return ""


def _can_be_put_off(cause: Cause) -> bool:
    plain = all(operand.kind in ("tensor", "constant") for operand in cause.operands)
    # Dynamo drops keyword arguments, such as `end` and `file`, or else refuses them.
    plain &= not re.search(r"[(,] *\w+=", cause.expression)
    return plain and cause.callee in ("print", "_warnings.warn")


def _has_no_traced_backward(layer: Operand) -> bool:
    return layer.type == "LSTM" and layer.device == "cpu" and layer.requires_grad


def _kind(found: Break) -> BreakKind:
    kind = found.cause.kind
    return kind if kind in _ADVICE else "untraceable"


def _about(cause: Cause) -> Operand | None:
    about = _ADVICE[cause.kind].about if cause.kind in _ADVICE else ()
    for operand in cause.operands:
        kinds = {operand.kind, "rnn" if operand.type in ("RNN", "GRU", "LSTM") else ""}
        kinds.add("scalar" if operand.shape in ((), (1,)) else "")
        if kinds.intersection(about):
            return operand
    return None


def _filled(text: str, found: Break) -> str:
    cause, operand = found.cause, _about(found.cause)
    unnamed = _ADVICE[_kind(found)].unnamed
    if operand is None:  # "a value, a sparse tensor," says no more than its second half.
        text = re.sub(r"\{operand\}, (a [^,]+),", r"\1,", text)
    within = cause.within.removeprefix("torch.ops.higher_order.").replace(
        "torch.utils.checkpoint.", ""
    )
    in_function = any(frame.function in ("forward", "backward") for frame in found.stack[-1:])
    body = "an `autograd.Function`" if in_function else "a traced body, such as a hook"
    detail = sentence(
        re.sub(
            r"^TypeError <.*?>: ",
            "",
            found.context if "TypeError" in found.reason else found.explanation,
        )
    )
    return text.format(
        operand=f"`{operand.name}`" if operand else unnamed,
        within=f"`{within}`" if within else body,
        detail=f" ({detail.rstrip('.')})" if detail else "",
        untraced=_untraced(found),
    )


def _untraced_callee(found: Break) -> str:
    named = re.search(r"qualname: (?:\S*<locals>\.)?([\w.]+|<lambda>)", found.context)
    is_call = re.search(
        r"marked as skipped|Unsupported (function|method) call|not implemented in python",
        found.reason,
    )
    return (named[1] if named else found.cause.callee.lstrip(".")) if is_call else ""


def _untraced(found: Break) -> str:
    if (callee := _untraced_callee(found)) and found.cause.expression.startswith(f"{callee}("):
        return "is a call that Dynamo does not trace"
    if callee:
        return f"calls `{callee}`, which Dynamo does not trace"
    said = sentence(found.explanation).rstrip(".")
    if not said or re.fullmatch(r"(This is )?currently not supported", said, re.IGNORECASE):
        return f"cannot be traced. Dynamo does not support this: {found.reason.rstrip('.')}"
    return f"cannot be traced. Dynamo says: {said}"
