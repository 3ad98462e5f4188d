"""The Python function that allocates buffers and calls kernels and ATen in turn."""

import math
import operator
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from jitlab.core.errors import JitlabError
from jitlab.kernels import internals
from jitlab.kernels.folded_weights import FoldedWeights
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Run, Step
from jitlab.kernels.ir.sizes import Polynomial
from jitlab.kernels.ir.values import Buffer, Value, View, leaves
from jitlab.kernels.passes.plan_buffers import WRITE_TO_OUT, fills_buffer


@dataclass
class Driver:
    """`call(args)`, and the globals that it needs besides the generated kernels."""

    lines: list[str] = field(default_factory=list)
    namespace: dict[str, Any] = field(default_factory=dict)
    line_of: dict[Step, int] = field(default_factory=dict)
    name_of: dict[EagerCall, str] = field(default_factory=dict)

    @property
    def code(self) -> str:
        return "\n    ".join(self.lines) + "\n"

    def without_steps(self) -> "Driver":
        numbered: dict[Any, str] = dict(enumerate(self.name_of.values()))
        return replace(self, line_of={}, name_of=numbered)


class KeptArena(threading.local):
    """The memory that a program's runs use in turn. Each thread that calls it has its own."""

    def __init__(self) -> None:
        self._memory, self._nbytes = internals.empty_cpu((0,), (1,), torch.uint8), 0

    def of(self, nbytes: int) -> Any:
        if nbytes > self._nbytes:
            self._memory, self._nbytes = internals.empty_cpu((nbytes,), (1,), torch.uint8), nbytes
        return self._memory

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptArena, ()


def as_traced(tensor: torch.Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    """`tensor` in the layout that tracing predicted, which the kernels have been built for."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise JitlabError(
            f"An operator returned {tensor.dtype} of shape {tuple(tensor.shape)}, but its fake"
            f" implementation promised {dtype} of shape {shape}."
        )
    dims = zip(shape, tensor.stride(), strides, strict=True)
    fits = tensor.stride() == strides or all(n == 1 or a == b for n, a, b in dims)
    if (fits and not internals.is_lazy(tensor)) or not tensor.numel():
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def write_driver(program: LoopProgram, launches: dict[Step, str], trust_inputs: bool) -> Driver:
    """The driver of a planned program. With `trust_inputs`, guards have checked their strides."""
    driver, plan = Driver(["def call(args):"]), program.plan
    assert plan
    lines = driver.lines
    driver.namespace = {
        "torch": torch,
        "math": math,
        "empty_cpu": internals.empty_cpu,
        "view_of": internals.view,
        "as_traced": as_traced,
        **{value.name: constant for value, constant in program.constants.items()},
    }
    if program.inputs:
        lines += [f"[{', '.join(value.name for value in program.inputs)}] = args", "args.clear()"]
    lines += [f"{name} = {source}" for name, source in program.symbols.items()]
    addressed = _addressed(program)

    def conform(value: Value) -> None:
        if isinstance(value, Buffer) and value in addressed:
            layout = f"{value.shape}, {value.strides}, {value.dtype}"
            lines.append(f"{value.name} = as_traced({value.name}, {layout})")

    def write(steps: Sequence[Step]) -> None:
        for step in steps:
            for buffer in plan.allocations[step]:
                lines.append(_allocation(buffer, plan.takes_over.get(buffer)))
            if isinstance(step, Run) and step.keeps_arena:
                driver.namespace.setdefault("kept_arena", KeptArena())
                lines.append(f"{step.arena.name} = kept_arena.of({step.arena.numel})")
            lines.append(_call(step, driver) if isinstance(step, EagerCall) else launches[step])
            driver.line_of[step] = len(lines)
            if isinstance(step, EagerCall) and not fills_buffer(step):
                conform(step.result)
            if released := plan.releases[step]:
                lines.append(f"del {', '.join(value.name for value in released)}")

    folded = program.steps[: program.folded]
    if folded:
        driver.namespace["folded"] = FoldedWeights()
        read = {value for step in folded for value in step.reads}
        lines.append(f"weights = {_text([v for v in program.inputs if v in read], {})}")
    if not trust_inputs:
        for value in program.inputs:
            conform(value)
    if folded:
        lines.append("if (kept := folded.get(weights)) is None:")
        first = len(lines)
        write(folded)
        lines.append(f"kept = folded.keep(weights, {_text(tuple(program.kept), {})})")
        lines[first:] = [f"    {line}" for line in lines[first:]]
        lines.append(f"{_text(program.kept, {})} = kept")
    write(program.steps[program.folded :])
    lines.append(f"return {_text(program.outputs, driver.namespace)}")
    return driver


def _addressed(program: LoopProgram) -> set[Value]:
    """The buffers whose strides the program relies on. ATen copes with any."""
    operands = [(s.args, s.kwargs) for s in program.steps if isinstance(s, EagerCall)]
    views = (view for view in leaves([operands, program.outputs]) if isinstance(view, View))
    windowed = {view.buffer for view in views if view != view.buffer.whole}
    generated = (step for step in program.steps if not isinstance(step, EagerCall))
    return {*windowed, *(value for step in generated for value in (*step.reads, *step.writes))}


def _allocation(buffer: Buffer, old: Buffer | None) -> str:
    layout = f"{buffer.shape}, {buffer.strides}"
    if old:
        same = (old.shape, old.strides) == (buffer.shape, buffer.strides)
        memory = old.name if same else f"view_of({old.name}, {layout}, 0)"
        return f"{buffer.name} = {memory}; del {old.name}"
    if buffer.device.type == "cpu":
        return f"{buffer.name} = empty_cpu({layout}, {buffer.dtype})"
    options = f"dtype={buffer.dtype}, device='{buffer.device}'"
    return f"{buffer.name} = torch.empty_strided({layout}, {options})"


def _call(call: EagerCall, driver: Driver) -> str:
    target, result = call.node.target, call.result.name
    args = [_text(arg, driver.namespace) for arg in call.args]
    args += [f"{key}={_text(arg, driver.namespace)}" for key, arg in call.kwargs.items()]
    if target is operator.getitem:
        return f"{result} = {args[0]}[{args[1]}]"
    operator_name = internals.operator_name(target)
    label = re.sub(r"\W", "_", operator_name or getattr(target, "__name__", "function"))
    prefix = "aten" if call.note else "python"
    name = driver.name_of[call] = f"{prefix}_{label.strip('_')}_{len(driver.name_of)}"
    if fills_buffer(call):
        driver.namespace[name] = WRITE_TO_OUT[operator_name]
        return f"{name}({', '.join(args)}, out={result})"
    driver.namespace[name] = target
    return f"{result} = {name}({', '.join(args)})"


def _text(value: Any, namespace: dict[str, Any]) -> str:
    match value:
        case View(buffer, shape, strides, offset):
            whole = value == buffer.whole
            return buffer.name if whole else f"view_of({buffer.name}, {shape}, {strides}, {offset})"
        case Value():
            return value.name
        case list() | tuple():
            items = ", ".join(_text(item, namespace) for item in value)
            comma = "," if len(value) == 1 else ""
            return f"[{items}]" if isinstance(value, list) else f"({items}{comma})"
        case dict():
            pairs = (f"{key!r}: {_text(item, namespace)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case torch.device():
            return f"torch.device('{value}')"
        case None | int() | float() | str() | Polynomial():
            return repr(value)
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
    name = f"constant_{len(namespace)}"
    namespace[name] = value
    return name
