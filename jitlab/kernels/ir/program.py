"""The loop IR. A program is a list of steps, each a nest of loops or a call back into torch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import fx

from jitlab.kernels.ir.expr import Expr, rewrite, walk
from jitlab.kernels.ir.index import Atom, Axis, Index, NeedsSplit, flatten, volume
from jitlab.kernels.ir.sizes import Size, divide, exact_quotient, example
from jitlab.kernels.ir.values import Buffer, Value, View, values_in


class Store(NamedTuple):
    buffer: Buffer
    index: Index  # type: ignore[assignment]  # hides tuple's method, which nothing needs
    value: Expr
    across: bool = False
    """Whether the values of all rows are summed into the buffer, so that no row can read it."""
    in_place: bool = False
    """Whether it overwrites an input of the graph. Loads of that input still mean its old value."""


class CatPiece(NamedTuple):
    """The part of a concatenation that one nest fills."""

    dim: int
    start: Size
    length: Size


@dataclass(eq=False)
class Nest:
    """Loops that become one kernel.

    Each point of the `outer` axes is a row, independent of the others. Reductions run over the
    `inner` axes. A store happens once per row, or once per element if its index has inner axes.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    nodes: tuple[fx.Node, ...]
    """The ATen nodes whose work it does."""
    coordinates: tuple[Index, ...] = ()
    """The element that it computes, of its buffer or of its piece, until nests are fused."""
    piece: CatPiece | None = None
    note: str = ""
    """Why fusion stopped here."""
    rereads: bool = False
    """Whether it reads its operands many times, as a product does, so nothing is inlined in it."""
    apart: str = ""
    """Why it is neither inlined in another nest nor fused with one, as a clause."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.outer + self.inner

    @property
    def device(self) -> torch.device:
        return self.stores[0].buffer.device

    @property
    def in_place(self) -> bool:
        return any(store.in_place for store in self.stores)

    @property
    def sums_across(self) -> bool:
        return any(store.across for store in self.stores)

    @property
    def iterations(self) -> int:
        return example(volume(self.axes))

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @cached_property
    def dots(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "dot"]

    @property
    def is_plain(self) -> bool:
        """Whether its loops are written as they stand, unlike those of products and attention."""
        return not self.dots and not isinstance(self, Attention)

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        stored = [(store.buffer, store.index) for store in self.stores]
        return stored + [(expr.detail, expr.index) for expr in self.loads]

    @property
    def indices(self) -> set[Index]:
        return {expr.index for expr in self.exprs} | {store.index for store in self.stores}

    @property
    def sizes(self) -> Iterator[Size]:
        yield from (axis.extent for axis in self.axes)
        yield from (expr.extent for expr in self.exprs if expr.op == "checked")
        for index in self.indices:
            yield from (index.offset, *index.strides.values())

    @cached_property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(e.detail for e in self.exprs if e.op in ("load", "scalar")))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    def rewrite(
        self,
        axes: Mapping[Atom, Index] | None = None,
        on_load: Callable[[Expr], Expr] | None = None,
    ) -> "Nest":
        """The same stores, with `axes` substituted and loads replaced by `on_load`."""
        moved = axes or {}
        values = rewrite((store.value for store in self.stores), moved, on_load)

        def renamed(group: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple(new for old in group for new in Index.of(old).substitute(moved).axes)

        return replace(
            self,
            outer=renamed(self.outer),
            inner=renamed(self.inner),
            stores=tuple(
                store._replace(index=store.index.substitute(moved), value=value)
                for store, value in zip(self.stores, values, strict=True)
            ),
            coordinates=tuple(index.substitute(moved) for index in self.coordinates),
        )

    def halves(self, need: NeedsSplit) -> dict[Atom, Index]:
        """The substitution that splits an axis in two."""
        number = max(axis.number for axis in self.axes) + 1
        blocks, _ = divide(need.axis.extent, need.extent)
        pair = Axis(number, blocks), Axis(number + 1, need.extent)
        return {need.axis: flatten(pair)}


@dataclass(eq=False)
class Attention(Nest):
    """Attention or its backward, which a routine of its own computes for each head.

    Its axes are the heads' three, the query, the key and the width. Its stores only say what it
    reads and writes.
    """

    operands: dict[str, View] = field(default_factory=dict)
    """The routine's tensors by name. Each has the heads' three dimensions, and then a matrix."""
    causal: bool = False

    @property
    def is_backward(self) -> bool:
        return "grad" in self.operands


@dataclass(eq=False)
class EagerCall:
    """A node that runs as it does in eager mode."""

    node: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value
    note: str
    """Why it is not generated. Empty for Python's own work, such as indexing a tuple."""

    @property
    def nodes(self) -> tuple[fx.Node, ...]:
        return (self.node,)

    @cached_property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(values_in((self.args, self.kwargs))))

    @property
    def writes(self) -> list[Value]:
        return [self.result]


