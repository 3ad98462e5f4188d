"""The private state of tensors, operators and autograd nodes."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._autograd import _get_sequence_nr, _unsafe_set_version_counter
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.optim import optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
"""The dicts whose keys a user writes as attributes of the module."""

MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The code that runs a module's hooks and its `forward`."""

HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""The attributes in which a tensor keeps its hooks: a dict, or None."""

COMPILER_MARKS = re.compile(r"_dynamo_|_has_dynamo_|_torchdynamo_|_+compiled_|_specialize_on|___")
"""Attributes that the compiler leaves on tensors and classes. Its graphs rely on them."""

BOOKKEEPING = re.compile(
    r"_is_frozen_param$|(\['capturable'\]|\._(opt_called|warned_capturable_if_run_uncaptured|zero_grad_profile_name"
    r"|is_full_backward_hook|flat_weight_refs\b.*))$"
)
"""The ends of the names of torch's notes to itself, which compiled code keeps in its own way."""


def global_hook_tables() -> dict[str, dict[int, Any]]:
    """The tables of the hooks that run for every module or every optimizer, by name."""
    return {
        name: table
        for module in (torch.nn.modules.module, optimizer)
        for name, table in vars(module).items()
        if name.startswith("_global_") and name.endswith("_hooks")
    }


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of the hooks that a module's call runs, or sets up for backward."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [table for name in names if isinstance(table := vars(module).get(name), dict)]


def is_autograds_thread() -> bool:
    """Whether this is one of the threads on which autograd runs a GPU's backward."""
    is_native = type(threading.current_thread()).__name__ == "_DummyThread"
    return is_native and torch._C._current_graph_task_id() != -1


def custom_operators() -> dict[str, Any]:
    """What `torch.library.custom_op` has made, by "namespace::name"."""
    return dict(OPDEFS)


def python_bodies(operator: Any) -> list[Any]:
    """The Python functions that a call of `operator` may run, if it is a `custom_op`."""
    if not isinstance(operator, CustomOpDef):
        return []
    kernels = [operator._init_fn, *operator._backend_fns.values()]
    return [*kernels, operator._backward_fn, operator._setup_context_fn]


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """A block whose operators no `TorchDispatchMode` sees."""
    block: AbstractContextManager[Any] = _disable_current_modes()
    return block


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A block whose operators no mode of the user's sees, and no autograd."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one with which a transform or a tracer follows a computation."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or isinstance(tensor, FakeTensor | FunctionalTensor)


def as_plain_tensors() -> AbstractContextManager[Any]:
    """A block in which no subclass's `__torch_function__` is called."""
    block: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return block


def version(tensor: torch.Tensor) -> int | None:
    """The count of writes by which autograd tells that a saved tensor was changed."""
    return None if tensor.is_inference() else tensor._version


on_version_set: list[Callable[[torch.Tensor], None]] = []
"""Whatever has kept a tensor's version is told here that the same number may come again."""


def set_version(tensor: torch.Tensor, count: int) -> None:
    _unsafe_set_version_counter((tensor,), (count,))
    for listener in on_version_set:
        listener(tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_plain_storage(value: object) -> bool:
    """Whether `value` is a dense tensor whose address can be read with no side effect."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(value))
        and torch._C._has_storage(value)
        and not (torch._is_functional_tensor(value) or is_only_zeros(value))
    )


def is_only_zeros(tensor: torch.Tensor) -> bool:
    """Whether it is forward-mode AD's tensor of zeros, which has a storage but no memory."""
    return bool(tensor._is_zerotensor())


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors in which a wrapper subclass, such as a nested tensor, keeps its data."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return {name: getattr(tensor, name) for name in flatten()[0]} if flatten else {}


def writes_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an ATen operator writes to."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in op.__name__ and "backward" not in op.__name__:
        names += ["running_mean", "running_var"]  # Its schema does not own up to these.
    leaves = tree_leaves([given.get(name) for name in dict.fromkeys(names)])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def next_autograd_node() -> int:
    """The number that this thread's next autograd node will get."""
    return _get_sequence_nr()


def autograd_node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that an autograd node holds. Nothing is unpacked, so nothing is recomputed."""
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # An earlier backward has freed them.
            continue
        for each in saved if isinstance(saved, tuple) else (saved,):
            packed = tree_leaves(each and each.data)
            yield from (leaf for leaf in packed if isinstance(leaf, torch.Tensor))


def is_cast(op: Any) -> bool:
    return op is torch.ops.aten._to_copy.default


def above_autograd() -> AbstractContextManager[Any]:
    """A context, within a custom operator's kernel, in which autograd records as usual."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    names = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
    for name in () if torch.is_inference_mode_enabled() else names:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
