"""Sees, and can redirect, each call that enters code from `torch.compile`.

Every such call asks one function of Dynamo's what the present stance makes of its compiler. That
function is replaced for the length of a block.
"""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from jitlab.core.torch_api import dynamo, dynamo_cache, frames, versions

_WRAPPER = "compile_wrapper"
WRAPPER_ATTRIBUTES = ("forward", "_forward", "_compiled_call_impl")
"""Where a compiled module keeps its wrapper."""
# Eager `torch.cond` and `flex_attention` call `torch.compile` for their own ends.
_TORCHS_OWN = ("torch._higher_order_ops.", "torch.nn.attention.")
_BETWEEN_CALLER_AND_WRAPPER = ("torch.nn.modules.module", "torch._dynamo.eval_frame")
_PASS_ON_A_CALL = (torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl)
_CALLS_OF_A_MODULE = ("__call__", "_wrapped_call_impl", "_call_impl", "forward")


class Entrance:
    """The wrapper that one call of `torch.compile` made."""

    def __init__(self, context: Any, function: Any) -> None:
        self.context, self._function = context, function
        self.backend = versions.innermost_backend(context.callback)
        """Dynamo lets it use the graphs of any backend that equals this one."""
        self.is_jitlabs = dynamo_cache.is_isolated(self.backend)
        self.backend_name = dynamo.backend_name(self.backend)
        function = inspect.unwrap(function)
        owner = getattr(function, "__self__", function)
        self._is_under_ddp = isinstance(owner, torch.nn.parallel.DistributedDataParallel)
        owner = owner.module if self._is_under_ddp else owner
        is_module = isinstance(owner, torch.nn.Module)
        self.subject = owner if is_module else function
        """The function or module that was compiled."""
        method = function.__name__ if is_module and inspect.ismethod(function) else ""
        self._method = "" if method in _CALLS_OF_A_MODULE else method
        self.home = owner if is_module else getattr(function, "__code__", context)
        """What its graphs live as long as."""

    @property
    def key(self) -> object:
        """The same for each wrapper of a loop that calls `torch.compile` again and again.

        It changes while a fix is tried, which gives the function other code.
        """
        return id(getattr(self.subject, "__code__", self.subject)), self._method, self.backend_name

    @property
    def subject_name(self) -> str:
        return str(getattr(self.subject, "__name__", type(self.subject).__name__))

    @property
    def name(self) -> str:
        """Lightning compiles several methods of one module."""
        return ".".join(filter(None, [self.subject_name, self._method]))

    def wrapper_parts(self) -> tuple[Callable[..., Any], Any]:
        """The first, applied to the second, enters the same caches. DDP's messages are left out."""
        return self.context, self.subject if self._is_under_ddp else self._function

    def first_traced(self) -> Callable[..., Any]:
        """What gets the call's arguments in the first frame that Dynamo compiles."""
        function = self._function
        is_call = inspect.ismethod(function) and function.__func__ in _PASS_ON_A_CALL
        function = self.subject.forward if is_call or self._is_under_ddp else function
        found: Callable[..., Any] = (
            slot.cell_contents if (slot := callee_slot(function)) else function
        )
        return found

    def options(self) -> dict[str, Any]:
        """Arguments of `torch.compile` that compile in the same way."""
        backend, name = self.backend, self.backend_name
        options: dict[str, Any] = {"backend": name, **getattr(backend, "kwargs", {})}
        if name not in torch.compiler.list_backends(exclude_tags=()):
            options["backend"] = getattr(backend, "compiler_fn", backend)
        if name == "inductor" and getattr(backend, "config", None):
            options["options"] = dict(backend.config)
        if (dynamic := getattr(backend, "dynamic", None)) is not None:
            options["dynamic"] = dynamic
        if getattr(self.context, "fullgraph", False):
            options["fullgraph"] = True
        return options

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """What its backend makes of a graph, with no Dynamo."""
        return self.backend(graph, inputs)

    def take_over(self) -> Any:
        """For `redirected`: has the call that is entering use this compiler and its caches."""
        from torch._C._dynamo import eval_frame as interpreter

        if versions.isolates_recompiles():
            interpreter.set_eval_frame_isolate_recompiles_id(self.context._isolate_recompiles_id)
        return self.context.callback


def entrance_of(fn: Any) -> Entrance | None:
    """The entrance that `fn` is, if `torch.compile` or `Module.compile` made it."""
    from torch._dynamo.eval_frame import OptimizedModule

    if isinstance(fn, OptimizedModule):
        fn = vars(fn).get("_forward", fn.forward)
    elif isinstance(fn, torch.nn.Module):
        fn = fn._compiled_call_impl
    elif inspect.ismethod(fn):
        fn = fn.__func__
    if not inspect.isfunction(fn) or fn.__code__.co_name != _WRAPPER or not fn.__closure__:
        return None
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__, strict=True))
    context = cells["self"].cell_contents
    return Entrance(context, cells["fn"].cell_contents) if context.callback else None


