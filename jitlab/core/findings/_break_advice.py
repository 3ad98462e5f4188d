"""What each kind of graph break means, and how to be rid of it."""

import re
from typing import NamedTuple


class Advice(NamedTuple):
    pattern: str
    """Searched for in torch's reason and context."""
    does: str
    edit: str
    setting: str = ""
    """A way out that leaves the line as it is, so it also serves for a library's code."""

    @property
    def fix(self) -> str:
        return f"{self.edit}, or {self.setting}." if self.setting else f"{self.edit}."


_ADVICE = [
    Advice(
        r"Data-dependent branching|Data-dependent jump",
        "branches on a tensor's value",
        "Compute both sides and choose with `torch.where`, or use `torch.cond`",
    ),
    Advice(
        r"[Ll]ogging\.Logger",
        "logs a message",
        "Move it out of the compiled function",
        "drop the message by adding the logger's method to "
        "`torch._dynamo.config.ignore_logging_functions`",
    ),
    Advice(
        r"Unhandled tensor method|not defined on FakeTensor|Missing attribute .* call_method",
        "calls a method that tensors do not have",
        "Check its spelling",
    ),
    Advice(
        r"builtin print|warnings\.warn|_warnings",
        "prints or logs, which a graph cannot do",
        "Move it out of the compiled function",
        "add the function to `torch._dynamo.config.reorderable_logging_functions` to have it run "
        "after the graph",
    ),
    Advice(
        r"Tensor\.item\(\)|Tensor\.tolist|_local_scalar_dense|Data dependent operator",
        "turns a tensor into a Python value",
        "Keep it a tensor and convert it outside the compiled function",
        "set `torch._dynamo.config.capture_scalar_outputs = True`",
    ),
    Advice(
        r"Dynamic shape operator",
        "makes a tensor whose shape depends on data",
        "Keep the shape fixed by masking with `torch.where`",
        "set `torch._dynamo.config.capture_dynamic_output_shape_ops = True`",
    ),
    Advice(
        r"Could not guard on data-dependent|Could not extract specialized",
        "decides something by a number that comes from a tensor's data",
        "State what you know of the number with `torch._check`, or use `torch.where`",
    ),
    Advice(
        r"[Mm]odule-level backwards hooks|BackwardHook",
        "calls a module that has a full backward hook",
        "Use a tensor hook on the module's output",
        "use `--compiled-autograd`",
    ),
    Advice(
        r"register_hook|intermediate hooks",
        "registers a hook that has side effects",
        "Make the hook a pure function of the gradient",
        "use `--compiled-autograd`",
    ),
    Advice(
        r"HOP: Unsafe side effect|Mutating a variable not in the current scope",
        "changes outside state from within a traced body, such as a custom `backward` or a hook",
        "Return the value instead of storing it",
    ),
    Advice(
        r"RNN, GRU, or LSTM",
        "uses a built-in RNN, which Dynamo does not trace",
        "Call it outside the compiled function",
        "try `torch._dynamo.config.allow_rnn = True`",
    ),
    Advice(r"deepcopy", "makes a deep copy", "For a tensor, use `.clone()`"),
    Advice(
        r"Observed exception|Failed to find name",
        "raises an exception",
        "Once the error is fixed, compile the function again: Dynamo does not retry by itself",
    ),
    Advice(
        r"marked as skipped|Attempted to inline function marked",
        "calls a function that Dynamo does not trace",
        "Move the call out of the compiled function. If it computes on tensors, register it with "
        "`torch.library.custom_op`",
    ),
]


def advice_for(reason: str, context: str) -> Advice | None:
    """The first that fits."""
    fitting = (each for each in _ADVICE if re.search(each.pattern, f"{reason} {context}"))
    advice = next(fitting, None)
    if advice and (method := re.search(r"method: <\w*Logger .*?>\.(\w+)", context)):
        named = advice.setting.replace("the logger's method", f"`logging.Logger.{method[1]}`")
        return advice._replace(setting=named)
    return advice
