"""What a `%%jit` cell calls of plain `torch.compile`, as a trainer or a pipeline does for it."""

import argparse
import contextlib
from collections.abc import Callable, Iterator

from jitlab.core.gaps import noting_gaps
from jitlab.core.observers import OBSERVERS
from jitlab.core.progress import OnProgress
from jitlab.core.report import Report
from jitlab.core.targets.adopted import Adopted, adopt
from jitlab.core.torch_api.entrances import Entrance
from jitlab.core.trials.recording.recorder import CallRecorder


class PlainCompiles:
    def __init__(self, on_first_call: Callable[[Adopted, Entrance], None]) -> None:
        self._on_first_call = on_first_call
        self._called: dict[Adopted, set[str]] = {}

    @contextlib.contextmanager
    def following(self, calls: CallRecorder, notes: Report) -> Iterator[None]:
        try:
            with calls.following_all(notes, self._see):
                yield
        finally:
            for adopted in self._called:
                adopted.journal.is_open = False

    def _see(self, entrance: Entrance) -> None:
        adopted = adopt(entrance, OBSERVERS)
        is_new = adopted not in self._called
        self._called.setdefault(adopted, set()).add(entrance.name)
        with noting_gaps(adopted.journal.notes, f"what `{adopted.name}` has compiled before"):
            adopted.listen(entrance)
            if is_new:
                adopted.catch_up(entrance)
        if is_new:
            # The results of an earlier cell are of other calls.
            notes = adopted.journal.notes
            adopted.journal.notes = Report(gaps=notes.gaps, edits=notes.edits)
            adopted.journal.is_open = True
            self._on_first_call(adopted, entrance)

    def measure(
        self, cell: str, calls: CallRecorder, arguments: argparse.Namespace, progress: OnProgress
    ) -> None:
        """Nothing of jitlab's stands in their way, so their calls are made again afterwards."""
        from jitlab.core.measure.recorded_calls import measure_calls

        asked = bool(arguments.check), bool(arguments.bench), arguments.allow_effects
        for result in measure_calls(cell, *calls.replayable(of_targets=False), *asked, progress):
            namesakes = [each for each, names in self._called.items() if result.target in names]
            (namesakes or list(self._called))[0].attach(result)
