"""The user's values in a script, each as something that can be taken out of it.

An object is carried whole, since only a run shows which of its parts are read. A script is offered
only after the parts without which it still fails have been taken out.
"""

import ast
import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from jitlab.experiments.reduce.case import Case, Code
from jitlab.experiments.reduce.script import write
from jitlab.experiments.reduce.source_cases import Statements

_BLANK = "x"
"""It takes the place of a string. An empty one could turn a path into its parent's."""
_CALLED_UNNAMED = ("forward", "__call__")


class _Text(NamedTuple):
    """A part of a script that may hold values of the user's."""

    tree: ast.Module
    is_source: bool
    """The user wrote it. Otherwise it was written from a live value."""
    put: Callable[[Case, ast.Module], Case]
    name: str = ""
    """For an argument, the parameter that it is for."""


class Removal(NamedTuple):
    node: ast.AST
    new: ast.Constant | None
    """None deletes the node: a statement, a keyword, or the entry of a dict whose value it is."""
    name: str | None = None
    """The name by which code would read it. It is None for a string in the user's source."""


class CarriedValues:
    def __init__(self, case: Case) -> None:
        self._case, self._texts = case, list(_texts(case))
        self.removals = [each for text in self._texts for each in _removals(text)]

    def likely_unread(self) -> list[Removal]:
        """The removals of what no code names, and of each string that is not in the source."""
        code = [ast.parse(self._case.function.write(self._case.definitions).text)]
        code += [text.tree for text in self._texts if text.is_source]
        named = {*_CALLED_UNNAMED, *(name for tree in code for name in _names_read(tree))}
        named.discard("__init__")  # An object that is carried gets its attributes without it.
        return [each for each in self.removals if each.name is not None and each.name not in named]

    def without(self, removals: Collection[Removal]) -> Case:
        # Of several removals of one node, a deletion wins, and then None wins over a blank.
        ordered = sorted(
            removals, key=lambda each: (each.new is None, not (each.new and each.new.value))
        )
        changes = {id(each.node): each.new for each in ordered}
        case = self._case
        for text in self._texts:
            if any(id(node) in changes for node in ast.walk(text.tree)):
                case = text.put(case, ast.fix_missing_locations(_changed(text.tree, changes)))
        return case

    def statements_at(self, line: str) -> list[Removal]:
        """The removal of each statement in a function that begins with this line of the script."""
        trees = (text.tree for text in self._texts)
        inner = (n for tree in trees for top in tree.body for n in ast.walk(top) if n is not top)
        return [
            Removal(node, None)
            for node in inner
            if isinstance(node, ast.stmt)
            and ast.unparse(node).partition("\n")[0].replace('"', "'") == line.replace('"', "'")
        ]

    def strings(self) -> list[str]:
        trees = [text.tree for text in self._texts]
        trees.append(ast.parse(self._case.function.write(self._case.definitions).text))
        found = (node.value for tree in trees for node in ast.walk(tree) if _is_string(node))  # type: ignore[attr-defined]
        return list(dict.fromkeys(each if isinstance(each, str) else repr(each) for each in found))


def _texts(case: Case) -> Iterator[_Text]:
    if isinstance(function := case.function, Statements):

        def put_function(case: Case, tree: ast.Module) -> Case:
            definition = replace(function.definition, statements=tuple(tree.body))
            return replace(case, function=replace(function, definition=definition))

        yield _Text(ast.Module(list(function.definition.statements), []), True, put_function)
    for name, definition in write(case).definitions.items():
        if not definition.package:

            def put_definition(case: Case, tree: ast.Module, name: str = name) -> Case:
                new = replace(case.definitions[name], statements=tuple(tree.body))
                return replace(case, definitions={**case.definitions, name: new})

            tree = ast.Module(list(definition.statements), [])
            yield _Text(tree, bool(definition.file or definition.operator), put_definition)
    given = ((key, call[key]) for call in case.calls for key in function.keys)
    for key, code in dict.fromkeys(pair for pair in given if isinstance(pair[1], Code)):
        assert isinstance(code, Code)

        def put_argument(case: Case, tree: ast.Module, key: str = key, old: Code = code) -> Case:
            new = old._replace(text=ast.unparse(tree))
            calls = ({**call, key: new} if call[key] == old else call for call in case.calls)
            return replace(case, calls=tuple(calls))

        if isinstance(function, Statements):  # A graph's are numbers, and it reads each.
            yield _Text(ast.parse(code.text), False, put_argument, key)
    for number, setup in enumerate(case.setup):

        def put_setup(case: Case, tree: ast.Module, number: int = number) -> Case:
            old, code = case.setup[number], ast.unparse(tree)
            new = old._replace(code=code, what=old.what.replace(old.code, code))
            return replace(case, setup=(*case.setup[:number], new, *case.setup[number + 1 :]))

        yield _Text(ast.parse(setup.code), False, put_setup)
    # A backend or a pass may be an object, or a partial, that has values of its own.
    for name, option in (*case.options.items(), *case.options.get("options", {}).items()):

        def put_option(case: Case, tree: ast.Module, name: str = name) -> Case:
            new = {name: ast.unparse(tree)}
            new = new if name in case.options else {"options": case.options["options"] | new}
            return replace(case, options=case.options | new)

        if isinstance(option, str) and not (name in ("backend", "mode") and option[0] == "'"):
            yield _Text(ast.parse(option), False, put_option)


