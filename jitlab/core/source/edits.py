"""Edits to the text of a cell or a file. All that lies outside an edit stays byte for byte."""

import ast
import difflib
import functools
import io
import itertools
import linecache
import textwrap
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitlab.core.source import cells
from jitlab.core.source.syntax import Spot

Placed = ast.stmt | ast.expr
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class Splice(NamedTuple):
    """New text for a range. Lines count from 1, and columns are UTF-8 offsets, as in `ast`."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


@dataclass(frozen=True)
class Text:
    file: str
    typed: str
    code: str
    """The Python of `typed`, with the same line numbers. They differ where a cell has magics."""
    cell: cells.Cell | None = None

    @classmethod
    def read(cls, file: str) -> "Text":
        code, cell = "".join(linecache.getlines(file)), cells.cell_of(file)
        if cell is None:
            return cls(file, code, code)
        if file not in cells.cells:
            code = cells.numbered_as_typed(cell.text, code)
        return cls(file, cell.text, code, cell._replace(lines=()))

    @functools.cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.code)

    def spots(self, line: int | None = None) -> list[Spot]:
        """The nodes that cover `line`, or else all, outermost first."""
        found, waiting = [], [Spot(node, (self.tree,)) for node in self.tree.body]
        for spot in waiting:
            node = spot.node
            if line and isinstance(node, Placed) and not node.lineno <= line <= _end(node)[0]:
                continue
            found.append(spot)
            waiting += [Spot(each, (node, *spot.ancestors)) for each in ast.iter_child_nodes(node)]
        return found

    def of(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.code, node) or ast.unparse(node)

    def block(self, statements: Sequence[ast.stmt]) -> str:
        """Statements as they were typed, comments included, with no indentation."""
        first, last = statements[0], statements[-1]
        head, *rest = self.code.split("\n")[first.lineno - 1 : last.end_lineno]
        indent = self.indent_of(first)
        head = head.encode()[first.col_offset :].decode()
        head = head.removeprefix("el") if head.startswith("elif") else head
        return "\n".join([head, *(line.removeprefix(indent) for line in rest)])

    def outermost(self, node: Placed) -> ast.stmt:
        return next(each for each in self.tree.body if node.lineno <= _end(each)[0])

    def indent_of(self, node: Placed) -> str:
        line = self.code.split("\n")[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def instead_of(self, node: ast.expr, new: str) -> Splice:
        return Splice((node.lineno, node.col_offset), _end(node), new)

    def instead_of_source(self, start: tuple[int, int], old: str, new: str) -> Splice | None:
        """It is None if the code at `start` is not `old`."""
        rest = "\n".join(self.code.split("\n")[start[0] - 1 :]).encode()[start[1] :]
        *above, last = old.encode().split(b"\n")
        end = start[0] + len(above), len(last) + (0 if above else start[1])
        return Splice(start, end, new) if rest.startswith(old.encode()) else None

    def instead_of_block(self, statements: Sequence[ast.stmt], new: str) -> Splice:
        """Whole lines give way to `new`, which is indented to fit. Their comments are kept."""
        first, last = statements[0].lineno, _end(statements[-1])[0]
        lost = [text for line, text in self._comments if first <= line <= last and text not in new]
        if self.of(statements[0]).startswith("elif"):
            new = f"else:\n{indented(new)}"
        lines = "".join(f"{each}\n" for each in [*lost, *filter(None, [new])])
        return Splice((first, 0), (last + 1, 0), indented(lines, self.indent_of(statements[0])))

    def before(self, statement: ast.stmt, new: str) -> Splice:
        line = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        return Splice((line, 0), (line, 0), indented(f"{new}\n", self.indent_of(statement)))

    def after(self, statement: ast.stmt, new: str) -> Splice:
        place = (_end(statement)[0] + 1, 0)
        return Splice(place, place, indented(f"{new}\n", self.indent_of(statement)))

    @functools.cached_property
    def _comments(self) -> list[tuple[int, str]]:
        tokens = tokenize.generate_tokens(io.StringIO(self.code).readline)
        return [(each.start[0], each.string) for each in tokens if each.type == tokenize.COMMENT]

    def edited(self, splices: Iterable[Splice]) -> "Text":
        ordered = sorted(splices, key=lambda each: (each.start, each.end), reverse=True)
        typed, code = (functools.reduce(_spliced, ordered, it) for it in (self.typed, self.code))
        return replace(self, typed=typed, code=code)

    def with_preamble(self, code: str) -> "Text":
        """This text with `code` after its opening imports, less the imports that it has there."""
        opening = list(itertools.takewhile(_opens_a_file, self.tree.body))
        known = set(map(ast.unparse, opening))
        new = "\n".join(line for line in code.split("\n") if line not in known)
        if not (new and self.tree.body):
            return self.edited([Splice((1, 0), (1, 0), new and f"{new}\n")])
        return self.edited(
            [self.after(opening[-1], new) if opening else self.before(self.tree.body[0], new)]
        )

    def statements_edited_in(self, new: "Text") -> list[ast.stmt]:
        """The innermost statements of functions that `new` changes, or adds a line before."""
        matcher = difflib.SequenceMatcher(None, self.code.split("\n"), new.code.split("\n"), False)
        spans = (span for kind, *span in matcher.get_opcodes() if kind != "equal")
        lines = (n + 1 for first, end, _, _ in spans for n in range(first, max(end, first + 1)))
        found = (
            [n for n, above in self.spots(line) if isinstance(n, ast.stmt) and _is_in_def(above)]
            for line in lines
        )
        return [each[-1] for each in found if each]

    def statements_added_in(self, new: "Text") -> list[ast.stmt]:
        """The top-level statements of `new` that this text does not have as they are."""
        known = set(self._meanings.values())
        return [each for each, meaning in new._meanings.items() if meaning not in known]

    @functools.cached_property
    def _meanings(self) -> dict[ast.stmt, str]:
        return {each: ast.dump(each) for each in self.tree.body}

    def diff(self, new: "Text", context: int = 3) -> str:
        name = f"In[{self.cell.number}]" if self.cell else self.file
        patch = unified_diff(self.typed, new.typed, name, name, context)
        return patch.replace(_NO_NEWLINE, "\n") if self.cell else patch


def lines_of(text: str) -> list[str]:
    """The lines with their ends. `str.splitlines` would also end one at a form feed."""
    return io.StringIO(text, newline="\n").readlines()


def unified_diff(old: str, new: str, old_name: str, new_name: str, context: int = 3) -> str:
    lines = difflib.unified_diff(lines_of(old), lines_of(new), old_name, new_name, n=context)
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)


def indented(text: str, indent: str = "    ") -> str:
    return textwrap.indent(text, indent)


def _is_in_def(ancestors: Sequence[ast.AST]) -> bool:
    return any(isinstance(each, ast.FunctionDef) for each in ancestors)


def _opens_a_file(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)


def _end(node: Placed) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def _spliced(text: str, splice: Splice) -> str:
    lines = text.encode().split(b"\n")
    start, end = (sum(len(each) + 1 for each in lines[: n - 1]) + at for n, at in splice[:2])
    whole = text.encode().ljust(start, b"\n")
    return (whole[:start] + splice.text.encode() + whole[end:]).decode()
