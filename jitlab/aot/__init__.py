"""Ahead-of-time forward and backward graphs, with no Dynamo, and a compile cache that is right.

f = aot_function(lambda x, p: x.sin() * p, nop, static_argnums=1)
f(torch.randn(4, requires_grad=True), 2).sum().backward()
jitlab.report(f)
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import functorch.compile
import torch
from functorch.compile import default_partition, min_cut_rematerialization_partition

from jitlab.aot import cache
from jitlab.aot.callables import Function, Module
from jitlab.aot.calls import AotCall, Parameters
from jitlab.core.errors import UsageError, unknown
from jitlab.core.feed import Feed
from jitlab.core.torch_api.aot.tracing import Compiler, Partitioner, Toolchain, is_tracing

__all__ = [
    "aot_function",
    "aot_module",
    "clear_compile_cache",
    "default_partition",
    "get_aot_compilation_context",
    "min_cut_rematerialization_partition",
    "nop",
    "num_of_recompilations",
]

_HASHERS = ("StaticShapeHasher", "DynamicShapeHasher")


def aot_function(
    fn: Callable[..., Any],
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner = default_partition,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    hasher_type: str = "StaticShapeHasher",
    static_argnums: int | Iterable[int] | None = None,
) -> Callable[..., Any]:
    """Trace `fn` into ATen forward and backward graphs, and hand each to a compiler.

    A compiler takes a `GraphModule` and example inputs, and returns a callable. `bw_compiler`
    defaults to `fw_compiler`. "StaticShapeHasher" compiles once per shape, and "DynamicShapeHasher"
    once per rank and broadcast pattern, unless the trace depends on a size.

    Arguments are tensors and None, in tuples, lists and dicts. Anything else must be listed in
    `static_argnums`, and gets a graph per value. So does each value that `fn` reads from a closure
    or a global.
    """
    _require_callable(fn=fn)
    subject = Module(fn) if isinstance(fn, torch.nn.Module) else Function(fn)
    toolchain = Toolchain(
        fw_compiler, bw_compiler or fw_compiler, partition_fn, dict(decompositions or {})
    )
    _require_callable(fw_compiler=fw_compiler, bw_compiler=toolchain[1], partition_fn=partition_fn)
    if hasher_type not in _HASHERS:
        raise unknown("hasher_type", str(hasher_type), _HASHERS)
    static = _positions(static_argnums)
    parameters = Parameters(subject.entry, static)
    graphs = cache.cache_for(subject, cache.Settings(toolchain, hasher_type, static))

    @functools.wraps(subject.entry, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_tracing():  # Inside another trace, it is inlined like any function.
            return fn(*args, **kwargs)
        call = AotCall(parameters, args, kwargs, dynamic=hasher_type == "DynamicShapeHasher")
        subject.add_state(call)
        return graphs.run(subject, call)

    compiled.jitlab_feed = graphs.feed  # type: ignore[attr-defined]
    return compiled


class AOTModule(torch.nn.Module):
    """What `aot_module` returns. It shares its parameters and buffers with `orig_module`."""

    def __init__(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.orig_module, self.training = module, module.training
        self._arguments = args, kwargs
        self._compiled()

    def _compiled(self) -> Any:
        """The compiled form, looked up anew for each call so that a copy runs its own weights."""
        args, kwargs = self._arguments
        return aot_function(self.orig_module, *args, **kwargs)

    @property
    def jitlab_feed(self) -> Feed:
        feed: Feed = self._compiled().jitlab_feed
        return feed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled()(*args, **kwargs)


def aot_module(mod: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """`aot_function` for a module, whose parameters and buffers become inputs of the graphs.

    Train or eval mode, and plain attributes such as a dropout rate, are part of the cache key.
    """
    if not isinstance(mod, torch.nn.Module):
        raise UsageError(f"`aot_module` takes an nn.Module, not a {type(mod).__name__}.")
    return AOTModule(mod, *args, **kwargs)


def nop(graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
    """The compiler that does nothing: the graph runs one operator at a time."""
    return graph


def num_of_recompilations() -> int:
    """How many entries have been compiled since `clear_compile_cache`, first ones included."""
    return cache.Cache.compiles


def clear_compile_cache() -> None:
    """Drop the graphs of every function and module."""
    cache.clear_all()


def get_aot_compilation_context() -> tuple[list[str], str, int]:
    """Inside a compiler: ["forward"], ["backward"] or ["inference"], the model's name, and how
    many graphs came before."""
    kinds, model, number = functorch.compile.get_aot_compilation_context()
    return [re.sub(r"^\d+_", "", kind) for kind in kinds], model, number


def _require_callable(**given: object) -> None:
    for name, value in given.items():
        if not callable(value):
            raise UsageError(f"`{name}` must be callable, and {value!r} is not.")


def _positions(static_argnums: int | Iterable[int] | None) -> frozenset[int]:
    listed = () if static_argnums is None else static_argnums
    positions = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(type(position) is int and position >= 0 for position in positions):
        raise UsageError(
            f"`static_argnums` takes positions from 0, such as (1, 2), not {static_argnums!r}."
        )
    return frozenset(positions)
