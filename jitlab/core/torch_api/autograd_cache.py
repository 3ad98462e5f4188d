"""AOTAutograd's disk cache, for a backend other than Inductor.

torch "bundles" such a backend's output into the entry itself, beside the metadata and the guards
on sizes. A hit therefore skips AOTAutograd's tracing as well as the backend.

The backend supplies the key. torch's own describes Inductor, and importing Inductor for it would
take longer than the rest of a hit.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.codecache import sha256_hash, torch_key
from torch._inductor.output_code import OutputCode
from torch._logging._internal import trace_structured

from jitlab.core.torch_api import dynamo, frames
from jitlab.core.torch_api.cache_records import OWN_KEY

Call = Callable[[list[Any]], Any]
Describe = Callable[[Sequence[Any]], Mapping[str, Any]]
"""Given a graph's fake inputs, it names all that the programs depend on, as plain data."""
Restore = Callable[[bytes], Call]
"""A module-level function that makes a program from what was saved of it."""
Compile = Callable[[fx.GraphModule], tuple[Call, Callable[[], bytes]]]
"""It returns a program, and a function that says what to save of it."""

Uncacheable = autograd_cache.BypassAOTAutogradCache
"""Either function raises this, with the reason, for a graph that is not to be cached."""


class _Output(OutputCode):
    def __init__(self, call: Call, saved: bytes | None, restore: Restore, took_ns: int) -> None:
        self.call, self.saved, self.restore = call, saved, restore
        self._time_taken_ns, self._boxed_call = took_ns, True

    def __call__(self, inputs: Any) -> Any:
        return self.call(inputs)

    def prepare_for_serialization(self) -> None:
        if self.saved is None:
            raise Uncacheable("The program cannot be saved.")

    def post_compile(self, *_: Any, **__: Any) -> None:
        assert self.saved is not None
        self.call = self.restore(self.saved)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "call"}


