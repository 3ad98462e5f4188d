"""The form of a kind of graph break, and the facts from which it is told."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jitlab.core.findings._remedies import Code
from jitlab.core.report import Break, Operand, Remedy
from jitlab.core.report.causes import BreakKind

NEEDS_A_SYMBOL = -1
"""Stands for the id of the break on a data-dependent size or number, to which torch gives none."""
_UNNUMBERED = ("Could not guard on data-dependent", "Could not extract specialized")
UNTRACED_CALLS = (7, 8, 9, 59, 147, 148, 156, 177)
"""The ids with which Dynamo refuses a call, whatever the function is."""
RAISED = (88, 89)
NUMPY = ("numpy-scalar", "numpy-array")


class Seen:
    """What is known of one break. None of it is a name that the user chose."""

    def __init__(self, found: Break) -> None:
        self.found, self.cause = found, found.cause
        self.callee, self.syntax = found.cause.callee, set(found.cause.syntax)
        self.id = int(found.code.removeprefix("gb") or 0)
        if any(each.startswith(_UNNUMBERED) for each in found.reason.split(". ")):
            self.id = NEEDS_A_SYMBOL
        self.file = found.stack[-1].file.replace("\\", "/") if found.stack else ""
        self.operator = found.context if found.context.startswith("aten.") else ""
        self.values = [*found.cause.arguments, *found.cause.operands]

    @functools.cached_property
    def codes(self) -> list[Code]:
        """The statement at fault, and then the assignments that lead to it."""
        return [Code(each) for each in self.cause.excerpts]

    @property
    def code(self) -> Code | None:
        return self.codes[0] if self.codes else None

    def has(self, *kinds: str) -> bool:
        return any(each.kind in kinds or each.base in kinds for each in self.values)

    def is_in(self, *paths: str) -> bool:
        """Whether the line at fault is in one of these files or folders of torch's."""
        return any(f"/torch/{path}" in self.file for path in paths)

    @property
    def tensors(self) -> list[Operand]:
        """The tensors that the operation was given, or else those that its expression names."""
        given = self.cause.arguments or self.cause.operands
        return [each for each in given if each.shape is not None]

    @property
    def origins(self) -> set[str]:
        return {each.origin for each in self.cause.arguments if each.origin}


Test = Callable[[Seen], object]
Remedies = Callable[[Seen], Iterable[Remedy]]


class Record(NamedTuple):
    """One kind. A break is of it if it has one of `ids`, or there are none, and `when` holds."""

    kind: BreakKind
    does: str
    """It goes on from the expression. `{operand}` is the first operand for which `about` holds."""
    ids: tuple[int, ...] = ()
    when: Test = lambda seen: True
    remedies: Remedies = lambda seen: ()
    about: Callable[[Operand], bool] = lambda operand: operand.shape is not None
    is_of_operands: bool = False
    """The cure is in what the user hands over, so it holds for a library's line too."""

    def fits(self, seen: Seen) -> bool:
        return (not self.ids or seen.id in self.ids) and bool(self.when(seen))


def calls(*names: str) -> Test:
    """A name that ends in a dot stands for all that is in that module or class."""
    modules = tuple(name for name in names if name.endswith("."))
    return lambda seen: seen.callee in names or seen.callee.startswith(modules)


def says(*texts: str) -> Remedies:
    """Remedies that always apply, and that only the author of the code can write out."""

    def remedies(seen: Seen) -> Iterator[Remedy]:
        return map(Remedy, texts)

    return remedies


def as_a_tensor(seen: Seen) -> Iterator[Remedy]:
    """Dynamo traces NumPy's values as tensors, but torch's functions refuse them in eager."""
    if seen.has(*NUMPY):
        yield Remedy(
            "This is a value of NumPy's. Make its array a tensor before the call, with "
            "`torch.from_numpy`, and compute with torch's functions."
        )
