"""What is compiled: a function, or a module, whose tensors and settings join each call."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from jitlab.aot.calls import AotCall, Fact
from jitlab.aot.static_keys import keys_within
from jitlab.core.torch_api.aot.source_tracker import AotError

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.callable = self.entry = function
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def modules(self) -> dict[str, torch.nn.Module]:
        return {}

    def add_state(self, call: AotCall) -> None:
        """Add to `call` what the subject brings to it."""

    def outer_facts(self) -> Iterator[Fact]:
        """The Python values that a trace would compile in, apart from the arguments."""
        inputs = set(map(id, self.modules().values()))
        root = "self" if inputs else "" if inspect.ismethod(self.callable) else self.name
        for name, key in keys_within([(root, self.callable)], inputs):
            is_own = bool(inputs) and name.startswith("self")
            yield Fact(name, "value", "`{}`", key, "module" if is_own else "global")

    def run(self, call: AotCall, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = call.arguments(tensors)
        return self.callable(*args, **kwargs)

    def code(self) -> CodeType | None:
        return getattr(inspect.unwrap(self.entry), "__code__", None)


class Module(Function):
    callable: torch.nn.Module

    def __init__(self, module: torch.nn.Module) -> None:
        self.callable, self.entry, self.name = module, module.forward, type(module).__name__

    def modules(self) -> dict[str, torch.nn.Module]:
        return dict(self.callable.named_modules(prefix="self"))

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.callable.named_parameters(remove_duplicate=False)
        yield from self.callable.named_buffers(remove_duplicate=False)

    def add_state(self, call: AotCall) -> None:
        for path, tensor in self._tensors():
            call.add_tensor(f"self.{path}", tensor, dynamic=False, group="module")
        for path, module in self.modules().items():
            call.facts.append(Fact(path, "type", "the class of `{}`", type(module), "module"))
            if hooks := tuple(number for kind in _HOOKS for number in getattr(module, kind)):
                call.facts.append(Fact(path, "hooks", "the hooks of `{}`", hooks, "module"))

    def run(self, call: AotCall, tensors: Sequence[torch.Tensor]) -> Any:
        given = call.stand_in(dict(self._tensors()), tensors)
        # torch leaves in the dict whatever the module has bound to each name by the end.
        state = dict(given)
        result = torch.func.functional_call(self.callable, state, *call.arguments(tensors))
        for path, tensor in state.items():
            old = given[path]
            if tensor is old:
                continue
            if tensor is None or (tensor.shape, tensor.dtype) != (old.shape, old.dtype):
                raise AotError(
                    f"The module binds `{path}` to a value of another shape or dtype, which a "
                    "graph cannot do. Use `jitlab.jit`."
                )
            with torch.no_grad():
                old.copy_(tensor)
        return result
