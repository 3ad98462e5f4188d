"""Traces the user's call in private, and makes a case of each graph that it runs."""

import contextlib
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from jitlab.core.replay import graph_spec
from jitlab.core.replay.sample_inputs import made_up
from jitlab.core.source.locations import frames_in
from jitlab.core.torch_api import extensions, tensor_internals
from jitlab.core.torch_api.device_asserts import AssertsOnHost
from jitlab.core.trials.subject import Options, Variant
from jitlab.core.trials.trial import Trial
from jitlab.experiments.reduce import operands
from jitlab.experiments.reduce.carry import Carrier
from jitlab.experiments.reduce.case import Call, Code, Modes
from jitlab.experiments.reduce.definitions import Unwritable
from jitlab.experiments.reduce.node_code import NodeWriter, example_of, is_statement, operation_of
from jitlab.experiments.reduce.operands import Copier, Operand
from jitlab.experiments.reduce.steps import GraphStep, Steps, Trace, variable

_MOST_RUNS = 4
"""Of one graph, each at other sizes. The last is the latest."""
_NUMBERS = (int, float, bool)


@dataclass
class _Run:
    """What one run of a graph has shown."""

    modes: Modes
    values: dict[str, Operand | Code] = field(default_factory=dict)
    steps: dict[fx.Node, GraphStep] = field(default_factory=dict)
    """All but the code of each."""


class RecordedGraph:
    """Runs one of Dynamo's graphs with eager's operators, and keeps a copy of each value."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.spec = module, graph_spec.take(module)
        self.runs: dict[object, _Run] = {}
        self._floats = set(filter(extensions.is_number_in_a_tensor, module.graph.nodes))

    def __call__(self, *inputs: Any) -> Any:
        sizes = tuple(tuple(x.shape) if operands.is_plain(x) else None for x in inputs)
        key = sizes, tuple(each for each in inputs if type(each) is int)
        if key in self.runs:
            return self.module(*inputs)
        if len(self.runs) == _MOST_RUNS:
            self.runs.popitem()
        self.runs[key] = run = _Run(Modes.now())
        return _Recorder(self.module, run, self._floats).run(*inputs)

    def recall(self, earlier: graph_spec.GraphSpec) -> None:
        """If the user's own copy of this graph was compiled at other sizes, run at those first."""
        if not earlier.symbols or earlier.inputs != self.spec.inputs or not self.runs:
            return
        if earlier.example_inputs() == self.spec.example_inputs():
            return
        layouts = earlier.example_inputs()
        inputs = made_up(layouts, positive=False, gpu=True)
        for each, layout in zip(inputs, layouts, strict=True):
            if isinstance(layout, graph_spec.Layout):
                each.requires_grad_(layout.requires_grad)
        run = _Run(next(iter(self.runs.values())).modes)
        with torch.no_grad(), AssertsOnHost():
            _Recorder(self.module, run, self._floats).run(*inputs)
        latest = list(self.runs.values())[-1].values
        for key, value in run.values.items():
            if isinstance(value, Operand) and isinstance(like := latest.get(key), Operand):
                run.values[key] = replace(like, tensor=value.tensor, fill="range")
        self.runs = {None: run, **self.runs}

    def function(self, carrier: Carrier) -> tuple[Steps, list[Call]]:
        """The whole graph as a function, and the values of each of its runs."""
        first, last = (list(self.runs.values())[index] for index in (0, -1))
        aliases: dict[fx.Node, str] = {}
        writer = NodeWriter(carrier, self.module, lambda n: aliases.get(n) or variable(n.name))
        steps, names = list(self._sizes(first.modes)), {}
        for node in self.module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                names[node.name] = _name_of(node)
                if node.name not in last.values and not _is_a_body(self.module, node):
                    kind = type(example_of(node)).__name__
                    raise Unwritable(
                        f"The input `{names[node.name]}` ({kind}) is not a plain tensor."
                    )
            elif node.target == "item" and node.args[0] in self._floats:
                aliases[node] = variable(node.args[0].name)
            elif node.op != "output" and not extensions.only_sets_a_mode(node.target):
                steps.append(replace(last.steps[node], code=writer.code(node)))
                if is_statement(node):
                    aliases[node] = aliases.get(node.args[0]) or variable(node.args[0].name)
        returned = self.module.graph.output_node().all_input_nodes
        outputs = {(aliases.get(n) or n.name).removeprefix(variable("")) for n in returned}
        calls: list[Call] = [run.values for run in self.runs.values()]
        given = {key: _memory(last.values[key]) for key in set(last.values).intersection(*calls)}
        return Steps(Trace(steps, names, outputs, given, last.modes), tuple(steps)), calls

    def _sizes(self, modes: Modes) -> Iterator[GraphStep]:
        """Dynamo passes each open size as an input. A person reads it from a tensor that has it."""
        inputs = self.module.graph.find_nodes(op="placeholder")
        sources = {
            str(size): f"{variable(node.name)}.size({dim})"
            for node in reversed(inputs)
            if isinstance(example_of(node), torch.Tensor)
            for dim, size in enumerate(example_of(node).shape)
            if isinstance(size, torch.SymInt)
        }
        for node in (each for each in inputs if each.users):
            if isinstance(size := example_of(node), torch.SymInt) and str(size) in sources:
                yield GraphStep(node.name, sources[str(size)], "", [], modes)


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, run: _Run, floats: set[fx.Node]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._run, self._floats, self._copier = run, floats, Copier()
        self._made: dict[int, tuple[Any, object, Operand]] = {}

    def run_node(self, n: fx.Node) -> Any:
        leaves = tensor_internals.tree_leaves([self.env[each] for each in n.all_input_nodes])
        tensors = [each for each in leaves if operands.is_plain(each)]
        versions, modes = [*map(tensor_internals.version, tensors)], Modes.now()
        value = super().run_node(n)
        mutates = versions != [*map(tensor_internals.version, tensors)] or is_statement(n)
        mutates |= n.op == "call_method" and bool(re.fullmatch(r"[a-z].*_", str(n.target)))
        if n.op.startswith("call"):
            stack = frames_in(n.meta.get("stack_trace") or "")
            found = () if is_statement(n) else tuple(_leaves(value))
            self._run.steps[n] = GraphStep(
                n.name, "", operation_of(n), stack, modes, found, mutates, is_statement(n)
            )
        if n.op != "output":
            self._keep(n, value)
        return value

    def _keep(self, node: fx.Node, value: Any) -> None:
        example = example_of(node)
        if node in self._floats:
            self._run.values[node.name] = Code(Carrier().spell(value.item()), is_dynamic=True)
        elif operands.is_plain(value):
            sizes = enumerate(example.shape if isinstance(example, torch.Tensor) else ())
            dynamic = tuple(dim for dim, size in sizes if isinstance(size, torch.SymInt))
            self._run.values[node.name] = self._copier.operand(value, dynamic)
        elif type(value) in _NUMBERS:
            is_dynamic = isinstance(example, torch.SymInt | torch.SymFloat)
            self._run.values[node.name] = Code(Carrier().spell(value), is_dynamic)


