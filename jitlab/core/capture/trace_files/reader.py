"""Files a log's records by compile, and fills in what the live compiler would have told."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.assemble.merge import merge
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.startup.changes import pair
from jitlab.core.capture.startup.fingerprint import Fingerprint, identity, subject_of
from jitlab.core.capture.startup.precompiles import Precompiles
from jitlab.core.capture.trace_files.exports import LoggedExports
from jitlab.core.capture.trace_files.lines import LogEntry, read_entries
from jitlab.core.capture.trace_files.quoted import Sources, inputs_of, keep_line
from jitlab.core.gaps import noting_gaps
from jitlab.core.report import Report
from jitlab.core.report.logs_and_ranks import Log
from jitlab.core.source import cells, locations
from jitlab.core.source.locations import Frame
from jitlab.core.torch_api.cache_records import switched_off
from jitlab.core.torch_api.facts import NodeFacts
from jitlab.core.torch_api.trace_records import (
    CAPTURE_EVENT,
    KINDS,
    OPENINGS,
    Kind,
    Outcome,
    Record,
    read_record,
)

_IDLE = {
    "aot_autograd_backward_compilation_metrics", "compilation_metrics_runtime", "describe_storage",
    "describe_tensor", "dump_file", "dynamo_guards", "expression_created",
    "guard_on_data_dependent_error", "inductor_input_graph", "link", "optimize_ddp_split_child",
    "propagate_real_tensors", "stack",
}  # fmt: skip
"""Types that torch writes and that no view needs."""
_USED = {*KINDS, "artifact", "compiled_autograd_graph", "graph_dump", "str"}
_CONFIGS = {
    "dynamo_config": "_dynamo",
    "inductor_config": "_inductor",
    "functorch_config": "_functorch",
}
_QUOTED_LINE = re.compile(r'^ *File "(.+)", line (\d+), in \S+\n {4}(.*)', re.MULTILINE)
_UNFILLED = {
    "hooks": "A TORCH_TRACE log does not tell of hooks. Record the script with `jitlab run`.",
    "timing": "A TORCH_TRACE log has compile times only. Run times need the live function.",
    "guards": "A TORCH_TRACE log does not tell every guard's line, nor every new value.",
    "kernels": "From a TORCH_TRACE log, each kernel's lines and costs are inferred.",
    "pipeline": "A TORCH_TRACE log has only the source lines that torch quoted, and no module "
    "names or bytecode.",
}


def read_log(lines: Iterable[str], path: Path, last_start: Iterable[str] = ()) -> Report:
    """`last_start` has the lines of an earlier run's log, against which cache misses are told."""
    with cells.from_elsewhere():
        earlier, reader = _Reader(path, last_start), _Reader(path, lines)
        with noting_gaps(reader.heading, "the comparison with the last start"):
            _compare(earlier.compiles, reader.compiles)
        return reader.report()


def _compare(earlier: list[CompileLog], compiles: list[CompileLog]) -> None:
    unpaired: dict[str, list[Fingerprint]] = defaultdict(list)
    for compiled in (each for each in earlier if each.has_cache_keys):
        unpaired[identity(compiled)].append(subject_of(compiled).fingerprint)
    for compiled in (each for each in compiles if unpaired and each.has_cache_keys):
        pair(compiled, subject_of(compiled), unpaired[identity(compiled)])


