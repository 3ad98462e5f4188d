"""The Python program that Inductor generates: its kernels, and the calls that it makes."""

import re
from typing import Literal

from jitlab.core.capture.parse.aoti_output import is_aoti_program, read_aoti_program
from jitlab.core.capture.parse.programs import Definition, KernelCall, PrintedProgram
from jitlab.core.report import Phase
from jitlab.core.torch_api import versions

_DEFINITION = re.compile(
    r"^(\w+) = async_compile\.(?!\w*multi_kernel)(\w+)\((?:'(\w+)')?.*?'''(.*?)'''",
    re.MULTILINE | re.DOTALL,
)
_MULTI_KERNEL = re.compile(
    r"^(\w+) = async_compile\.\w*multi_kernel\(.*\n((?: .*\n)+)", re.MULTILINE
)
_PARTITION = re.compile(r"def partition_(\d+)\(")
_PARTITION_CALL = re.compile(r"\bpartitions\[(\d+)\]\(")
_FRAGMENT = re.compile(r"^#   %(\w+) .*= call_function|^(\w+) = async_compile", re.MULTILINE)
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+)\(")
_LIBRARY = re.compile(r"extern_kernels\.(\w+)|(?:torch\.ops\.\w+|aten)\.(\w+)(?:\.\w+)?")
_USERS_KERNEL = "custom_kernel=True"
_WORD = re.compile(r"\w+")


def phase_of(code: str) -> Phase:
    return "backward" if re.search(r"^# AOT ID: .*backward", code, re.MULTILINE) else "forward"


def read_program(code: str) -> PrintedProgram:
    if is_aoti_program(code):
        return read_aoti_program(code)
    listed: dict[str, list[str]] = {}
    pending: list[str] = []
    for node, kernel in _FRAGMENT.findall(code):
        if kernel:
            listed[kernel], pending = pending, []
        else:
            pending.append(node)

    definitions, body = {}, code
    for found in _DEFINITION.finditer(code):
        name, builder, function, source = found.groups()
        language: Literal["c++", "triton"] = "triton" if builder == "triton" else "c++"
        own = function if _USERS_KERNEL in source else ""
        definitions[name] = Definition(language, source.strip("\n"), listed[name], own)
        body = body.replace(found[0], "\n" * found[0].count("\n"), 1)
    for name, block in versions.inline_triton_kernels(body):
        source = re.sub(r"\A(#.*\n|\n)*", "", block).rstrip("\n")
        own = name if _USERS_KERNEL in source else ""
        nodes = [node for node, _ in _FRAGMENT.findall(block)]
        definitions[name] = Definition("triton", source, nodes, own)
    for name, items in _MULTI_KERNEL.findall(body):
        choices = tuple(word for word in _WORD.findall(items) if word in definitions)
        parts = (f"# Choice {each}\n{definitions[each].code}" for each in choices)
        nodes = definitions[choices[0]].nodes
        definitions[name] = Definition("triton", "\n\n".join(parts), nodes, choices=choices)
    return PrintedProgram(phase_of(code), definitions, _calls(body, definitions))


def _calls(body: str, definitions: dict[str, Definition]) -> list[KernelCall]:
    """The calls, in the order in which they run. A graph's partitions are written above it."""
    calls: list[KernelCall] = []
    partitions: dict[str, list[KernelCall]] = {}
    current = calls
    for number, line in enumerate(body.split("\n"), start=1):
        if line.startswith(("def get_args(", "def benchmark_compiled_module(")):
            break
        if line.startswith(("def ", "class ")):
            current = partitions.setdefault(p[1], []) if (p := _PARTITION.match(line)) else calls
        if partition := _PARTITION_CALL.search(line):
            current += partitions.pop(partition[1], ())
        callee = call[1].removesuffix(".run") if (call := _CALL.match(line)) else ""
        text, words = line.strip(), _WORD.findall(line)
        if library := _LIBRARY.fullmatch(callee):
            current.append(KernelCall(library[1] or library[2], False, number, text, words))
        elif callee in definitions:
            is_users = bool(definitions[callee].function)
            current.append(KernelCall(callee, True, number, text, words, is_users=is_users))
    return calls + [call for uncalled in partitions.values() for call in uncalled]
