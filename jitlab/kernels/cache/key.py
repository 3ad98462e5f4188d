"""All that a graph's programs depend on. What no key can cover is not cached."""

import enum
import os
import sys
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import torch
from torch import fx

from jitlab.core.torch_api import autograd_cache, fake_tensors
from jitlab.core.torch_api.autograd_cache import Uncacheable
from jitlab.kernels import internals
from jitlab.kernels.cache import fingerprint
from jitlab.kernels.emit.c import build as c_build
from jitlab.kernels.emit.c import cache as c_cache

_LITERALS = (
    *(NoneType, EllipsisType, int, float, complex, str, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_BUILT_IN = ("torch", "_operator", "builtins", "math")


def parts(
    module: fx.GraphModule, options: dict[str, Any], is_recorded: bool, inputs: Sequence[Any]
) -> dict[str, Any]:
    """The parts of the key. Each has a name, so that a miss can be explained."""
    described = {
        "options": options,
        "graph": list(_nodes(module)),
        "inputs": list(_inputs(inputs)),
        "generator": fingerprint.of_generator(),
        "threads": torch.get_num_threads(),
        "compiler": c_build.compiler_stamp(),
        "processor": c_build.machine(),
        "gpus": [torch.cuda.get_device_name(device) for device in _gpus(inputs)],
        "kernel_cache": c_cache.directory(),  # It holds what has been timed on this machine.
        "python": sys.implementation.cache_tag,
        "settings": sorted(fingerprint.of_settings(autograd_cache.settings()).items()),
        **_modes(),
    }
    if is_recorded:  # Listings name Dynamo's nodes, and count bytes at the sizes of this call.
        examples = [internals.example(each) for each in inputs if isinstance(each, torch.SymInt)]
        described["listings"] = examples, [node.name for node in module.graph.nodes]
    return described


def _nodes(module: fx.GraphModule) -> Iterator[Any]:
    """A graph and its subgraphs, without the names of the user's variables."""
    places = {node: place for place, node in enumerate(module.graph.nodes)}

    def argument(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return "node", places[value]
        if isinstance(value, _LITERALS):
            return repr(value)
        return _function(value)

    children = {name: g for name, g in module.named_children() if isinstance(g, fx.GraphModule)}
    for node in places:
        if node.op in ("get_attr", "call_module") and node.target not in children:
            raise Uncacheable(f"The graph's constant `{node.target}` may have changed.")
        target = _function(node.target) if callable(node.target) else node.target
        autograd_cache.check_node(node)
        arguments = fx.node.map_aggregate((node.args, node.kwargs), argument)
        yield node.op, node.op == "placeholder" or target, arguments, autograd_cache.marks_of(node)
    for name, child in children.items():
        yield name, list(_nodes(child))


def _function(value: Any) -> Any:
    """A name for one of torch's functions. AOTAutograd would trace the rules of any other."""
    if internals.operator_namespace(value) in ("aten", "prims", "higher_order"):
        return type(value).__name__, str(value)
    if isinstance(value, FunctionType | BuiltinFunctionType | type):
        homes = fingerprint.home_of(value), str(value.__module__)
        if all(home.partition(".")[0] in _BUILT_IN for home in homes):
            return value.__module__, value.__qualname__, value.__name__
    is_operator = bool(internals.operator_namespace(value))
    name = str(value) if is_operator else getattr(value, "__name__", type(value).__name__)
    raise Uncacheable(f"`{name}` is not one of torch's own functions, so it may have changed.")


def _inputs(inputs: Sequence[Any]) -> Iterator[Any]:
    first_on: dict[torch.UntypedStorage, int] = {}
    for place, x in enumerate(inputs):
        if isinstance(x, int | torch.SymInt):
            yield x
        elif fake_tensors.is_fake(x) and x.layout == torch.strided and not x.is_nested:
            layout = tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, x.device
            sharer = first_on.setdefault(x.untyped_storage(), place)
            yield *layout, sharer, x.requires_grad, x.is_leaf, *internals.hidden_state(x)
        else:
            raise Uncacheable(f"An input is a `{type(x).__name__}`, and no plain, dense tensor.")


def _gpus(inputs: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys(x.device for x in inputs if getattr(x, "is_cuda", False)))


def _modes() -> dict[str, Any]:
    """The global switches by which ATen chooses the operators that a call becomes."""
    backends, devices = torch.backends, ("cpu", "cuda")
    return {
        "grad_enabled": torch.is_grad_enabled(),
        "inference_mode": torch.is_inference_mode_enabled(),
        "default_dtype": torch.get_default_dtype(),
        "default_device": torch.get_default_device(),
        "deterministic_algorithms": torch.get_deterministic_debug_mode(),
        "autocast": [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices],
        "attention": internals.attention_switches(),
        "libraries": (backends.mkldnn.enabled, backends.cudnn.enabled),
        "einsum": (backends.opt_einsum.enabled, getattr(backends.opt_einsum, "strategy", None)),
        "linear": os.environ.get("TORCH_LINEAR_FLATTEN_3D"),
    }
