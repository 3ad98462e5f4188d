"""Carries a repair's edit over to a cell that the user has changed since."""

import ast
import difflib
from collections.abc import Iterator

from jitlab.core.errors import UsageError
from jitlab.core.report.experiments import EditedFile
from jitlab.core.source import cells
from jitlab.widgets.apply.cells_to_run import cells_to_run
from jitlab.widgets.apply.load import texts_that_ran


def merge(edit: EditedFile, present: str) -> str:
    """`present` with the edit. The functions that it edits must be those that it was tried on."""
    if not texts_that_ran(present):
        raise UsageError(
            f"In[{edit.cell}] has changed since it ran, so nothing was edited. "
            "Run it, and press the button again."
        )
    merged = _merged_lines(
        *(text.rstrip().split("\n") for text in (edit.before, edit.after, present))
    )
    if merged is None or not _is_same_edit(edit, present, merged):
        raise UsageError(
            f"The code that this edits in In[{edit.cell}] has changed, so nothing was edited. "
            "A fix can be tried again once the changed code has been called. "
            + cells_to_run([], texts_that_ran(edit.before))
        )
    return merged


def _merged_lines(before: list[str], after: list[str], present: list[str]) -> str | None:
    blocks = difflib.SequenceMatcher(None, before, present, autojunk=False).get_matching_blocks()
    moved = {-1: -1} | {old + n: new + n for old, new, count in blocks for n in range(count)}
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    lines = list(present)
    for _, start, end, new_start, new_end in reversed([c for c in changes if c[0] != "equal"]):
        # New lines go behind the line that they follow.
        anchor = start if end > start else start - 1
        if anchor not in moved:
            return None
        at = moved[anchor] + start - anchor
        if present[at : at + end - start] != before[start:end]:
            return None
        lines[at : at + end - start] = after[new_start:new_end]
    return "\n".join(lines)


def _is_same_edit(edit: EditedFile, present: str, merged: str) -> bool:
    try:
        before, after, old, new = (
            set(_functions(ast.parse(cells.code_of(text))))
            for text in (edit.before, edit.after, present, merged)
        )
    except SyntaxError:  # The merged lines do not fit together.
        return False
    return (before - after, after - before) == (old - new, new - old)


def _functions(node: ast.AST, owner: str = "") -> Iterator[tuple[str, str]]:
    """Each outermost function, as the names of its classes and its syntax."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield owner, ast.dump(child)
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{owner}.{child.name}")
        else:
            yield from _functions(child, owner)
