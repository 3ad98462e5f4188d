"""What a measurement needs of the compiler: whether it ran, and the same graphs with no kernels."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_guard_complete_hook
from torch._dynamo import pgo
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from jitlab.core.torch_api import dynamo


def uncompiled(fn: Any) -> Callable[..., Any] | None:
    """What `torch.compile` or `Module.compile` was given to make `fn`, if either was."""
    if isinstance(fn, OptimizedModule):
        return fn._orig_mod
    if isinstance(fn, torch.nn.Module):
        if fn._compiled_call_impl is None:
            return None
        return fn._call_impl if type(fn).__call__ is torch.nn.Module.__call__ else fn
    # `functools.wraps` copies the attribute to decorators, which must not be stripped.
    if getattr(fn, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame":
        return getattr(fn, "_torchdynamo_orig_callable", None)
    return None


@contextlib.contextmanager
def all_eager() -> Iterator[None]:
    """A block in which nothing in the process runs compiled code.

    Even eager `torch.cond` needs Dynamo for its backward, so here it is a plain `if`.
    """

    def branch(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        return (if_true if condition else if_false)(*operands)

    names = vars(sys.modules["torch._higher_order_ops.cond"])
    operator = names["cond_op"]
    with torch.compiler.set_stance("force_eager"):
        names["cond_op"] = branch
        try:
            yield
        finally:
            names["cond_op"] = operator


def backward_traced_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """A block whose compiles do not assume that backward runs under the forward's autocast."""
    block: contextlib.AbstractContextManager[Any] = functorch_config.patch(
        backward_pass_autocast="off"
    )
    return block


def after_this_backward(callback: Callable[[], None]) -> None:
    """From within a hook, have `callback` run when the backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def graphs_made() -> int:
    """How many graphs Dynamo has handed to a backend, and got back, in this process."""
    return int(counters["stats"]["unique_graphs"])


class CompileCounter:
    """Counts the times that the compiler starts, for forward or backward, within a block."""

    count = 0
    seconds = 0.0
    _is_compiling = False

    def __enter__(self) -> "CompileCounter":
        callback_handler.register_start_callback(self._started)
        callback_handler.register_end_callback(self._ended)
        return self

    def __exit__(self, *_: object) -> None:
        if self._started in callback_handler.start_callbacks:  # `reset()` drops all callbacks.
            callback_handler.remove_start_callback(self._started)
            callback_handler.remove_end_callback(self._ended)

    def _started(self, event: CallbackArgs) -> None:
        # torch runs the same callbacks when it records a CUDA graph.
        self._is_compiling = event.callback_trigger is not CallbackTrigger.CUDAGRAPH_RECORDING
        self.count += self._is_compiling
        self._start = time.perf_counter()

    def _ended(self, _: object) -> None:
        if self._is_compiling:
            self.seconds += time.perf_counter() - self._start


@contextlib.contextmanager
def backward_passes() -> Iterator[list[torch.Tensor | None]]:
    """Yields a list that gets an item for each `backward()` and `autograd.grad` in the block.

    The item is the loss that the pass starts from, or None if that is not one number.
    """
    passes: list[torch.Tensor | None] = []
    names = vars(torch.autograd)
    run = names["_engine_run_backward"]

    def counting(roots: Any, *args: Any, **kwargs: Any) -> Any:
        is_loss = len(roots) == 1 and type(roots[0]) is torch.Tensor and roots[0].dim() == 0
        passes.append(roots[0].detach() if is_loss else None)
        return run(roots, *args, **kwargs)

    # After a graph break at `backward()`, this runs while Dynamo is on.
    dynamo.never_trace(counting.__code__)
    names["_engine_run_backward"] = counting
    try:
        yield passes
    finally:
        names["_engine_run_backward"] = run


@contextlib.contextmanager
def cache_lookups() -> Iterator[list[bool]]:
    """Yields a list that gets, for each frame with compiled versions, whether one fitted."""
    hits: list[bool] = []

    def note(cache_hit: bool) -> bool:
        hits.append(cache_hit)
        return earlier(cache_hit) if earlier else cache_hit

    earlier = set_guard_complete_hook(note)
    try:
        yield hits
    finally:
        set_guard_complete_hook(earlier)


class SizeHistory:
    """The sizes that Dynamo has seen, from which it decides what to make dynamic.

    They are filed by code, so a private compile needs a history of its own.
    """

    def __init__(self) -> None:
        self._sizes: dict[Any, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        live = pgo.get_code_state()
        other, self._sizes = self._sizes, dict(live)
        live.clear()
        live.update(other)


See = Callable[[torch.fx.Node, Any, Any], None]
"""Is given each node, its operands and its value."""


class _Watched(torch.fx.Interpreter):
    def __init__(self, graph: torch.fx.GraphModule, see: See) -> None:
        super().__init__(graph)
        self._see = see

    def run_node(self, n: torch.fx.Node) -> Any:
        value = super().run_node(n)
        self._see(n, self.fetch_args_kwargs_from_env(n)[0], value)
        return value


def _interpret(see: See, graph: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
    def run(inputs: list[Any]) -> Any:
        arguments = list(inputs)
        inputs.clear()
        return _Watched(graph, see).run(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def interpreting_backend(see: See, with_aot: bool) -> Callable[..., Any]:
    """A backend that runs Dynamo's graph, or AOTAutograd's forward graph, node by node."""
    if with_aot:
        unwatched = functools.partial(_interpret, lambda *_: None)
        return aot_autograd(fw_compiler=functools.partial(_interpret, see), bw_compiler=unwatched)
    return lambda graph, _: lambda *arguments: _Watched(graph, see).run(*arguments)


def decomposing_backend(see: See) -> Callable[..., Any]:
    """A backend that runs Inductor's input graphs with eager operators."""
    from torch._inductor import config
    from torch._inductor.decomposition import select_decomp_table

    with config.patch(fallback_random=True):
        decompositions = select_decomp_table()
    return aot_autograd(
        fw_compiler=functools.partial(_interpret, see),
        decompositions=decompositions,
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
    )
