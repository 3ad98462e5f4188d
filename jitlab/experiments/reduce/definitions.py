"""The statements at the top of a script, and the choice of those that it needs."""

import ast
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from jitlab.core.errors import JitlabError

OPERATOR = re.compile(r"\bops\.(\w+)\.(\w+)")


class Unwritable(JitlabError):
    """A script cannot make this value."""


@dataclass(frozen=True, eq=False)
class Definition:
    """Statements that give one name its value."""

    statements: tuple[ast.stmt, ...]
    file: str = ""
    """If they are the user's, the file that their line numbers are of."""
    operator: str = ""
    """The "namespace::name" of the custom operator that they register."""

    @classmethod
    def of(cls, code: str, operator: str = "") -> "Definition":
        return cls(tuple(ast.parse(code).body), operator=operator)

    @cached_property
    def text(self) -> str:
        return ast.unparse(ast.Module(list(self.statements), []))

    @property
    def package(self) -> str:
        """The package that it imports, if it is an import."""
        found = re.match(r"(?:import|from) (\w+)", self.text)
        return found[1] if found else ""


def names_needed_by(code: str) -> set[str]:
    """The variables that `code` reads, and the operators that it names."""
    nodes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
    names = {node.id for node in nodes if isinstance(node.ctx, ast.Load)}
    return names | {"::".join(each) for each in OPERATOR.findall(code)}


def needed(definitions: Mapping[str, Definition], codes: Iterable[str]) -> dict[str, Definition]:
    """The definitions that `codes` need, directly or not, in their own order."""
    found: set[str] = set()
    wanted = set[str]().union(*map(names_needed_by, codes))
    while new := [
        name
        for name, each in definitions.items()
        if name not in found and wanted & {name, each.operator}
    ]:
        found.update(new)
        wanted = wanted.union(*(names_needed_by(definitions[name].text) for name in new))
    return {name: each for name, each in definitions.items() if name in found}


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number if that is taken."""
    used = set(taken)
    numbered = (f"{name}_{number}" for number in range(2, len(used) + 3))
    return name if name not in used else next(each for each in numbered if each not in used)
