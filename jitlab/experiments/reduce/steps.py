"""A traced graph as straight-line Python, any part of which is a function too."""

import ast
import builtins
import functools
import itertools
import keyword
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from jitlab.core.source.edits import indented
from jitlab.core.source.locations import Frame
from jitlab.experiments.reduce.carry import RESERVED
from jitlab.experiments.reduce.case import Modes, Written
from jitlab.experiments.reduce.definitions import Definition, unused

_VARIABLE = re.compile(r"\bvalue__(\w+)")
_PLAIN_NAMES = "xyzwuv"


def variable(key: str) -> str:
    """What stands for a value in a step's code, until the values that are left get their names."""
    return f"value__{key}"


@dataclass(frozen=True)
class GraphStep:
    key: str
    code: str
    """An expression, or else a statement that gives no value."""
    operation: str
    """It is empty for a step that only reads a size or unpacks a tuple."""
    stack: list[Frame]
    modes: Modes
    leaves: tuple[tuple[str, bool], ...] = ()
    """The index of each tensor or number in its value, as code, and whether that requires grad."""
    mutates: bool = False
    is_statement: bool = False

    @functools.cached_property
    def uses(self) -> list[str]:
        return _VARIABLE.findall(self.code)


@dataclass(frozen=True)
class Trace:
    """A whole graph."""

    steps: list[GraphStep]
    names: Mapping[str, str]
    """What the user calls each input."""
    outputs: Collection[str]
    given: Mapping[str, object]
    """The values that a script can make, and so pass as arguments, each with its memory."""
    modes: Modes


@dataclass(frozen=True)
class Steps:
    """Some steps of a trace. The values that they read from the others are arguments."""

    trace: Trace
    kept: tuple[GraphStep, ...]
    dropped_outputs: frozenset[str] = frozenset()

    def keeping(self, steps: Collection[GraphStep]) -> "Steps":
        """These steps, and those whose values they need but cannot be given as arguments."""
        keys = {step.key for step in steps}
        for step in reversed(self.kept):
            if step.key in keys:
                keys |= {key for key in step.uses if key not in self.trace.given}
        smaller = replace(self, kept=tuple(step for step in self.kept if step.key in keys))
        overlapping = smaller._overlapping()
        views = [step for step in self.kept if step.key in overlapping]
        return self.keeping([*smaller.kept, *views]) if views else smaller

    def _overlapping(self) -> list[str]:
        """The arguments that share memory, if there is a write. The compiler treats those apart."""
        if not any(step.mutates for step in self.kept):
            return []
        memories = [self.trace.given.get(key) for key in self.keys]
        pairs = zip(self.keys, memories, strict=True)
        return [key for key, memory in pairs if memory and memories.count(memory) > 1]

    @functools.cached_property
    def keys(self) -> list[str]:
        own = {step.key for step in self.kept}
        return list(dict.fromkeys(k for step in self.kept for k in step.uses if k not in own))

    @functools.cached_property
    def outputs(self) -> list[GraphStep]:
        """Each value that would else be dead. After a write, any value may be the one to see it."""
        own = {step.key for step in self.kept}
        read_here = {key for step in self.kept for key in step.uses}
        read_elsewhere = {k for s in self.trace.steps if s.key not in own for k in s.uses}
        wanted = {*self.trace.outputs, *(own - read_here)}
        if any(step.mutates for step in self.kept):
            wanted |= read_elsewhere
            wanted |= {key for step in self.kept if step.is_statement for key in step.uses[:1]}
        wanted -= self.dropped_outputs
        return [step for step in self.kept if step.key in wanted and step.leaves]

    def write(self, definitions: Mapping[str, Definition]) -> Written:
        names = self._names(definitions)
        read = {key for step in self.kept for key in step.uses}
        read |= {step.key for step in self.outputs}
        leaves = [(variable(s.key) + index, g) for s in self.outputs for index, g in s.leaves]
        returned = ", ".join(code for code, _ in leaves)
        lines: list[str] = []
        for modes, steps in itertools.groupby(self.kept, lambda step: step.modes):
            block = [f"{variable(s.key)} = {s.code}" if s.key in read else s.code for s in steps]
            opening = modes.opening(self.trace.modes)
            lines += [opening, *map(indented, block)] if opening else block
        if lines and lines[-1].startswith(f"{returned} = "):
            returned = lines.pop().removeprefix(f"{returned} = ")
        header = f"def f({', '.join(map(variable, self.keys))}):"
        lines += [f"return {returned}"] if returned else []
        text = "\n".join([header, *map(indented, lines or ["pass"])])
        return Written(
            _VARIABLE.sub(lambda found: names[found[1]], text),
            {key: names[key] for key in self.keys},
            [requires_grad for _, requires_grad in leaves],
            any(step.mutates for step in self.kept),
        )

    def _names(self, definitions: Mapping[str, Definition]) -> dict[str, str]:
        """Inputs keep the user's short names. A value is named after its operation."""
        taken = {*RESERVED, *definitions, *keyword.kwlist, *vars(builtins)}
        own = {key: self.trace.names[key] for key in self.keys if key in self.trace.names}
        names: dict[str, str] = {}
        for key, name in own.items():
            taken.add(names.setdefault(key, unused(name, taken)))
        for key in (key for key in self.keys if key not in own):
            plain = next((name for name in _PLAIN_NAMES if name not in taken), "x")
            taken.add(names.setdefault(key, unused(plain, taken)))
        for step in self.kept:
            name = re.sub(r"(_\d+|_)+$", "", step.key) or "value"
            name = f"{name}_out" if name in vars(builtins) or keyword.iskeyword(name) else name
            taken.add(names.setdefault(step.key, unused(name, taken)))
        return names

    def operations(self, definitions: Mapping[str, Definition]) -> list[str]:
        return [step.operation for step in self.kept if step.operation]

    def stacks(self, definitions: Mapping[str, Definition]) -> list[list[Frame]]:
        return [step.stack for step in self.kept if step.operation]

    def resized(self, sizes: Mapping[int, int]) -> "Steps":
        kept = (replace(step, code=with_sizes(ast.parse(step.code), sizes)) for step in self.kept)
        return replace(self, kept=tuple(kept))


def with_sizes(tree: ast.AST, sizes: Mapping[int, int]) -> str:
    """The code of `tree`, which is changed, with each of these whole numbers replaced."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int:
            node.value = sizes.get(node.value, node.value)
    return ast.unparse(tree)
