"""Everything that the generator takes from torch's private modules."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

_guards: Any = torch._C._dynamo.guards
empty_cpu = _guards._empty_strided_cpu
"""`empty_strided(shape, strides, dtype)` without the dispatcher."""
view = _guards._reinterpret_tensor
"""`as_strided(tensor, shape, strides, offset)`, with the offset counted from the tensor's own."""
extension_path: str = torch._C.__file__
"""A library through which the dynamic linker finds all that torch links to."""
real_tensors = _disable_current_modes
"""A context in which tensors are real, though a compile is under way."""

GraphCompiler = Callable[[fx.GraphModule, Any], Callable[..., Any]]


def differentiate(
    forward: GraphCompiler,
    backward: GraphCompiler,
    decomposed: frozenset[str],
    inference: GraphCompiler | None = None,
) -> Callable[..., Callable[..., Any]]:
    """A Dynamo backend that hands AOTAutograd's two graphs to the two compilers."""
    return aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        decompositions=decompositions(decomposed),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )


@functools.cache
def decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    return get_decompositions([getattr(torch.ops.aten, name) for name in names])


def weight_names(module: fx.GraphModule) -> frozenset[str]:
    """The inputs of the forward graph under way that modules hold, or that are marked as static."""
    inputs, metadata = module.graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
    assert metadata
    return frozenset(inputs[place].name for place in metadata.static_input_indices)


def after_each_optimizer_step(listener: Callable[[torch.optim.Optimizer], None]) -> None:
    """It takes the place of an empty method. A global hook would be the user's state to a trial."""
    setattr(torch.optim.Optimizer, "_optimizer_step_code", listener)  # noqa: B010


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are not those in its memory. A ZeroTensor has no memory at all."""
    return tensor._is_zerotensor() or tensor.is_neg()


def hidden_state(fake: Any) -> tuple[Any, ...]:
    """What tracing may read from a fake tensor besides its layout."""
    return fake._is_view(), fake.is_inference(), fake.is_conj(), fake.is_neg(), fake.item_memo


def attention_switches() -> list[Any]:
    """What `sdpa_kernel` and its like have set. torch may add more, so they are found by name."""
    names = (name for name in dir(torch._C) if name.startswith("_get_") and "sdp" in name)
    return [(name, getattr(torch._C, name)()) for name in names]


def takes_a_list(call: Any) -> None:
    """Tell AOTAutograd to pass one list, which `call` clears so that inputs can be freed early."""
    call._boxed_call = True


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


def operator_name(target: Any) -> str:
    """An operator's name, such as "add" or "prims.iota". It is "" for what is no operator."""
    if not isinstance(target, OpOverload):
        return ""
    return target._schema.name.removeprefix("aten::").replace("::", ".")


def operator_namespace(target: Any) -> str:
    """Such as "aten", for an operator or all its overloads. It is "" for what is neither."""
    if isinstance(target, HigherOrderOperator):
        return "higher_order"
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    is_packet = isinstance(packet, OpOverloadPacket)
    return packet._qualified_op_name.partition("::")[0] if is_packet else ""


def is_bound_to_process(target: Any) -> bool:
    """Whether it is a higher-order operator, which may look up its kernel in a global table."""
    return isinstance(target, HigherOrderOperator) and "rng_state" not in target.name()


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def named_arguments(target: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an operator in the order of its schema, with defaults filled in."""
    schema = target._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return {a.name: given.get(a.name, a.default_value) for a in schema}


def symbolic(size: torch.SymInt) -> sympy.Expr:
    return size.node.expr


def hint(size: torch.SymInt) -> int | None:
    """A size's value in this compile, read without adding a guard. None if it depends on data."""
    value: int | None = size.node.hint
    return value


def example(size: int | torch.SymInt) -> int:
    """A size's value in this compile, or 0 if it depends on data."""
    return (hint(size) or 0) if isinstance(size, torch.SymInt) else size


def least(expression: sympy.Expr, peer: torch.SymInt) -> int | None:
    """The least value that the guards allow `expression`, whose symbols live where `peer`'s do."""
    bound = peer.node.shape_env.bound_sympy(expression).lower
    return int(bound) if isinstance(bound, sympy.Integer) else None


def python_source(expression: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(expression))