class _Reader:
    def __init__(self, path: Path, lines: Iterable[str]) -> None:
        self.log = Log(str(path))
        self.heading = Report(title=path.name, logs=[self.log])
        if named := re.search(r"rank_(\d+)", path.name):
            self.heading.environment.rank = int(named[1])
        self._files: dict[int, str] = {}
        self.compiles: list[CompileLog] = []
        self._exports = LoggedExports(self.compiles)
        self._frames: dict[str, dict[str, CompileLog]] = defaultdict(dict)
        self._uses: Counter[str] = Counter()
        self._last_metrics: dict[str, Any] = {}
        self._precompiles = Precompiles(self._fill_in, self.compiles.append, itertools.count(1))
        self._record: Record
        self._latest: CompileLog | None = None
        """The compile of the latest record. A backward's records come after later compiles."""
        self._held: list[Record] = []
        for entry in read_entries(lines, self.log):
            self._read(entry)
        self._release(())

    def _read(self, entry: LogEntry) -> None:
        kind = next(iter(entry.metadata))
        self.log.records += 1
        if kind in _USED:
            self.log.altered += not entry.is_whole()
            with noting_gaps(self.heading, f"a `{kind}` record of the log"):
                self._add(kind, entry)
        elif kind not in _IDLE:
            self.log.unknown[kind] = self.log.unknown.get(kind, 0) + 1

    def _add(self, kind: str, entry: LogEntry) -> None:
        metadata = entry.metadata
        if kind == "str":
            name, number = metadata[kind]
            self._files[number] = name
            return
        if "rank" in metadata:
            self.heading.environment.rank = int(metadata["rank"])
        record = read_record(metadata, entry.payload, lambda: self._files)
        if record is None:
            return
        if record.kind is Kind.END:
            self._last_metrics = record.fields
        if self._held or (record.kind is Kind.PHASE and record.event() == (CAPTURE_EVENT, "B")):
            # Only a later record's stack tells an `aot_compile` from a strict export.
            self._held.append(record)
            if record.logged_from:
                self._release(record.running_stack())
        else:
            self._file(record)

    def _release(self, stack: tuple[Frame, ...]) -> None:
        held, self._held = self._held, []
        for record in held:
            with noting_gaps(self.heading, f"a `{record.kind.value[0]}` record of the log"):
                self._file(record, stack if record is held[0] else ())

    def _file(self, record: Record, stack: tuple[Frame, ...] = ()) -> None:
        self._record = record
        if self._precompiles.takes(record, lambda: stack or _stack_of(record)):
            return
        if self._exports.takes(record) or not record.compile_id:
            return
        if (compiled := self._compile_for(record)) is not None:
            self._latest = compiled
            compiled.add(record)
            self._fill_in(compiled, record.kind)

    def _fill_in(self, compiled: CompileLog, kind: Kind) -> None:
        """Take from the record that is being filed what the live observers would have read."""
        record, graphs = self._record, compiled.graphs
        match kind:
            case Kind.SOURCE:
                compiled.parts.of(Sources).append(record.fields["source"])
            case Kind.START:
                compiled.find_followed(self.compiles)
                for frame, logged in zip(record.stack(), record.fields["stack"], strict=False):
                    keep_line(compiled, frame.file, frame.line, logged.get("loc"))
            case Kind.BREAK | Kind.ERROR:
                for file, line, text in _QUOTED_LINE.findall(record.payload):
                    keep_line(compiled, file, int(line), text)
            case Kind.DYNAMO:
                graphs.nodes = inputs_of(record.payload, compiled.parts.of(Sources))
                graphs.nodes |= {
                    each.name: NodeFacts(source=each.source) for each in graphs.symbols
                }
            case Kind.PROGRAM:
                compiled.settings.backend = "inductor"
            case Kind.END if record.kind is Kind.END:
                compiled.settings.limit = _limit(record.fields)
                compiled.cache.switched_off = switched_off(record.fields)

    def _compile_for(self, record: Record) -> CompileLog | None:
        versions = self._frames[record.compile_id.rpartition("/")[0]]
        compiled = versions.get(record.compile_id)
        if compiled is not None and not compiled.is_followed_by(record):
            return compiled
        if record.kind not in OPENINGS:
            return None
        if compiled is not None:  # `torch._dynamo.reset()` has started the ids again.
            versions.clear()
        self._uses[record.compile_id] += 1
        uses = self._uses[record.compile_id]
        unique = f"{record.compile_id}#{uses}" if uses > 1 else record.compile_id
        compiled = CompileLog(record.compile_id, unique, earlier=dict(versions))
        versions[record.compile_id] = compiled
        self.compiles.append(compiled)
        return compiled

    def report(self) -> Report:
        self._finish_interrupted()
        with noting_gaps(self.heading, "the settings in the log"):
            self._read_environment(self._last_metrics)
        report = merge([self.heading, *map(compile_report, self.compiles)], live=False)
        report.unfilled = dict(_UNFILLED)
        return report

    def _finish_interrupted(self) -> None:
        for compiled in self.compiles:
            is_latest = compiled is self._latest or compiled is self.compiles[-1]
            if compiled.outcome and not (is_latest and compiled.times.phases.busy):
                continue
            stack = compiled.frame.stack
            name = f" of `{locations.place(stack[-1]).function}`" if stack else ""
            self.log.cut = f"during compile {compiled.id}{name}"
            if compiled.outcome is None:
                compiled.outcome = Outcome()
            else:  # What it lacks was cut off, and is no sign that torch has changed.
                compile_report(compiled).gaps.clear()

    def _read_environment(self, metrics: dict[str, Any]) -> None:
        for name, field in (
            ("python", "python_version"),
            ("torch", "pytorch_version"),
            ("triton", "triton_version"),
            ("cuda", "cuda_version"),
        ):
            if version := metrics.get(field):
                self.heading.environment.versions[name] = version.split()[0]
        for field, package in _CONFIGS.items():
            settings = json.loads(metrics.get(field) or "{}")
            self.log.config |= {
                f"torch.{package}.config.{name}": repr(value)
                for name, value in settings.items()
                if isinstance(value, int | float | str | None) and " at 0x" not in str(value)
            }


def _stack_of(record: Record) -> tuple[Frame, ...]:
    if record.kind is Kind.START:
        return record.stack()
    return record.running_stack() if record.logged_from else ()


def _limit(metrics: dict[str, Any]) -> int:
    found = re.search(r'"recompile_limit": (\d+)', metrics.get("dynamo_config") or "")
    return int(found[1]) if found else 0