class CachedCompile:
    """The caching of one Dynamo graph. AOTAutograd must be called inside `keyed`."""

    def __init__(self, describe: Describe, restore: Restore) -> None:
        self._describe, self._restore = describe, restore
        self._sizes: set[Any] = set()
        self._other_guards: list[str] | None = None
        """The guards that an entry does not keep, as they stood when the key was made."""

    @contextlib.contextmanager
    def keyed(self) -> Iterator[None]:
        own, thread = autograd_cache.autograd_cache_key, threading.get_ident()

        def once(module: Any, inputs: Any, aot_config: Any, *rest: Any, **named: Any) -> Any:
            if threading.get_ident() != thread:
                return own(module, inputs, aot_config, *rest, **named)
            autograd_cache.autograd_cache_key = own
            return self._key(inputs, aot_config)

        try:
            autograd_cache.autograd_cache_key = once  # type: ignore[assignment]
            with config.patch(bundled_autograd_cache=True):
                yield
        finally:
            autograd_cache.autograd_cache_key = own

    def _key(self, inputs: Sequence[Any], aot_config: Any) -> tuple[str, list[str]]:
        """The key, and a line for each of its parts in the form in which torch logs its own."""
        if TracingContext.get().fakify_first_call:
            raise Uncacheable("DDP's optimizer calls this graph with fake tensors first.")
        described = self._describe(inputs)
        sizes = [each.node for each in inputs if isinstance(each, torch.SymInt)]
        self._sizes = {size.expr for size in sizes}
        self._other_guards = self._guards_beyond_sizes()
        parts = {
            **described,
            "weights": (aot_config.num_params_buffers, aot_config.static_input_indices),
            "ranges": [size.shape_env.bound_sympy(size.expr) for size in sizes],
            "guards": self._other_guards,
            "torch_version": torch_key(),
        }
        texts = {name: repr(value) for name, value in parts.items()}
        lines = [f"[{digest(text)}] {name}: {text[:200]}" for name, text in texts.items()]
        key = OWN_KEY + digest(lines)
        _delete_damaged_entries(key)
        return key, lines

    def compiler(self, compile_graph: Compile, is_backward: bool) -> Callable[..., Any]:
        """`compile_graph` as one of AOTAutograd's compilers."""

        def run(module: fx.GraphModule, _: Any) -> _Output:
            start = time.time_ns()
            call, save = compile_graph(module)
            if metadata := TracingContext.get().fw_metadata:
                # No program overwrites a saved tensor. Were torch to think so, a backward from the
                # cache would refuse `retain_graph`.
                metadata.bw_donated_idxs = []
            saved = self._saved(save, is_backward)
            output = _Output(call, saved, self._restore, time.time_ns() - start)
            if is_backward and not autograd_cache.should_bundle_autograd_cache():
                _save_with_late_backward(output, module)
            return output

        return SerializableAOTDispatchCompiler(_Output, run)

    def _saved(self, save: Callable[[], bytes], is_backward: bool) -> bytes | None:
        if self._other_guards is None:  # There is no key.
            return None
        try:
            if not is_backward and self._guards_beyond_sizes() != self._other_guards:
                raise Uncacheable("AOTAutograd added a guard that its cache cannot restore.")
            return save()
        except Uncacheable as reason:
            _log_bypass(str(reason))
            return None

    def _guards_beyond_sizes(self) -> list[str]:
        """An entry keeps the guards on sizes, but none on floats or on overlapping inputs."""
        context: Any = TracingContext.get()
        tests = [guard.expr for guard in context.fake_mode.shape_env.guards]
        on_memory = [type(guard).__name__ for guard in context.guards_context.aotautograd_guards]
        return [str(test) for test in tests if test.free_symbols - self._sizes] + on_memory


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def settings() -> dict[str, Any]:
    """The settings that AOTAutograd may read. Dynamo's sets and callbacks are not among them."""
    numbers = {k: v for k, v in dynamo.changed_config().items() if isinstance(v, int | float)}
    return {**numbers, **config.get_config_copy(), "tag": torch.compiler.config.cache_key_tag}


def check_node(node: fx.Node) -> None:
    """Raise `Uncacheable` unless torch knows that the node's text says all that it does."""
    autograd_cache.check_node_safe(node)
    if "_checkpoint_context_fn" in getattr(node.graph.owning_module, "meta", ()):
        raise Uncacheable("The policy of a checkpoint may have changed.")


def marks_of(node: fx.Node) -> tuple[Any, ...]:
    """What AOTAutograd reads from a Dynamo node's metadata."""
    return tuple(map(node.meta.get, ("custom", "recompute", "partitioner_tag")))


def _delete_damaged_entries(key: str) -> None:
    """torch names an entry after its hash, but would use whatever it can unpickle."""
    for entry in Path(autograd_cache.AOTAutogradCache._get_tmp_dir_for_key(key)).glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):  # Another process has cleared the cache.
            if sha256_hash(entry.read_bytes()) != entry.name:
                entry.unlink()


def _log_bypass(reason: str) -> None:
    """Say in torch's trace, as torch does for a key, why a compiled graph is not saved."""
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "aotautograd_cache_bypass", "encoding": "json"},
        payload_fn=lambda: json.dumps({"cache_state": "bypass", "cache_bypass_reason": reason}),
    )


def _save_with_late_backward(output: _Output, module: fx.GraphModule) -> None:
    """A backward is compiled when it first runs, long after `keyed` has ended.

    torch is about to try to save both graphs, and will not, since bundling is off by then.
    """
    callers = (f for f in frames.running() if f.f_code.co_filename.endswith("runtime_wrappers.py"))
    variables = dict(next((caller.f_locals for caller in callers), {}))
    state = vars(variables["self"]) if "self" in variables else variables
    if save := state.get("try_save_cache_entry"):
        with config.patch(bundled_autograd_cache=True):
            save(output, module, state["fw_metadata"], state["aot_config"])
