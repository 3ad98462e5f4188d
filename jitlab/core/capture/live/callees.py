"""The functions that the source of a frame calls, looked up without running any of them."""

import ast
import inspect
import types
from dis import Positions
from typing import Any

import torch

from jitlab.core.capture.live.operands import MISSING, attribute, full_name, value_of
from jitlab.core.source import syntax
from jitlab.core.source.locations import is_library
from jitlab.core.source.roles import Callee, Calls
from jitlab.core.torch_api.traced_frames import TracedFrame

_DEEPEST = 3


class FrameCalls(Calls):
    def __init__(self, frame: TracedFrame, depth: int = 0) -> None:
        self._frame, self._depth = frame, depth

    def name(self, call: ast.Call) -> str:
        function = value_of(call.func, self._frame)
        return "" if function is MISSING else full_name(function)

    def entered(self, call: ast.Call) -> Callee | None:
        function, owner = self._function_and_owner(call)
        if type(function) is not types.FunctionType or self._depth == _DEEPEST:
            return None
        function = inspect.unwrap(function)
        if (definition := _definition(code := function.__code__)) is None:
            return None
        names = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
        variables = {names.pop(0): owner} if names and owner is not MISSING else {}
        given = dict(zip(names, call.args, strict=False))
        given |= {each.arg: each.value for each in call.keywords if each.arg}
        frame = TracedFrame(code, Positions(), variables, function.__globals__)
        return Callee(definition, given, FrameCalls(frame, self._depth + 1))

    def _function_and_owner(self, call: ast.Call) -> tuple[Any, Any]:
        """The owner is what a method gets as `self`, and `MISSING` for any other function."""
        function = value_of(call.func, self._frame)
        if issubclass(type(function), torch.nn.Module):
            return attribute(function, "forward"), function
        if not isinstance(call.func, ast.Attribute):
            return function, MISSING
        owner = value_of(call.func.value, self._frame)
        is_method = inspect.getattr_static(type(owner), call.func.attr, None) is function
        return function, owner if is_method else MISSING


def _definition(code: types.CodeType) -> ast.FunctionDef | None:
    tree = None if is_library(code.co_filename) else syntax.tree_of(code.co_filename)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return node
    return None
