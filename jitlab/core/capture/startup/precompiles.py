"""Finds precompiling, and the loading of precompiled code, among torch's records.

torch gives neither a whole compile. `aot_compile` has an id only while it traces, a loaded
function has none, and a loaded package has one id for all the versions of a frame, and no end.
"""

import itertools
import json
from collections.abc import Callable, Sequence

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.source.locations import Frame, is_plumbing
from jitlab.core.torch_api.precompile_records import (
    BACKEND_EVENT,
    FRAME_EVENT,
    Entrance,
    entrance_of,
    may_be_first,
)
from jitlab.core.torch_api.trace_records import Kind, Outcome, Record

UNNAMED = "precompiled function"


class Precompiles:
    """Follows the records of one thread, or of one log."""

    def __init__(
        self,
        observe: Callable[[CompileLog, Kind], None],
        keep: Callable[[CompileLog], None],
        numbers: "itertools.count[int]",
    ) -> None:
        """`observe` hears of each record once it is filed, and `keep` of each whole log."""
        self._observe, self._keep, self._numbers = observe, keep, numbers
        self._entrance: Entrance | None = None
        self._logs: list[CompileLog] = []
        self._stack: tuple[Frame, ...] = ()
        self._torch_id = ""
        self._times: dict[CompileLog, list[float]] = {}

    def takes(self, record: Record, stack: Callable[[], Sequence[Frame]]) -> bool:
        """File `record` if it is of precompiled code, and say whether it is."""
        if may_be_first(record) and (frames := stack()):
            entrance = entrance_of(frames)
            if entrance != self._entrance or record.kind is Kind.START:
                self._begin(entrance, record, frames)
        if self._entrance is None:
            return False
        self._torch_id = self._torch_id or record.compile_id
        if record.compile_id not in ("", self._torch_id):
            return False
        self._add(record)
        return True

    def _begin(self, entrance: Entrance | None, record: Record, frames: Sequence[Frame]) -> None:
        if self._entrance == "aot_compile" and record.kind is Kind.START:
            return  # An operator such as `torch.cond` runs Dynamo while it is traced.
        # What is still open belongs to a load that has raised.
        self._entrance, self._logs, self._times, self._torch_id = entrance, [], {}, ""
        if entrance is not None:
            callers = tuple(frame for frame in frames if not is_plumbing(frame.file))
            self._stack = record.stack() if record.kind is Kind.START else callers
            self._open()

    def _open(self) -> None:
        name = f"precompiled {next(self._numbers)}"
        compiled = CompileLog(f"{name}/0", name)
        compiled.precompiled = "made" if self._entrance == "aot_compile" else "loaded"
        compiled.error.raised = compiled.settings.fullgraph = self._entrance == "aot_compile"
        compiled.frame.stack = self._stack
        compiled.frame.name = "" if self._entrance == "package" else UNNAMED
        self._logs.append(compiled)
        self._times[compiled] = []
        self._observe(compiled, Kind.BEGIN)

    def _add(self, record: Record) -> None:
        event = record.event() if record.kind is Kind.PHASE else None
        is_package = self._entrance == "package"
        if is_package and event == (BACKEND_EVENT, "B") and self._times[self._logs[-1]]:
            self._open()
        compiled = self._logs[-1]
        if event:
            self._times[compiled].append(json.loads(record.payload)["ts"] / 1e6)
        if is_package and record.kind is Kind.GUARDS:
            # A package loads all of a frame's graphs, and then their guards in the same order.
            if all(each.guards.tree for each in self._logs):
                self._open()
            compiled = next(each for each in self._logs if not each.guards.tree)
        if record.kind is not Kind.START and (compiled.precompiled == "made" or not event):
            compiled.add(record)
        if record.kind is not Kind.END:
            self._observe(compiled, record.kind)
        last = {"aot_compile": Kind.END, "function": Kind.GUARDS}.get(self._entrance or "")
        if record.kind is last or (is_package and event == (FRAME_EVENT, "E")):
            self._end()

    def _end(self) -> None:
        logs, self._entrance, self._logs = self._logs, None, []
        # A version with no graph leaves it unknown which guards are whose.
        is_matched = all(each.graphs.aten for each in logs)
        for compiled in logs:
            times = self._times.pop(compiled) or [0.0]
            seconds = max(times) - min(times)
            compiled.outcome = (compiled.outcome or Outcome())._replace(seconds=seconds)
            if compiled.precompiled == "loaded":
                compiled.times.phases.seconds["loading"] = seconds
                compiled.guards.tree = compiled.guards.tree if is_matched else ""
            if compiled.graphs.programs:
                compiled.settings.backend = compiled.settings.backend or "inductor"
            if compiled.graphs.aten or compiled.precompiled == "made":
                self._keep(compiled)
                self._observe(compiled, Kind.END)
