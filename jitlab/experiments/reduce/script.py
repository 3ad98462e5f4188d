"""Writes a case as a script that needs nothing of jitlab."""

import io
import itertools
import re
import sys
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from jitlab.core.source.edits import indented
from jitlab.core.torch_api import extensions
from jitlab.experiments.reduce.case import Call, Case, Code, Modes, Written
from jitlab.experiments.reduce.definitions import Definition, needed
from jitlab.experiments.reduce.operands import Operand, Writer

_CLOSE = "torch.testing.assert_close(actual, expected{})"
ASSERTIONS = [
    _CLOSE.format(tolerance + nan)
    for tolerance in (
        ", rtol=1e-2, atol=1e-2",
        ", rtol=1e-3, atol=1e-3",
        ", rtol=1e-4, atol=1e-4",
        "",
        ", rtol=1e-3, atol=0",
        ", rtol=1e-5, atol=0",
        ", rtol=0, atol=0",
    )
    for nan in ("", ", equal_nan=True")
] + ["assert repr(actual) == repr(expected), (actual, expected)"]
"""The loosest first. It is the least likely to fail on rounding once the bug is fixed."""

_CONFIG_MODULE = re.compile(r"\b(torch\._(?:inductor|functorch)\.config|torch\.fx\S+?_config)\.")
_LOAD = 'values = torch.load(__file__.removesuffix(".py") + ".pt")'


class Result(NamedTuple):
    """One of the values that `run` returns."""

    code: str
    aspect: str = "output"
    """Or "gradient", or "aliasing"."""


@dataclass
class Script:
    head: str
    """All but the last lines. It defines `f`, and `run`, which calls `f` or its compiled form."""
    compiling: str
    """The expression that compiles `f`."""
    results: list[Result]
    stored: dict[str, torch.Tensor]
    """What it reads from the file beside it."""
    real: list[str]
    """The inputs that have the user's values."""
    definitions: dict[str, Definition]

    def text(self, assertion: str = "", hang_s: float = 0, waits: bool = False) -> str:
        """The whole script. With no `assertion`, it is enough that the compiled run ends."""
        if assertion:
            tail = f"expected = run(f)\nactual = run({self.compiling})\n{assertion}"
            return f"{self.head}\n\n\n{tail}\n"
        head, alarm = self.head, ""
        if hang_s:
            head = f"import faulthandler\n{head}"
            alarm = f"faulthandler.dump_traceback_later({hang_s:.0f}, exit=True)\n"
        wait = "torch.cuda.synchronize()  # A kernel's fault is raised later.\n" if waits else ""
        return f"{head}\n\n\nrun(f)  # Eager passes.\n{alarm}run({self.compiling})\n{wait}"


def write(case: Case) -> Script:
    function, writer = case.function.write(case.definitions), Writer()
    body, results = _body_of_run(case, function, writer)
    if writer.stored:
        body.insert(0, _LOAD)
    run = "def run(fn):\n" + indented("\n".join(["torch.manual_seed(0)", *body]))
    setup = [each.code for each in case.setup]
    if opened := _open_numbers(case, function):
        setup.append(f"torch.compiler.config.dynamic_sources = {opened!r}")
    compiling = f"torch.compile({', '.join(['f', *_keywords(case)])})"
    definitions = needed(case.definitions, [function.text, run, compiling, *setup])
    text = " ".join(setup)
    if any(each.kind == "replacement" for each in case.setup):
        setup.append(extensions.NO_GRAPH_CACHES)
    modules = set(_CONFIG_MODULE.findall("\n".join(setup)))
    imports = {"import torch", *(f"import {each}" for each in modules)}
    imports |= {each.text for each in definitions.values() if each.package}
    own = [each.text for each in definitions.values() if not each.package]
    if any(re.search(r"(?m)^\w.*\b(rand|uniform_|make_|nn\.)", each) for each in (*own, text)):
        own.insert(0, "torch.manual_seed(0)")
    blocks = [
        _import_block(imports),
        *own,
        "\n".join(setup),
        function.text,
        run,
    ]
    head = _with_double_quotes(_spaced(list(filter(None, blocks))))
    return Script(
        head, _with_double_quotes(compiling), results, writer.stored, writer.real, definitions
    )


def _keywords(case: Case) -> Iterator[str]:
    for name, code in case.options.items():
        if name != "options":
            yield f"{name}={code}"
        elif code:
            yield f"options={{{', '.join(f'{key!r}: {each}' for key, each in code.items())}}}"


def _open_numbers(case: Case, function: Written) -> str:
    given = ((name, case.calls[0][key]) for key, name in function.parameters.items())
    return ",".join(f"L['{n}']" for n, each in given if isinstance(each, Code) and each.is_dynamic)


