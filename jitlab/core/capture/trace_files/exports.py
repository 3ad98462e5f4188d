"""Finds the exports and builds in a log, where most of their records have no compile id."""

import re

from jitlab.core.capture.compile_log import CompileLog, ExportLog
from jitlab.core.capture.export_records import add_program, add_record, start_build
from jitlab.core.capture.parse.exported_programs import read_specs
from jitlab.core.capture.parse.graphs import read_graph
from jitlab.core.capture.trace_files.quoted import Sources, inputs_of, keep_line
from jitlab.core.source.locations import Frame, is_plumbing
from jitlab.core.torch_api.trace_records import (
    BUILD_EVENT,
    CAPTURE_EVENT,
    OBSTACLES,
    OPENINGS,
    Kind,
    LoggedSymbol,
    Outcome,
    Record,
)

_EXPORT_FILE = re.compile(r"torch[/\\]export[/\\]_trace\.py$")
_FIRST_OF_A_FRAME = re.compile(r"\d+/0")
_LAST_COMMENT = re.compile(r".*# File: (.+?):(\d+) in (\S+), code: ?([^\n]*)", re.DOTALL)
_WITH_STACKS = (Kind.SYMBOL, Kind.PINNED, Kind.SIZE_GUARD, *OBSTACLES)


class LoggedExports:
    """It adds the log of each export to `compiles`."""

    def __init__(self, compiles: list[CompileLog]) -> None:
        self._compiles = compiles
        self._latest: CompileLog | None = None
        self._is_enclosed = False
        """Whether the records are within the event of a strict export or of a build."""
        self._nested: set[str] = set()
        self._running: set[str] = set()
        """The ids of Dynamo's compiles that have begun and not ended."""
        self._own_id: str | None = None
        """From torch 2.16 a non-strict export has an id, but no record that opens it."""
        self._describer: int | None = None
        self._unbuilt: list[CompileLog] = []
        self._count = 0

    def takes(self, record: Record) -> bool:
        """File `record` if it is of an export or a build, and say whether it is."""
        if record.kind is Kind.PHASE:
            self._follow(*record.event())
        has_new_id = not self._is_enclosed and self._follow_ids(record)
        if not (self._is_enclosed or self._is_of_export(record)):
            return False
        if has_new_id or (not self._is_enclosed and self._starts_export(record)):
            self._open(ExportLog(strict=None if record.kind is Kind.EXPORT_START else False))
        if (compiled := self._latest) is not None:
            self._add(compiled, record)
        return True

    def _follow(self, event: str, edge: str) -> None:
        if event in (CAPTURE_EVENT, BUILD_EVENT):
            self._is_enclosed = edge == "B"
        if (event, edge) == (CAPTURE_EVENT, "B"):
            latest = self._latest and self._latest.export
            if latest and latest.strict is None and not (latest.is_build or latest.contract):
                latest.strict = True
            else:
                self._open(ExportLog(strict=True))
        elif (event, edge) == (BUILD_EVENT, "B"):
            # The log does not say which program is built, so it is known only if there is one.
            waiting = [each for each in self._unbuilt if each.succeeded]
            exported = waiting[0] if len(waiting) == 1 else None
            start_build(build := self._open(ExportLog()), exported)
            self._unbuilt = [each for each in waiting if each is not exported]
            if exported:
                build.id = exported.id
                self._compiles.remove(exported)

    def _follow_ids(self, record: Record) -> bool:
        """Returns whether `record` is the first of an export that has an id."""
        if not (given := record.compile_id):
            return False
        if record.kind is Kind.START:  # Export runs Dynamo on `torch.cond`.
            is_nested = any(_EXPORT_FILE.search(frame.file) for frame in record.stack())
            (self._nested.add if is_nested else self._nested.discard)(given)
        if record.kind in OPENINGS:
            (self._running.discard if record.kind is Kind.END else self._running.add)(given)
            self._own_id = None if given == self._own_id else self._own_id
            return False
        is_known = given in self._running or given == self._own_id
        if is_known or not _FIRST_OF_A_FRAME.fullmatch(given):
            return False
        if is_first := record.kind is Kind.SOURCE or _tells_of_export(record):
            self._own_id = given
        return is_first

    def _is_of_export(self, record: Record) -> bool:
        if record.compile_id:
            return record.compile_id in self._nested or record.compile_id == self._own_id
        return _tells_of_export(record)

    def _starts_export(self, record: Record) -> bool:
        latest = self._latest and self._latest.export
        if record.compile_id == self._own_id:
            return False
        if record.kind is Kind.EXPORT_START or not latest or latest.is_build:
            return not record.compile_id
        functions = (
            {frame.function for frame in record.running_stack()} if record.logged_from else ()
        )
        if record.kind is not Kind.SOURCE or "make_fake_inputs" not in functions:
            return False
        # Each export makes its fake inputs with a describer of its own.
        earlier, self._describer = self._describer, record.fields["describer_id"]
        is_announced = latest.strict is None and not latest.contract
        if is_announced:
            latest.strict = False
        return earlier != self._describer and not is_announced

    def _open(self, export: ExportLog) -> CompileLog:
        self._count += 1
        name = f"export {self._count}"
        compiled = self._latest = CompileLog(name, name, export=export, outcome=Outcome())
        compiled.settings.backend, export.was_watched = "export", True
        compiled.frame.names.aliases["self._export_root"] = "model"
        self._compiles.append(compiled)
        self._unbuilt.append(compiled)
        return compiled

    def _add(self, compiled: CompileLog, record: Record) -> None:
        export = compiled.export
        assert export is not None
        add_record(compiled, record)
        if record.logged_from or record.kind in _WITH_STACKS:
            _keep_stack(compiled, record)
        is_strict = export.strict and self._is_enclosed and not export.is_build
        match record.kind:
            case Kind.SOURCE:
                compiled.parts.of(Sources).append(record.fields["source"])
                self._describer = record.fields["describer_id"]
            case Kind.DYNAMO if is_strict:
                compiled.graphs.dynamo = record.payload
                compiled.graphs.nodes = inputs_of(record.payload, compiled.parts.of(Sources))
            case Kind.END if not record.compile_id and not export.is_build:
                compiled.outcome = record.outcome()
            case Kind.SIZE_GUARD:
                _add_guarded_symbols(compiled, record)
            case Kind.PARTIAL:
                _note_failure(compiled, record.payload)
            case Kind.EXPORTED:
                add_program(compiled, record.payload)
                inputs = (s.node for s in read_specs(export.contract) if s.kind == "USER_INPUT")
                _name_inputs(compiled, list(inputs))
            case Kind.BUILD_INPUT if export.is_build and not export.contract:
                nodes = read_graph(compiled.graphs.dynamo).stage.nodes
                compiled.graphs.nodes = {}
                _name_inputs(compiled, [node.name for node in nodes if node.op == "placeholder"])


