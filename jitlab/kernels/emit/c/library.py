"""The helpers that a piece of C names, such as `exp_f32x8`, written out from templates.

In the .h files, a line `//: NAMES TYPES [if CONDITION]` starts a template. The first one
whose types and preprocessor condition hold is used, so a portable form follows the special ones.
A name such as `multiply#x#` stands for a FAMILY, with any number of ROWS and of VECTORS.
In a template, EACH(x) lists x for each LANE, and HALVES(x) repeats x as HALF halves down to 1.
"""

import ctypes
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from importlib import resources
from string import Template
from typing import NamedTuple

from jitlab.kernels import internals
from jitlab.kernels.ir.expr import MATHS

_BYTES = {"f64": 8, "i64": 8, "f32": 4, "i32": 4, "u32": 4, "bf16": 2, "f16": 2, "i16": 2}
_MENTION = re.compile(r"\b(?:(\w+?)_)?((?:bf|[fiub])(?:8|16|32|64))x(2|4|8|16)\b")
_BLOCK = re.compile(r"(\D+)(\d+)x(\d)")
_COMBINE = {"sum": "x + y", "prod": "x * y", "amax": "maximum_$V(x, y)", "amin": "minimum_$V(x, y)"}
_BINARY = ("pow", "atan2", "hypot", "fmod")
_SLEEF_ACCURACY = {"erfc": "_u15", "hypot": "_u05"}
_NOT_FROM_SLEEF = ("sinh", "cosh", "asinh", "acosh", "fmod")
"""Functions whose forms in Sleef overflow for large arguments."""


class _Variant(NamedTuple):
    types: list[str]
    condition: str
    text: str


def with_helpers(source: str, vector_bytes: int) -> str:
    """A whole translation unit."""
    parts = [_read("runtime.h")]
    seen = set()

    def define(text: str) -> None:
        for mention in _MENTION.findall(text):
            if mention not in seen:
                seen.add(mention)
                definition = _definition(*mention, vector_bytes)
                define(definition)
                parts.append(definition)

    define(source)
    return "\n".join([*filter(None, parts), source])


def link(library: ctypes.CDLL, unit: str) -> None:
    """Point the unit's Sleef functions at torch's copies, which the linker is not shown."""
    for name in set(re.findall(r"\(\*(Sleef_\w+)\)", unit)):
        address = ctypes.cast(getattr(_torch(), name), ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, name).value = address


@functools.cache
def _torch() -> ctypes.CDLL:
    return ctypes.CDLL(internals.extension_path)


@functools.cache
def _read(name: str) -> str:
    return resources.files("jitlab.kernels.emit.c").joinpath(name).read_text()


@functools.cache
def _templates() -> dict[str, list[_Variant]]:
    templates = defaultdict(list)
    section = re.compile(r"^//: (\S+) (.*?)(?: if (.*))?\n((?:(?!//:).+\n)+)", re.MULTILINE)
    headers = "\n".join(map(_read, ["vectors.h", "maths.h", "products.h", "attention.h"]))
    for names, types, condition, text in section.findall(headers):
        for name in names.split(","):
            templates[name].append(_Variant(types.split(), condition, text))
    return dict(templates)


@functools.cache
def _definition(name: str, scalar: str, count: str, vector_bytes: int) -> str:
    vector, lanes, size = f"{scalar}x{count}", int(count), _BYTES.get(scalar, 1)
    if not name:
        return f"typedef {scalar} {vector} __attribute__((vector_size({size * lanes})));\n"
    family, rows, vectors = block.groups() if (block := _BLOCK.fullmatch(name)) else (name, "", "")
    named = _templates().get(f"{family}#x#" if block else name, [])
    variants = [v for v in named if {"any", scalar, vector} & set(v.types)]
    if not variants:
        function = name.removeprefix("library_")
        native = 16 <= size * lanes <= vector_bytes
        return _from_library(name, function, scalar, lanes, native) if function in MATHS else ""
    if len(variants) == 1 or not variants[0].condition:
        text = variants[0].text
    else:
        branches = [f"#elif {v.condition}\n{v.text}" for v in variants if v.condition]
        portable = next(v.text for v in variants if not v.condition)
        text = f"#{''.join(branches).removeprefix('#el')}#else\n{portable}#endif\n"
    text = text.replace("$COMBINE", _COMBINE.get(name.removeprefix("team_"), ""))
    text = Template(text).substitute(
        NAME=name,
        FAMILY=family,
        ROWS=rows,
        VECTORS=vectors,
        V=vector,
        T=scalar,
        N=lanes,
        I=f"i{8 * size}x{lanes}",
        BYTES=size * lanes,
        F="f" if size == 4 else "",
        X86="ps" if size == 4 else "pd",
        ARM="4s" if size == 4 else "2d",
    )

    def horner(arguments: str) -> str:
        x, *factors = arguments.split(", ")
        splats = [f"splat_{vector}({factor})" for factor in factors]
        return functools.reduce(lambda y, c: f"fma_{vector}(\n        {y}, {x}, {c})", splats)

    each, halves = range(lanes), [lanes >> shift for shift in range(1, lanes.bit_length())]
    text = _expand(text, "HORNER", horner)
    text = _expand(text, "EACH", lambda x: ", ".join(x.replace("LANE", str(n)) for n in each))
    line = "\n    "
    return _expand(text, "HALVES", lambda x: line.join(x.replace("HALF", str(n)) for n in halves))


def _expand(text: str, macro: str, expansion: Callable[[str], str]) -> str:
    while (start := text.find(f"{macro}(")) >= 0:
        end = opening = start + len(macro)
        while text.count("(", opening, end + 1) > text.count(")", opening, end + 1):
            end = text.index(")", end + 1)
        text = text[:start] + expansion(text[opening + 1 : end]) + text[end + 1 :]
    return text


def _from_library(name: str, function: str, scalar: str, lanes: int, native: bool) -> str:
    """Sleef's vector function, as eager mode uses, or else libm's for each lane."""
    vector = f"{scalar}x{lanes}"
    names = "xy" if function in _BINARY else "x"
    parameters = ", ".join(f"{vector} {x}" for x in names)
    kind = "f" if scalar == "f32" else "d"
    sleef = f"Sleef_{function}{kind}{lanes}{_SLEEF_ACCURACY.get(function, '_u10')}"
    if native and function not in _NOT_FROM_SLEEF and hasattr(_torch(), sleef):
        call = f"{sleef}({', '.join(names)})"
        wrapper = f"INLINE {vector} {name}_{vector}({parameters}) {{ return {call}; }}"
        return f"{vector} (*{sleef})({parameters});\n{wrapper}\n"
    call = f"__builtin_{function}{kind.strip('d')}({', '.join(f'{x}[lane]' for x in names)})"
    return (
        f"OUTLINE {vector} {name}_{vector}({parameters}) {{\n"
        f"    for (int lane = 0; lane < {lanes}; lane++) x[lane] = {call};\n"
        "    return x;\n}\n"
    )