def _body_of_run(case: Case, function: Written, writer: Writer) -> tuple[list[str], list[Result]]:
    lines = []
    for number, call in enumerate(case.calls, start=1):
        given = {name: call[key] for key, name in function.parameters.items()}
        lines += writer.statements({n: v for n, v in given.items() if isinstance(v, Operand)})
        lines += [f"{name} = {v.text}" for name, v in given.items() if isinstance(v, Code)]
        arguments = ", ".join(_argument(name, given, function.mutates) for name in given)
        is_read = number == len(case.calls) and function.outputs != []
        statement = f"{'out = ' if is_read else ''}fn({arguments})"
        opening = case.modes.opening(Modes())
        lines += [opening, indented(statement)] if opening else [statement]
    tensors = {name: value for name, value in given.items() if isinstance(value, Operand)}
    outputs = ["out"]
    if function.outputs is not None and len(function.outputs) != 1:
        outputs = [f"out[{number}]" for number in range(len(function.outputs))]
    results = [Result(code) for code in outputs]
    if function.mutates:
        results += [Result(name) for name in tensors]
    if case.backward:
        lines += _backward(case, function, outputs)
        leaves = (name for name, each in tensors.items() if each.requires_grad)
        results += [Result(f"{name}.grad", "gradient") for name in leaves]
        modules = (name for name, v in given.items() if isinstance(v, Code) and v.is_module)
        results += [Result(f"[p.grad for p in {n}.parameters()]", "gradient") for n in modules]
    if case.aliasing and function.outputs is not None:
        pairs = [*itertools.product(outputs, tensors), *itertools.combinations(outputs, 2)]
        same = "{}.untyped_storage().data_ptr() == {}.untyped_storage().data_ptr()"
        results += [Result(same.format(*pair), "aliasing") for pair in pairs]
    results = [each for each in results if each.code == case.watched] or results
    return [*lines, f"return {', '.join(each.code for each in results) or None}"], results


def _argument(name: str, given: Call, mutates: bool) -> str:
    """Autograd lets nothing write to a leaf."""
    value = given[name]
    is_computed = isinstance(value, Operand) and value.requires_grad and not value.is_leaf
    is_alone = is_computed and not any(
        isinstance(other, Operand)
        and key != name
        and other.tensor.untyped_storage() is value.tensor.untyped_storage()  # type: ignore[union-attr]
        for key, other in given.items()
    )
    return f"{name}.clone()" if mutates and is_alone else name


def _backward(case: Case, function: Written, outputs: list[str]) -> list[str]:
    term = "{0}.sum()" if case.backward == "sum" else "({0} * torch.randn_like({0})).sum()"
    if function.outputs is None:
        leaves = f"for t in {extensions.LEAVES}(out) if getattr(t, 'requires_grad', False)"
        return [f"sum({term.format('t')} {leaves}).backward()"]
    roots = list(itertools.compress(outputs, function.outputs))
    if len(roots) == 1 and case.backward == "sum":
        return [f"{roots[0]}.sum().backward()"]
    # `randn_like` would follow the strides, which may differ between eager and compiled.
    sent = [f"torch.randn({each}.shape).to({each})" for each in roots]
    if len(roots) == 1:
        return [f"{roots[0]}.backward({sent[0]})"]
    return [f"torch.autograd.backward([{', '.join(roots)}], [{', '.join(sent)}])"] if roots else []


def _import_block(imports: set[str]) -> str:
    lines = []
    ordered = (each.partition(" import ") for each in sorted(imports, key=_import_order))
    for start, alike in itertools.groupby(ordered, lambda parts: parts[0] + parts[1]):
        lines.append(start + ", ".join(name for _, _, name in alike))
    return "\n".join(lines)


def _import_order(line: str) -> tuple[bool, bool, str]:
    return line.split()[1].partition(".")[0] not in sys.stdlib_module_names, line[0] == "f", line


def _spaced(blocks: list[str]) -> str:
    """Two blank lines around a definition, and one around a run of plain statements."""
    text = blocks[0]
    for before, block in itertools.pairwise(blocks):
        is_compound = any(re.match(r"def |class |@", each) for each in (before, block))
        are_lines = before is not blocks[0] and "\n" not in before + block
        text += ("\n\n\n" if is_compound else "\n" if are_lines else "\n\n") + block
    return text


def _with_double_quotes(code: str) -> str:
    lines = code.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type == tokenize.STRING and re.fullmatch(r"'[^'\"\\\n]*'", token.string):
            line, start, end = token.start[0] - 1, token.start[1], token.end[1]
            lines[line] = f'{lines[line][:start]}"{token.string[1:-1]}"{lines[line][end:]}'
    return "\n".join(lines)
