"""Writes live values as source: constants, torch's objects, and the user's own code."""

import ast
import copy
import enum
import functools
import inspect
import math
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from jitlab.core.targets.target import find
from jitlab.core.torch_api import compiled_calls, extensions
from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.code_names import is_users
from jitlab.experiments.reduce import library_names, objects, operands, registrations
from jitlab.experiments.reduce.definitions import OPERATOR, Definition, Unwritable, unused
from jitlab.experiments.reduce.users_code import (
    class_source,
    closure_of,
    free_names,
    function_source,
    holds_users_code,
    strip_annotations,
)

RESERVED = ("torch", "f", "fn", "run", "out", "values", "expected", "actual", "compiled")
"""The names that every script may use for its own ends."""
_ATOMS = (type(None), bool, int, complex, bytes, range, type(...))
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.Size, torch.qscheme)
_CANNOT = "cannot be written in a script"


class Carrier:
    """Gives an expression for a value, and collects the definitions that the expression needs."""

    def __init__(self) -> None:
        self.definitions: dict[str, Definition] = {}
        self.left_out: list[str] = []
        """Why some names that carried code mentions have no definition."""
        self.replaced = ""
        """While a replacement for a part of torch is written, the expression for that part."""
        self._names: dict[tuple[int, str], str] = {}
        self._held: list[Any] = []
        """What `_names` has the id of."""

    def spell(self, value: Any) -> str:
        """An expression for `value`."""
        if object_members.is_stand_in(value):
            raise Unwritable(f"A `{value.__class__.__name__}` {_CANNOT}.")
        if (plain := self._literal(value)) is not None:
            return plain
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if operator := extensions.operator_name(value):
            self._define(operator)
        if type(value).__name__ == "PatternMatcherPass":
            return self._pattern_pass(value)
        if path := extensions.operator_path(value):
            return path
        if isinstance(value, staticmethod | classmethod):
            return f"{type(value).__name__}({self.spell(value.__func__)})"
        if isinstance(value, functools.partial):
            given = self.arguments((value.func, *value.args), value.keywords)
            return f"{self.spell(functools.partial)}({given})"
        if isinstance(value, types.MethodType) and not library_names.path_of(value):
            return f"{self.spell(value.__self__)}.{value.__name__}"
        if isinstance(value, enum.Enum | torch.Tag):
            return f"{self.spell(type(value))}.{value.name}"
        module, path = library_names.path_of(value) or ("", "")
        if module == "builtins":
            return path
        if module == "torch.nn.functional":
            return f"{self.bind('F', torch.nn.functional)}.{path}"
        if module and library_names.is_loaded_by_torch(module):
            return f"{module}.{path}"
        if module:
            first, dot, rest = path.partition(".")
            return self.bind(first, getattr(sys.modules[module], first)) + dot + rest
        if _uncompiled(value) is not value:
            return self.spell(_uncompiled(value))
        is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType)
        if not (is_code or extensions.is_custom_definition(value)):
            return self._instance(value)
        name = getattr(value, "__name__", "").strip("<>_") or "function"
        return self.bind("function" if name == "lambda" else name.rpartition(".")[2], value)

    def arguments(self, args: Any, kwargs: Any) -> str:
        keywords = (f"{key}={self.spell(each)}" for key, each in kwargs.items())
        return ", ".join([*map(self.spell, args), *keywords])

    def bind(self, name: str, value: Any) -> str:
        """The variable that holds `value` in the script. It is `name`, unless that is taken."""
        if value is torch:
            return "torch"
        value = _uncompiled(value)
        if type(value).__name__ == "PatternMatcherPass":
            return self._pattern_pass(value)
        if operator := extensions.is_custom_definition(value) and extensions.operator_name(value):
            return self._operator(operator)
        is_code = inspect.isfunction(value) or isinstance(value, type)
        key = (id(value), "" if is_code else name)
        if key not in self._names:
            name = self._reserve(key, name, value)
            try:
                self.definitions[name] = self._definition(name, value)
            except Unwritable:
                del self._names[key]
                raise
        return self._names[key]

    def _reserve(self, key: tuple[int, str], name: str, value: Any) -> str:
        self._held.append(value)
        self._names[key] = unused(name, [*RESERVED, *self._names.values()])
        return self._names[key]

    def _literal(self, value: Any) -> str | None:
        kind = type(value)
        if kind in _ATOMS or kind is str or isinstance(value, _CONSTANTS):
            return "..." if value is ... else repr(value)
        if isinstance(value, float):
            sign = "-" if value < 0 else ""
            return repr(float(value)) if math.isfinite(value) else f"{sign}torch.{abs(value)}"
        if kind is torch.device:
            return f"torch.device({str(value)!r})"
        if kind is slice:
            return f"slice({self.arguments((value.start, value.stop, value.step), {})})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self.spell(kind)}({self.arguments(value, {})})"
        if kind is tuple:
            return f"({self.arguments(value, {})}{',' if len(value) == 1 else ''})"
        if kind is list or kind.__name__ == "immutable_list":
            return f"[{self.arguments(value, {})}]"
        if kind in (set, frozenset):
            members = f"{{{', '.join(sorted(map(self.spell, value)))}}}" if value else ""
            return members if members and kind is set else f"{kind.__name__}({members})"
        if kind is dict or kind.__name__ in ("immutable_dict", "OrderedDict"):
            items = (f"{self.spell(key)}: {self.spell(each)}" for key, each in value.items())
            return f"{{{', '.join(items)}}}"
        if kind.__module__ == "numpy" and getattr(value, "size", math.inf) <= 32:
            numpy = self.bind("np", sys.modules["numpy"])
            made = f"{numpy}.array({self.spell(value.tolist())}, {str(value.dtype)!r})"
            return made if kind.__name__ == "ndarray" else f"{made}[()]"
        return None

    def _tensor(self, tensor: torch.Tensor) -> str:
        if not operands.is_plain(tensor):
            kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
            raise Unwritable(f"A `{kind}` that is not a plain tensor {_CANNOT}.")
        code = operands.seeded(tensor.detach())
        if isinstance(tensor, torch.nn.Parameter):
            return f"torch.nn.Parameter({code}{'' if tensor.requires_grad else ', False'})"
        return f"{code}.requires_grad_()" if tensor.requires_grad else code

    def _instance(self, value: Any) -> str:
        """An object is made by a call of its class, or else by a function that sets its state."""
        if call := objects.constructor_call(value, self.spell):
            return call
        key = (id(value), "maker")
        if key not in self._names:
            word = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(value).__name__).lower().strip("_")
            if not objects.has_plain_state(value):
                raise Unwritable(f"A `{type(value).__name__}` {_CANNOT}.")
            name = self._reserve(key, f"make_{word}", value)
            body = "\n    ".join(objects.making(value, self.spell, self._leniently))
            self.definitions[name] = Definition.of(f"def {name}():\n    {body}")
        return f"{self._names[key]}()"

    def _leniently(self, what: str, write: Callable[[], str]) -> str | None:
        """The fault may not need this value. If it does, no script fails, and this says why."""
        try:
            return write()
        except Unwritable as error:
            self.left_out.append(f"`{what}` was left out. {error}")
            return None

    def _definition(self, name: str, value: Any) -> Definition:
        if isinstance(value, types.ModuleType) and not extensions.operator_path(value):
            if not library_names.is_installed(value.__name__):
                raise Unwritable(f"The module `{value.__name__}` is not installed as a library.")
            return Definition.of(f"import {value.__name__}{_as(value.__name__, name)}")
        is_atom = type(value) in (*_ATOMS, str, float, tuple) or extensions.operator_path(value)
        if not is_atom and (found := library_names.path_of(value, name)):
            module, path = found
            if path.isidentifier() and module in sys.modules:
                return Definition.of(f"from {module} import {path}{_as(path, name)}")
        elif isinstance(value, type):
            return self._class(name, value)
        elif inspect.isfunction(value) and is_users(value):
            return self.function_definition(name, value)
        elif inspect.isroutine(value) and not isinstance(value, types.MethodType):
            return self._made_by_a_library(name, value)
        return Definition.of(f"{name} = {self.spell(value)}")

    def _made_by_a_library(self, name: str, function: Any) -> Definition:
        """A function that has no name of its own: a decorator's, a factory's or a table's."""
        inner = inspect.unwrap(function)
        if lowering := extensions.registered_lowering(function):
            inner = None
        is_own = inspect.isfunction(inner) and is_users(inner)
        if is_own and getattr(function_source(inner), "decorator_list", None):
            return self.function_definition(name, inner, is_decorated=True)
        if not (holds_users_code(function) and not lowering):
            for slot in extensions.slots():
                if slot.value is function and slot.kind != "function":
                    return Definition.of(f"{name} = {self.place_of(slot)}")
            if self.replaced:
                return Definition.of(f"{name} = {self.replaced}")
        code = getattr(function, "__code__", None)
        maker = getattr(code, "co_qualname", "").partition(".<locals>.")[0]
        if inspect.isfunction(factory := getattr(function, "__globals__", {}).get(maker)):
            held = closure_of(function)
            given = {k: held[k] for k in inspect.signature(factory).parameters if k in held}
            return Definition.of(f"{name} = {self.spell(factory)}({self.arguments((), given)})")
        raise Unwritable(f"The function `{name}` {_CANNOT}.")

    def place_of(self, slot: extensions.Slot) -> str:
        """The expression for a place in the compiler, to be read or assigned."""
        module = sys.modules[slot.module]
        if not slot.owner:
            return f"{self.bind(slot.module.rpartition('.')[2], module)}.{slot.key}"
        key = (id(getattr(module, slot.owner)), "" if slot.kind == "function" else slot.owner)
        if key not in self._names:
            name = self._reserve(key, slot.owner, None)
            code = f"from {slot.module} import {slot.owner}{_as(slot.owner, name)}"
            self.definitions[name] = Definition.of(code)
        item = f".{slot.key}" if slot.kind == "function" else f"[{self.spell(slot.key)}]"
        return self._names[key] + item

    def function_definition(
        self, name: str, function: Any, is_decorated: bool = False
    ) -> Definition:
        node = copy.deepcopy(function_source(function))
        strip_annotations(node)
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = name, node.decorator_list if is_decorated else []
        self._carry_names(node, function.__globals__, closure_of(function))
        # A default is a value, and the names that it was written with may be gone.
        node.args.defaults = [_parsed(self.spell(each)) for each in function.__defaults__ or ()]
        defaults = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            _parsed(self.spell(defaults[each.arg])) if each.arg in defaults else None
            for each in node.args.kwonlyargs
        ]
        statement: ast.stmt
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
            statement = ast.parse(f"def {name}(): pass").body[0]
            vars(statement).update(args=node.args, body=body)
        else:
            statement = node
        return Definition((statement,), function.__code__.co_filename)

    def _class(self, name: str, kind: type) -> Definition:
        members = (getattr(each, "__func__", each) for each in vars(kind).values())
        unwrapped = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
        written = (each for each in unwrapped if each.__code__.co_name != "__annotate__")
        methods = [each for each in written if holds_users_code(each, depth=0)]
        node, file = class_source(kind, methods)
        node = copy.deepcopy(node)
        strip_annotations(node)
        held = {k: v for each in methods for k, v in closure_of(each).items() if k != "__class__"}
        names = methods[0].__globals__ if methods else vars(sys.modules[kind.__module__])
        held |= {base.__name__: base for base in kind.__bases__ if base.__module__ != "builtins"}
        self._carry_names(node, names, held)
        node.name = name
        return Definition((node,), file)

    def _carry_names(self, node: ast.AST, variables: dict[str, Any], held: dict[str, Any]) -> None:
        """Define what `node` reads from outside itself, and rename where a name is taken."""
        renamed, held = {}, held | _inline_module_members(node, variables | held)
        for name in free_names(node):
            if name in held or name in variables:
                value = held[name] if name in held else variables[name]
                new = self._leniently(name, functools.partial(self.bind, name, value))
                renamed[name] = new or name
        for each in ast.walk(node):
            if isinstance(each, ast.Name):
                each.id = renamed.get(each.id, each.id)
            elif isinstance(each, ast.Global | ast.Nonlocal):
                if all(name in renamed for name in each.names):
                    each.__class__ = ast.Global  # What it held is now at the top of the script.
                each.names = [renamed.get(name, name) for name in each.names]
        for operator in map("::".join, OPERATOR.findall(ast.unparse(node))):
            self._define(operator)

    def _define(self, operator: str) -> None:
        """Add what registers an operator, unless that comes with torch."""
        if extensions.custom_operator(operator):
            self._operator(operator)
        elif (key := (0, operator)) not in self._names and not extensions.is_torchs(operator):
            name = self._reserve(key, operator.replace("::", "_"), None)
            namespace = operator.partition("::")[0]
            if found := registrations.of_operator(operator):
                self.definitions[name] = self._registration(found, operator)
            elif library_names.is_installed(namespace):  # As with torchvision's operators.
                self.definitions[name] = Definition.of(f"import {namespace}", operator)
            else:
                self.left_out.append(f"The code that defines `{operator}` was not found.")

    def _pattern_pass(self, value: Any) -> str:
        if (key := (id(value), "")) not in self._names:
            if (found := registrations.of_pattern_pass(value)) is None:
                raise Unwritable("The code that fills a `PatternMatcherPass` was not found.")
            self._held.append(value)
            self._names[key] = found.name
            self.definitions[found.name] = self._registration(found)
        return self._names[key]

    def _registration(self, found: registrations.Registration, operator: str = "") -> Definition:
        block = ast.Module(copy.deepcopy(found.statements), [])
        strip_annotations(block)
        own = {each.name for each in block.body if isinstance(each, ast.FunctionDef)}
        own |= {ast.unparse(each.targets[0]) for each in block.body if isinstance(each, ast.Assign)}
        self._carry_names(block, {k: v for k, v in found.variables.items() if k not in own}, {})
        # Each operator of a library opens it anew. "DEF" would refuse that, and a library that is
        # no longer referred to would take its operators along.
        code = ast.unparse(block).replace(", 'DEF')", ", 'FRAGMENT')")
        for name in re.findall(r"(?m)^(\w+) = .*Library\(", code):
            code = re.sub(
                rf"\b{name}\b(?=[., ])",
                self._reserve((len(self._names), "library"), name, None),
                code,
            )
        return Definition.of(code, operator)

    def _operator(self, qualified: str) -> str:
        """The variable for a `custom_op`, whose definition registers all of its parts."""
        if (key := (0, qualified)) in self._names:
            return self._names[key]
        made = extensions.custom_operator(qualified)
        assert made is not None
        name = self._reserve(key, qualified.partition("::")[2], None)
        kernel = self.function_definition(name, inspect.unwrap(made.kernel)).statements[0]
        given: dict[str, Any] = {"mutates_args": made.mutated, "schema": made.schema}
        given |= {"tags": made.tags} if made.tags else {}
        code = f"@torch.library.custom_op({self.arguments([qualified], given)})\n"
        code += ast.unparse(kernel)
        for device, each in made.device_kernels.items():
            code += f"\n{name}.register_kernel({self.arguments([device, each], {})})"
        if fake := made.fake:
            is_unnamed = getattr(fake, "__name__", "") in ("_", "<lambda>")
            spelt = self.bind(f"{name}_fake", fake) if is_unnamed else self.spell(fake)
            code += f"\n{name}.register_fake({spelt})"
        if made.backward:
            rules = self.arguments([made.backward], {"setup_context": made.setup_context})
            code += f"\n{name}.register_autograd({rules})"
        self.definitions[name] = Definition.of(code, qualified)
        return name


