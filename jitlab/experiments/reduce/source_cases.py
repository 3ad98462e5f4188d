"""Makes cases of the user's source, for a fault that no traced graph has."""

import ast
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from jitlab.core.source.locations import Frame
from jitlab.core.targets.target import Target
from jitlab.core.trials.state.code_names import is_users
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial
from jitlab.experiments.reduce import operands
from jitlab.experiments.reduce.carry import RESERVED, Carrier
from jitlab.experiments.reduce.case import Call, Code, Modes, Written
from jitlab.experiments.reduce.definitions import Definition, Unwritable, needed, unused
from jitlab.experiments.reduce.operands import Copier, Operand
from jitlab.experiments.reduce.steps import with_sizes

_MOST_CALLS = 8


@dataclass(frozen=True)
class Statements:
    """A function of the user's, under the name `f`."""

    definition: Definition
    returns_tensor: bool
    helpers: frozenset[str] = frozenset()
    """The definitions that its arguments need."""

    @property
    def node(self) -> ast.FunctionDef:
        node = self.definition.statements[0]
        assert isinstance(node, ast.FunctionDef)
        return node

    @property
    def keys(self) -> list[str]:
        return [each.arg for each in self.node.args.args]

    def write(self, definitions: Mapping[str, Definition]) -> Written:
        names = {key: unused(key, {*RESERVED, *definitions}) for key in self.keys}
        return Written(self.definition.text, names, [True] if self.returns_tensor else None, True)

    def _own(self, definitions: Mapping[str, Definition]) -> list[Definition]:
        found = needed(definitions, [self.definition.text, *self.helpers]).values()
        return [each for each in (*found, self.definition) if each.file]

    def operations(self, definitions: Mapping[str, Definition]) -> list[str]:
        return [name for each in self._own(definitions) for name, _ in _operations(each)]

    def stacks(self, definitions: Mapping[str, Definition]) -> list[list[Frame]]:
        return [[frame] for each in self._own(definitions) for _, frame in _operations(each)]

    def resized(self, sizes: Mapping[int, int]) -> "Statements":
        node = copy.deepcopy(self.node)
        with_sizes(node, sizes)
        return replace(self, definition=replace(self.definition, statements=(node,)))


def _operations(definition: Definition) -> Iterator[tuple[str, Frame]]:
    """Each call and each arithmetic operator, outside constructors."""
    functions = (n for n in ast.walk(definition.statements[0]) if isinstance(n, ast.FunctionDef))
    seen: set[ast.AST] = set()
    for function in (each for each in functions if each.name != "__init__"):
        for node in (each for each in ast.walk(function) if each not in seen):
            seen.add(node)
            if isinstance(node, ast.Call):
                name = ast.unparse(node.func).rpartition(".")[2]
            elif isinstance(node, ast.BinOp | ast.AugAssign):
                name = type(node.op).__name__.lower().replace("mult", "mul")
            else:
                continue
            yield name, Frame(definition.file, node.lineno, function.name)


class SeenCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Each tensor is an `Operand`, and all else is `Code`."""
    modes: Modes
    returns_tensor: bool


def functions(trial: Trial, carrier: Carrier) -> Iterator[tuple[Statements, list[Call], Modes]]:
    """Each callable that the call runs compiled, with the arguments of its first calls."""
    subject = trial.subject
    if subject.is_compiled or not subject.parts:
        target = subject.parts[0].target if subject.parts else None
        callee = target.subject if target and target.is_module else subject.eager.fn
        callee = getattr(callee, "__self__", callee) if _is_module_call(callee) else callee
        seen: list[SeenCall] = []
        _run(trial, _noting(subject.eager.fn, seen, carrier), contextlib.nullcontext)
        yield _function(callee, seen, carrier)
        return
    targets = [part.target for part in subject.outer_parts if part.target]
    if not targets:
        raise Unwritable(
            "The call reaches `torch.compile` through plain Python. To reduce its statements, "
            "give the call of the compiled function itself."
        )
    for target in (each for each in targets if not each.is_container):
        yield _of_target(trial, target, carrier)


def _is_module_call(callee: Any) -> bool:
    return getattr(callee, "__name__", "") == "_call_impl"


def _of_target(
    trial: Trial, target: Target, carrier: Carrier
) -> tuple[Statements, list[Call], Modes]:
    seen: list[SeenCall] = []
    noting = _noting(target.uncompiled(), seen, carrier)
    _run(trial, trial.subject.fn, lambda: target.diverted(noting))
    return _function(target.subject, seen, carrier)


def _run(trial: Trial, fn: Callable[..., Any], block: Callable[[], Any]) -> None:
    @contextlib.contextmanager
    def stance() -> Iterator[None]:
        with trial.subject.eager.stance(), block():
            yield

    try:
        trial.run(Variant("eager", fn, stance))
    finally:
        trial.state.restore()


def _noting(fn: Callable[..., Any], seen: list[SeenCall], carrier: Carrier) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(seen) == _MOST_CALLS:
            return fn(*args, **kwargs)
        copier, made = Copier(), dict[int, Operand | Code]()

        def argument(value: Any) -> Operand | Code:
            if id(value) in made:
                return made[id(value)]
            if operands.is_plain(value):
                marked = tuple(sorted(getattr(value, "_dynamo_dynamic_indices", ())))
                return made.setdefault(id(value), copier.operand(value, marked))
            return _code(value, carrier)

        given = tuple(map(argument, args)), {key: argument(each) for key, each in kwargs.items()}
        modes, result = Modes.now(), fn(*args, **kwargs)
        seen.append(SeenCall(*given, modes, isinstance(result, torch.Tensor)))
        return result

    return call


def _code(value: Any, carrier: Carrier) -> Code:
    return Code(carrier.spell(value), is_module=isinstance(value, torch.nn.Module))


def _function(
    callee: Any, seen: list[SeenCall], carrier: Carrier
) -> tuple[Statements, list[Call], Modes]:
    """A plain function becomes `f` itself. Any other callable is called by `f`."""
    first = seen[0]
    alike = [c for c in seen if (len(c.args), [*c.kwargs]) == (len(first.args), [*first.kwargs])]
    calls: list[Call] = []
    if _has_plain_signature(callee):
        definition = carrier.function_definition("f", callee)
        node = definition.statements[0]
        assert isinstance(node, ast.FunctionDef)
        node.args.defaults = []
        for call in seen:
            bound = inspect.signature(callee).bind(*call.args, **call.kwargs)
            bound.apply_defaults()
            given = bound.arguments.items()
            calls.append(
                {k: v if isinstance(v, Operand | Code) else _code(v, carrier) for k, v in given}
            )
    else:
        own = "model" if isinstance(callee, torch.nn.Module) else "function"
        names: list[str] = []
        for _ in first.args:
            names.append(unused("x", [*first.kwargs, *names]))
        passed = ", ".join([*names, *(f"{key}={key}" for key in first.kwargs)])
        parameters = ", ".join([own, *names, *first.kwargs])
        definition = Definition.of(f"def f({parameters}):\n    return {own}({passed})")
        code = _code(callee, carrier)
        calls = [{own: code, **dict(zip(names, c.args, strict=True)), **c.kwargs} for c in alike]
    helpers = frozenset(v.text for call in calls for v in call.values() if isinstance(v, Code))
    return Statements(definition, first.returns_tensor, helpers), calls, first.modes


def _has_plain_signature(callee: Any) -> bool:
    if not inspect.isfunction(callee) or not is_users(callee):
        return False
    parameters = inspect.signature(callee, follow_wrapped=False).parameters.values()
    return not hasattr(callee, "__wrapped__") and all(
        each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters
    )
