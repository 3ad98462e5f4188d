"""Has edited text run in the place of the code that is loaded."""

import ast
import collections
import contextlib
import gc
import hashlib
import linecache
import types
from collections.abc import Iterator
from typing import Any

from jitlab.core.report.base import TRIAL_MARK, original_file
from jitlab.core.source import cells
from jitlab.core.source.edits import Text

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ABSENT = object()
_installed: dict[str, tuple[Text, contextlib.ExitStack]] = {}


def loaded_text(file: str) -> Text:
    """The text whose code the functions of `file` have now."""
    return _installed[file][0] if file in _installed else Text.read(file)


def install(text: Text) -> None:
    """Give the live functions of `text`'s file its code for good."""
    if earlier := _installed.pop(text.file, None):
        earlier[1].close()
    with contextlib.ExitStack() as stack:
        stack.enter_context(stack.enter_context(prepared(text)).in_place())
        _installed[text.file] = text, stack.pop_all()


@contextlib.contextmanager
def prepared(text: Text) -> Iterator["Swap"]:
    """A block in which torch and jitlab find `text`'s lines, under a file name of their own."""
    file = f"{text.file}{TRIAL_MARK}{hashlib.sha256(text.code.encode()).hexdigest()[:8]})"
    with contextlib.ExitStack() as undo:
        if file not in linecache.cache:  # Otherwise it is installed, or an outer block has it.
            lines = f"{text.code}\n".splitlines(keepends=True)
            linecache.cache[file] = (len(text.code), None, lines, file)
            undo.callback(linecache.cache.pop, file, None)
            if text.cell:
                cells.cells[file] = text.cell._replace(text=text.typed)
                undo.callback(cells.cells.pop, file, None)
        yield Swap(text, file)


class Swap:
    """The new code of a file's live functions, and the new names that it uses."""

    def __init__(self, text: Text, file: str) -> None:
        self.file = file
        functions = [
            each
            for each in gc.get_objects()
            if type(each) is types.FunctionType
            and original_file(each.__code__.co_filename) == text.file
        ]
        new = _codes_by_name(compile(text.code, file, "exec", dont_inherit=True))
        self._codes: list[tuple[types.FunctionType, types.CodeType]] = []
        for function in functions:
            code, *namesakes = new[function.__code__.co_qualname] or [None]
            if code and not namesakes and code.co_freevars == function.__code__.co_freevars:
                self._codes.append((function, code))
        added = _added(loaded_text(text.file), text)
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
    return ""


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
    known, taken = set(map(ast.dump, old.tree.body)), _bound(old.tree.body)
    added: list[ast.stmt] = []
    for statement in (each for each in new.tree.body if ast.dump(each) not in known):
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


def _codes_by_name(module: types.CodeType) -> dict[str, list[Any]]:
    found, codes = collections.defaultdict(list), [module]
    for code in codes:
        found[code.co_qualname].append(code)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found
