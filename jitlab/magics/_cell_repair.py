"""`%%jit --fix` and Try a fix: fixes are tried on the recorded calls of a cell's targets."""

import argparse
import weakref
from typing import Any

from jitlab.core.errors import Interrupted
from jitlab.core.feed import Feed
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.report.experiments import Repair
from jitlab.core.targets.target import Compiled, Target
from jitlab.core.trials.recording.recorder import CallRecorder
from jitlab.magics import _session


class CellRepair:
    """The cell's feed owns it."""

    def __init__(
        self,
        feed: Feed,
        file: str,
        namespace: dict[str, Any],
        arguments: argparse.Namespace,
        recorder: CallRecorder,
    ) -> None:
        self._feed, self._file, self._namespace = weakref.proxy(feed), file, namespace
        self._is_asked, self._allow_effects = bool(arguments.fix), arguments.allow_effects
        self._recorder = recorder
        self._targets: weakref.WeakSet[Compiled] = weakref.WeakSet()

    def follow(self, target: Compiled) -> None:
        self._targets.add(target)
        if isinstance(target, Target):
            self._recorder.follow(target)
        self._feed.repair = self._search

    def after_own_cell(self) -> None:
        """With `--fix`, search now, or else after the first later cell that makes a call."""
        if self._is_asked:
            self._search_and_attach()
            if self._targets and not self._recorder.has_calls():
                _session.awaiting_calls[self] = None

    def after_later_cell(self) -> Repair | None:
        if not self._recorder.has_calls():
            return None
        del _session.awaiting_calls[self]
        return self._search_and_attach()

    def _search_and_attach(self) -> Repair:
        try:
            return self._attach(self._search(_session.running.progress.show))
        except Interrupted as stop:
            self._attach(stop.result)
            raise

    def _attach(self, repair: Repair) -> Repair:
        for target in self._targets:
            target.attach(repair)
        self._feed.attach(repair)
        return repair

    def _search(self, progress: OnProgress = no_progress) -> Repair:
        from jitlab.experiments.fix.search import fix_recorded
        from jitlab.repairs.live_code import loaded_text

        own, report = loaded_text(self._file), self._feed.report()
        return fix_recorded(
            own, self._namespace, self._recorder, report, self._allow_effects, progress
        )
