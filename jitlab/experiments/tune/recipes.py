"""The code that puts a way to compile into effect, from the state that the user's program is in."""

import ast
import re
from collections.abc import Sequence

from jitlab.core.report.experiments import Recipe
from jitlab.core.source.edits import indented
from jitlab.core.targets.call_wrappers import blocks_of, is_stock
from jitlab.core.trials.modes import Modes
from jitlab.core.trials.subject import Options
from jitlab.experiments.spelling import flags_of, plain_torch
from jitlab.experiments.tune.bindings import Binding

Plan = Sequence[tuple[Binding, Options]]
"""Each thing to compile, with its arguments for `jit`."""

_ARTIFACTS = 'Path("compile-cache.bin")'
SAVE_ARTIFACTS = f"""\
from pathlib import Path
import torch
{_ARTIFACTS}.write_bytes(torch.compiler.save_cache_artifacts()[0])"""
LOAD_ARTIFACTS = f"""\
from pathlib import Path
import torch
torch.compiler.load_cache_artifacts({_ARTIFACTS}.read_bytes())"""
_PRECOMPILED = '"precompiled.bin"'


def jit_cell(plan: Plan, blocks: str | None) -> str:
    """A `%%jit` cell. It is empty where there is none. `blocks` is a path within the module."""
    names, body = [], []
    for binding, options in plan:
        name = binding.name
        if options != plan[0][1] or not re.fullmatch(r"[\w.]+", name):
            return ""
        if blocks is not None:
            if not blocks_of(binding.original.get_submodule(blocks)):
                return ""
        elif binding.state == "in-place":
            return ""
        if binding.state == "wrapped" and not name.isidentifier():
            return ""  # The cell compiles an attribute before its body has unwrapped it.
        if blocks is not None or binding.state == "wrapped":
            body += binding.undoing()
        body += _definition(binding)
        names.append(path_of(binding, blocks))
    line = " ".join(["%%jit", *names, *flags_of(plan[0][1])])
    return "\n".join([line, _with_imports(body) or "# The next call compiles."])


def torch_code(plan: Plan, blocks: str | None) -> str:
    """Plain torch that compiles each thing, or else each of its `blocks`."""
    settings, body = list[str](), []
    for binding, options in plan:
        statements, keywords = plain_torch(options)
        settings += statements
        body += [*_definition(binding), *_compiling(binding, blocks, keywords)]
    if settings and any(binding.state in ("wrapped", "in-place") for binding, _ in plan):
        settings.append("torch.compiler.reset()  # torch would reuse the graphs that it has.")
    return _with_imports(["import torch", *dict.fromkeys(settings), *body])


def eager_code(bindings: Sequence[Binding]) -> str:
    return _with_imports([line for binding in bindings for line in binding.undoing()])


def with_artifacts() -> list[Recipe]:
    return [
        Recipe("To take the default's caches elsewhere, save them after a run", SAVE_ARTIFACTS),
        Recipe("Then load them there, before the first call", LOAD_ARTIFACTS),
    ]


def with_precompiled(binding: Binding, options: Options, call: str, modes: Modes) -> list[Recipe]:
    """`call` is the source of a call of `binding`, if that is known."""
    label, arguments = "For a shorter second start, precompile once", "*args, **kwargs"
    parsed = ast.parse(call).body[0] if call else None
    if isinstance(parsed, ast.Expr) and isinstance(node := parsed.value, ast.Call):
        arguments = ", ".join(map(ast.unparse, (*node.args, *node.keywords)))
    elif binding.statement:
        return []  # Its variables are arguments here, and would be globals in the user's code.
    else:
        label += f", with `args` and `kwargs` from a call of `{binding.name}`"
    return [
        Recipe(label, precompiling(binding, options, arguments, modes)),
        Recipe("Then start with this, in the place of compiling", loading_precompiled(binding)),
    ]


def precompiling(binding: Binding, options: Options, arguments: str, modes: Modes) -> str:
    """Code that writes a file. `arguments` is the source of those of one call."""
    statements, keywords = plain_torch(options | {"fullgraph": True})
    function = binding.uncompiled
    if binding.is_module:
        function, arguments = f"type({function}).forward", f"{function}, {arguments}"
    contexts = [f'torch.autocast("{device}", {dtype})' for device, dtype in modes.autocast.items()]
    if not modes.grad:
        contexts.append("torch.inference_mode()" if modes.inference else "torch.no_grad()")
    making = f"precompiled = compiler.aot_compile({_example(arguments)})"
    return "\n".join(
        [
            "import torch",
            *statements,
            f"compiler = torch.compile({', '.join([function, *keywords])})",
            *([f"with {', '.join(contexts)}:", indented(making)] if contexts else [making]),
            f"precompiled.save_compiled_function({_PRECOMPILED})",
        ]
    )


def loading_precompiled(binding: Binding) -> str:
    name = binding.name
    use = f"{name} = precompiled"
    if binding.is_module:
        use = f"{name}.forward = functools.partial(precompiled, {name})"
    return _with_imports(
        [
            *(["import functools"] if binding.is_module else []),
            "import torch",
            f'with open({_PRECOMPILED}, "rb") as file:',
            "    precompiled = torch.compiler.load_compiled_function(file)",
            *(binding.undoing() if binding.is_module else []),
            use,
        ]
    )


def path_of(binding: Binding, blocks: str | None) -> str:
    return f"{binding.name}.{blocks}" if blocks else binding.name


def _compiling(binding: Binding, blocks: str | None, keywords: list[str]) -> list[str]:
    def compiled(expression: str) -> str:
        return f"torch.compile({', '.join([expression, *keywords])})"

    name, in_place = binding.name, f"compile({', '.join(keywords)})"
    if blocks is None and blocks_of(binding.original):
        blocks = ""
    # `compile()` would compile nothing of a stock module.
    if blocks is not None:
        path = path_of(binding, blocks)
        if any(map(is_stock, binding.original.get_submodule(blocks).children())):
            loop = [f"for key, block in {path}.named_children():"]
            loop += [f"    {path}.add_module(key, {compiled('block')})"]
        else:
            loop = [f"for block in {path}.children():", f"    block.{in_place}"]
        return [*binding.undoing(), *loop]
    if not binding.is_in_place:
        return [f"{name} = {compiled(binding.uncompiled)}"]
    if is_stock(binding.original):
        return [*binding.undoing(), f"{name} = {compiled(name)}"]
    return [f"{name}.{in_place}"]


def _definition(binding: Binding) -> list[str]:
    if not (source := binding.statement):
        return []
    body = ast.parse(source).body
    is_expression = len(body) == 1 and isinstance(body[0], ast.Expr)
    return [f"def {binding.name}():", indented(f"return {source}" if is_expression else source)]


def _example(arguments: str) -> str:
    """The source of a call's arguments, as that of a tuple and a dict."""
    call = ast.parse(f"f({arguments})", mode="eval").body
    assert isinstance(call, ast.Call)
    keys: list[ast.expr | None] = [ast.Constant(k.arg) if k.arg else None for k in call.keywords]
    named = ast.Dict(keys, [each.value for each in call.keywords])
    return ast.unparse(ast.Tuple([ast.Tuple(call.args), named]))


def _with_imports(lines: list[str]) -> str:
    needs_jitlab = any(line.startswith("jitlab.") for line in lines)
    return "\n".join([*(["import jitlab"] if needs_jitlab else []), *lines])
