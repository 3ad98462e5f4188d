"""Targets that stand in the place of the user's own for a while, and then leave no trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from jitlab.core.observers import OBSERVERS
from jitlab.core.report import Location
from jitlab.core.targets import call_wrappers, eviction
from jitlab.core.targets.target import Target, find
from jitlab.core.torch_api import compiled_calls
from jitlab.core.trials.subject import Options, diverted

_ENTRY = "_compiled_call_impl"


class PrivateTargets:
    def __init__(self) -> None:
        self.targets: list[Target] = []
        self._history = compiled_calls.SizeHistory()
        self._kept: list[object] = []
        """A target lives only as long as its entry."""
        self._entries: dict[torch.nn.Module, object] = {}
        """The entry that each module has while it is not its turn."""

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """A block in which these targets run, and all else that the user has compiled is eager."""
        eviction.evict_abandoned()
        with diverted({}, lambda _: None, self._history):
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def make(self, subject: Any, name: str, options: Options, location: Location | None) -> Any:
        """As `make_target`, for use within `in_place`."""
        if (real := find(subject)) and not real.is_module:
            subject = real.subject
        if isinstance(subject, torch.nn.Module):
            for module in (subject, *call_wrappers.blocks_of(subject)):
                self._entries.setdefault(module, vars(module).get(_ENTRY))
        self.targets.append(Target(subject, name, options, OBSERVERS, location, private=True))
        self._kept.append(self.targets[-1].install())
        return self._kept[-1]

    def _swap(self) -> None:
        for module, entry in self._entries.items():
            self._entries[module] = vars(module).pop(_ENTRY, None)
            if entry is not None:
                vars(module)[_ENTRY] = entry

    def close(self) -> None:
        eviction.evict_abandoned()
        with self._history.in_use():
            for target in self.targets:
                target.release()
        self.targets, self._kept, self._entries = [], [], {}
