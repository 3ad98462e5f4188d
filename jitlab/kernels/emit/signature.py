"""What the C and Triton emitters have in common."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from jitlab.kernels.ir.expr import REDUCTIONS
from jitlab.kernels.ir.index import volume
from jitlab.kernels.ir.program import Attention, Nest
from jitlab.kernels.ir.sizes import example, symbols
from jitlab.kernels.ir.values import Buffer, Scalar

UNNAMED = "unnamed_kernel"
"""A kernel's name until it is known to differ from those before it."""


@dataclass
class KernelSignature:
    """A kernel's arguments: tensors that it reads, tensors that it writes, numbers, sizes."""

    values: dict[Buffer | Scalar, str]
    sizes: list[str]

    @staticmethod
    def of(nest: Nest) -> "KernelSignature":
        read = [value for value in nest.reads if value not in nest.writes]
        groups: dict[str, Iterable[Buffer | Scalar]] = {
            "in": (value for value in read if isinstance(value, Buffer)),
            "out": nest.writes,
            "number": (value for value in read if isinstance(value, Scalar)),
        }
        values = {v: f"{role}{n}" for role, group in groups.items() for n, v in enumerate(group)}
        return KernelSignature(values, [symbol.name for symbol in symbols(nest.sizes)])

    @property
    def arguments(self) -> list[str]:
        """The arguments, as the driver spells them."""
        return [value.name for value in self.values] + self.sizes


@dataclass(frozen=True)
class CLauncher:
    source: str
    """C that unpacks the arguments, and runs the kernel on each thread."""
    tensors: int
    numbers: str
    """A `struct` format character for each argument after the tensors."""
    steps: tuple[str, ...] = ()
    """For a run, the kernels that it launches."""


@dataclass(frozen=True)
class TritonLauncher:
    types: tuple[tuple[str, str], ...]
    """Each parameter and its type, as a signature for `triton.compile` spells it."""
    blocks: tuple[tuple[str, int], ...]
    """The `tl.constexpr` parameters, which follow those, and their values."""
    rows: str
    """Python for the number of rows, in terms of the size parameters."""
    example_grid: int
    warps: int
    checks: bool
    """Whether it takes a last tensor, `status`, in which it flags an index out of range."""


@dataclass
class GeneratedKernel:
    """A kernel's text, and how to call it. An edited kernel keeps its original's launcher."""

    source: str
    launcher: CLauncher | TritonLauncher
    name: str = UNNAMED
    nests: list[Nest] = field(default_factory=list)
    """The nests that it serves: repeated layers share their kernels."""

    @property
    def language(self) -> Literal["c", "triton"]:
        return "c" if isinstance(self.launcher, CLauncher) else "triton"


def bytes_moved(nest: Nest) -> int:
    reads: Counter[Buffer] = Counter()
    for read in nest.loads:
        reads[read.detail] += example(volume(read.axes))
    writes = [(store.buffer, example(volume(store.index.axes))) for store in nest.stores]
    return sum(buffer.nbytes_of(count) for buffer, count in [*reads.items(), *writes])


def operations(nest: Nest) -> int:
    """The number of arithmetic ops, comparisons and functions that a nest evaluates."""
    if isinstance(nest, Attention):
        return 2 * nest.iterations * (5 if nest.is_backward else 2)
    free = ("const", "scalar", "load", "index", "nonnegative", "checked", "cast", "narrow")
    return sum(
        example(volume(expr.axes | expr.detail if expr.op in REDUCTIONS else expr.axes))
        for expr in nest.exprs
        if expr.op not in free
    )
