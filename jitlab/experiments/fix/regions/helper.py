"""A region as a function, which is handed the values that it reads."""

import ast
import keyword
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jitlab.core.source.edits import Text, indented
from jitlab.core.torch_api.tensor_internals import has_plain_storage
from jitlab.experiments.fix.regions.region import Region
from jitlab.experiments.fix.regions.visits import Visit
from jitlab.experiments.fix.rewrites import names
from jitlab.repairs.operands import CONSTANTS

PREFIXES = ("_constant_in", "_eager_in")
_FAILED = object()
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
_OF_A_FORM = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_cuda")


class Unfit(Exception):
    """The region cannot be moved in this way. Its text is a whole sentence on why."""


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict, torch.Size):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with each of its `leaves` changed, in their order."""
    if type(value) is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return type(value)([mapped(each, change) for each in value])
    return change(value)


def is_plain(value: Any) -> bool:
    return all(type(each) in (*CONSTANTS, int) for each in leaves(value))


def _is_data(value: Any) -> bool:
    return all(
        is_plain(each) or isinstance(each, torch.nn.Module) or has_plain_storage(each)
        for each in leaves(value)
    )


class Helper(ast.NodeTransformer):
    """Attributes are read by the caller, where Dynamo guards them and knows their newest values."""

    def __init__(
        self,
        region: Region,
        visits: Sequence[Visit],
        lasting: Callable[[object], bool] | None,
        compiled: Mapping[str, str] = {},
    ) -> None:
        """Objects for which `lasting` holds are handed over as they are. With None, it is handed
        only plain values, the shapes of tensors among them. The caller computes each tensor whose
        code is in `compiled`, which may have a name for it."""
        self.region, self.visits, self._lasting, self._compiled = region, visits, lasting, compiled
        function = region.first.scope
        assert isinstance(function, ast.FunctionDef)
        self.name = names.of_helper(PREFIXES[bool(lasting)], region.first, region.text)
        self.arguments: dict[str, str] = {}
        """The code of each, by its parameter."""
        self._locals = {*names.parameters(function), *names.bound(function), *visits[0].variables}
        self._own = {*names.bound(*region.nodes), *(n.arg for n in self._all(ast.arg))}
        for name in sorted(region.inputs() & self._own & self._locals):
            self._hand_over(name, name)
        self.body = [self.visit(each) for each in region.body()]

    def _all(self, kind: Any) -> Iterator[Any]:
        return (n for each in self.region.nodes for n in ast.walk(each) if isinstance(n, kind))

    def visit(self, node: ast.AST) -> Any:
        is_read = not isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.expr) and is_read and self._is_handed_over(node):
            return ast.Name(self._parameter(node), ast.Load())
        return self.generic_visit(node)

    def _is_handed_over(self, node: ast.expr) -> bool:
        code, path = ast.unparse(node), _path(node)
        if code in self._compiled and not self._own.intersection(names.read(node)):
            return all(map(has_plain_storage, self._values(code)))
        if path is None or path[0] in self._own:
            return False
        is_local, values = path[0] in self._locals, self._values(code)
        earlier = [each for step in path[:-1] for each in self._values(step)]
        if any(isinstance(each, torch.Tensor) for each in earlier):
            return self._lasting is None and _is_of_form(node) and all(map(is_plain, values))
        if not is_local and any(isinstance(each, _CODE) for each in (*earlier, *values)):
            return False
        if code == path[0] and is_local:
            return True
        # A copy of a global container would hide a change to it.
        is_copied = not is_local and any(type(each) in (list, dict) for each in values)
        return not is_copied and all(map(_is_data if self._lasting else is_plain, values))

    def _parameter(self, node: ast.expr) -> str:
        code = ast.unparse(node)
        if known := next((name for name, each in self.arguments.items() if each == code), None):
            return known
        name = code
        if not code.isidentifier():
            name = self._compiled.get(code) or "_".join(re.findall(r"\w+", code)[-2:])
            name = name.removeprefix("self_")
            taken = {*self.arguments, *self._own, *names.read(*self.region.nodes)}
            while name in taken or keyword.iskeyword(name) or not name.isidentifier():
                name = f"the_{name}"
        self._hand_over(name, code)
        return name

    def _hand_over(self, name: str, code: str) -> None:
        for part in (part for value in self._values(code) for part in leaves(value)):
            if part is _FAILED:
                raise Unfit(f"`{code}` does not always have a value there.")
            is_fit = self._lasting and (_is_data(part) or self._lasting(part))
            if not (is_plain(part) or is_fit):
                raise Unfit(f"An operator cannot be given `{code}` ({type(part).__name__}).")
        self.arguments[name] = code

    def _values(self, code: str) -> list[Any]:
        return [_value(code, each) for each in self.visits]

    def given(self, visit: Visit) -> tuple[Any, ...]:
        return tuple(_value(code, visit) for code in self.arguments.values())

    def definition(self, body: Sequence[ast.stmt] = ()) -> str:
        lines = "\n".join(ast.unparse(ast.fix_missing_locations(n)) for n in body or self.body)
        return f"def {self.name}({', '.join(self.arguments)}):\n{indented(lines)}\n"

    def function(self, body: Sequence[ast.stmt] = ()) -> Callable[..., Any]:
        made: dict[str, Any] = {}
        code = compile(self.definition(body), self.region.text.file, "exec")
        exec(code, self.visits[0].globals, made)
        return made[self.name]  # type: ignore[no-any-return]

    def written(self, decorator: str) -> Text:
        """The text in which a call of the decorated helper stands in the region's place."""
        region, text = self.region, self.region.text
        call = region.becomes(f"{self.name}({', '.join(self.arguments.values())})")
        definition = f"@{decorator}\n{self.definition()}\n"
        above = text.before(text.outermost(region.statement), definition)
        return text.edited([call, above]).with_preamble("import jitlab.repairs")


def _path(node: ast.expr) -> list[str] | None:
    """The code of each step of a lookup such as `self.sizes[0]` or `x.size(1)`, from its name."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Call(ast.Name("len"), [inner], []) | ast.Attribute(inner):
            before = _path(inner)
        case ast.Subscript(inner, index) if not names.read(index):
            before = _path(inner)
        case ast.Call(ast.Attribute(inner, "size" | "dim" | "numel"), args):
            before = None if names.read(*args) else _path(inner)
        case _:
            return None
    return before and [*before, ast.unparse(node)]


def _is_of_form(node: ast.expr) -> bool:
    return not names.words(node).isdisjoint((*_OF_A_FORM, "len"))


def _value(code: str, visit: Visit) -> Any:
    try:
        return eval(code, visit.globals, visit.variables)
    except Exception:  # A side of a branch that was not taken may read what does not exist.
        return _FAILED
