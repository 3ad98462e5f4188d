"""Writes the calls into compiled code to a file, from which a new process can make them.

The user's own classes and functions go by value, so that process runs none of their files.
"""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from jitlab.core.errors import JitlabError, first_line
from jitlab.core.source.locations import is_library
from jitlab.core.targets import call_wrappers
from jitlab.core.targets.adopted import outermost_call
from jitlab.core.targets.target import Target
from jitlab.core.torch_api import compiled_calls, dynamo, entrances, pickling
from jitlab.core.trials.effects.guard import intercepted
from jitlab.core.trials.modes import Modes
from jitlab.core.trials.recording.recorder import MOST_BYTES
from jitlab.core.trials.state.object_members import is_stand_in
from jitlab.core.trials.subject import Variant
from jitlab.core.trials.trial import Trial
from jitlab.experiments.tune.bindings import Binding
from jitlab.experiments.tune.new_process import (
    Backward,
    Entry,
    Member,
    Program,
    itself,
    set_attributes,
    stand_in_module,
    variables_of,
)

Calls = Sequence[tuple[Sequence[Any], dict[str, Any]]]


def name_of(index: int) -> str:
    """What the new process calls the binding with this index."""
    return f"compiled_{index}"


def users_modules() -> dict[str, types.ModuleType]:
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and not is_library(file):
            found[name] = module
    return found | {"__main__": sys.modules["__main__"]}


def write_calls(
    path: Path,
    trial: Trial,
    bindings: Sequence[Binding],
    own_calls: Calls,
    backward: bool,
    names: dict[str, Any],
) -> Modes:
    """Returns the modes of the first. `own_calls` are written if no compiled code is reached."""
    names = names | {name_of(index): each.original for index, each in enumerate(bindings)}
    program = Program(
        names, dynamo.changed_config(), torch.get_num_threads(), torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
    )  # fmt: skip
    modules = users_modules()
    try:
        with path.open("wb") as file, _by_value(modules):
            pickler = _Pickler(file, modules)
            pickler.dump(program)
            if trial.subject.parts:
                with _outer_backward_passes() as passes:
                    modes = _write_entries(pickler, file, trial, bindings)
                backward |= bool(passes)
            else:
                modes = Modes.now()
                for args, kwargs in own_calls:
                    pickler.dump(Entry(name_of(0), tuple(args), kwargs, modes))
            pickler.dump(Backward(backward))
            pickler.dump_members()
            return modes
    except JitlabError:
        raise
    except Exception as error:
        raise JitlabError(f"The call cannot be pickled: {first_line(error)}") from error
    finally:
        trial.state.restore()


def _write_entries(
    pickler: "_Pickler", file: IO[bytes], trial: Trial, bindings: Sequence[Binding]
) -> Modes:
    """Run the call eagerly, and write each entry into a part as it is made."""
    most_bytes, errors, modes = file.tell() + MOST_BYTES, list[Exception](), list[Modes]()

    def see(_: object, nested: bool) -> None:
        if nested or errors or (running := outermost_call()) is None:
            return
        frame, source = running
        key = (source, None) if isinstance(source, Target) else (None, source.key)
        try:
            if file.tell() > most_bytes:
                raise JitlabError(f"Its arguments take more than {MOST_BYTES >> 20} MiB.")
            index = [b.part and (b.part.target, b.part.key) for b in bindings].index(key)
            callee, args = name_of(index), frame.f_locals["args"]
            if blocks := call_wrappers.blocks_of(bindings[index].original):
                callee, args = f"[*{callee}.children()][{blocks.index(args[0])}]", args[1:]
            modes.append(Modes.now())
            pickler.dump(Entry(callee, args, frame.f_locals["kwargs"], modes[-1]))
        except Exception as error:  # torch's wrapper must not be left by one.
            errors.append(error)

    @contextlib.contextmanager
    def stance() -> Iterator[None]:
        with compiled_calls.all_eager(), entrances.watched(see):
            yield

    trial.run(Variant("eager", trial.subject.fn, stance, eager=True))
    if errors:
        raise errors[0]
    return modes[0]


@contextlib.contextmanager
def _outer_backward_passes() -> Iterator[list[None]]:
    """Yields a list that gets an item for each pass that starts outside compiled code."""
    passes: list[None] = []

    def note(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        passes.extend([] if outermost_call() else [None])
        return run(*args, **kwargs)

    with intercepted(torch.autograd, "backward", note), intercepted(torch.autograd, "grad", note):
        yield passes


@contextlib.contextmanager
def _by_value(modules: dict[str, types.ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            if modules[name].__name__ == name:
                cloudpickle.register_pickle_by_value(modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


class _Globals:
    """It is unpickled as the variables of a stand-in module, where Dynamo looks for them."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return variables_of, (self._module,)


class _Pickler(pickling.Pickler):
    """What is compiled is written as its original."""

    def __init__(self, file: IO[bytes], modules: dict[str, types.ModuleType]) -> None:
        super().__init__(file)
        self._modules = modules
        self._used_modules: set[str] = set()
        self._used_names: set[str] = set()
        self._definitions: set[tuple[str, str]] = set()

    def dump_members(self) -> None:
        """Of the user's modules, write what the code so far names, and then what that names."""
        done: set[tuple[str, str]] = set()
        while left := self._wanted_members() - done:
            for module, name in sorted(left):
                self.dump(Member(module, name, vars(self._modules[module])[name]))
            done |= left

    def _wanted_members(self) -> set[tuple[str, str]]:
        # torch finds a class or a function by its name when it saves guards.
        return self._definitions | {
            (module, name)
            for module in self._used_modules
            for name in self._used_names & vars(self._modules[module]).keys()
            if not name.startswith("__")
        }

    def reducer_override(self, value: Any) -> Any:
        if is_stand_in(value):  # The trial has shown that the call does not use it.
            return type(None), ()
        if type(value) is torch.Tensor and not value.is_leaf:
            leaf = value.detach().requires_grad_()
            return torch.Tensor.clone, (leaf,), vars(value) or None, None, None, set_attributes
        if inspect.isfunction(value) and (target := call_wrappers.target_of(value)):
            return itself, (target.subject,)
        original = compiled_calls.uncompiled(value) if callable(value) else None
        # A module that is compiled in place is its own original, and pickles as an eager one.
        if original is not None and getattr(original, "__self__", original) is not value:
            return itself, (original,)
        if inspect.ismodule(value) and self._modules.get(value.__name__) is value:
            self._used_modules.add(value.__name__)
            return stand_in_module, (value.__name__,)
        if inspect.iscode(value):
            self._used_names.update(value.co_names)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not (inspect.isfunction(value) or inspect.isclass(value)):
            return reduced
        home, name = value.__module__, value.__qualname__
        if home in self._modules and vars(self._modules[home]).get(name) is value:
            self._definitions.add((home, name))
        scope = getattr(value, "__globals__", {})
        module = self._modules.get(scope.get("__name__", ""))
        if module is None or vars(module) is not scope:
            return reduced
        make, (code, _, *rest), *state = reduced
        return make, (code, _Globals(scope["__name__"]), *rest), *state