class Home(NamedTuple):
    host: Buffer
    offset: Size
    """In bytes."""


@dataclass(eq=False)
class Run:
    """C nests that one call runs in turn."""

    nests: list[Nest]
    arena: Buffer
    homes: dict[Buffer, Home]
    """For the buffers that never leave it: in its arena, or in a result that is written later."""
    keeps_arena: bool = False
    """Whether the arena lasts from call to call. Fresh memory would fault on every page."""

    @property
    def nodes(self) -> tuple[fx.Node, ...]:
        return tuple(node for nest in self.nests for node in nest.nodes)

    @cached_property
    def reads(self) -> list[Value]:
        read = dict.fromkeys(value for nest in self.nests for value in nest.reads)
        return [value for value in read if value not in self.homes]

    @cached_property
    def writes(self) -> list[Buffer]:
        written = dict.fromkeys(buffer for nest in self.nests for buffer in nest.writes)
        arena = [] if self.keeps_arena else [self.arena]
        return [*arena, *(buffer for buffer in written if buffer not in self.homes)]


Step: TypeAlias = Nest | EagerCall | Run


@dataclass
class Sweep:
    """One pass over a row's elements or, if `per_element` is false, the work between two."""

    per_element: bool
    reductions: list[Expr] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Expr] = field(default_factory=list)
    """Values that it leaves in scratch memory for later sweeps."""
    ways: int = 1
    """Accumulators for each reduction. With little else to do, one would be the bottleneck."""

    @property
    def results(self) -> list[Expr]:
        return [r.args[0] for r in self.reductions] + [s.value for s in self.stores] + self.keeps


@dataclass
class Schedule:
    """How a CPU runs a nest.

    If `vector` is an inner axis, a task is one row and its lanes are reduced at the end. If it is
    an outer axis, a task is a strip of neighbouring rows, each in a lane of its own.
    """

    nest: Nest
    vector: Axis | None
    lanes: int
    strip: int = 1
    overlaps: bool = False
    """Whether the last strip overlaps the one before it, so that all are as wide."""
    batch: int = 1
    """How many short rows go to a task. The nest has a copy of its stores for each."""
    shared: Axis | None = None
    """The inner axis that all threads split, if there are too few tasks to go round."""
    transposed: list[Expr] = field(default_factory=list)
    """Loads that run along the axis before `vector`. A task copies a tile of each, turned."""
    streamed: list[Expr] = field(default_factory=list)
    """Loads of a large matrix that multiplies a vector. Its memory is asked for well ahead."""
    sweeps: list[Sweep] = field(default_factory=list)

    @property
    def in_strips(self) -> bool:
        return self.vector in self.nest.outer


class TiledProduct(NamedTuple):
    tile: Buffer
    """The scratch memory in which a task's part of the product builds up."""
    broadcast: Expr
    """The load that is made in place, an element at a time. It varies with the rows."""
    packed: Expr
    """The load that is copied into panels, and read in vectors. It varies with the columns."""


