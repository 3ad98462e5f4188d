"""The source of the user's functions and classes, and the names that it reads."""

import ast
import functools
import linecache
import re
import symtable
import sys
import types
from typing import Any

from jitlab.core.source import syntax
from jitlab.core.source.cells import cell_files
from jitlab.core.source.locations import is_library
from jitlab.experiments.reduce.definitions import Unwritable


def holds_users_code(value: Any, depth: int = 3) -> bool:
    """Whether `value` is a function of the user's, or a wrapper around one."""
    if type(value) in (staticmethod, classmethod):
        return holds_users_code(value.__func__, depth)
    if type(value) is functools.partial:
        return holds_users_code(value.func, depth)
    if type(value) is not types.FunctionType:
        return False
    file = value.__code__.co_filename
    if not is_library(file) and linecache.getlines(file):  # A dataclass's methods have no file.
        return True
    return depth > 0 and any(
        holds_users_code(each, depth - 1) for each in closure_of(value).values()
    )


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def function_source(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    tree = syntax.tree_of(code.co_filename)
    spans = {(line, start, end) for line, _, start, end in code.co_positions() if end}
    start, found = (code.co_firstlineno, code.co_name), list[ast.Lambda]()
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno == min([node.lineno, *(d.lineno for d in node.decorator_list)]):
                return node
        elif isinstance(node, ast.Lambda) and (node.lineno, "<lambda>") == start:
            found.append(node)
    # Of several lambdas on a line, it is the one whose body its instructions point at.
    bodies = [(n.body.lineno, n.body.col_offset, n.body.end_col_offset) for n in found]
    exact = [node for node, body in zip(found, bodies, strict=True) if body in spans]
    if exact or len(found) == 1:
        return (exact or found)[0]
    raise Unwritable(f"The source of `{code.co_qualname}` cannot be read.")


def class_source(kind: type, methods: list[Any]) -> tuple[ast.ClassDef, str]:
    """A class does not know its own line, but its methods do."""
    own = [each.__code__ for each in methods]
    files = [code.co_filename for code in own] or [
        getattr(sys.modules.get(kind.__module__), "__file__", ""),
        *reversed(cell_files()),
    ]
    lines = [code.co_firstlineno for code in own]
    for file in files:
        nodes = ast.walk(syntax.tree_of(file) or ast.Pass())
        for node in (n for n in nodes if isinstance(n, ast.ClassDef) and n.name == kind.__name__):
            is_around = any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
            if is_around or not lines:
                return node, file
    raise Unwritable(f"The source of the class `{kind.__name__}` cannot be read.")


def strip_annotations(node: ast.AST) -> None:
    """Remove docstrings and functions' annotations, which would only need more definitions."""
    for each in ast.walk(node):
        if isinstance(each, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(each):
            each.body = each.body[1:] or [ast.copy_location(ast.Pass(), each)]
        if isinstance(each, ast.FunctionDef):
            each.returns = None
        elif isinstance(each, ast.arg):
            each.annotation = None


def free_names(node: ast.AST) -> list[str]:
    """The names that `node` reads from outside itself."""
    text = ast.unparse(node)
    declared = [n for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for n in each.names]
    text = re.sub(r"(?m)^(\s*)nonlocal ", r"\1global ", text)
    tables, names = [symtable.symtable(text, "<source>", "exec")], list(declared)
    for table in tables:
        tables += table.get_children()
        symbols = (each for each in table.get_symbols() if each.is_global())
        names += [s.get_name() for s in symbols if s.is_referenced() or table is not tables[0]]
    return [name for name in dict.fromkeys(names) if name != "__builtins__"]
