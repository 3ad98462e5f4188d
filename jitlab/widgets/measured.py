"""The `Sheet`: a result in words and columns, which every view draws as it is."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from markupsafe import Markup

from jitlab.core.report import Location, Phase
from jitlab.core.report.base import Data
from jitlab.core.report.measurements import Call
from jitlab.widgets.markup import aligned, details, panel, printable, prose, table, tag

Tone = Literal["", "muted", "good", "info", "warning", "error"]


_CHANGES = {"+": "good", "-": "error", "@": "muted"}


class KernelName(Data):
    graph: str | None
    phase: Phase | None
    name: str


class Cell(Data):
    text: str = ""
    value: float | None = None
    """The number behind the text. The inspector sorts by it."""
    kernel: KernelName | None = None


class Remark(Data, tag=True):
    text: str
    tone: Tone = ""
    fix: str = ""
    location: Location | None = None
    label: str = ""
    """Words that lead the text. They alone then have the tone."""
    details: list["Remark | Table | Patch"] = []
    """What stands indented beneath it."""
    is_folded: bool = False
    """Its details are folded away, in the forms that can do that."""

    def sentence(self) -> str:
        """The text, with the location unless it names that already."""
        place = str(self.location or "")
        return self.text if place in self.text else f"{self.text} ({place})"


class Patch(Data, tag=True):
    """A unified diff, or other code to be copied."""

    text: str
    folded: str = ""
    """A title under which it is folded away. The text form leaves such code out."""


class Table(Data, tag=True):
    header: list[str]
    rows: list[list[Cell]]
    totals: list[list[Cell]] = []
    bars: str = ""
    """The column that the inspector draws as bars."""
    folded: str = ""
    """A title under which it is folded away. The text form leaves such a table out."""
    of_memory: bool = False
    """It lists what is alive at the peak. The inspector lets any point be picked instead."""

    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in (*self.rows, *self.totals)]


Block = Remark | Table | Patch
Row = Mapping[str, str | Cell]
"""The cells of a row, by the heading of their column."""


class MemoryChart(Data):
    profile: int
    """An index into the report's `profiles`."""
    figure: str
    """Plotly JSON. Its first two traces have the points of eager and of compiled."""


class Sheet(Data):
    of: Literal[
        "Benchmark", "Profile", "Check", "Repair", "Tuning", "Reduction", "Diff", "Why", "Preview",
        "Edit",
    ]  # fmt: skip
    headline: str
    tone: Tone
    blocks: list[Block] = []
    charts: list[str] = []
    """Plotly figures as JSON, for the inspector."""
    memory: MemoryChart | None = None

    def add_table(
        self,
        rows: Sequence[Row],
        totals: Sequence[Row] = (),
        bars: str = "",
        folded: str = "",
        of_memory: bool = False,
    ) -> None:
        """Add a table of the columns that have any text, unless there are no rows."""

        def cell(row: Row, name: str) -> Cell:
            return Cell(given) if isinstance(given := row.get(name, ""), str) else given

        if rows:
            header = [name for name in rows[0] if any(cell(row, name).text for row in rows)]
            cells = [[cell(row, name) for name in header] for row in (*rows, *totals)]
            body, sums = cells[: len(rows)], cells[len(rows) :]
            self.blocks.append(Table(header, body, sums, bars, folded, of_memory))

    def add_call(self, call: Call | None, location: Location | None, private: bool) -> None:
        """Say what was called, on what sizes, and what compiled code that reached."""
        if call is None:
            return
        lines = call.text.splitlines() or [""]
        text = f"Call: `{lines[0]}{' …' if lines[1:] else ''}`"
        if call.sizes:
            text += f", with {', '.join(call.sizes)}"
        if call.reached and not private:
            names = ", ".join(f"`{name}`" for name in call.reached)
            text += f". It ran as written, with {names} compiled"
        self.blocks.append(Remark(f"{text}.", "muted", location=location))

    def add_small_print(self, caveats: Iterable[str], notes: Iterable[str]) -> None:
        self.blocks += [Remark(caveat, "warning") for caveat in caveats]
        self.blocks += [Remark(note, "muted") for note in notes]

    def text(self) -> str:
        return "\n".join(
            filter(None, [printable(self.headline), textwrap.indent(text_of(self.blocks), "  ")])
        )

    def html(self) -> list[Markup]:
        return [tag("p", tag("b", prose(self.headline), kind=self.tone)), html_of(self.blocks)]

    def mimebundle(self, appendix: str = "") -> dict[str, str]:
        return {"text/plain": self.text(), "text/html": panel(*self.html(), appendix)}


def number(value: float | None, form: Callable[[float], str]) -> Cell:
    """The cell of a number, which is blank for None."""
    return Cell() if value is None else Cell(form(value), value)


def text_of(blocks: Iterable[Block]) -> str:
    return printable("\n".join(line for block in blocks for line in _lines(block)))


def html_of(blocks: Iterable[Block]) -> Markup:
    return Markup().join(map(_html, blocks))


def _lines(block: Block) -> list[str]:
    if isinstance(block, Remark):
        sentence = " ".join(filter(None, (block.label, block.sentence())))
        fix = [f"  Fix: {block.fix}"] if block.fix else []
        within = (line for each in block.details for line in _lines(each))
        return [sentence, *fix, *(textwrap.indent(line, "    ") for line in within)]
    if block.folded:
        return []
    if isinstance(block, Patch):
        return block.text.splitlines()
    return aligned([block.header, *block.texts()])


def _html(block: Block) -> Markup:
    if isinstance(block, Remark):
        return _remark(block)
    if isinstance(block, Patch):
        lines = block.text.splitlines(keepends=True)
        tones = ((line, _CHANGES.get(line[0])) for line in lines)
        drawn = tag(
            "pre", *(tag("span", line, kind=tone) if tone else line for line, tone in tones)
        )
    else:
        # A number must not wrap away from its unit.
        rows = [
            [c.replace(" ", "\xa0") if c[:1].isdigit() else c for c in r] for r in block.texts()
        ]
        drawn = table(block.header, rows)
    return details(block.folded, drawn) if block.folded else drawn


def _remark(remark: Remark) -> Markup:
    label = tag("b", remark.label, kind=remark.tone) + " " if remark.label else ""
    sentence = label + prose(remark.sentence())
    fix = tag("div", tag("b", "Fix: "), prose(remark.fix)) if remark.fix else ""
    within = tag("div", html_of(remark.details), kind="within") if remark.details else ""
    if remark.is_folded:
        return details(sentence, fix, within)
    return tag("p", sentence, kind="" if label else remark.tone) + fix + within
