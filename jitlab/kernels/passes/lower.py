"""The pass that gives each ATen node a nest of loops of its own, or else leaves it to ATen."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from jitlab.kernels import internals
from jitlab.kernels.ir.expr import COMPUTED_AS
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Nest, Step
from jitlab.kernels.ir.sizes import Size, at_most, example, strides_in_order
from jitlab.kernels.ir.symbols import Symbols, Unsupported
from jitlab.kernels.ir.values import Buffer, Scalar, Value, View, values_in
from jitlab.kernels.rules import RULES, Builder

_TUNED = ("mm", "mv", "dot", "convolution", "attention")
_SCALARS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.int64}


def lower(program: LoopProgram) -> LoopProgram:
    lowering = _Lowering(program)
    *body, output = program.module.graph.nodes
    for node in body:
        if node.op != "placeholder":
            lowering.values[node] = lowering.lower(node)
    lowering.values.update(lowering.mutated)
    outputs = fx.map_arg(output.args[0], lowering.values.__getitem__)
    return replace(
        program,
        inputs=lowering.inputs,
        symbols=lowering.symbols.sources,
        constants=lowering.constants,
        steps=[*lowering.steps, *lowering.mutations],
        outputs=outputs,
    )


class _Lowering:
    def __init__(self, program: LoopProgram) -> None:
        self.program = program
        self.symbols = Symbols()
        self.values: dict[fx.Node, Any] = {}
        self.constants: dict[Value, Any] = {}
        self.steps: list[Step] = []
        self.mutations: list[Nest] = []
        """The updates of inputs. They come last, so that other steps see the old values."""
        self.mutated: dict[fx.Node, View] = {}

        placeholders = program.module.graph.find_nodes(op="placeholder")
        for node in placeholders:
            self.symbols.bind(node.meta.get("val"), node.name)
        for node in placeholders:
            if _is_strided(fake := node.meta.get("val")):
                for dim in range(fake.dim()):
                    self.symbols.bind(fake.size(dim), f"{node.name}.size({dim})")
                    self.symbols.bind(fake.stride(dim), f"{node.name}.stride({dim})")
        self.inputs = [self._variable(node, node.meta.get("val")) for node in placeholders]
        for node, value in zip(placeholders, self.inputs, strict=True):
            size = self._size(node.meta.get("val"))
            self.values[node] = _whole(value) if size is None else size

    def lower(self, node: fx.Node) -> Any:
        fake = node.meta.get("val")
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.program.module)
            value = self._variable(node, constant)
            self.constants[value] = constant
            return _whole(value)
        if (size := self._size(fake)) is not None and not node.is_impure():
            return size
        args: Any = fx.map_arg(node.args, self.values.__getitem__)
        kwargs = fx.map_arg(node.kwargs, self.values.__getitem__)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        try:
            return self._generate(node, args, kwargs)
        except Unsupported as reason:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._as_traced)
            result = self._variable(node, fake)
            if _may_return_view(node.target):
                result.aliases = list(values_in((args, kwargs)))
            note = f"Runs in ATen because {reason}." if hasattr(node.target, "namespace") else ""
            self.steps.append(EagerCall(node, tuple(args), dict(kwargs), result, note))
            return _whole(result)

    def _as_traced(self, node: fx.Node) -> Any:
        """A node's value for ATen, whose results would otherwise take on a changed layout."""
        value = self.values[node]
        if node not in self.program.channels_last:
            return value
        traced = self._buffer(f"{node.name}_traced{len(self.steps)}", node.meta["val"])
        if traced.strides == value.strides:
            return value
        build = Builder(node, [traced], self.program)
        restored = build.result(value.at)
        self.steps += build.nests
        return restored

    def _generate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        name = internals.operator_name(node.target)
        is_view = name == "_unsafe_view" or getattr(node.target, "is_view", False)
        if not is_view and name != "copy_" and name not in RULES:
            tuned = any(word in name.split("_") or name.endswith(word) for word in _TUNED)
            reason = "its library kernel is tuned" if tuned else "jitlab has no rule for it"
            raise Unsupported(reason)
        fake = node.meta.get("val")
        fakes = list(fake) if isinstance(fake, list | tuple) else [fake]
        for source in node.all_input_nodes:
            if type(self.values[source]) is Value:
                self._buffer(source.name, source.meta.get("val"))  # raises with the reason
                raise Unsupported("an operand's layout is not known until it runs")
        if is_view:
            views = [self._view(node, args[0], each) for each in fakes]
            return views if isinstance(fake, list | tuple) else views[0]
        names = [f"{node.name}_r{n}" if fakes[1:] else node.name for n in range(len(fakes))]
        results = [self._buffer(*pair) for pair in zip(names, fakes, strict=True)]
        if node in self.program.channels_last:
            order = [0, *range(2, len(results[0].shape)), 1]
            results[0].strides = strides_in_order(results[0].shape, order)
        tensors = [v for v in map(self.values.get, node.all_input_nodes) if isinstance(v, View)]
        _check(name, results, tensors)
        arguments = internals.named_arguments(node.target, args, kwargs)
        if arguments.get("pin_memory"):
            raise Unsupported("its result is in pinned memory")
        if name == "copy_":
            return self._mutate(node, results[0], *args[:2])
        build = Builder(node, results, self.program)
        lowered = RULES[name](build, *arguments.values())
        self.steps += build.nests
        return lowered

    def _view(self, node: fx.Node, base: View, fake: Any) -> View:
        """The window that a view op returns, read from its fake tensor whatever the op."""
        window = self._buffer(node.name, fake)
        source = node.all_input_nodes[0].meta["val"]
        if (window.dtype, window.device) != (base.buffer.dtype, base.buffer.device):
            raise Unsupported("it reinterprets memory as another dtype")
        has_offset = node.args[3:] not in [(), (None,)]
        if internals.operator_name(node.target) == "as_strided" and has_offset:
            raise Unsupported("it counts from the start of the storage")
        if fake.untyped_storage() is not source.untyped_storage() and _may_copy(node.target):
            raise Unsupported("it copies")
        moved = self.symbols.size(fake.storage_offset() - source.storage_offset())
        return View(base.buffer, window.shape, window.strides, base.offset + moved)

    def _mutate(self, node: fx.Node, staged: Buffer, target: View, source: Any) -> View:
        """Compute the new value aside, and copy it in at the end. Fusion removes the detour."""
        destination = node.all_input_nodes[0]
        if destination.op != "placeholder" or destination in self.mutated:
            raise Unsupported("it overwrites something other than a whole input")
        build = Builder(node, [staged], self.program)
        RULES["clone"](build, source)
        build.results = [target.buffer]
        build.result(staged.whole.at)
        stage, commit = build.nests
        commit.stores = (commit.stores[0]._replace(in_place=True),)
        self.steps.append(stage)
        self.mutations.append(commit)
        self.mutated[destination] = self.mutated[node] = target
        return staged.whole

    def _size(self, fake: Any) -> Size | None:
        try:
            return self.symbols.size(fake) if isinstance(fake, torch.SymInt) else None
        except Unsupported:
            return None

    def _variable(self, node: fx.Node, fake: Any) -> Value:
        if type(fake) in _SCALARS:
            return Scalar(node.name, _SCALARS[type(fake)])
        try:
            return self._buffer(node.name, fake)
        except Unsupported:
            return Value(node.name)

    def _buffer(self, name: str, fake: Any) -> Buffer:
        if not _is_strided(fake) or fake.is_conj() or fake.is_neg():
            raise Unsupported("it works on something other than a plain strided tensor")
        if fake.dtype not in COMPUTED_AS:
            raise Unsupported(f"jitlab generates no code for {fake.dtype}")
        shape = tuple(map(self.symbols.size, fake.shape))
        strides = tuple(map(self.symbols.size, fake.stride()))
        return Buffer(name, fake.dtype, fake.device, shape, strides)


