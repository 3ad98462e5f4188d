"""The loops of a C kernel, and the scratch memory that they index."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from jitlab.kernels.emit.c.values import TYPES, CFunction
from jitlab.kernels.ir.expr import Expr
from jitlab.kernels.ir.index import Axis, flatten, volume
from jitlab.kernels.ir.program import Schedule
from jitlab.kernels.ir.sizes import Size, exact_quotient


class Scratch:
    """A thread's own arrays. They hold whole vectors, in slots, so they need no masks."""

    def __init__(self, schedule: Schedule) -> None:
        self.lanes = lanes = schedule.lanes
        self.declarations: list[str] = []
        self.sizes: list[str] = []
        """The size of each array, in bytes."""
        vector, others = schedule.vector, [a for a in schedule.nest.inner if a != schedule.vector]
        width = schedule.strip if schedule.in_strips else vector.extent if vector else 1
        self.steps = ceiling(width, lanes)
        """Slots in an array with one for each step of the vector loop, which `slot` counts."""
        narrow = schedule.in_strips and schedule.strip <= 4 * lanes
        self.in_registers = narrow and not schedule.shared
        """Whether a strip is so narrow that its arrays can be local variables."""
        self.elements = times(volume(others), self.steps)
        """Slots in an array for the whole task, which `element` indexes."""
        self.element = f"({flatten(others).text({})})*{self.steps} + slot" if others else "slot"

    def array(self, purpose: str, dtype: torch.dtype, slots: str) -> str:
        kind = f"{TYPES[dtype]}x{self.lanes}"
        if self.in_registers and slots.isdigit() and int(slots) <= 3 * int(self.steps):
            self.declarations.append(f"{kind} {purpose}_{len(self.declarations)}[{slots}];")
            return f"{purpose}_{len(self.declarations) - 1}"
        return self.memory(purpose, kind, times(dtype.itemsize * self.lanes, slots))

    def memory(self, purpose: str, kind: str, size: str) -> str:
        """The name of a new array of `kind` that has `size` bytes."""
        name = f"{purpose}{len(self.sizes)}"
        offset = "".join(f" + {size}" for size in self.sizes)
        self.declarations.append(f"{kind} *{name} = ({kind} *)(team->scratch{offset});")
        self.sizes.append(f"padded({size})")
        return name


