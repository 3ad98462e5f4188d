"""The names that a function's code mentions, which say what it may reach and change."""

import dis
import functools
import re
import sys
import types
from typing import NamedTuple

from jitlab.core.source.locations import is_library
from jitlab.core.trials.state import object_members

_REBINDS = re.compile(r"(STORE|DELETE)_(GLOBAL|DEREF|NAME)")


class CodeNames(NamedTuple):
    words: set[str]
    """Every global and attribute, and every string that could name one."""
    globals: list[str]
    stored: set[str]
    """The attributes that it assigns or deletes."""
    rebound: set[str]
    """The globals and the variables of closures that it assigns or deletes."""
    imports: list[tuple[str, int]]
    """Each module that it imports, with the number of leading dots."""
    strings: set[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> CodeNames:
    """The names in `code` and in the functions within it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    strings = {each for each in code.co_consts if isinstance(each, str)}
    found = CodeNames({*code.co_names, *strings}, [], set(), set(), [], strings)
    for index, step in enumerate(steps):
        if _REBINDS.fullmatch(step.opname):
            found.rebound.add(step.argval)
        if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME":
            found.globals.append(step.argval)
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            found.stored.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            found.imports.append((step.argval, steps[index - 2].argval))
    if "globals" in code.co_names:
        found.globals.extend(sorted(filter(str.isidentifier, strings)))
    if "setattr" in code.co_names:
        found.stored.update(filter(str.isidentifier, strings))
    if {"import_module", "modules", "__import__"} & set(code.co_names):
        found.imports.extend((name, 0) for name in sorted(strings) if name in sys.modules)
    for inner in (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        found.words.update(inner.words)
        found.globals.extend(inner.globals)
        found.stored.update(inner.stored)
        found.rebound.update(inner.rebound)
        found.imports.extend(inner.imports)
        found.strings.update(inner.strings)
    return found


def is_users(value: types.FunctionType | types.ModuleType | type) -> bool:
    """Whether a function, a module or a class is the user's own, and not an installed package's."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__code__.co_filename)
    name = str(value.__module__) if isinstance(value, type) else value.__name__
    module = sys.modules.get(name) if isinstance(value, type) else value
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if object_members.is_machinery(name):
        return False
    if isinstance(file, str):
        return not is_library(file)
    # A notebook's module has no file. Nor has one that an installed package makes in C.
    package = sys.modules.get(name.partition(".")[0])
    return package is None or package is module or is_users(package)
