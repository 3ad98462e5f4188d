"""A diff that the user has written, as a candidate."""

import ast
import re
from pathlib import Path

from jitlab.core.errors import UsageError
from jitlab.core.garbage import all_functions
from jitlab.core.report.base import original_file
from jitlab.core.source import cells
from jitlab.core.source.edits import Text
from jitlab.core.source.locations import is_plumbing, is_torch
from jitlab.core.source.patches import patched, read_patch
from jitlab.core.torch_api.settings import full_names
from jitlab.experiments.fix import traced_bodies
from jitlab.experiments.fix.change import Candidate, Change, Declined
from jitlab.experiments.fix.programs import Program
from jitlab.repairs.live_code import obstacle

_NOT_LOADED = "is no cell or file whose functions are loaded and can be edited"
_WHAT = "Apply the given patch"


def candidate_of(patch: str, program: Program) -> Candidate:
    if not isinstance(patch, str):
        raise UsageError(f"`patch` is the text of a unified diff, not a {type(patch).__name__}.")
    change = Change()
    for name, hunks in read_patch(patch).items():
        old = program.text_of(_loaded_file(name))
        new = patched(old, hunks, name)
        try:
            new, settings = _without_settings(old, new)
        except SyntaxError as error:
            raise UsageError(f"Patched, {name} has a syntax error: {error}") from error
        if reason := obstacle(old, new):
            raise Declined(_WHAT, f"{reason} Only edits within functions, and settings, are tried.")
        change = change.then(Change({new.file: new}, {"settings": settings} if settings else {}))
    return Candidate(_WHAT, change, alters_if=traced_bodies.difference)


def _loaded_file(name: str) -> str:
    """The file or cell that a diff calls `name`, among those that live functions are from."""
    files = set(map(original_file, {each.__code__.co_filename for each in all_functions()}))
    files = {each for each in files if not (is_torch(each) or is_plumbing(each))}
    if number := re.fullmatch(r"(?:[ab]/)?In\[(\d+)\]", name):
        found = [f for f in files if (cell := cells.cell_of(f)) and cell.number == int(number[1])]
    else:
        path = Path(re.sub(r"^[ab]/", "", name))
        alike = [each for each in files if Path(each).parts[-len(path.parts) :] == path.parts]
        found = [each for each in files if Path(each).resolve() == path.resolve()] or alike
    if len(found) != 1:
        why = f"could be any of {', '.join(sorted(found))}" if found else _NOT_LOADED
        raise UsageError(f"The patch is for {name}, which {why}.")
    return found[0]


def _without_settings(old: Text, new: Text) -> tuple[Text, dict[str, object]]:
    """Takes out the new top-level statements that set one of torch's settings to a constant."""
    settings, splices = dict[str, object](), []
    for statement in old.statements_added_in(new):
        match statement:
            case ast.Assign([ast.Attribute() as target], ast.Constant(value)):
                if full_names(name := ast.unparse(target)) == [name]:
                    settings[name] = value
                    splices.append(new.instead_of_block([statement], ""))
    return new.edited(splices), settings
