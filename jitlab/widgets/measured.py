"""The layout that the results of check, bench and profile share, as text and as HTML."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from markupsafe import Markup

from jitlab.widgets.markup import details, panel, printable, prose, table, tag


@dataclass
class Remark:
    text: str
    kind: str = ""
    """A class of the style sheet, as in `markup.tag`."""
    fix: str = ""


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    folded: str = ""
    """A title under which the HTML form folds it away. The text form leaves such a table out."""

    def filled(self) -> tuple[list[str], list[list[str]]]:
        """Without the columns that are empty."""
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return [self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows]


@dataclass
class Sheet:
    headline: str
    kind: str
    blocks: list[Remark | Table] = field(default_factory=list)
    listings: list[tuple[str, str]] = field(default_factory=list)
    """Code, by title. Only the HTML form has it."""

    def add_small_print(self, caveats: Iterable[str], notes: Iterable[str]) -> None:
        self.blocks += [Remark(caveat, "warning") for caveat in caveats]
        self.blocks += [Remark(note, "muted") for note in notes]

    def text(self) -> str:
        lines = []
        for block in self.blocks:
            if isinstance(block, Remark):
                lines += [block.text, *([f"  Fix: {block.fix}"] if block.fix else [])]
            elif block.rows and not block.folded:
                lines += _columns(*block.filled())
        return printable("\n".join([self.headline, *(textwrap.indent(x, "  ") for x in lines)]))

    def mimebundle(self) -> dict[str, str]:
        parts = [tag("p", tag("b", prose(self.headline), kind=self.kind))]
        parts += [_html(block) for block in self.blocks]
        if self.listings:
            code = (details(title, tag("pre", code)) for title, code in self.listings)
            parts.append(details("Code", *code))
        return {"text/plain": self.text(), "text/html": panel(*parts)}


def roughly(size: float) -> str:
    """Two significant figures, written out: "14,000"."""
    return f"{float(f'{size:.2g}'):,.15g}"


def _html(block: Remark | Table) -> Markup:
    if isinstance(block, Remark):
        fix = [tag("div", tag("b", "Fix: "), prose(block.fix))] if block.fix else []
        return Markup().join([tag("p", prose(block.text), kind=block.kind), *fix])
    if not block.rows:
        return Markup()
    header, rows = block.filled()
    # A number must not wrap away from its unit.
    rows = [[c.replace(" ", "\xa0") if c[:1].isdigit() else c for c in row] for row in rows]
    return details(block.folded, table(header, rows)) if block.folded else table(header, rows)


def _columns(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
