"""Gives the kernel's functions and classes the code of cells that were edited but not run."""

import ast
import re
from dataclasses import replace
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo

from jitlab.core.report.base import original_file
from jitlab.core.report.experiments import EditedFile
from jitlab.core.source import cells
from jitlab.core.source.edits import Text
from jitlab.core.targets import eviction
from jitlab.core.targets.target import alive
from jitlab.repairs import live_code
from jitlab.widgets.apply.cells_to_run import cells_to_run, made_by

_edited: set[str] = set()
"""The files of the cells whose code has been replaced."""


def load(edits: list[EditedFile]) -> str:
    """Make the edits in the live code where that is sound, and say what is left to do."""
    reasons: dict[int | None, str] = {}
    stale: list[Text] = []
    ways_round: dict[int | None, str] = {}
    for edit in edits:
        ran = texts_that_ran(edit.before)
        if not (ran or texts_that_ran(edit.after)):
            reasons[edit.cell] = "Run it, as this kernel does not have its code."
        for old in ran:
            new = replace(old, typed=edit.after, code=cells.code_of(edit.after))
            original = Text.read(old.file)
            if not (reason := live_code.obstacle(original, new)):
                _install(new)
                if _magics(original) != _magics(new):
                    reason = "Its `%%jit` line has changed, which takes effect only when it runs."
                    ways_round[edit.cell] = _in_a_new_cell(new)
            if reason:
                reasons[edit.cell] = reason
                stale.append(new)
    if not reasons:
        return "The kernel has this code now, so no cell needs to run again, and weights are kept."
    said = [f"In[{number}]: {reason}" for number, reason in reasons.items()]
    return " ".join(filter(None, [*said, cells_to_run(stale, stale), *ways_round.values()]))


def texts_that_ran(typed: str) -> list[Text]:
    """The text of each run of a cell whose live code is now that of `typed`, the oldest first."""
    loaded = (live_code.loaded_text(f) for f in cells.cell_files() if f == original_file(f))
    alike = [text for text in loaded if text.typed.strip() == typed.strip()]
    try:
        # The file of a cell with a cell magic may hold only the call of that magic.
        code = ast.dump(ast.parse(cells.code_of(typed)))
        return [text for text in alike if ast.dump(text.tree) == code]
    except SyntaxError:  # It cannot have run.
        return []


def _magics(text: Text) -> list[list[str]]:
    lines = (line.split() for line in text.typed.split("\n") if line.lstrip().startswith("%%"))
    return [[word for word in line if word != "--fix"] for line in lines]


def _in_a_new_cell(text: Text) -> str:
    """How the models that a `%%jit` cell made get its new options, and keep their weights."""
    infos = (each.journal.target for each in alive)
    own = {t.name: t.kind for t in infos if t and t.location and t.location.file == text.file}
    line = re.search(r"^\s*%%jit\b(.*)", text.typed, re.MULTILINE)
    if not (line and any(own.get(name) == "module" for name in made_by(text))):
        return ""
    words = ["%%jit", *sorted(own), *(word for word in line[1].split() if word not in own)]
    return f"Or keep the weights: make the next call in a new cell under `{' '.join(words)}`."


def _install(text: Text) -> None:
    shell: Any = get_ipython()
    if _put_back not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _put_back)
    _edited.add(text.file)
    changed = set(live_code.install(text, shell.user_global_ns))
    if not changed:
        return
    # Dynamo does not guard on the code of every method that it inlines.
    for target in list(alive):
        traced = (file for each in target.journal.compiles for file in each.frame.lines)
        if changed.intersection(map(original_file, traced)):
            target.forget_compiles()
    eviction.drop_plain_compiles()


def _put_back(info: ExecutionInfo) -> None:
    """A cell's old text runs under its old file name, so that file must have its old code."""
    for original in map(Text.read, list(_edited)):
        if original.typed.strip() == (info.raw_cell or "").strip():
            _install(original)
