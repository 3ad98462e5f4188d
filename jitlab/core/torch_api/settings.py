"""The settings of Dynamo, AOTAutograd and Inductor: their names, and their use for one target."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.backends import mha

from jitlab.core.errors import UsageError, unknown

Settings = Mapping[str, Any]
FAST_PATH = "torch.backends.mha.set_fastpath_enabled"
"""A switch that is a function. It is no setting of a target's, but an experiment may try it."""
ONEDNN = "torch.backends.mkldnn.enabled"
"""As a target's setting it holds while the target is traced, and so decides what the graph has."""
_MODULES = {
    "dynamo": "torch._dynamo.config",
    "functorch": "torch._functorch.config",
    "inductor": "torch._inductor.config",
    "compiler": "torch.compiler.config",
    "fx": "torch.fx.experimental._config",
}


def _entries(module: str) -> Mapping[str, Any]:
    entries: Mapping[str, Any] = vars(importlib.import_module(module))["_config"]
    return entries


def full_names(key: str) -> list[str]:
    """The settings that `key` can mean: `x`, `dynamo.x` or `torch._dynamo.config.x`."""
    if key == ONEDNN:
        return [key]
    found = []
    for short, module in _MODULES.items():
        name = key.removeprefix(f"{module}.") if module in key else key.removeprefix(f"{short}.")
        if name != key and name in _entries(module):
            return [f"{module}.{name}"]
    for module in _MODULES.values():
        if entry := _entries(module).get(key):
            found.append(entry.alias or f"{module}.{key}")
    return list(dict.fromkeys(found))


def resolved(settings: object) -> dict[str, Any]:
    """`settings` by their full names. An unknown name or a value of the wrong type is an error."""
    if not isinstance(settings, Mapping):
        raise UsageError(f"`settings` is a dict of names and values, not {settings!r}.")
    found = {}
    for key, value in settings.items():
        names = full_names(str(key))
        if not names:
            known = (name for module in _MODULES.values() for name in _entries(module))
            raise unknown("setting", str(key), known)
        if names[1:]:
            raise UsageError(f"{key!r} is several settings. Name one: {', '.join(names)}.")
        default = default_of(names[0])
        if isinstance(default, int | float) and not isinstance(value, int | float | None):
            raise UsageError(f"The setting {key!r} takes a number or a bool, not {value!r}.")
        found[names[0]] = value
    return found


def _split(setting: str) -> tuple[str, str]:
    module = next(each for each in _MODULES.values() if setting.startswith(f"{each}."))
    return module, setting.removeprefix(f"{module}.")


def default_of(setting: str) -> Any:
    if setting == ONEDNN:
        return True
    module, name = _split(setting)
    return _entries(module)[name].default


@contextlib.contextmanager
def patched(settings: Settings) -> Iterator[None]:
    """A block with these settings, each by its full name."""
    with contextlib.ExitStack() as stack:
        for setting, value in settings.items():
            if setting == FAST_PATH:
                stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(value)
            elif setting == ONEDNN:
                stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
                torch._C._set_mkldnn_enabled(value)
            else:
                module, name = _split(setting)
                stack.enter_context(importlib.import_module(module).patch({name: value}))
        yield


def spelt(settings: Settings) -> str:
    """The code that makes these settings."""
    made = (f"`{k}({v!r})`" if k == FAST_PATH else f"`{k} = {v!r}`" for k, v in settings.items())
    return " and ".join(made)


def apply_to(compiled: Callable[..., Any], settings: Settings) -> None:
    """Have `settings` hold whenever Dynamo compiles for `compiled`, and in each backward of that.

    A call that compiles nothing pays nothing, and other compiled code is not affected.
    """
    callback = inspect.getclosurevars(compiled).nonlocals["callback"]
    plain = type(callback)

    def compile_frame(self: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = set(torch.autograd.Function.__subclasses__())
        with patched(settings):
            result = plain.__call__(self, *args, **kwargs)
        new: set[Any] = set(torch.autograd.Function.__subclasses__()) - earlier
        for made in (each for each in new if each.__name__ == "CompiledFunction"):
            # `backward` itself would be too soon: it goes back to its caller's settings.
            made._backward_impl = staticmethod(_within(settings, made._backward_impl))
        return result

    callback.__class__ = type(plain.__name__, (plain,), {"__call__": compile_frame})


def _within(settings: Settings, backward: Callable[..., Any]) -> Callable[..., Any]:
    """Backward's kernels are compiled when it first runs, and each run reads some settings."""

    @functools.wraps(backward)
    def run(*args: Any) -> Any:
        with patched(settings):
            return backward(*args)

    return run
