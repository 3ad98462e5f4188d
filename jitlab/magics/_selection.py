"""Decides, as a cell binds its names, which of them become targets."""

import ast
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jitlab.core.api import is_compiled, make_target, unjit
from jitlab.core.errors import UsageError, unknown
from jitlab.core.report import LeftAlone, Location
from jitlab.core.targets import inner_calls
from jitlab.core.targets.target import Target, find
from jitlab.magics._bindings import bound_names, reasons_to_stay_eager


class Selection:
    def __init__(
        self,
        namespace: dict[str, Any],
        tree: ast.Module,
        names: list[str],
        options: dict[str, Any],
        at_line: Callable[[int], Location],
    ) -> None:
        self._namespace, self._names, self._options, self._at_line = (
            namespace,
            names,
            options,
            at_line,
        )
        self._bound_here = bound_names(tree)
        self._eager_functions, self._eager = reasons_to_stay_eager(tree)
        self._older = weakref.WeakSet(() if names else _modules_in(namespace))
        self._chosen: weakref.WeakSet[Target] = weakref.WeakSet()
        self.left_alone: dict[str, LeftAlone] = {}
        self.on_target: list[Callable[[Target], None]] = []

        known = [*self._bound_here, *(name for name in namespace if not name.startswith("_"))]
        for root in (name.partition(".")[0] for name in names):
            if root not in known and root not in namespace and "*" not in known:
                raise unknown("target", root, known)

    def start(self) -> None:
        """Compile the named targets that come from earlier cells."""
        for name in self._names:
            if (
                name.partition(".")[0] not in self._bound_here
                and name.partition(".")[0] in self._namespace
            ):
                self._compile(name, 1)

    def bound(self, name: str, line: int, is_def: bool) -> None:
        __tracebackhide__ = True
        if self._names:
            for wanted in self._names:
                if (
                    name in (wanted.partition(".")[0], "*")
                    and wanted.partition(".")[0] in self._namespace
                ):
                    self._compile(wanted, line)
            return
        value = self._namespace.get(name)
        is_new_module = issubclass(type(value), torch.nn.Module) and value not in self._older
        if not (is_def or is_new_module) or find(value) in self._chosen:
            return
        if reason := self._reason_against(name, value):
            self.left_alone[name] = LeftAlone(name, reason, self._at_line(line))
        elif not self._is_part_of_a_target(value):
            self._compile(name, line)

    def give_way(self, compiled: Any) -> list[Target]:
        """Undo the unnamed targets within a module that plain `torch.compile` is about to run.

        They would stand in its way, and the cell would not show what the trainer compiles.
        """
        if self._names or not isinstance(compiled, torch.nn.Module):
            return []
        within = (target for module in compiled.modules() if (target := find(module)))
        undone = [each for each in within if each in self._chosen and not each.journal.called]
        for target in undone:
            assert target.journal.target is not None
            reason, place = "`torch.compile` compiles it", target.journal.target.location
            self.left_alone[target.name] = LeftAlone(target.name, reason, place)
            inner_calls.stop_at_call(target)
            unjit(target.subject)
        return undone

    def _reason_against(self, name: str, value: Any) -> str | None:
        if name.startswith("_"):
            return "its name starts with `_`"
        if is_compiled(value):
            return "it is already compiled"
        if name in self._eager:
            return self._eager[name]
        if isinstance(value, torch.nn.Module):
            has_forward = type(value).forward is not torch.nn.Module.forward or "forward" in vars(
                value
            )
            return None if has_forward else "it has no `forward`"
        if getattr(value, "_torchdynamo_disable", False):
            return "it is marked `torch.compiler.disable`"
        if not inspect.isfunction(value):
            return f"its decorator made it a {type(value).__name__}"
        return self._eager_functions.get(name)

    def _is_part_of_a_target(self, value: Any) -> bool:
        """Whether a target holds this module, as in `for layer in net:`, and so compiles it."""
        modules = (target.subject for target in self._chosen if target.is_module)
        return any(
            value is part for module in modules if module is not None for part in module.modules()
        )

    def _compile(self, name: str, line: int) -> None:
        root, *path = name.split(".")
        try:
            value = functools.reduce(getattr, path, self._namespace[root])
        except AttributeError as error:
            raise UsageError(f"There is no target `{name}`: {error}.") from None
        if find(value) in self._chosen:
            return
        compiled = make_target(value, name, self._options, self._at_line(line))
        if not path:
            self._namespace[root] = compiled
        elif compiled is not value:
            setattr(functools.reduce(getattr, path[:-1], self._namespace[root]), path[-1], compiled)
        target = find(compiled)
        assert target is not None
        self._chosen.add(target)
        for callback in self.on_target:
            callback(target)


def _modules_in(namespace: dict[str, Any]) -> Iterator[torch.nn.Module]:
    """The modules that exist before the cell runs: named ones, and those in named containers."""
    for value in list(namespace.values()):
        if type(value) in (list, tuple, dict):
            items = value.values() if isinstance(value, dict) else value
        else:
            items = [value]
        for item in itertools.islice(items, 1000):  # A long list is data.
            if issubclass(type(item), torch.nn.Module):
                yield from item.modules()
