"""The file of a job that is still compiling, and may be killed with no chance to run anything.

To write the whole report after each compile would cost the square of their number. So a long one
is written only as it grows by a quarter, and the compiles between go to a file beside it.
"""

from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from jitlab.core.garbage import no_collections
from jitlab.core.report.base import to_json
from jitlab.core.report.disk import FileError, reading
from jitlab.core.report.redaction import without_elements
from jitlab.core.report.report import Report

_SHORT = 16
"""Up to this many compiles, the whole report is written after each."""


def tail_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.tail")


def tail_gap(path: Path) -> str:
    return f"the latest compiles of a job that had not ended, which are in {tail_of(path).name}"


class GrowingFile:
    def __init__(self, path: Path, build: Callable[[list[str]], Report]) -> None:
        """`build` makes the whole report, with some more gaps."""
        self.path, self._build = path, build
        self._count, self._next_whole = 0, 1

    @no_collections()
    def add(self, latest: Callable[[], Report]) -> None:
        """Keep the compile that has just ended. `latest` makes the report of that one alone."""
        self._count += 1
        if self._count >= self._next_whole:
            is_long = self._count >= _SHORT
            self._build([tail_gap(self.path)] if is_long else []).save(self.path)
            self._write_tail(b"" if is_long else None, "wb")
            self._next_whole = self._count + (self._count // 4 if is_long else 1)
        else:
            whole_at, self._next_whole = self._next_whole, 0  # A failed write leaves a hole.
            self._write_tail(to_json(without_elements(latest())) + b"\n", "ab")
            self._next_whole = whole_at

    @no_collections()
    def finish(self, report: Report) -> None:
        report.save(self.path)
        self._write_tail(None)
        self._next_whole = 0

    def _write_tail(self, content: bytes | None, mode: str = "wb") -> None:
        tail = tail_of(self.path)
        try:
            if content is None:
                tail.unlink(missing_ok=True)
            else:
                with tail.open(mode) as file:
                    file.write(content)
        except OSError as error:
            raise FileError(f"Cannot write {tail}: {error.strerror}.") from None


def parts_with_tail(report: Report, path: Path) -> list[Report]:
    """`report`, read from `path`, and then the compiles that its job made after writing it."""
    if tail_gap(path) not in report.gaps or not tail_of(path).is_file():
        return [report]
    gaps = [gap for gap in report.gaps if gap != tail_gap(path)]
    parts = [replace(report, gaps=gaps)]
    with reading(tail_of(path)) as lines:
        for line in lines:
            try:
                parts.append(msgspec.json.decode(line, type=Report))
            except msgspec.DecodeError:
                gaps.append(f"a compile whose line in {tail_of(path).name} is cut off or damaged")
    if parts[1:]:
        gaps.append("the hooks of the latest compiles, as the job had not ended")
    # A graph comes again once its backward is compiled.
    graphs = {graph.id: graph for part in parts for graph in part.graphs}
    recompiles = {each.graph: each for part in parts for each in part.recompiles}
    for part in parts:
        part.graphs, part.recompiles = [], []
    parts[0].graphs, parts[0].recompiles = list(graphs.values()), list(recompiles.values())
    return parts
