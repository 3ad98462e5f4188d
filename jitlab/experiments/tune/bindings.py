"""Where the user's program keeps what is compiled, so that code can compile it another way."""

import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from jitlab.core.targets.target import find
from jitlab.core.torch_api import entrances
from jitlab.core.trials.state.children import Named, descendants
from jitlab.core.trials.subject import Part, users_variables
from jitlab.core.trials.trial import Trial

_MOST_OBJECTS = 20_000
_MOST_MEMBERS = 1000


@dataclass(frozen=True)
class Binding:
    """A function or module, and how it is compiled now."""

    name: str
    """An expression for it that can be assigned to."""
    original: Any
    state: Literal["eager", "target", "in-place", "wrapped"] = "eager"
    """The last two are what `Module.compile` and `torch.compile` leave."""
    part: Part | None = None
    stands_for: str = ""
    """If no variable leads to it, `name` is made up, and this is what it is called."""
    statement: str = ""
    """If it is a magic's statement, the source. Code must then define `name`."""

    @property
    def is_module(self) -> bool:
        return isinstance(self.original, torch.nn.Module)

    @property
    def is_in_place(self) -> bool:
        """Whether `name` is the module itself."""
        return self.is_module and self.state != "wrapped"

    @property
    def uncompiled(self) -> str:
        """An expression for `original`."""
        if self.state == "eager" or self.is_in_place:
            return self.name
        return f"{self.name}.{'_orig_mod' if self.is_module else '__wrapped__'}"

    def undoing(self) -> list[str]:
        """The statements that make it eager."""
        if self.state == "eager":
            return []
        if not self.is_in_place:
            return [f"{self.name} = {self.uncompiled}"]
        if self.state == "target":
            return [f"jitlab.unjit({self.name})"]
        return [f"{self.name}._compiled_call_impl = None"]


def bindings_of(trial: Trial, fn: Callable[..., Any]) -> list[Binding]:
    """One for each outer part that the call has reached, or else one for `fn`."""
    return [_of_part(trial, part) for part in trial.subject.outer_parts] or [_of_eager(trial, fn)]


def _of_part(trial: Trial, part: Part) -> Binding:
    def is_it(value: Any) -> bool:
        if inspect.ismethod(value):  # The function is in its class.
            return False
        if part.target:
            return find(value) is part.target
        entrance = entrances.entrance_of(value)
        return entrance is not None and entrance.key == part.key

    name, value = _find(trial, is_it)
    if part.target:
        original = part.target.subject
    else:
        assert part.entrance is not None
        original = part.entrance.subject
        is_whole = part.entrance.name == part.entrance.subject_name
        has_module = isinstance(value, torch.nn.Module) or not name
        if not (isinstance(original, torch.nn.Module) and is_whole and has_module):
            original = part.entrance.wrapper_parts()[1]
    if not name:
        return Binding(_made_up(original), original, part=part, stands_for=part.name)
    if part.target:
        return Binding(name, original, "target", part)
    return Binding(name, original, "in-place" if value is original else "wrapped", part)


def _of_eager(trial: Trial, fn: Callable[..., Any]) -> Binding:
    title = getattr(fn, "__name__", "")
    if inspect.isfunction(fn) and fn.__code__.co_name == "statement" != title:
        return Binding("run", fn, statement=fn.__qualname__)
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if name := _find(trial, lambda value: value is owner)[0]:
        return Binding(name if owner is fn else f"{name}.{title}", fn)
    return Binding(_made_up(fn), fn, stands_for=trial.subject.name)


def _made_up(original: Any) -> str:
    return "model" if isinstance(original, torch.nn.Module) else "function"


def _find(trial: Trial, is_it: Callable[[Any], bool]) -> Named:
    """The first expression over the user's variables that gives such a value, or an empty one."""
    # The inspector's Tune button runs with no frame of the user's.
    variables = {**vars(sys.modules["__main__"]), **dict(reversed(users_variables()))}
    variables = {name: each for name, each in variables.items() if not name.startswith("_")}
    for name, value in _candidates(trial, variables):
        if callable(value) and is_it(value):
            try:
                if eval(name, dict(variables)) is value:
                    return name, value
            except (NameError, AttributeError, LookupError, TypeError, SyntaxError):
                continue  # The name is of another scope.
    return "", None


def _candidates(trial: Trial, variables: dict[str, Any]) -> Iterator[Named]:
    """The names that the call itself uses come first, since an object may have several."""

    def is_small(value: Any) -> bool:
        return type(value) not in (list, tuple, dict, set) or len(value) <= _MOST_MEMBERS

    words = re.findall(r"\w+", trial.describe().text)
    yield from ((word, variables[word]) for word in words if word in variables)
    yield from trial.state.objects.values()
    yield from itertools.islice(descendants(variables.items(), is_small), _MOST_OBJECTS)
    for name, value in variables.items():
        if inspect.isclass(value) or inspect.ismodule(value):
            yield from ((f"{name}.{key}", each) for key, each in list(vars(value).items()))