def _removals(text: _Text) -> Iterator[Removal]:
    for statement in text.tree.body:
        match statement:
            case ast.ClassDef():
                yield from _of_class(statement)
            case ast.FunctionDef() if text.is_source:
                yield from _of_function(statement)
            case ast.FunctionDef():
                yield from _of_maker(statement)
            case ast.Assign(targets=[ast.Name(id=name)]) if not text.is_source:
                yield from _of_value(statement.value, name)
            case ast.Expr() if text.name:
                yield from _of_value(statement.value, text.name)
            case ast.Assign() | ast.Expr() if not text.is_source:
                yield from _within(statement.value)
            case _:
                yield from _strings_in(statement)


def _of_class(node: ast.ClassDef) -> Iterator[Removal]:
    for member in node.body:
        match member:
            case ast.FunctionDef():
                yield Removal(member, None, member.name)
                yield from _of_function(member)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield Removal(member, None, name)
                yield from _of_value(member.value, name) if member.value else ()
            case _:
                yield from [] if isinstance(member, ast.Pass) else [Removal(member, None, "")]
                yield from _strings_in(member)


def _of_function(node: ast.FunctionDef) -> Iterator[Removal]:
    given = node.args
    pairs = [*zip(reversed(given.posonlyargs + given.args), reversed(given.defaults), strict=False)]
    for parameter, default in (*pairs, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
        yield from _of_value(default, parameter.arg) if default else ()
    for statement in node.body:
        yield from _strings_in(statement)


def _of_maker(node: ast.FunctionDef) -> Iterator[Removal]:
    """A function that was written to give an object its attributes, buffers and hooks."""
    for statement in node.body:
        match statement:
            case ast.Assign(targets=[ast.Attribute(attr=name)]):
                yield Removal(statement, None, name)
                yield from _within(statement.value)
            case ast.Expr(value=ast.Call(args=[*_, ast.Constant(value=str(name)), value])):
                yield Removal(statement, None, name)
                yield from _within(value)
            case ast.Expr(value=ast.Call(args=[hook])):
                yield from _within(hook)


def _of_value(node: ast.expr, name: str) -> Iterator[Removal]:
    if not (isinstance(node, ast.Constant) and node.value is None):
        yield Removal(node, ast.Constant(None), name)
    yield from _within(node)


def _within(node: ast.expr) -> Iterator[Removal]:
    match node:
        case ast.Constant() if _is_string(node):
            yield Removal(node, _blank(node), "")
        case ast.Dict():
            for key, value in zip(node.keys, node.values, strict=True):
                yield Removal(value, None, str(getattr(key, "value", "")))
                yield from _within(value)
        case ast.List() | ast.Tuple() | ast.Set():
            for item in node.elts:
                yield from _of_value(item, "")
        case ast.Call() if ast.unparse(node.func).startswith("torch."):
            # A stock layer or a seeded tensor has only sizes, but a container has other layers.
            parts = (part for each in node.args for part in ast.walk(each))
            for part in (each for each in parts if isinstance(each, ast.Call)):
                yield from [] if ast.unparse(part.func).startswith("torch.") else _within(part)
        case ast.Call():
            for argument in node.args:
                yield from _of_value(argument, "")
            for keyword in node.keywords:
                yield Removal(keyword, None, keyword.arg or "")
                yield from _of_value(keyword.value, keyword.arg or "")
        case ast.Attribute() | ast.Subscript():
            yield from _within(node.value)


def _strings_in(node: ast.AST) -> Iterator[Removal]:
    return (Removal(each, _blank(each)) for each in ast.walk(node) if _is_string(each))


def _is_string(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Constant) else None
    return isinstance(value, str | bytes) and len(value) > len(_BLANK)


def _blank(node: ast.AST) -> ast.Constant:
    return ast.Constant(_BLANK if isinstance(vars(node)["value"], str) else _BLANK.encode())


def _names_read(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                yield name
            case ast.Subscript(slice=ast.Constant(value=key)):
                yield from filter(None, [str(key)])


def _changed(node: ast.AST, changes: dict[int, ast.Constant | None]) -> ast.Module:
    """A copy of `node`, in which the nodes with these ids are replaced, or deleted for None."""

    def is_kept(part: object) -> bool:
        return changes.get(id(part), part) is not None or part is None

    def rebuilt(part: object) -> object:
        if isinstance(part, list):
            return [rebuilt(each) for each in part if is_kept(each)]
        if not isinstance(part, ast.AST):
            return part
        if new := changes.get(id(part)):
            return ast.copy_location(new, part)
        made = copy.copy(part)
        vars(made).update({name: rebuilt(value) for name, value in ast.iter_fields(part)})
        if isinstance(part, ast.Dict):
            entries = zip(part.keys, part.values, strict=True)
            vars(made)["keys"] = [rebuilt(key) for key, value in entries if is_kept(value)]
        if vars(made).get("body") == []:
            vars(made)["body"] = [ast.copy_location(ast.Pass(), part)]
        return made

    module = rebuilt(node)
    assert isinstance(module, ast.Module)
    return module
