"""Has edited text run in the place of the code that is loaded."""

import ast
import collections
import contextlib
import functools
import hashlib
import linecache
import types
import weakref
from collections.abc import Iterator
from typing import Any

from jitlab.core.garbage import all_functions
from jitlab.core.report.base import TRIAL_MARK, original_file
from jitlab.core.source import cells
from jitlab.core.source.edits import Text, lines_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
Functions = list[types.FunctionType]
_ABSENT = object()
_installed: dict[str, Text] = {}
_overridden: dict[str, list[Text]] = {}
"""For an installed text that overrides other files, the texts that those had before."""
_first_code = weakref.WeakKeyDictionary[types.FunctionType, types.CodeType]()


def loaded_text(file: str) -> Text:
    """The text whose code the functions of `file` have now."""
    return _installed.get(file) or Text.read(file)


def install(text: Text, namespace: dict[str, Any] | None = None) -> list[str]:
    """Give the live functions of `text`'s file its code for good. Returns the files that changed.

    Its new names stay in their globals and in `namespace`. To undo it, install the earlier text.
    """
    if _placed(text) == _placed(loaded_text(text.file)):
        _installed[text.file] = text
        return []
    changed = [file for each in _overridden.pop(text.file, []) for file in install(each)]
    original, earlier = Text.read(text.file), dict(_installed)
    with contextlib.ExitStack() as on_failure:
        file = _register(text, on_failure)
        added = compile(ast.Module(_added(original, text), []), file, "exec", dont_inherit=True)
        pairs = _new_codes(text, file, live_functions(text.file))
        scopes = [*(function.__globals__ for function, _ in pairs), namespace]
        for scope in {id(each): each for each in scopes if each is not None}.values():
            exec(added, scope)
        on_failure.pop_all()
    is_original = _placed(text) == _placed(original)
    for function, code in pairs:
        first = _first_code.setdefault(function, function.__code__)
        is_back = is_original and first.co_filename == text.file
        function.__code__ = first if is_back else code or function.__code__
    others = [name for name, now in _installed.items() if now is not earlier.get(name)]
    _overridden[text.file] = [earlier.get(name) or Text.read(name) for name in others]
    _installed[text.file] = text
    if text.cell:
        cells.cells[file] = text.cell._replace(text=text.typed)
        cells.name_as_cell(file, text.cell.number)
    return [text.file, *changed, *others]


def _placed(text: Text) -> str:
    return ast.dump(text.tree, include_attributes=True)


@contextlib.contextmanager
def prepared(text: Text, old: Text, functions: Functions) -> Iterator["Swap"]:
    """A block in which torch and jitlab find `text`'s lines, under a file name of their own.

    `old` is the text that is loaded, and `functions` are the live ones of its file.
    """
    with contextlib.ExitStack() as undo:
        yield Swap(text, _register(text, undo), old, functions)


def _register(text: Text, undo: contextlib.ExitStack) -> str:
    file = f"{text.file}{TRIAL_MARK}{hashlib.sha256(text.code.encode()).hexdigest()[:8]})"
    if file not in linecache.cache:  # Otherwise it is installed, or an outer block has it.
        linecache.cache[file] = (len(text.code), None, lines_of(f"{text.code}\n"), file)
        undo.callback(linecache.cache.pop, file, None)
        if text.cell:
            cells.cells[file] = text.cell._replace(text=text.typed)
            undo.callback(cells.cells.pop, file, None)
    return file


def live_functions(file: str) -> Functions:
    """It walks the whole heap."""
    is_of_file = functools.cache(lambda name: original_file(name) == file)
    return [each for each in all_functions() if is_of_file(each.__code__.co_filename)]


def _new_codes(
    text: Text, file: str, functions: Functions
) -> list[tuple[types.FunctionType, types.CodeType | None]]:
    """Each of the functions, with its code in `text` if it can be given that."""
    new, pairs = _codes_by_name(text, file), []
    for each in functions:
        code, *namesakes = new[each.__code__.co_qualname] or [None]
        fits = code and not namesakes and code.co_freevars == each.__code__.co_freevars
        pairs.append((each, code if fits else None))
    return pairs


