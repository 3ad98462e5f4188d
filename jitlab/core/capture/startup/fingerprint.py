"""What decides a compile's cache keys, in a form that is small and safe to keep on disk.

Source, names and operations are kept as digests. Only sizes, versions, numbers and switches stay
readable.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.parse.global_state import read_settings
from jitlab.core.capture.parse.graphs import PrintedGraph, read_graph, sites
from jitlab.core.capture.parse.guards import TENSOR, printed_guards
from jitlab.core.capture.parse.source_names import Names
from jitlab.core.source.cells import cell_of
from jitlab.core.source.locations import Frame, is_library, place
from jitlab.core.torch_api.cache_records import CACHE_KEY_TAG, Component
from jitlab.core.torch_api.facts import NodeFacts

_PLAIN = re.compile(
    r"(True|False|None|'(none|tf32|ieee)'|torch\.\w+|-?[\d.]{1,12}+(e[-+]\d+)?\b|[(), ])+"
)
_GLOBAL_STATE = re.compile(r"___check_global_state\(\) against \{.*\}")
_ON_VALUES = ("EQUALS_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH", "LENGTH_CHECK")
MODES = ("autocast", "grad mode")
BACKEND = "the backend"
_BACKENDS = ("inductor", "jitlab")
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*""")
_WORD = re.compile(r"(?<![\w.])\w+")


class Fingerprint(Struct):
    keys: dict[str, str]
    """The first key that each cache was asked for."""
    folder: str
    """Of the cache's folder. It is empty for a log."""
    torch_version: str
    components: dict[str, Component]
    """The parts of the backend's key."""
    settings: dict[str, Component]
    """The backend, the modes and AOTAutograd's settings."""
    inputs: dict[str, dict[str, str]]
    """For each tensor, its shape, dtype and the like."""
    symbols: dict[str, str]
    """The value that each open size was compiled for."""
    values: dict[str, str]
    """For each Python value that was compiled in, its guards."""
    wiring: str
    """Of all the traced operations and their operands."""
    operations: dict[str, str]
    """For each line that made operations, in their order, those operations."""
    source: set[str]
    """Every line of the traced functions."""


class Subject(NamedTuple):
    """A compile's fingerprint, and what its digests stand for."""

    fingerprint: Fingerprint
    sources: dict[str, str]
    names: Names
    lines: dict[str, Frame]

    def name(self, key: str) -> str:
        return self.names.plain(self.sources[key])


def digest(*parts: object) -> str:
    text = "\0".join(map(str, parts)).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=6).hexdigest()


def identity(compiled: CompileLog) -> str:
    """What the compiles of one function share from start to start, whatever is edited in it."""
    stack, root = compiled.frame.stack, compiled.frame.stack[-1]
    program = next((frame.file for frame in stack if not is_library(frame.file)), "")
    # The name of a cell's file changes with its text and its kernel.
    notebook = os.environ.get("JPY_SESSION_NAME") or os.path.realpath(os.curdir)
    files = [notebook if cell_of(file) else file for file in (program, root.file)]
    function = compiled.frame.function or place(root).function
    is_resumed = root.function != place(root).function
    owner = compiled.frame.class_name
    return digest(*files, owner, function, is_resumed, compiled.settings.rank)


def subject_of(compiled: CompileLog, folder: str = "") -> Subject:
    cache, graph = compiled.cache, read_graph(compiled.graphs.dynamo)
    sources, inputs = {}, {}
    for source, facts in _inputs(compiled, graph):
        inputs[key := digest(source)], sources[key] = facts, source
    symbols = {}
    for symbol in compiled.graphs.symbols:
        if symbol.example.isdigit():
            key = digest(symbol.source)
            symbols[key], sources[key] = symbol.example, symbol.source
    values: dict[str, str] = {}
    for guard in printed_guards(compiled.guards.tree, _ON_VALUES):
        key = digest(guard.source)
        values[key] = digest(values.get(key), guard.code)
        sources[key] = guard.source
    traced = {
        digest(_code(text)): Frame(file, number, "")
        for file, numbered in compiled.frame.lines.items()
        for number, text in numbered.items()
        if _code(text)
    }
    made = {digest(_code(each.code)): each.frame for each in reversed(graph.comments.values())}
    fingerprint = Fingerprint(
        keys={each.lookup.cache: each.key for each in reversed(cache.lookups) if each.key},
        folder=folder and digest(folder),
        torch_version=cache.torch_version,
        components={name: _kept(name, each) for name, each in cache.components.items()},
        settings=_settings(compiled),
        inputs=inputs,
        symbols=symbols,
        values=values,
        wiring=_wiring(graph),
        operations=_operations(graph),
        source=set(traced),
    )
    return Subject(fingerprint, sources, compiled.frame.names, traced | made)


def _code(line: str) -> str:
    """A line without its comment."""
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or "", line).strip()


def _kept(name: str, component: Component) -> Component:
    is_plain = name != CACHE_KEY_TAG and _PLAIN.fullmatch(component.text)
    short = component.digest[:12] if component.text else digest(component.digest)
    return Component(short, component.text if is_plain else "")


def _settings(compiled: CompileLog) -> dict[str, Component]:
    settings = {}
    for name, value in json.loads(compiled.cache.autograd_config or "{}").items():
        if isinstance(value, int | float | str | None) and " at 0x" not in str(value):
            whole = f"torch._functorch.config.{name}"
            settings[whole] = _kept(whole, Component(digest(value), repr(value)))
    guard = _GLOBAL_STATE.search(compiled.guards.tree)
    modes = read_settings(guard[0]) if guard else {}
    settings |= {name: Component(modes[name], modes[name]) for name in MODES if name in modes}
    if backend := compiled.settings.backend:
        settings[BACKEND] = Component(digest(backend), backend * (backend in _BACKENDS))
    return settings


def _inputs(compiled: CompileLog, graph: PrintedGraph) -> Iterator[tuple[str, dict[str, str]]]:
    plain = Names().plain
    guarded = {
        plain(each["source"]): each["grad"] for each in TENSOR.finditer(compiled.guards.tree)
    }
    for node in graph.stage.nodes:
        if node.op == "placeholder" and (tensor := graph.types.get(node.name)):
            source = plain(compiled.graphs.nodes.get(node.name, NodeFacts()).source) or node.name
            facts = {"shape": _listed(tensor.shape), "dtype": tensor.dtype, "device": tensor.device}
            facts |= {"requires_grad": guarded.get(source, ""), "stride()": _listed(tensor.strides)}
            yield source, facts


def _listed(sizes: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _wiring(graph: PrintedGraph) -> str:
    """Nodes are named after the user's variables, so here they go by their positions."""
    numbers = {node.name: f"%{number}" for number, (_, node) in enumerate(sites(graph.stage))}
    returned = graph.stage.nodes[-1].inputs
    text = "\n".join([*graph.expressions.values(), *returned])
    return digest(_WORD.sub(lambda word: numbers.get(word[0], word[0]), text))


def _operations(graph: PrintedGraph) -> dict[str, str]:
    made: dict[str, list[str]] = {}
    for site, node in sites(graph.stage):
        if site in graph.comments and site in graph.expressions:
            words = re.split(r"((?<![\w.])\w+)", graph.expressions[site])
            bare = "".join(word for word in words if word not in node.inputs)
            made.setdefault(_code(graph.comments[site].code), []).append(bare)
    return {digest(line): digest(*operations) for line, operations in made.items()}
