"""A candidate for the script, as data. Shrinking makes new ones from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch

from jitlab.core.source.locations import Frame
from jitlab.core.trials.modes import autocast_now
from jitlab.core.trials.subject import Options
from jitlab.experiments.reduce.definitions import Definition
from jitlab.experiments.reduce.operands import Operand
from jitlab.experiments.reduce.setup import Setup


class Modes(NamedTuple):
    """The modes that code runs in."""

    grad: Literal["enable_grad", "no_grad", "inference_mode"] = "enable_grad"
    autocast: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def now(cls) -> "Modes":
        modes = cls(autocast=tuple(autocast_now().items()))
        if torch.is_inference_mode_enabled():
            return modes._replace(grad="inference_mode")
        return modes if torch.is_grad_enabled() else modes._replace(grad="no_grad")

    def opening(self, around: "Modes") -> str:
        """The `with` line that leads from `around` to these. It is empty if they are the same."""
        blocks = [f"torch.{self.grad}()"] if self.grad != around.grad else []
        now, before = dict(self.autocast), dict(around.autocast)
        for device in (each for each in now | before if now.get(each) != before.get(each)):
            how = f"dtype={now[device]}" if device in now else "enabled=False"
            blocks.append(f'torch.autocast("{device}", {how})')
        return f"with {', '.join(blocks)}:" if blocks else ""


class Written(NamedTuple):
    """A function's text, and what its caller must know of it."""

    text: str
    parameters: dict[str, str]
    """The name of each parameter, by its key in a call's values."""
    outputs: list[bool] | None
    """Whether each output requires grad. None if it returns anything else than a flat tuple."""
    mutates: bool


class Function(Protocol):
    """What the script compiles."""

    @property
    def keys(self) -> list[str]:
        """Those of its arguments, in a call's values."""

    def write(self, definitions: Mapping[str, Definition]) -> Written: ...

    def operations(self, definitions: Mapping[str, Definition]) -> list[str]: ...

    def stacks(self, definitions: Mapping[str, Definition]) -> list[list[Frame]]:
        """Where what is left of it comes from."""

    def resized(self, sizes: Mapping[int, int]) -> "Function":
        """With these sizes replaced wherever they are written out."""


class Code(NamedTuple):
    """An argument that is not a tensor."""

    text: str
    is_dynamic: bool = False
    is_module: bool = False


Call = Mapping[str, Operand | Code]


@dataclass(frozen=True)
class Case:
    function: Function
    calls: tuple[Call, ...]
    """The last one fails. Those before it only leave their mark on the compiler."""
    definitions: Mapping[str, Definition]
    options: Options
    """The arguments of `torch.compile`, each as code. `options` is a dict of such."""
    setup: tuple[Setup, ...] = ()
    modes: Modes = field(default_factory=Modes)
    backward: Literal["", "random", "sum"] = ""
    """The gradient that is sent back from each output."""
    aliasing: bool = False
    """Whether the results say which tensors share memory."""
    watched: str = ""
    """The one result that is compared, if not all are."""

    def operands(self, call: Call) -> dict[str, Operand]:
        values = ((key, call[key]) for key in self.function.keys)
        return {key: value for key, value in values if isinstance(value, Operand)}

    def with_values(self, change: Any) -> "Case":
        """With `change(key, value)` in the place of each argument. Equal arguments stay equal."""
        calls = []
        for call in self.calls:
            made: dict[int, Any] = {}
            for key in self.function.keys:
                made.setdefault(id(call[key]), change(key, call[key]))
            calls.append({**call, **{key: made[id(call[key])] for key in self.function.keys}})
        return replace(self, calls=tuple(calls))
