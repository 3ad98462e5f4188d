"""A compilation as the inspector shows it: a listing after each pass, and the kernels."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import fx

from jitlab.core.capture.backend_api import origin
from jitlab.core.report.base import Phase
from jitlab.core.report.graphs import Node, Stage
from jitlab.core.report.kernels import Kernel, library_flops
from jitlab.kernels import internals
from jitlab.kernels.compiler import GeneratedCode
from jitlab.kernels.emit.c.build import launcher_source
from jitlab.kernels.emit.signature import bytes_moved, operations
from jitlab.kernels.ir.expr import REDUCTIONS, Expr, walk
from jitlab.kernels.ir.index import Atom, Axis
from jitlab.kernels.ir.program import (
    EagerCall,
    LoopProgram,
    Nest,
    Run,
    Schedule,
    Step,
    Store,
    Tiling,
)
from jitlab.kernels.ir.sizes import example, product
from jitlab.kernels.ir.values import Buffer, Value, View, values_in

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}


def stages(compilation: GeneratedCode, phase: Phase) -> dict[str, Stage]:
    """A listing of what each pass returned."""
    return {
        f"{name} {phase}": _stage(program, compilation, phase)
        for name, program in compilation.stages.items()
    }


def kernels(compilation: GeneratedCode, phase: Phase) -> list[Kernel]:
    """The generated kernels and the calls to ATen, in the order of their first calls."""
    driver, program, found = compilation.driver, compilation.stages["planned"], []

    def add(
        kernel: Kernel, steps: Sequence[Nest | EagerCall], cost: tuple[int | None, int | None]
    ) -> None:
        nodes = [node for step in steps for node in step.nodes]
        kernel.origins = _origins(nodes)
        kernel.nodes, kernel.stage = list(dict.fromkeys(node.name for node in nodes)), phase
        kernel.program_lines = [driver.line_of[step] for step in steps]
        kernel.note, (kernel.nbytes, kernel.flops) = steps[0].note, cost
        found.append(kernel)

    for each in compilation.kernels:
        cost = bytes_moved(each.nests[0]), operations(each.nests[0])
        add(Kernel(each.name, phase, each.language, each.source), each.nests, cost)
        if tiling := program.tilings.get(each.nests[0]):
            found[-1].note += f" {_tiles(tiling)}"
    for call, name in driver.name_of.items():
        if call.note:
            line = driver.lines[driver.line_of[call] - 1].lstrip()
            add(Kernel(name, phase, "library", line), [call], _library_cost(call))
    return sorted(found, key=lambda kernel: kernel.program_lines)


def _origins(nodes: Iterable[fx.Node]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(origin, nodes))))


def _library_cost(call: EagerCall) -> tuple[int | None, int | None]:
    """The bytes and the operations of a call to ATen, where they are known."""
    if not isinstance(result := call.result, Buffer):
        return None, None
    views = [arg for arg in call.args if isinstance(arg, View)]
    nbytes = sum(v.buffer.nbytes_of(example(product(v.shape))) for v in (result.whole, *views))
    return nbytes, library_flops(_target(call), result.shape, [v.shape for v in views], example)


def _stage(program: LoopProgram, compilation: GeneratedCode, phase: Phase) -> Stage:
    """A program in the fullest form that it has reached: layouts, loops, schedules, or a driver."""
    driver = compilation.driver
    if program.channels_last and not program.steps:
        return _layouts(program, phase)
    if program.joined and compilation.joined:
        runs = "\n".join(map(launcher_source, compilation.runs))
        comment = textwrap.indent(f"\n{runs}", "# ")
        nodes = _nodes(program.joined, compilation.joined.line_of)
        return Stage(compilation.joined.code + comment, nodes, phase)
    if program.plan and list(driver.line_of) == program.steps:
        return Stage(driver.code, _nodes(program, driver.line_of), phase)
    schedules = program.schedules or {}
    lines: list[str] = []
    line_of: dict[Step, int] = {}
    for place, step in enumerate(program.steps):
        if place < program.folded:
            lines.append("# Runs once for these weights.")
        line_of[step] = len(lines) + 1
        if isinstance(step, Nest):
            if step in program.tilings:
                lines.append(f"# {_tiles(program.tilings[step])}")
            lines += _scheduled(schedules[step]) if step in schedules else _loops(step)
        elif isinstance(step, EagerCall):
            reads = ", ".join(value.name for value in step.reads)
            note = f"  # {step.note}" if step.note else ""
            lines.append(f"{step.result.name} = {_target(step)}({reads}){note}")
        lines.append("")
    lines.append(f"return {', '.join(value.name for value in values_in(program.outputs))}")
    return Stage("\n".join(lines) + "\n", _nodes(program, line_of), phase)


def _layouts(program: LoopProgram, phase: Phase) -> Stage:
    lines = ["# These images are stored channels last. All others stay as they were traced."]
    nodes = []
    for image in (node for node in program.module.graph.nodes if node in program.channels_last):
        inputs = [each.name for each in image.all_input_nodes if each in program.channels_last]
        lines.append(f"{image.name} = {image.target}({', '.join([*inputs, '...'])})")
        nodes.append(Node(image.name, "call_function", str(image.target), inputs))
        nodes[-1].code_line, nodes[-1].origin = len(lines), origin(image)
    return Stage("\n".join(lines) + "\n", nodes, phase)


def _tiles(tiling: Tiling) -> str:
    rows, vectors = tiling.registers
    broadcast = ", ".join(dict.fromkeys(each.broadcast.detail.name for each in tiling.products))
    packed = ", ".join(dict.fromkeys(each.packed.detail.name for each in tiling.products))
    packing = f"{packed} from its panels" if tiling.prepacked else f"packs {packed}"
    return (
        f"It reads {broadcast} in place, and {packing}. Tiles are {tiling.height} x"
        f" {tiling.width}, summed {tiling.step} deep at a time, with {rows} x"
        f" {vectors * tiling.lanes} in registers."
    )


def _nodes(program: LoopProgram, line_of: dict[Step, int]) -> list[Node]:
    """A node for each step, named after the first value that it writes."""
    nodes = [_node(value, value.name, "placeholder", value.name) for value in program.inputs]
    nodes += [_node(value, value.name, "get_attr", value.name) for value in program.constants]
    writers = {value: [value.name] for value in (*program.inputs, *program.constants)}

    def inputs(values: Iterable[Value]) -> list[str]:
        return list(dict.fromkeys(name for value in values for name in writers.get(value, [])))

    for step in program.steps:
        first = step.writes[0]
        earlier = len(writers.get(first, []))
        name = f"{first.name}_part{earlier}" if earlier else first.name
        node = _node(first, name, "call_function", _target(step))
        node.inputs, node.code_line = inputs(step.reads), line_of[step]
        node.origin = next(iter(_origins(step.nodes[::-1])), None)
        nodes.append(node)
        for value in step.writes:
            writers.setdefault(value, []).append(name)
    return [*nodes, Node("output", "output", "output", inputs(values_in(program.outputs)))]


def _node(value: Value, name: str, op: str, target: str) -> Node:
    node = Node(name, op, target)
    if isinstance(value, Buffer):
        node.shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        node.dtype = str(value.dtype).removeprefix("torch.")
    return node


def _target(step: Step) -> str:
    if isinstance(step, Run):
        return f"run of {len(step.nests)} kernels"
    if isinstance(step, EagerCall):
        target = step.node.target
        return str(target if internals.is_operator(target) else getattr(target, "__name__", target))
    names = list(dict.fromkeys(internals.operator_name(node.target) for node in step.nodes))
    return "+".join(names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"])


def _loops(nest: Nest) -> list[str]:
    lines = [f"# {nest.note}"] if nest.note else []
    row = f"  # row: {_ranges(nest.inner)}" if nest.inner else ""
    lines.append(f"for {_ranges(nest.outer)}:{row}")
    return lines + [f"    {line}" for line in _ExprPrinter().statements([], nest.stores)]


def _scheduled(schedule: Schedule) -> list[str]:
    nest, listing = schedule.nest, _ExprPrinter()
    threads = f"threads split {schedule.shared}" if schedule.shared else "threads split the rows"
    vector = f"{schedule.lanes} lanes along {schedule.vector}" if schedule.vector else "one element"
    strips = f", in strips of {schedule.strip}" if schedule.in_strips else ""
    strips += f", {schedule.batch} rows at a time" if schedule.batch > 1 else ""
    lines = [f"for {_ranges(nest.outer)}:  # {vector}{strips}; {threads}"]
    for sweep in (sweep for sweep in schedule.sweeps if sweep.results):
        per_row = [e for e in walk(sweep.results, listing.names) if e.axes.isdisjoint(nest.inner)]
        lines += [f"    {line}" for line in listing.statements(per_row, [])]
        body = listing.statements(sweep.keeps + sweep.reductions, sweep.stores)
        body += [f"keep({listing.names[expr]})" for expr in sweep.keeps]
        if sweep.per_element:
            body = [f"for {_ranges(nest.inner)}:", *(f"    {line}" for line in body)]
            listing.forget(nest.inner, but=[e for s in schedule.sweeps for e in s.keeps])
        lines += [f"    {line}" for line in body]
    return lines


def _ranges(axes: tuple[Axis, ...]) -> str:
    return ", ".join(f"{axis} in range({axis.extent})" for axis in axes) or "_ in range(1)"


class _ExprPrinter:
    """Expressions as Python-like text, one operation to a line."""

    def __init__(self) -> None:
        self.names: dict[Atom, str] = {}
        self.numbers = itertools.count()

    def forget(self, axes: tuple[Axis, ...], but: list[Expr]) -> None:
        self.names = {
            expr: name
            for expr, name in self.names.items()
            if expr in but or (isinstance(expr, Expr) and expr.axes.isdisjoint(axes))
        }

    def statements(self, values: list[Expr], stores: Iterable[Store]) -> list[str]:
        lines = []
        for expr in walk([*values, *(store.value for store in stores)], self.names):
            self.names[expr] = text = self._text(expr)
            if expr.op not in ("const", "scalar", "load"):
                self.names[expr] = f"v{next(self.numbers)}"
                lines.append(f"{self.names[expr]} = {text}")
        for buffer, index, value, across, _ in stores:
            sign = "+=" if across else "="
            lines.append(f"{buffer.name}[{index.text({})}] {sign} {self.names[value]}")
        return lines

    def _text(self, expr: Expr) -> str:
        args, index = [self.names[arg] for arg in expr.args], expr.index.text(self.names)
        match expr.op:
            case "const":
                return str(np.float32(expr.detail) if expr.dtype == torch.float32 else expr.detail)
            case "scalar":
                return str(expr.detail.name)
            case "load":
                element = f"{expr.detail.name}[{index}]"
                return f"({element} if {args[0]} else 0)" if args else element
            case "index" | "nonnegative":
                return index if expr.op == "index" else f"{index} >= 0"
            case "cast" | "narrow":
                return f"{str(expr.detail or expr.dtype).removeprefix('torch.')}({args[0]})"
            case "checked":
                args.append(str(expr.extent))
            case op if op in REDUCTIONS:
                args.append(f"over={sorted(expr.detail, key=repr)}")
            case op if op in _INFIX:
                return f" {_INFIX[op]} ".join(args)
        return f"{expr.op}({', '.join(args)})"
