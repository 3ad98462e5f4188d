"""What a measuring magic measures: a call whose arguments are ready made, or all of its code."""

import ast
import contextlib
import types
from collections.abc import Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from jitlab.core.source import cells, locations
from jitlab.core.targets.target import find
from jitlab.core.torch_api import compiled_calls, entrances
from jitlab.core.trials.state.reach import Reach
from jitlab.core.trials.state.snapshot import Snapshot
from jitlab.magics._statements import as_call
from jitlab.magics.calls import ParsedCall, parse_call


def read_line(
    shell: InteractiveShell, text: str, names: Mapping[str, Any], needs_arguments: bool = False
) -> ParsedCall:
    """The call for a line magic's `text`. `names` are variables that hide the user's own.

    In `f(torch.randn(n))` the argument is an input, and is made once. In `loss(net(x), y)` it is
    the work, so the whole line is measured.
    """
    expression = _expression(text)
    # A bare `model.forward` computes nothing, and `parse_call` says so.
    if needs_arguments or (
        isinstance(expression, ast.Name | ast.Attribute) and _is_a_path(expression)
    ):
        return parse_call(shell, text, names)
    line, cell = _place()
    whole = as_call(text, shell.user_global_ns, names, line, cell)
    scope = {**shell.user_global_ns, **names}
    if not isinstance(expression, ast.Call) or _is_all_work(expression, scope):
        return whole
    if not any(isinstance(n, ast.Call) for n in ast.walk(expression) if n is not expression):
        return parse_call(shell, text, names)
    # A helper among the arguments may hide compiled code, and only running it shows that.
    before, reached = Snapshot(Reach([("", whole[0]), ("", whole[1])])), []
    with compiled_calls.all_eager(), entrances.watched(lambda *_: reached.append(True)):
        call = parse_call(shell, text, names)
    if not reached:
        return call
    before.restore()
    return whole


def read_cell(shell: InteractiveShell, body: str, names: Mapping[str, Any]) -> ParsedCall:
    """The call for a cell magic's `body`."""
    _, cell = _place()
    code = body.lstrip("\n")
    header = (
        cell.text[: cell.text.rfind(code.rstrip())] if cell and code.rstrip() in cell.text else "\n"
    )
    source = cells.numbered_as_typed(code, shell.transform_cell(code))
    return as_call(source, shell.user_global_ns, names, header.count("\n") + 1, cell)


def _place() -> tuple[int, cells.Cell | None]:
    """The line of the running magic in its cell."""
    location = locations.locate(locations.current_stack())
    cell = cells.cell_of(location.file) if location else None
    return (location.line, cell._replace(lines=())) if location and cell else (1, None)


def _expression(text: str) -> ast.expr | None:
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        return None  # It may be a statement.


def _is_all_work(call: ast.Call, scope: dict[str, Any]) -> bool:
    """Whether the outermost call only finishes what the rest of the expression computes."""
    if isinstance(call.func, ast.Attribute) and not _is_a_path(call.func):
        return True
    nested = (node for node in ast.walk(call) if isinstance(node, ast.Call) and node is not call)
    callee, inner = _value(call.func, scope), [_value(node.func, scope) for node in nested]
    if any(map(_is_compiled, inner)):
        return True
    if _is_compiled(callee):
        return False
    runs_a_module = any(isinstance(each, torch.nn.Module) for each in inner)
    return runs_a_module or (_is_torchs(callee) and any(map(_is_users, inner)))


def _is_compiled(value: Any) -> bool:
    return bool(find(value) or entrances.entrance_of(value))


def _is_a_path(node: ast.expr) -> bool:
    """Whether `node` only looks something up, as `model.layers[0].forward` does."""
    if isinstance(node, ast.Subscript):
        return _is_a_path(node.value) and not any(isinstance(n, ast.Call) for n in ast.walk(node))
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_a_path(node.value)
    )


def _value(node: ast.expr, scope: dict[str, Any]) -> Any:
    """What a path refers to. Evaluating the call proper reports one that refers to nothing."""
    with contextlib.suppress(NameError, AttributeError, LookupError, TypeError):
        return eval(ast.unparse(node), scope) if _is_a_path(node) else None
    return None


def _is_users(value: Any) -> bool:
    is_python = isinstance(value, types.FunctionType | types.MethodType)
    return is_python and not locations.is_library(value.__code__.co_filename)


def _is_torchs(value: Any) -> bool:
    module = type(value).__module__ if isinstance(value, torch.nn.Module) else None
    return str(module or getattr(value, "__module__", "")).partition(".")[0] == "torch"