def _tells_of_export(record: Record) -> bool:
    if record.kind in (Kind.EXPORT_START, Kind.EXPORTED, *OBSTACLES) or _symbols_in(record):
        return True
    has_stack = record.logged_from or record.kind in _WITH_STACKS
    return bool(has_stack) and any(_EXPORT_FILE.search(f.file) for f in record.running_stack())


def _keep_stack(compiled: CompileLog, record: Record) -> None:
    quoted = record.quoted_lines()
    for frame, text in quoted.items():
        if not is_plumbing(frame.file):
            keep_line(compiled, frame.file, frame.line, text)
    stack = record.running_stack()
    entry = next((n for n, frame in enumerate(stack) if _EXPORT_FILE.search(frame.file)), None)
    if entry and not compiled.frame.stack:
        compiled.frame.stack = stack[: entry + 1]


def _symbols_in(record: Record) -> dict[str, str]:
    """The source of each symbol of a guard that `draft_export` has logged."""
    return record.fields.get("symbol_to_sources", {}) if record.kind is Kind.SIZE_GUARD else {}


def _add_guarded_symbols(compiled: CompileLog, record: Record) -> None:
    """A draft's own log tells of its symbols in its guards alone."""
    known = {symbol.name for symbol in compiled.graphs.symbols}
    for name, source in _symbols_in(record).items():
        fixed = re.fullmatch(rf"Eq\({re.escape(name)}, (\d+)\)", record.fields["expr"])
        if name not in known:
            compiled.graphs.symbols.append(LoggedSymbol(name, source, fixed[1] if fixed else ""))
        if fixed:
            compiled.guards.pinned.setdefault(source, record.running_stack())


def _name_inputs(compiled: CompileLog, names: list[str]) -> None:
    """Strict export knows the inputs by their places alone, and so did older ones."""
    for index, name in enumerate(names):
        compiled.frame.names.aliases |= {f"flat_args[{index}]": name, f"args[0][{index}]": name}


def _note_failure(compiled: CompileLog, partial_graph: str) -> None:
    """Of a non-strict export that raised, the log has only the graph so far."""
    last = _LAST_COMMENT.match(partial_graph)
    message = "The log does not hold the error. This is the last line that was traced."
    frame = Frame(last[1], int(last[2]), last[3]) if last else None
    compiled.outcome = Outcome("Exception", message if last else message.partition(". ")[0], frame)
    if last:
        keep_line(compiled, last[1], int(last[2]), last[4])