def _check(name: str, results: list[Buffer], operands: list[View]) -> None:
    devices = {buffer.device for buffer in results} | {x.buffer.device for x in operands}
    if len(devices) > 1:
        raise Unsupported("its tensors are on different devices")
    if (kind := devices.pop().type) not in ("cpu", "cuda"):
        raise Unsupported(f"jitlab generates no code for {kind}")
    shapes = [buffer.shape for buffer in results] + [x.shape for x in operands if name != "cat"]
    if any(example(size) == 0 for shape in shapes for size in shape):
        raise Unsupported("a tensor is empty")
    if any(size != 1 and example(size) == 1 for x in operands for size in x.shape):
        raise Unsupported("a symbolic size happens to be 1, and may have been broadcast")
    if name != "copy_" and not all(map(_has_no_gaps, results)):
        raise Unsupported("its result has gaps or overlaps in memory")


def _has_no_gaps(buffer: Buffer) -> bool:
    span: Size = 1
    dims = zip(buffer.strides, buffer.shape, strict=True)
    for stride, size in sorted((d for d in dims if d[1] != 1), key=lambda d: example(d[0])):
        # torch writes a stride as max(1, size) where it cannot rule out an empty tensor.
        if stride != span and (example(stride) != example(span) or not at_most(1, stride)):
            return False
        span = stride * size
    return True


def _whole(value: Value) -> Value | View:
    return value.whole if isinstance(value, Buffer) else value


def _is_strided(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and fake.layout == torch.strided and not fake.is_nested


def _may_copy(target: Any) -> bool:
    """Whether an op that is declared as a view may copy, as `reshape` and `to` do."""
    return internals.operator_name(target) in ("reshape", "to", "contiguous", "flatten")


def _may_return_view(target: Any) -> bool:
    name = internals.operator_name(target)
    undeclared = not name or "." in name or "unsafe" in name
    return undeclared or target.is_view or internals.mutates(target)