class Swap:
    """The new code of a file's live functions, and the new names that it uses."""

    def __init__(self, text: Text, file: str, old: Text, functions: Functions) -> None:
        self.file = file
        pairs = _new_codes(text, file, functions)
        self._codes = [(function, code) for function, code in pairs if code]
        added = _added(old, text)
        self._names: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for namespace in {id(each.__globals__): each.__globals__ for each in functions}.values():
            with _holding(namespace, {name: namespace.get(name) for name in _bound(added)}):
                exec(compile(ast.Module(added, []), file, "exec", dont_inherit=True), namespace)
                self._names.append((namespace, {name: namespace[name] for name in _bound(added)}))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """It may be entered any number of times. What was compiled within it stays valid."""
        with contextlib.ExitStack() as undo:
            for function, code in self._codes:
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
            for namespace, names in self._names:
                undo.enter_context(_holding(namespace, names))
            yield


@contextlib.contextmanager
def _holding(namespace: dict[str, Any], names: dict[str, Any]) -> Iterator[None]:
    before = {name: namespace.get(name, _ABSENT) for name in names}
    namespace |= names
    try:
        yield
    finally:
        namespace |= before
        for name in (each for each, value in before.items() if value is _ABSENT):
            del namespace[name]


def obstacle(old: Text, new: Text) -> str:
    """Why a `Swap` cannot give `new` its whole effect. It is empty if it can."""
    added = _added(old, new)
    before = _outline(old.tree.body)
    after = _outline([each for each in new.tree.body if each not in added])
    for first, second in zip([*before, ""], [*after, ""], strict=False):
        if first != second:
            line = (second or first).partition("\n")[0]
            return f"It changes `{line}`, which has run already and is not run again."
    old_codes, new_codes = (_codes_by_name(each, each.file) for each in (old, new))
    for function, code in _new_codes(new, new.file, live_functions(new.file)):
        name = function.__code__.co_qualname
        if not code and [*map(_meaning, old_codes[name])] != [*map(_meaning, new_codes[name])]:
            return f"It changes `{name}`, which has to be defined anew to get that code."
    return ""


def _meaning(code: types.CodeType) -> object:
    """What the code does, wherever it stands in its file."""
    constants = [_meaning(c) if type(c) is types.CodeType else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _outline(statements: list[ast.stmt]) -> list[str]:
    """The code that runs with the statements, or when an object of their classes is made."""
    found: list[str] = []
    for each in statements:
        if isinstance(each, _DEFINITIONS) and each.name != "__init__":
            found += map(ast.unparse, each.decorator_list)
            found.append(f"def {each.name}({ast.unparse(each.args)})")
        elif isinstance(each, (ast.ClassDef, *_DEFINITIONS)):
            found += [ast.unparse(each).partition(":\n")[0], *_outline(each.body)]
        else:
            found.append(ast.unparse(each))
    return found


def _added(old: Text, new: Text) -> list[ast.stmt]:
    """The top-level statements that only bring new names: imports, helpers and constants."""
    taken, added = _bound(old.tree.body), list[ast.stmt]()
    for statement in old.statements_added_in(new):
        bound, is_import = _bound([statement]), isinstance(statement, ast.Import | ast.ImportFrom)
        mentioned = {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
        sets_up_added = isinstance(statement, ast.Expr) and mentioned & (_bound(added) - taken)
        if is_import or sets_up_added or (bound and not bound & taken):
            added.append(statement)
    return added


def _bound(nodes: list[Any]) -> set[str]:
    """The names that `nodes` bind in the scope that they stand in."""
    found: set[str] = set()
    for each in nodes:
        if isinstance(each, (ast.ClassDef, *_DEFINITIONS)):
            found.add(each.name)
        elif isinstance(each, ast.alias):
            found.add(each.asname or each.name.partition(".")[0])
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            found.add(each.id)
        elif not isinstance(each, ast.comprehension):
            found |= _bound([*ast.iter_child_nodes(each)])
    return found - {"_", "*"}


def _codes_by_name(text: Text, file: str) -> dict[str, list[Any]]:
    module = compile(text.code, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found, codes = collections.defaultdict(list), [module]
    for code in codes:
        found[code.co_qualname].append(code)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found