@dataclass
class Tiling:
    """How a CPU runs a nest of matrix products. A task computes one tile of each, and uses it."""

    nest: Nest
    products: list[TiledProduct]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    """Each of the three is a run of axes that counts as one. Tasks divide all other axes."""
    lanes: int
    registers: tuple[int, int]
    """The rows, and the vectors of columns, whose sums stay in registers."""
    height: int
    width: int
    step: int
    """How much of the depth is packed at a time."""
    epilogue: Schedule
    """The rest of the nest, with loads of the tiles for its products."""
    row_unit: int
    """Every tile but the last has a multiple of so many rows."""
    prepacked: bool
    """Whether the packed operands are frozen, and are put into panels once and for all."""
    paired: bool
    """Whether the operands are bfloat16, and are multiplied two terms at a time."""
    has_windows: bool
    """Whether the rows are no matrix, so that each block of them is copied together first."""

    def lies_in_pairs(self, read: Expr, across: Sequence[Axis]) -> bool:
        """Whether the rows of a matrix can be read as floats, each of which holds a pair."""
        sizes = volume(self.depth), read.index.stride(across[-1])
        is_even = all(exact_quotient(size, 2) is not None for size in sizes)
        return self.paired and is_even and read.index.stride(self.depth[-1]) == 1

    def reads_in_place(self, broadcast: Expr) -> bool:
        is_along = broadcast.index.stride(self.depth[-1]) == 1
        is_float = broadcast.detail.dtype == torch.float32
        is_ready = (is_along and is_float) or self.lies_in_pairs(broadcast, self.rows)
        return is_ready and not self.has_windows

    @property
    def turned(self) -> bool:
        """Whether the results lie along the rows, so that the tiles are transposed first."""
        assert self.epilogue.vector
        return self.epilogue.vector.number == self.rows[-1].number


@dataclass
class BufferPlan:
    allocations: dict[Step, list[Buffer]] = field(default_factory=lambda: defaultdict(list))
    """The buffers to allocate before each step."""
    takes_over: dict[Buffer, Buffer] = field(default_factory=dict)
    releases: dict[Step, list[Value]] = field(default_factory=lambda: defaultdict(list))
    """The values to release after each step."""


class Contest(NamedTuple):
    """A kind of work that a generated kernel and the library's can both do."""

    kind: Literal["product", "thin product", "convolution", "attention"]
    dtype: torch.dtype


class CodegenOptions(NamedTuple):
    triton: bool
    """Whether CPU tensors get Triton kernels, as CUDA tensors do, instead of C."""
    vector_bytes: int
    multiplies_pairs: bool
    """Whether one instruction multiplies and adds pairs of bfloat16."""
    threads: int
    library_speed: Callable[[Contest], float]
    """How many times as fast as a generated kernel the library's is on this processor."""

    @property
    def has_products(self) -> bool:
        """Whether the vectors are AVX2's or AVX-512's, for which the products are tuned."""
        return self.vector_bytes >= 32

    def in_c(self, nest: Nest | Buffer) -> bool:
        return nest.device.type == "cpu" and not self.triton


@dataclass(frozen=True)
class LoopProgram:
    """What a pass takes and returns. Until it is lowered, it holds only an ATen graph."""

    module: fx.GraphModule
    options: CodegenOptions
    weights: frozenset[str] = frozenset()
    """The names of the inputs that are frozen."""
    inputs: list[Value] = field(default_factory=list)
    symbols: dict[str, str] = field(default_factory=dict)
    """Python that finds each symbolic size, from the inputs and the symbols before it."""
    constants: dict[Value, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: Any = ()
    channels_last: frozenset[fx.Node] = frozenset()
    """The nodes whose results are to be laid out with their channels innermost."""
    folded: int = 0
    """How many of the first steps depend on `weights` alone, and so need not run in every call."""
    tilings: dict[Nest, Tiling] = field(default_factory=dict)
    schedules: dict[Nest, Schedule] | None = None
    """A schedule for each other nest that becomes C, once the program is scheduled."""
    plan: BufferPlan | None = None
    joined: "LoopProgram | None" = None
    """The same program with runs in the place of its C nests, and a plan of its own."""

    @property
    def kept(self) -> list[Value]:
        """What the folded steps leave for the others."""
        read = {value for step in self.steps[self.folded :] for value in step.reads}
        written = (value for step in self.steps[: self.folded] for value in step.writes)
        return list(dict.fromkeys(value for value in written if value in read))

    @property
    def nests(self) -> list[Nest]:
        return [step for step in self.steps if isinstance(step, Nest)]

    def map_nests(self, change: Callable[[Nest], Sequence[Step]]) -> "LoopProgram":
        """The program with each nest replaced by `change(nest)`, or itself if none changes."""
        steps: list[Step] = []
        for step in self.steps:
            steps += change(step) if isinstance(step, Nest) else [step]
        return self if steps == self.steps else replace(self, steps=steps)
