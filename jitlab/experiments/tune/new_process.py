"""The new process in which one start is timed.

Until the clock runs, it imports nothing of the compiler, so it pays what the user's script would.
"""

import os
import pickle
import sys
import time
import types
from collections.abc import Iterator
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jitlab.core.errors import first_line
from jitlab.core.measure.timing.machine import own_waiting
from jitlab.core.report.experiments import Start
from jitlab.core.trials.modes import Modes

RAISED = 3
"""The exit status after an exception, whose text is then the answer."""
_BUSY = 0.05
"""The share of a start that may go on waiting for a core."""


class Program(NamedTuple):
    """The first item in the file. Then come each `Entry`, a `Backward`, and each `Member`."""

    names: dict[str, Any]
    """The variables of the code that compiles."""
    settings: dict[str, Any]
    threads: int
    dtype: torch.dtype
    precision: str


class Entry(NamedTuple):
    """One call into compiled code."""

    callee: str
    """An expression over the program's names."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes


class Backward(NamedTuple):
    is_run: bool
    """The code around the compiled code runs a backward pass."""


class Member(NamedTuple):
    """A variable of one of the user's modules."""

    module: str
    name: str
    value: Any


class Answer(NamedTuple):
    start: Start
    results: list[torch.Tensor]
    """The outputs of the last call, and the norm of each gradient."""


def main(calls: str, users_modules: list[str], before: str, after: str, answer: str) -> None:
    """Time the code `before` together with the calls. The code `after` runs off the clock."""
    sys.meta_path.insert(0, _Refuser(users_modules))
    try:
        Path(answer).write_bytes(pickle.dumps(_timed(calls, before, after)))
    except Exception as error:
        Path(answer).write_text(first_line(error))
        os._exit(RAISED)
    os._exit(0)  # torch takes a second to unload.


def _timed(calls: str, before: str, after: str) -> Answer:
    program, *entries, backward = _load(Path(calls))
    torch.set_num_threads(program.threads)
    torch.set_default_dtype(program.dtype)
    torch.set_float32_matmul_precision(program.precision)
    torch.manual_seed(0)
    names = program.names | {"args": entries[0].args, "kwargs": entries[0].kwargs}
    with own_waiting() as waited:
        since = time.perf_counter(), _cpu_s(), waited()
        outputs = _run(program, entries, backward.is_run, names, before)
        now = time.perf_counter(), _cpu_s(), waited()
    time_s, cpu_s, waited_s = (end - start for start, end in zip(since, now, strict=True))
    modules = (each for each in program.names.values() if isinstance(each, torch.nn.Module))
    norms = [p.grad.norm() for each in modules for p in each.parameters() if p.grad is not None]
    exec(after, names)
    start = Start(time_s, cpu_s, busy=waited_s > _BUSY * time_s)
    return Answer(start, [each.detach().cpu() for each in (*outputs, *norms)])


def _run(
    program: Program, entries: list[Entry], backward: bool, names: dict[str, Any], before: str
) -> list[torch.Tensor]:
    from jitlab.core.torch_api import settings, tensor_internals

    with settings.patched(program.settings):
        exec(before, names)
        for entry in entries:
            with entry.modes.entered():
                result = eval(entry.callee, names)(*entry.args, **entry.kwargs)
            outputs = list(filter(torch.is_tensor, tensor_internals.tree_leaves(result)))
            roots = [each for each in outputs if each.requires_grad]
            if backward and roots:
                torch.autograd.backward(roots, list(map(torch.ones_like, roots)))
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return outputs


def _cpu_s() -> float:
    """That of this process, and of the compilers that it has run."""
    return sum(os.times()[:4])


def _load(calls: Path) -> Iterator[Any]:
    with calls.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        while file.peek(1):
            if isinstance(item := unpickler.load(), Member):
                setattr(stand_in_module(item.module), item.name, item.value)
            else:
                yield item


def stand_in_module(name: str) -> types.ModuleType:
    """It takes the place of a module of the user's, and holds what the calls need of that."""
    return sys.modules.setdefault(name, types.ModuleType(name))


def variables_of(module: str) -> dict[str, Any]:
    return vars(stand_in_module(module))


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def itself(value: Any) -> Any:
    return value


class _Refuser(MetaPathFinder):
    """Importing a module of the user's would run a part of their program again."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in self._names:
            raise ImportError(f"The call imports `{name}`, whose code jitlab does not run again.")