def callee_slot(fn: Any) -> CellType | None:
    """The variable from which `fn` calls the user's code, if `fn` is plain `torch.compile`'s."""
    if type(fn) is not FunctionType or fn.__code__.co_name != _WRAPPER or not fn.__closure__:
        return None
    return dict(zip(fn.__code__.co_freevars, fn.__closure__, strict=True)).get("fn")


@contextlib.contextmanager
def watched(see: Callable[[Entrance, bool], None]) -> Iterator[None]:
    """`see` gets each entrance that is called, and whether that is from within another."""
    known: dict[object, Entrance] = {}

    def decide(callback: Any, wrapper: FrameType) -> Any:
        if not _is_torchs_own(wrapper):
            if (key := _identity(callback, wrapper)) not in known:
                known[key] = _entrance_in(wrapper)
            see(known[key], _is_nested(wrapper))
        return callback

    with _deciding(decide):
        yield


class FirstCalls:
    """Tells of the first few calls through each compiler. Later ones cost one look-up."""

    def __init__(self, see: Callable[[], object], most: int) -> None:
        self._see, self._most = see, most
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return _deciding(self._decide)

    def count_afresh(self) -> None:
        self._counts.clear()

    def _decide(self, callback: Any, wrapper: FrameType) -> Any:
        if (count := self._counts.get(callback, 0)) < self._most:
            self._counts[callback] = count + 1
            self._see()
        return callback


@contextlib.contextmanager
def redirected(to: Callable[[Entrance], Entrance | None]) -> Iterator[None]:
    """Code from plain `torch.compile` uses the compiler that `to` gives for it, or else none."""
    known: dict[Any, tuple[Entrance, Entrance | None]] = {}

    def decide(callback: Any, wrapper: FrameType) -> Any:
        if (key := _identity(callback, wrapper)) not in known:
            entered = _entrance_in(wrapper)
            keep = entered.is_jitlabs or _is_torchs_own(wrapper)
            known[key] = entered, entered if keep else to(entered)
        entered, other = known[key]
        if other is entered:
            return callback
        return other.take_over() if other else None

    with _deciding(decide):
        yield


@contextlib.contextmanager
def _deciding(decide: Callable[[Any, FrameType], Any]) -> Iterator[None]:
    """Blocks nest, and the innermost decides first. `decide` must not raise: torch's wrapper has
    changed settings by then, and would not put them back."""
    from torch._dynamo import eval_frame

    earlier: Any = eval_frame._callback_from_stance

    def from_stance(callback: Any, wrapper: FrameType | None = None) -> Any:
        wrapper = wrapper or sys._getframe(1)
        if callback and wrapper.f_code.co_name == _WRAPPER:
            callback = decide(callback, wrapper)
        is_ours = earlier.__code__ is from_stance.__code__
        return earlier(callback, wrapper) if is_ours else earlier(callback)

    eval_frame._callback_from_stance = from_stance
    try:
        yield
    finally:
        eval_frame._callback_from_stance = earlier


def users_entrance_in(frame: FrameType) -> Entrance | None:
    """The entrance whose wrapper runs in `frame`, if it is from the user's own `torch.compile`."""
    if not frames.is_compile_wrapper(frame) or _is_torchs_own(frame):
        return None
    if _caller_of(frame) == "torch._dynamo.compiled_autograd":
        return None
    entrance = _entrance_in(frame) if frame.f_locals["self"].callback else None
    return None if entrance is None or entrance.is_jitlabs else entrance


def _entrance_in(wrapper: FrameType) -> Entrance:
    return Entrance(wrapper.f_locals["self"], wrapper.f_locals["fn"])


def _identity(callback: Any, wrapper: FrameType) -> object:
    """One compiler may serve several functions, as it does the steps of a Lightning module."""
    return callback, id(wrapper.f_locals["fn"])


def _caller_of(wrapper: FrameType) -> str:
    """The name of the Python module that has called `wrapper`, or the `nn.Module` that has it."""
    frame = wrapper.f_back
    while frame and frame.f_globals.get("__name__") in _BETWEEN_CALLER_AND_WRAPPER:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")) if frame else ""


def _is_torchs_own(wrapper: FrameType) -> bool:
    return _caller_of(wrapper).startswith(_TORCHS_OWN)


def _is_nested(wrapper: FrameType) -> bool:
    frame = wrapper.f_back
    while frame is not None and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None
