"""A call's arguments, made safe to run on many times.

Most are used as they are and put back afterwards. Autograd history cannot be put back, so a tensor
that has some, or could gain some, is replaced by a stand-in: the same memory, strides and overlaps,
with a history of its own.
"""

import copy
import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from jitlab.core.errors import UsageError
from jitlab.core.source.locations import is_library
from jitlab.core.torch_api import tensor_internals
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.children import members
from jitlab.core.trials.state.pieces import is_dense


class Arguments:
    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(args, tuple | list):
            raise UsageError(
                f"`args` must be a tuple of arguments, not a {type(args).__name__}. "
                "For one argument, write `(x,)`."
            )
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"`kwargs` must be a dict, not a {type(kwargs).__name__}.")
        self._names = [*positional_names(fn, len(args)), *(kwargs or {})]
        self._keywords = list(kwargs or {})
        self._given = [*args, *(kwargs or {}).values()]
        self.named: list[tuple[str, Any]] = []
        """Each argument, with stand-ins cut off from the user's history."""
        self.leaves: dict[int, tuple[str, torch.Tensor]] = {}
        """The leaves at which the stand-ins' gradients arrive."""
        self.stand_ins: list[tuple[str, torch.Tensor]] = []
        """Those of the latest `fresh()`."""
        self._replaced: set[int] = set()
        for name, value in zip(self._names, self._given, strict=True):
            self.named.append((name, _rebuild(name, value, self._survey)))

    def fresh(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for one run."""
        self.stand_ins = []
        made: dict[int, torch.Tensor] = {}

        def replace(name: str, value: Any) -> Any:
            if id(value) not in self._replaced:
                return value
            self.stand_ins.append((name, self._stand_in(value, made)))
            return made[id(value)]

        values = self._given
        if self._replaced:
            values = [_rebuild(n, v, replace) for n, v in zip(self._names, values, strict=True)]
        count = len(values) - len(self._keywords)
        return tuple(values[:count]), dict(zip(self._keywords, values[count:], strict=True))

    def _survey(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            _require_copyable(name, value)
            return value
        if type(value) is not torch.Tensor or not is_dense(value):
            return value
        if forward_ad.unpack_dual(value).tangent is not None:  # A stand-in would have none.
            if value.requires_grad:
                raise UsageError(f"The argument `{name}` has both a tangent and a history.")
            return value
        base = _base(value)
        if value.grad_fn is None and (base is None or value.requires_grad):
            return value
        root = value if base is None else base
        self._replaced |= {id(value), id(root)} if root.grad_fn else {id(value)}
        if value.requires_grad and id(root) not in self.leaves:
            with torch.inference_mode(False):
                own = root if root.is_leaf else root.data.requires_grad_()
            self.leaves[id(root)] = (name if base is None else f"{name}._base", own)
        detached = value.data
        vars(detached).update(vars(value))  # So that what its attributes hold is in reach.
        return detached

    def _stand_in(self, tensor: torch.Tensor, made: dict[int, torch.Tensor]) -> torch.Tensor:
        if id(tensor) not in made:
            with torch.inference_mode(False), torch.enable_grad():
                if (base := _base(tensor)) is not None:
                    # AOTAutograd tells overlapping inputs by their common base.
                    whole = self._stand_in(base, made)
                    new = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                elif tensor.grad_fn is not None:
                    leaf = self.leaves[id(tensor)][1]
                    new = _Attach.apply(tensor.data, leaf)  # type: ignore[no-untyped-call]
                else:
                    new = tensor if tensor.requires_grad else tensor.data
            vars(new).update(vars(tensor))  # `mark_dynamic` keeps its marks here.
            made[id(tensor)] = new
        return made[id(tensor)]


class _Attach(torch.autograd.Function):
    """Makes `alias` a computed tensor, which may be written to. Its gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx: Any, alias: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(alias)
        return alias

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradients[0]


def _base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a plain window on."""
    base = tensor_internals.view_base(tensor)
    if base is None or not is_dense(base) or tensor.is_conj() or tensor.is_neg():
        return None
    alike = (base.dtype, base.requires_grad) == (tensor.dtype, tensor.requires_grad)
    return base if alike else None


def _rebuild(name: str, value: Any, change: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """`value` with `change` applied within lists, tuples and dicts. An unchanged one is kept."""
    named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if depth > 8 or not (type(value) in (list, tuple, dict) or named_tuple):
        return value if type(value) in object_members.ATOMS else change(name, value)
    parts = list(members(name, value))
    new = [_rebuild(part_name, part, change, depth + 1) for part_name, part in parts]
    if all(after is before for after, (_, before) in zip(new, parts, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return value._make(new) if named_tuple else type(value)(new)


def _require_copyable(name: str, value: Any) -> None:
    step = getattr(getattr(type(value), "__next__", None), "__code__", None)
    if step is not None and not is_library(step.co_filename):
        return
    if isinstance(value, Iterator | io.IOBase):
        raise UsageError(
            f"The argument `{name}` ({type(value).__name__}) cannot be copied, and the first run "
            "would use it up. Pass a list or a tensor instead."
        )
    known = (*object_members.SEQUENCES, dict, torch.Generator)
    if object_members.is_record(value) or callable(value) or isinstance(value, known):
        return
    if inspect.ismodule(value):
        return
    try:
        copy.copy(value)
    except Exception as error:
        raise UsageError(
            f"The argument `{name}` ({type(value).__name__}) cannot be copied, so changes to it "
            f"could not be undone: {error}"
        ) from error


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        parameters = list(signature.parameters.values())
    except ValueError:  # A builtin, such as `torch.relu`.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{index}]" for index in range(count - len(names)))][:count]
