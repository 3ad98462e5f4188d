"""The arguments of `jit`, written as a `%%jit` line, as Python, and into the user's source."""

import ast
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jitlab.core.source.edits import Splice, Text
from jitlab.core.source.syntax import Spot
from jitlab.core.torch_api.options import for_torch, settings_of
from jitlab.core.trials.subject import Options

_TABLES = {"options": "-o", "settings": "--set"}
_JIT_LINE = re.compile(r"^[ \t]*%%jit\b.*", re.MULTILINE)


def merged(options: Options, changes: Options) -> Options:
    """`options` with `changes`. The entries of `options` and `settings` are added to."""
    tables = {key: (options.get(key) or {}) | changes[key] for key in _TABLES if key in changes}
    return options | changes | tables


def code_of(value: Any) -> str:
    """`value` as Python. A function goes by its name."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{code_of(k)}: {code_of(v)}" for k, v in value.items()) + "}"
    if isinstance(value, set) and value:
        return "{" + ", ".join(sorted(map(code_of, value))) + "}"
    if not callable(value):
        return (
            repr(value).replace("'", '"')
            if isinstance(value, str) and value.isidentifier()
            else repr(value)
        )
    named = value if hasattr(value, "__qualname__") else type(value)
    module = named.__module__.lstrip("_")
    return (
        named.__qualname__ if module in ("builtins", "main__") else f"{module}.{named.__qualname__}"
    )


def flags_of(options: Options) -> list[str]:
    """The words of a `%%jit` line that give these options."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _TABLES:
            for key, each in (value or {}).items():
                shown = each if isinstance(each, str) and each.isidentifier() else code_of(each)
                words += [_TABLES[name], shlex.quote(f"{key}={shown}")]
        elif value is True:
            words.append(flag)
        elif value is False and name == "dynamic":
            words.append("--no-dynamic")
        elif value:
            words += [flag, value if isinstance(value, str) else code_of(value).rpartition(".")[2]]
    return words


def keywords_of(options: Options) -> list[str]:
    return [f"{name}={code_of(value)}" for name, value in options.items()]


def plain_torch(options: Options) -> tuple[list[str], list[str]]:
    """The statements, and then the arguments of `torch.compile`, that do as `jit` would."""
    statements = [f"{name} = {code_of(value)}" for name, value in settings_of(options).items()]
    text = " ".join(statements)
    modules = dict.fromkeys(
        re.findall(r"\b(torch\._\w+\.config|[\w.]+\._config|warnings|logging)\.", text)
    )
    return [*(f"import {each}" for each in modules), *statements], keywords_of(for_torch(options))


def with_jit_line(text: Text, options: Options, names: list[str]) -> Text | None:
    """A `%%jit` cell with `options` added and `--fix` gone. Any `names` replace its targets."""
    if not (text.cell and (found := _JIT_LINE.search(text.typed))):
        return None
    line, hashed, comment = found[0].partition(" #")
    line = re.sub(r"\s+--fix\b", "", line.rstrip())
    for name in options.keys() - _TABLES.keys():
        value = r"[= ]\S+" if name in ("backend", "mode") else ""
        line = re.sub(rf"\s+--(no-)?{name.replace('_', '-')}{value}", "", line)
    if names:
        line = re.sub(r"(?<=%%jit)(\s+[A-Za-z_][\w.]*)*", " " + " ".join(names), line, count=1)
    line = " ".join([line, *flags_of(options)]) + hashed + comment
    return replace(text, typed=text.typed[: found.start()] + line + text.typed[found.end() :])


def compile_calls(text: Text) -> Iterator[Spot]:
    """The calls of `jit` and `compile`, and their uses as bare decorators."""
    for spot in text.spots():
        node, parent = spot.node, spot.ancestors[0]
        is_bare = node in getattr(parent, "decorator_list", ()) and _compiler(node)
        if is_bare or (isinstance(node, ast.Call) and _compiler(node.func)):
            yield spot


def with_arguments(
    text: Text, options: Options, line: int | None = None, has_plain_parts: bool = False
) -> Text:
    """`text` with `options` given to its calls of `jit` and `compile`, or to those on `line`.

    `has_plain_parts` has the settings written even if another file calls `torch.compile`.
    """
    splices = []
    for node, ancestors in compile_calls(text):
        assert isinstance(node, ast.expr)
        last = max(node.end_lineno or 0, getattr(ancestors[0], "lineno", 0))
        if line is None or node.lineno <= line <= last:
            is_plain = _compiler(getattr(node, "func", node)) == "compile"
            splices += keyword_splices(text, node, for_torch(options) if is_plain else options)
            has_plain_parts |= is_plain
    if has_plain_parts and (statements := plain_torch(options)[0]):
        imports = [n for n in text.tree.body if isinstance(n, ast.Import | ast.ImportFrom)]
        # The script may have set variables of the environment that torch reads on import.
        anchor = [n for n in imports if re.search(r"\btorch\b", ast.unparse(n))][:1] or imports[:1]
        added = "\n".join(statements)
        splices.append(
            text.after(anchor[0], added) if anchor else text.before(text.tree.body[0], added)
        )
    return text.edited(splices)


def _compiler(node: ast.AST) -> str:
    """ "jit" or "compile" if `node` names one of them, and else nothing."""
    found = isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(
        r"(?:jitlab\.)?(jit)|(?!re\.|regex\.)[\w.]+\.(compile)", ast.unparse(node)
    )
    return (found[1] or found[2]) if found else ""


def keyword_splices(text: Text, node: ast.expr, options: Options) -> list[Splice]:
    if not isinstance(node, ast.Call):
        called = f"{text.of(node)}({', '.join(keywords_of(options))})"
        return [text.instead_of(node, called)] if options else []
    splices, rest = [], dict(options)
    for keyword in (each for each in node.keywords if each.arg in options):
        new = code_of(rest.pop(str(keyword.arg)))
        new = f"{text.of(keyword.value)} | {new}" if keyword.arg in _TABLES else new
        splices.append(text.instead_of(keyword.value, new))
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    if rest and given:
        end = max(text.instead_of(each, "").end for each in given)
        splices.append(Splice(end, end, "".join(f", {each}" for each in keywords_of(rest))))
    elif rest:
        splices.append(
            text.instead_of(node, f"{text.of(node.func)}({', '.join(keywords_of(rest))})")
        )
    return splices