class Loops:
    def __init__(self, schedule: Schedule, body: CFunction, scratch: Scratch) -> None:
        self.schedule = schedule
        self.body = body
        self.scratch = scratch
        self.kept: dict[Expr, str] = {}
        """Values that are in scratch memory by now, as seen from inside a vector loop."""

    @contextmanager
    def tasks(self) -> Iterator[None]:
        """The loop that threads divide: over rows, batches or strips of rows, or tiles."""
        schedule, body, outer = self.schedule, self.body, self.schedule.nest.outer
        wide = outer[-2:] if schedule.transposed else outer[-1:]
        widths = [schedule.strip * schedule.batch if axis in wide else 1 for axis in outer]
        counts = [ceiling(axis.extent, width) for axis, width in zip(outer, widths, strict=True)]
        if schedule.shared:
            header = f"for (i64 task = 0; task < {times(*counts)}; task++)"
        else:
            body.line(f"Range tasks = share(team, {times(*counts)}, 1);")
            header = "for (i64 task = tasks.start; task < tasks.end; task++)"
        with body.block(header, *outer), ExitStack() as tile:
            places = task_coordinates(counts)
            for axis, width, count, place in zip(outer, widths, counts, places, strict=True):
                place += f" * {width}" if width > 1 else ""
                start, end = ("start", "end") if axis == schedule.vector else ("top", "bottom")
                if width == 1:
                    body.line(f"i64 {axis} = {place};")
                elif not schedule.in_strips:  # the last batch may overlap the one before it
                    body.line(f"i64 {axis} = min({place}, {axis.extent - width});")
                elif schedule.overlaps:
                    first = f"min({place}, {axis.extent - width})"
                    body.line(f"const i64 start = {first}, end = start + {width};")
                elif count == "1":
                    body.line(f"const i64 {start} = 0, {end} = {axis.extent};")
                else:
                    last = f"min({start} + {width}, {axis.extent})"
                    body.line(f"i64 {start} = {place}, {end} = {last};")
            if schedule.transposed:
                tile.enter_context(self._tile(*wide))
            yield

    @contextmanager
    def _tile(self, row: Axis, column: Axis) -> Iterator[None]:
        """Turn this task's part of each transposed load, and loop over the tile's rows."""
        body, scratch, side = self.body, self.scratch, self.schedule.strip
        for read in self.schedule.transposed:
            dtype = read.detail.dtype
            tile = scratch.array("tile", dtype, times(side, scratch.steps))
            corner = read.index.text({row: "top", column: "start"})
            target = f"({TYPES[dtype]} *){tile}, {side}"
            source = f"&{body.parameters[read.detail]}[{corner}], {read.index.stride(column)}"
            shape = "bottom - top, end - start"
            body.line(f"transpose_{body.stored_type(dtype)}({target}, {source}, {shape});")
            self.kept[read] = body.unpacked(f"{tile}[({row} - top)*{scratch.steps} + slot]", dtype)
        with body.block(f"for (i64 {row} = top; {row} < bottom; {row}++)", row):
            yield

    @contextmanager
    def over(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                start, end = stack.enter_context(self.range_of(axis))
                header = f"for (i64 {axis} = {start}; {axis} < {end}; {axis}++)"
                stack.enter_context(self.body.block(header, axis))
            yield

    @contextmanager
    def range_of(self, axis: Axis) -> Iterator[tuple[str, str]]:
        """All of an inner axis, or this thread's part if the team shares it."""
        if axis != self.schedule.shared:
            yield "0", str(axis.extent)
            return
        multiple = self.schedule.lanes if axis == self.schedule.vector else 1
        with self.body.block(""):
            self.body.line(f"Range mine = share(team, {axis.extent}, {multiple});")
            yield "mine.start", "mine.end"

    def vectors(self, start: str, end: str, compute: Callable[[], None], unroll: int = 1) -> None:
        """The innermost loop: whole vectors, then one partial vector if there can be one."""
        body, axis, lanes = self.body, self.schedule.vector, self.schedule.lanes
        assert axis

        def iteration() -> None:
            for expr, slot in self.kept.items():
                body.bind(expr, slot)
            lines, first = body.blocks[-1], len(body.blocks[-1])
            compute()
            if any("slot]" in line for line in lines):
                place = f"({axis} - start)" if self.schedule.in_strips else axis
                lines.insert(first, f"u64 slot = (u64){place} / {lanes};")

        if not isinstance(axis.extent, int) or axis.extent >= lanes:
            header = f"for (i64 {axis} = {start}; {axis} <= {end} - {lanes}; {axis} += {lanes})"
            with body.block(header, axis, pragma=f"GCC unroll {unroll}" if unroll > 1 else ""):
                iteration()
        if exact_quotient(axis.extent, lanes) is None and not self.schedule.overlaps:
            with body.block(f"if (({end} - {start}) % {lanes})", axis):
                mask = body.type(torch.bool)
                body.line(f"const int rest = {axis.extent} % {lanes};")
                body.line(f"i64 {axis} = {end} - rest;")
                body.line(f"{mask} tail = ramp_{mask}(0, 1) < rest;")
                body.in_tail = True
                iteration()
                body.in_tail = False


def task_coordinates(counts: Sequence[str]) -> list[str]:
    """Where `task` is in a grid of `counts`, whose last dimension changes fastest."""
    places = []
    for number, count in enumerate(counts):
        step = times(*counts[number + 1 :])
        place = "(u64)task" if len(counts) > 1 else "task"
        place += f" / {step}" if step != "1" else ""
        places.append(f"{place} % {count}" if number > 0 else place)
    return places


def ceiling(size: Size, step: int) -> str:
    if isinstance(size, int):
        return str(-(-size // step))
    return str(size) if step == 1 else f"(({size} + {step - 1}) / {step})"


def times(*factors: Size | str) -> str:
    """A product in C, with the numbers multiplied out."""
    texts = list(map(str, factors))
    number = math.prod(int(text) for text in texts if text.isdigit())
    parts = [text for text in texts if not text.isdigit()]
    if number != 1:
        parts.insert(0, str(number))
    return f"({'*'.join(parts)})" if len(parts) > 1 else "".join(parts) or "1"
