"""Has edited text run in the place of the user's, for the length of a trial."""

import ast
import collections
import contextlib
import functools
import gc
import hashlib
import linecache
import types
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from jitlab.core.report.base import TRIAL_MARK
from jitlab.core.source import cells
from jitlab.core.source.edits import Text
from jitlab.core.torch_api.compiler_parts import redeclared


@contextlib.contextmanager
def filed(text: Text) -> Iterator[str]:
    """Yields a file name under which torch and jitlab find `text`'s lines."""
    file = f"{text.file}{TRIAL_MARK}{hashlib.sha256(text.code.encode()).hexdigest()[:8]})"
    lines = f"{text.code}\n".splitlines(keepends=True)
    linecache.cache[file] = (len(text.code), None, lines, file)
    if text.cell:
        cells.cells[file] = text.cell._replace(text=text.typed)
    try:
        yield file
    finally:
        linecache.cache.pop(file, None)
        cells.cells.pop(file, None)


@contextlib.contextmanager
def swapped(text: Text) -> Iterator[None]:
    """A block in which the live functions of `text`'s file have its code, and its new helpers."""
    with filed(text) as file, contextlib.ExitStack() as undo:
        new = _codes_by_name(compile(text.code, file, "exec"))
        old = _codes_by_name(compile(Text.read(text.file).code, file, "exec"))
        functions = [
            each
            for each in gc.get_objects()
            if type(each) is types.FunctionType and each.__code__.co_filename == text.file
        ]
        for function in functions:
            code, *namesakes = new[function.__code__.co_qualname] or [None]
            if code and not namesakes and code.co_freevars == function.__code__.co_freevars:
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        for namespace in {id(each.__globals__): each.__globals__ for each in functions}.values():
            for statement in text.tree.body:
                name = _added_name(statement)
                if name and name not in old and name not in namespace:
                    undo.callback(namespace.pop, name, None)
                    exec(compile(ast.Module([statement], []), file, "exec"), namespace)
        yield


def _codes_by_name(module: types.CodeType) -> dict[str, list[Any]]:
    found, codes = collections.defaultdict(list), [module]
    for code in codes:
        found[code.co_qualname].append(code)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found


def _added_name(statement: ast.stmt) -> str:
    """The name that a statement binds, if it is of a kind that a rewrite may add."""
    if isinstance(statement, ast.FunctionDef):
        return statement.name
    return "torch" if ast.unparse(statement) == "import torch" else ""


@functools.cache
def _lasting_scalar(name: str) -> torch.Tensor:
    """One tensor for all the calls, since Dynamo guards on which tensor an optimizer has."""
    return torch.zeros((), dtype=torch.float64)


_HELPERS = {"torch": torch, "redeclared": redeclared, "lasting_scalar": _lasting_scalar}
"""What the code of an assignment may use, besides the user's names."""


@contextlib.contextmanager
def assigned(assignments: dict[str, str], scope: MutableMapping[str, Any]) -> Iterator[None]:
    """A block in which each of these that exists has its new value."""
    with contextlib.ExitStack() as undo:
        for name, code in assignments.items():
            try:
                before = eval(name, {}, scope)
            except (NameError, AttributeError, LookupError):
                continue  # It is a local variable, which the edited text makes.
            statement = compile(f"{name} = __value", "<call>", "exec")
            undo.callback(exec, statement, {"__value": before}, scope)
            exec(
                statement,
                {"__value": eval(code, dict(_HELPERS), scope)},
                scope,
            )
        yield