def _memory(value: Operand | Code) -> int | None:
    return value.tensor.untyped_storage().data_ptr() if isinstance(value, Operand) else None


def _leaves(value: Any, index: str = "") -> Iterator[tuple[str, bool]]:
    if isinstance(value, torch.Tensor) or type(value) in _NUMBERS:
        yield index, getattr(value, "requires_grad", False)
    elif isinstance(value, tuple | list):
        for number, each in enumerate(value):
            yield from _leaves(each, f"{index}[{number}]")


def _is_a_body(module: fx.GraphModule, node: fx.Node) -> bool:
    held = operator.attrgetter(str(node.target))
    return node.op == "get_attr" and isinstance(held(module), fx.GraphModule)


def _name_of(node: fx.Node) -> str:
    """`weight` for `l_self_modules_fc_parameters_weight_`, and `x` for `l_x_`."""
    name = re.sub(r"^[lg]_|.*_(parameters|buffers|modules)_|^l_self_", "", node.name).strip("_")
    name = re.sub(r"^(args|kwargs)_.*|^stack\d.*", "x", re.sub(r"^self_", "", name))
    name = re.sub(r"^s\d+$", "n", name)
    return name if name.isidentifier() and len(name) <= 20 else "x"


def recording(trial: Trial, graphs: list[RecordedGraph]) -> Variant:
    """The call as written, but its graphs run as they are, and are added to `graphs`."""

    def backend(module: fx.GraphModule, _: object) -> RecordedGraph:
        graphs.append(RecordedGraph(module))
        return graphs[-1]

    return afresh(trial, trial.subject.with_backend(backend))


def afresh(trial: Trial, options: Options) -> Variant:
    """A private compile, whose sizes are as open as Dynamo would now make the user's own."""
    recall = extensions.sizes_seen()
    variant = trial.subject.variant(options)

    @contextlib.contextmanager
    def stance() -> Iterator[None]:
        with variant.stance():
            recall()
            yield

    return replace(variant, stance=stance)
