"""What a program has added to the compiler or replaced in it, and the code that does so again."""

import copy
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import pgo
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _OpNamespace

from jitlab.core.torch_api.compiler_parts import TORCHS_OWN

_COMPILER = ("torch._inductor", "torch._dynamo", "torch._functorch", "torch._decomp")
_TABLES = {
    "lowerings": ("lowering", "torch._inductor.lowering"),
    "decompositions": ("decomposition", "torch._inductor.decomposition"),
    "decomposition_table": ("decomposition", "torch._decomp"),
}
MARK_DYNAMIC = "torch._dynamo.maybe_mark_dynamic"
LEAVES = "torch.utils._pytree.tree_leaves"
NO_GRAPH_CACHES = (
    "torch._inductor.config.fx_graph_cache = False  # Its keys know nothing of the changes above."
)


class Slot(NamedTuple):
    """A place in the compiler that holds a function."""

    module: str
    owner: str
    """The name in `module` of its table or class. It is empty for a function of the module."""
    key: Any
    """An operator, or the name of an attribute."""
    value: Any
    kind: str = "function"
    """Or "lowering", or "decomposition"."""


def slots() -> Iterator[Slot]:
    """The entries of the compiler's tables, and the functions of its modules and classes."""
    for owner, (kind, module) in _TABLES.items():
        table = getattr(sys.modules.get(module), owner, {})
        yield from (Slot(module, owner, op, each, kind) for op, each in list(table.items()))
    for module in [name for name in list(sys.modules) if name.startswith(_COMPILER)]:
        for name, value in list(vars(sys.modules[module]).items()):
            if issubclass(type(value), type) and value.__module__ == module:
                for key, each in vars(value).items():
                    if type(each) in (types.FunctionType, staticmethod, classmethod):
                        yield Slot(module, name, key, each)
            elif type(value) is types.FunctionType:
                yield Slot(module, "", name, value)


def registered_lowering(function: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """What `register_lowering` was given to make `function`, less the default arguments."""
    from torch._inductor.lowering import register_lowering

    code = getattr(function, "__code__", None)
    if code is None or code.co_qualname != "_register_lowering.<locals>.wrapped":
        return None
    given = inspect.getclosurevars(function).nonlocals
    parameters = list(inspect.signature(register_lowering).parameters.values())[1:]
    changed = {
        p.name: given[p.name] for p in parameters if given.get(p.name, p.default) != p.default
    }
    return given["decomp_fn"], changed


class CustomOperator(NamedTuple):
    """The parts of a `torch.library.custom_op`."""

    name: str
    schema: str
    mutated: tuple[str, ...]
    tags: list[torch.Tag]
    kernel: Callable[..., Any]
    device_kernels: dict[str, Callable[..., Any]]
    fake: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    setup_context: Callable[..., Any] | None


def custom_operator(value: Any) -> CustomOperator | None:
    """The parts of a `custom_op`, which is given as itself, as an operator or by name."""
    name = value if isinstance(value, str) else operator_name(value)
    made = OPDEFS.get(name)
    if made is None:
        return None
    arguments = made._opoverload._schema.arguments
    mutated = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    kernels = {
        device: inspect.getclosurevars(each).nonlocals.get("fn", each)
        for device, each in ((d, inspect.unwrap(f)) for d, f in made._backend_fns.items())
        if device
    }
    return CustomOperator(
        name, made._schema, mutated, list(made._tags or ()), made._init_fn,
        {device: each for device, each in kernels.items() if each is not made._init_fn},
        made._abstract_fn, made._backward_fn, made._setup_context_fn,
    )  # fmt: skip


def operator_name(value: Any) -> str:
    """ "namespace::name" for an operator, and else nothing."""
    if isinstance(value, CustomOpDef):
        return str(value._qualname)
    if isinstance(value, OpOverload):
        value = value.overloadpacket
    return str(value._qualified_op_name) if isinstance(value, OpOverloadPacket) else ""


def is_torchs(operator: str) -> bool:
    """Whether "namespace::name" is surely one of torch's own, or else is no operator at all."""
    namespace, _, name = operator.partition("::")
    exists = namespace.isidentifier() and hasattr(getattr(torch.ops, namespace), name)
    return not exists or namespace in (*TORCHS_OWN, "higher_order", "inductor", "mkldnn", "onednn")


def home_of(slot: Slot) -> Any:
    """The operator that a lowering was made for, if the slot is another operator's."""
    if slot.kind != "lowering" or not registered_lowering(slot.value):
        return None
    own = inspect.getclosurevars(slot.value).nonlocals["aten_fn"]
    return None if slot.key in own else own[-1]


def is_custom_definition(value: Any) -> bool:
    return isinstance(value, CustomOpDef)


def operator_path(value: Any) -> str:
    """The path through `torch.ops` of an operator or of a namespace, and else nothing."""
    if isinstance(value, OpOverload | OpOverloadPacket):
        return f"torch.ops.{value}"
    if isinstance(value, HigherOrderOperator):
        return f"torch.ops.higher_order.{value.name()}"
    return f"torch.ops.{value.name}" if isinstance(value, _OpNamespace) else ""


def forget_warm_up() -> None:
    """Have the next compile read its tables and number its frames as a process's first does."""
    from torch._inductor.decomposition import fast_random_decomps

    torch._dynamo.reset()
    fast_random_decomps.cache_clear()


def load_compiler() -> None:
    """Import what a first compile would, and fill Dynamo's tables. This asks nothing of a GPU."""
    from torch._dynamo import trace_rules
    from torch._dynamo.backends import registry

    for module in ("compile_fx", "lowering", "scheduler", "codegen.triton", "codegen.cpp"):
        importlib.import_module(f"torch._inductor.{module}")
    registry.lookup_backend("aot_eager")
    trace_rules.lookup(torch.sin)
    trace_rules.lookup_callable(len)


def sizes_seen() -> Callable[[], None]:
    """A function that gives a private `SizeHistory` the sizes that Dynamo has seen until now."""
    return functools.partial(_recall, copy.deepcopy(dict(pgo.get_code_state())))


def _recall(sizes: dict[Any, Any]) -> None:
    pgo.get_code_state().update(sizes)


def inner_error(error: BaseException) -> BaseException:
    """The error that the compiler has wrapped in its own."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def is_number_in_a_tensor(placeholder: torch.fx.Node) -> bool:
    """Whether a graph's input is a Python float that Dynamo has left open."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def only_sets_a_mode(target: Any) -> bool:
    """Whether a node of Dynamo's graph enters or leaves `no_grad` or `autocast`."""
    autocast = torch.amp.autocast_mode
    return target in (torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast)


def register_lowering() -> Callable[..., Any]:
    from torch._inductor import lowering

    return lowering.register_lowering
