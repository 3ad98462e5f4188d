"""The functions through which a call enters a target. Every call pays for them."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from jitlab.core.torch_api import dynamo, frames

if TYPE_CHECKING:
    from jitlab.core.targets.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])

_serials = itertools.count()


def untraced(function: Function) -> Function:
    """`function`, hidden from Dynamo, which may be watching the thread during a call."""
    disabled: Function = torch.compiler.disable(function)
    return disabled


def _make_entry(target: "Target") -> Callable[..., Any]:
    def entry(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # `next_id` moves whenever any hook is registered, anywhere.
        is_observed = target.prepared_at != RemovableHandle.next_id and target.prepare(args, kwargs)
        try:
            result = target.run(*args, **kwargs)
        except Exception as error:
            target.failed(error)
            raise
        if is_observed:
            target.returned(result)
        return result

    return entry


def with_module(function: Callable[..., Any], module: Callable[[], Any]) -> Callable[..., Any]:
    """Bind the first argument weakly: a module must not be kept alive by its own target."""

    def bound(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return function(module(), *args, **kwargs)

    return bound


def _inner_code(factory: Callable[..., Any]) -> types.CodeType:
    codes = (c for c in factory.__code__.co_consts if isinstance(c, types.CodeType))
    # From Python 3.14 on, a function's annotations have code of their own.
    return next(code for code in codes if code.co_name != "__annotate__")


_ENTRY = _inner_code(_make_entry)


def hide_from_dynamo() -> None:
    # After a graph break in one target, Dynamo would trace its way into the next one's entry.
    for factory in (_make_entry, with_module):
        dynamo.never_trace(_inner_code(factory))


def function_entry(target: "Target", function: Callable[..., Any]) -> Callable[..., Any]:
    entry = functools.wraps(function)(_make_entry(target))
    vars(entry)["_torchdynamo_inline"] = _traceable(function)
    return entry


def _traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """What Dynamo traces in the entry's place. It must be a plain function."""
    if isinstance(function, types.FunctionType):
        return function
    return lambda *args, **kwargs: function(*args, **kwargs)


class ModuleEntry(functools.partial[Any]):
    """A module's entry. It copies and pickles as None, so that a copy of the module is eager.

    That holds even for a class with its own `__getstate__`, such as an RNN.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def module_entry(target: "Target", module: Callable[[], Any]) -> Callable[..., Any]:
    def inline(*args: Any, **kwargs: Any) -> Any:
        return module()._call_impl(*args, **kwargs)

    entry = _make_entry(target)
    vars(entry)["_torchdynamo_inline"] = inline
    return ModuleEntry(entry)


def blocks_of(module: Any) -> list[torch.nn.Module]:
    """The members of a container that has no `forward`, such as a `ModuleList`."""
    is_container = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
    if not is_container or type(module).forward is not torch.nn.Module.forward:
        return []
    return [block for child in module.children() for block in blocks_of(child) or [child]]


def call_block(block: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return block._call_impl(*args, **kwargs)


class BlockEntry(ModuleEntry):
    """The entry of one block of a container. All the blocks go through one function."""


def block_entry(shared: Callable[..., Any], block: torch.nn.Module) -> Callable[..., Any]:
    reference = weakref.ref(block)

    def inline(*args: Any, **kwargs: Any) -> Any:
        return reference()._call_impl(*args, **kwargs)  # type: ignore[union-attr]

    entry = with_module(shared, reference)
    vars(entry).update(_torchdynamo_inline=inline, jitlab_shared=shared)
    return BlockEntry(entry)


def shared_entry(entry: object) -> object:
    """For a block's entry, the function that all the blocks of its container share."""
    return vars(entry.func)["jitlab_shared"] if isinstance(entry, BlockEntry) else None


def _trampoline(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def module_root(module: torch.nn.Module, stock: bool) -> Callable[..., Any]:
    """The function to compile, which takes the module first.

    As under `module.compile()`, Dynamo passes through torch's own frames and starts at `forward`.
    A stock `forward` is one of those frames, so it is entered from a frame that Dynamo does trace.
    """
    if not stock:
        return type(module)._call_impl
    # Dynamo files graphs by code object, and the sizes that it has seen by name.
    code = _trampoline.__code__.replace(co_name=f"{type(module).__name__}_{next(_serials)}")
    return types.FunctionType(code, _trampoline.__globals__)


def is_stock(module: torch.nn.Module) -> bool:
    if blocks := blocks_of(module):
        return any(map(is_stock, blocks))
    forward = module.forward
    return not hasattr(forward, "__code__") or dynamo.passes_through(forward.__code__)


def target_of(function: object) -> "Target | None":
    if isinstance(function, ModuleEntry):
        function = function.func
    if isinstance(function, types.FunctionType) and function.__code__ is _ENTRY:
        assert function.__closure__ is not None
        target: Target = function.__closure__[0].cell_contents
        return target
    return None


def target_in(frame: types.FrameType) -> "Target | None":
    """The target whose entry runs in `frame`, if one does."""
    target: Target | None = frame.f_locals["target"] if frame.f_code is _ENTRY else None
    return target


def entry_frame(target: "Target") -> types.FrameType | None:
    """The frame of the innermost call of `target` on this thread."""
    return next((frame for frame in frames.running() if target_in(frame) is target), None)


def running_target() -> "Target | None":
    """The innermost target that is being called on this thread, and is not diverted."""
    called = filter(None, map(target_in, frames.running()))
    return next((target for target in called if not target.is_diverted), None)