def _inline_module_members(node: ast.AST, values: dict[str, Any]) -> dict[str, Any]:
    """Write `settings.RATE` as `settings_RATE`, since no script can import the user's modules."""
    known, members = {name: values.get(name) for name in free_names(node)}, dict[str, Any]()
    for each in reversed(list(ast.walk(node))):  # `a.b` comes before `a.b.c`.
        match each:
            case ast.Attribute(value=ast.Name(id=owner), attr=member, ctx=ast.Load()):
                module: Any = (known | members).get(owner)
                is_module = type(module) is types.ModuleType
                if is_module and is_users(module) and member in vars(module):
                    each.__class__ = ast.Name  # type: ignore[assignment]
                    vars(each)["id"] = name = f"{owner}_{member}"
                    members[name] = vars(module)[member]
    return members


def _uncompiled(value: Any) -> Any:
    """What a compiled function was made from. Its caller is compiled in the script."""
    if inspect.isfunction(value) and (target := find(value)):
        return target.subject
    is_wrapper = inspect.isfunction(value) or type(value).__name__ == "OptimizedModule"
    if is_wrapper and not getattr(value, "_torchdynamo_disable", False):
        return compiled_calls.uncompiled(value) or value
    return value


def _as(own: str, name: str) -> str:
    return "" if own == name else f" as {name}"


def _parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body
