"""A change as the user gets it: edited cells and files, and a diff."""

import re

from msgspec.structs import replace

from jitlab.core.report import Location
from jitlab.core.report.base import original_file
from jitlab.core.report.experiments import EditedFile, Repair
from jitlab.core.source.edits import Text
from jitlab.core.source.locations import is_library
from jitlab.experiments import spelling
from jitlab.experiments.fix.change import Change
from jitlab.experiments.fix.plain_compiles import has_plain_parts
from jitlab.experiments.fix.programs import Program
from jitlab.experiments.fix.runs import Run
from jitlab.repairs.live_code import loaded_text
from jitlab.repairs.overrides import override_code

_OVERRIDES = "jitlab_overrides.py"


def repair_of(program: Program, first: Run, best: Run) -> Repair:
    result = Repair(before=first.tally())
    result.notes = [f"Left as it is: {each.message}" for each in best.problems.values()]
    if best is first:
        return result
    result.after = best.tally()
    result.options = {name: spelling.code_of(v) for name, v in best.change.options.items()}
    pairs = _pairs(program, best.change)
    result.patch = "".join(old.diff(new) for old, new in pairs)
    result.edited = edited_files(program, best.change)
    if any(new.file == _OVERRIDES for _, new in pairs):
        result.notes.append(f"Import `{_OVERRIDES}` before the first call.")
    if cells := [new.typed for _, new in pairs if new.cell]:
        found = re.search(r"^[ \t]*%%jit\b", cells[0], re.MULTILINE)
        result.cell = cells[0][found.start() if found else 0 :]
    if len(cells) > 1:
        result.notes.append(
            "The repair edits several cells. `Repair.cell` has one, and `Repair.edited` all."
        )
    if best.change.options and has_plain_parts(program):
        result.notes += _for_plain_compiles(program)
    elif best.change.options and not _homes(program):
        given = ", ".join(spelling.keywords_of(best.change.options))
        how = "export it with `export" if program.is_export else "compile it with `jitlab.jit"
        result.notes.append(f"The patch leaves this out: {how}(..., {given})`.")
    return result


def _for_plain_compiles(program: Program) -> list[str]:
    if program.own is None:
        return ["The patch leaves out what is for `torch.compile` and for torch's settings."]
    return ["Call `torch.compiler.reset()` first, to drop the old graphs."] * bool(program.own.cell)


def edited_files(program: Program, change: Change) -> list[EditedFile]:
    return [
        EditedFile(
            old.file, old.typed, new.typed, old.cell and old.cell.number, old.cell and old.cell.id
        )
        for old, new in _pairs(program, change)
    ]


def _pairs(program: Program, change: Change) -> list[tuple[Text, Text]]:
    pairs = ((_original(program, file), new) for file, new in _texts(program, change).items())
    return [(old, new) for old, new in pairs if old.typed != new.typed]


def patch_between(program: Program, old: Change, new: Change) -> str:
    before = _texts(program, old)
    after = {file: _original(program, file) for file in before} | _texts(program, new)
    return "".join(
        (before.get(file) or _original(program, file)).diff(text) for file, text in after.items()
    )


def original_place(location: Location | None, change: Change) -> Location | None:
    """The line of the user's own text that a line of the changed text was."""
    if location is None:
        return None
    file, line = original_file(location.file), location.line
    if new := change.texts.get(file):
        wanted = "".join(new.typed.split("\n")[line - 1 : line]).strip()
        old = enumerate(loaded_text(file).typed.split("\n"), start=1)
        alike = [number for number, each in old if each.strip() in (wanted, f"el{wanted}")]
        line = min(alike, key=lambda number: abs(number - location.line), default=line)
    return replace(location, file=file, line=line)


def _original(program: Program, file: str) -> Text:
    return Text(file, "", "") if file == _OVERRIDES else program.text_of(file)


def _homes(program: Program) -> list[tuple[str, int | None]]:
    """Where the targets are made: each file, with the line if it is only a part of the program."""
    if program.own:
        return [(program.own.file, None)]
    infos = (target.journal.target for target in program.targets)
    places = (info.location for info in infos if info and info.location)
    return [(place.file, place.line) for place in places if Text.read(place.file).code]


def _texts(program: Program, change: Change) -> dict[str, Text]:
    """The edited texts. Those that make the targets come first, with the options written in."""
    homes: dict[str, Text] = {}
    for file, line in _homes(program):
        text = homes.get(file) or change.texts.get(file) or _original(program, file)
        is_plain = has_plain_parts(program)
        flags = change.options if program.targets or not is_plain else {}
        if cell := spelling.with_jit_line(text, flags, change.names):
            cell = spelling.with_arguments(cell, change.options, None, True) if is_plain else cell
            homes.setdefault(file, cell)
        else:
            moved = line and _moved_line(_original(program, file), text, line)
            homes[file] = spelling.with_arguments(text, change.options, moved, is_plain)
    texts = homes | {file: text for file, text in change.texts.items() if file not in homes}
    # An installed file is never edited: the program overrides its functions.
    if overrides := [override_code(texts.pop(file)) for file in [*texts] if is_library(file)]:
        home = next(iter(homes.values()), _original(program, _OVERRIDES))
        texts[home.file] = home.with_preamble("\n".join(["import jitlab.repairs", *overrides]))
    return texts


def _moved_line(old: Text, new: Text, line: int) -> int:
    wanted = old.typed.split("\n")[line - 1]
    alike = [number for number, each in enumerate(new.typed.split("\n"), start=1) if each == wanted]
    return min(alike, key=lambda number: abs(number - line), default=line)
