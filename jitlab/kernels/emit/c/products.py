"""The body of a C kernel for matrix products: pack, multiply, and use each tile."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from jitlab.kernels.emit.c.loops import Loops, Scratch, ceiling, task_coordinates, times
from jitlab.kernels.emit.c.values import TYPES, CFunction
from jitlab.kernels.ir.expr import Expr, walk
from jitlab.kernels.ir.index import Atom, Axis, Index, flatten, volume
from jitlab.kernels.ir.products import is_matrix, stretch_of
from jitlab.kernels.ir.program import TiledProduct, Tiling
from jitlab.kernels.ir.sizes import contiguous_strides, exact_quotient

_FAR = 1 << 14
"""A result with fewer elements is probably in the cache already."""
_COPIED_ROWS = 48
"""How many rows are transposed, widened or copied together at a time."""


class ProductWriter:
    def __init__(self, tiling: Tiling, body: CFunction, scratch: Scratch) -> None:
        self.tiling = tiling
        self.body = body
        self.scratch = scratch
        self.loops = Loops(tiling.epilogue, body, scratch)
        self.kind = f"f32x{tiling.lanes}"
        self._depth = "(depth + 1) / 2" if tiling.paired else "depth"
        """How many floats deep this step's part of the operands is."""

    def write(self) -> None:
        tiling, body = self.tiling, self.body
        area, depth = tiling.height * tiling.width, volume(tiling.depth)
        tiles = {product: self._floats("tile", area) for product in tiling.products}
        with self._tasks():
            wanted = self._wanted()
            with body.block(f"for (i64 k = 0; k < {depth}; k += {tiling.step})"):
                body.line(f"const i64 depth = min({tiling.step}, {depth} - k);")
                for packed, products in itertools.groupby(tiles, lambda each: each.packed):
                    panels = self._in_place(packed) if tiling.prepacked else self._pack(packed)
                    for product in products:
                        last = wanted if product is tiling.products[-1] else ""
                        self._multiply(product, tiles[product], f"(Panels){{{panels}{last}}}")
            for number, (product, tile) in enumerate(tiles.items()):
                corner = f"top*{tiling.width} + start"
                if tiling.turned:
                    turned, corner = self._floats("turned", area), f"start*{tiling.height} + top"
                    target, source = f"{turned}, {tiling.height}", f"{tile}, {tiling.width}"
                    self._call("transpose", target, source, "end - start, bottom - top")
                    tile = turned
                body.line(f"const f32 *product{number} = {tile} - ({corner});")
                body.parameters[product.tile] = f"product{number}"
            self._use_tiles()

    @contextmanager
    def _tasks(self) -> Iterator[None]:
        tiling, body = self.tiling, self.body
        batch = tiling.epilogue.nest.outer[:-2]
        rows, columns = volume(tiling.rows), volume(tiling.columns)
        counts = [str(axis.extent) for axis in batch]
        height = str(tiling.height)
        if not isinstance(rows, int):
            body.line(f"const i64 height = even_part({rows}, {height}, {tiling.row_unit});")
            height = "height"
        counts += [ceiling(rows, tiling.height), ceiling(columns, tiling.width)]
        *places, row, column = task_coordinates(counts)
        body.line(f"Range tasks = share(team, {times(*counts)}, 1);")
        with body.block("for (i64 task = tasks.start; task < tasks.end; task++)", *batch):
            for axis, place in zip(batch, places, strict=True):
                body.line(f"i64 {axis} = {place};")
            width = tiling.width
            body.line(f"i64 top = {row} * {height}, bottom = min(top + {height}, {rows});")
            body.line(f"i64 start = {column} * {width}, end = min(start + {width}, {columns});")
            yield

    def _wanted(self) -> str:
        """List the memory that the epilogue sweeps, and return the field that hands it over."""
        tiling, nest = self.tiling, self.tiling.epilogue.nest
        if not tiling.reads_in_place(tiling.products[-1].broadcast) or nest.iterations < _FAR:
            return ""
        (first, last), (start, end) = self._epilogue_ranges()
        line, vector = nest.outer[-2:]
        self.body.line("const Region wanted[] = {")
        for buffer, index in dict.fromkeys(nest.accesses):
            is_swept = index.stride(vector) == 1 and line in index.axes and not index.lookups
            if is_swept and buffer not in (product.tile for product in tiling.products):
                address = index.text({line: first, vector: start})
                corner = f"&{self.body.parameters[buffer]}[{address}]"
                size, written = buffer.dtype.itemsize, int(buffer in nest.writes)
                shape = f"{index.stride(line) * size}, {last} - {first}, ({end} - {start})*{size}"
                self.body.line(f"    {{{corner}, {shape}, {written}}},")
        self.body.line("    {0}};")
        return f", .wanted = k + depth < {volume(tiling.depth)} ? 0 : wanted"

    def _epilogue_ranges(self) -> tuple[tuple[str, str], tuple[str, str]]:
        """The bounds of the epilogue's outer loop, and of its loop over vectors."""
        rows, columns = ("top", "bottom"), ("start", "end")
        return (columns, rows) if self.tiling.turned else (rows, columns)

    @functools.cached_property
    def _panels(self) -> str:
        return f"({self.kind} *){self._floats('panels', self.tiling.step * self.tiling.width)}"

    def _pack(self, read: Expr) -> str:
        """Copy this step's part of an operand into panels, and return their first fields."""
        tiling, columns, depth = self.tiling, self.tiling.columns, self.tiling.depth
        target = f"{self._panels}, {tiling.registers[1]}"
        if not is_matrix(read, columns, depth):
            self._gather(read, self._panels)
        elif tiling.lies_in_pairs(read, columns):
            source = self._floats_of(read, columns, "start")
            self._call("pack_across", target, source, f"{self._depth}, end - start")
        else:
            along = read.index.stride(columns[-1]) == 1
            stride = read.index.stride(depth[-1] if along else columns[-1])
            source = f"{self._corner(read, columns, 'start')}, {stride}"
            helper = "pack_along" if along else "pack_across"
            self._call(helper, target, source, "depth, end - start", like=read)
            if tiling.paired:
                self._call("pair_panels", target, "depth, end - start")
        return f"{self._panels}, {self._depth}"

    def _in_place(self, read: Expr) -> str:
        """This step's part of frozen weights, which already lie in panels."""
        tiling, depth = self.tiling, volume(self.tiling.depth)
        panel = tiling.registers[1] * tiling.lanes
        first = self._corner(read, tiling.columns, "start", f"k*{panel}")
        next_tile = f"{times(tiling.width, depth)} - k*{panel}"
        ahead = f"k + depth < {depth} ? depth*{panel} : {next_tile}"
        return f"{first}, {depth}, {ahead}"

    def _gather(self, read: Expr, panels: str) -> None:
        """Pack what is no matrix, such as a convolution's windows. Each lane finds its place."""
        tiling, body, lanes = self.tiling, self.body, self.tiling.lanes
        (channel, *taps), columns, vectors = tiling.depth, tiling.columns, tiling.registers[1]
        integers, panel, each = f"i32x{lanes}", vectors * lanes, volume(taps)
        names: dict[Atom, str] = {axis: f"{axis}s" for axis in columns}

        def in_lanes(index: Index) -> str:
            varying = Index((axis, index.stride(axis)) for axis in columns)
            return f"{varying.text(names)} + splat_{integers}({(index - varying).text({})})"

        inside = ["(column < (i32)end)", *(f"({in_lanes(test)} >= 0)" for test in _tests_of(read))]
        image = read.index.substitute(dict.fromkeys((*columns, *taps), Index()))
        source = f"&{body.parameters[read.detail]}[{image.text({channel: f'(k / {each})'})}]"
        count = f"(end - start + {panel - 1}) / {panel} * {vectors}"
        with body.block(f"for (i64 vector = 0; vector < {count}; vector++)"):
            body.line(f"{integers} column = ramp_{integers}(start + vector*{lanes}, 1);")
            steps = contiguous_strides(axis.extent for axis in columns)
            for axis, step in zip(columns, steps, strict=True):
                body.line(f"{integers} {names[axis]} = column / {step} % {axis.extent};")
            slot = f"vector / {vectors} * depth*{vectors} + vector % {vectors}"
            body.line(f"{self.kind} *to = {panels} + {slot};")
            with self.loops.over(taps):
                body.line(f"{integers} offsets = {in_lanes(read.index - image)};")
                body.line(f"{integers} inside = {' & '.join(inside)};")
                target = f"&to[{(flatten(taps) * vectors).text({})}], {times(each, vectors)}"
                stride, rest = read.index.stride(channel), f"offsets, inside, depth / {each}"
                self._call("pack_lanes", target, f"{source}, {stride}", rest)

    def _multiply(self, product: TiledProduct, tile: str, panels: str) -> None:
        tiling, read = self.tiling, product.broadcast
        family, pitch = "multiply_pairs" if tiling.paired else "multiply", tiling.width
        multiply = "{}{}x{}".format(family, *tiling.registers)
        rest = f"end - start, {self._depth}, k > 0"
        if tiling.reads_in_place(read):
            source = self._floats_of(read, tiling.rows, "top")
            self._call(multiply, f"{tile}, {pitch}", source, panels, "bottom - top", rest)
            return
        apart = tiling.step + 16
        first_line = self._floats("lines", _COPIED_ROWS * apart)
        lines = f"{first_line}, {apart}"
        with self.body.block(f"for (i64 row = top; row < bottom; row += {_COPIED_ROWS})"):
            self.body.line(f"const i64 rows = min({_COPIED_ROWS}, bottom - row);")
            if tiling.has_windows:
                self._copy_windows(read, f"{first_line} + line*{apart}")
            else:
                self._copy_rows(read, lines)
            if tiling.paired:
                self._call("pair_lines", lines, "rows, depth")
            target = f"{tile} + (row - top)*{pitch}, {pitch}"
            self._call(multiply, target, lines, panels, "rows", rest)

    def _copy_rows(self, read: Expr, lines: str) -> None:
        tiling = self.tiling
        down, across = (read.index.stride(axes[-1]) for axes in (tiling.rows, tiling.depth))
        copy, stride = ("widen", down) if across == 1 else ("turn", across)
        source = f"{self._corner(read, tiling.rows, 'row')}, {stride}"
        self._call(copy, lines, source, "rows, depth", like=read)

    def _copy_windows(self, read: Expr, line: str) -> None:
        """Copy this step's part of each window into its line, a stretch of memory at a time."""
        tiling, body = self.tiling, self.body
        stretch = stretch_of(read, tiling.depth)
        taps, length = tiling.depth[: -len(stretch)], volume(stretch)
        start = read.index.substitute(dict.fromkeys(stretch, Index())).text({})
        inside = " && ".join(f"{test.text({})} >= 0" for test in _tests_of(read)) or "1"
        with body.block("for (i64 line = 0; line < rows; line++)"):
            self._unflatten("(u64)(row + line)", tiling.rows)
            with body.block("for (i64 at = k, count; at < k + depth; at += count)"):
                self._unflatten(f"(u64)at / {length}", taps)
                body.line(f"const i64 within = (u64)at % {length};")
                body.line(f"count = min({length} - within, k + depth - at);")
                source = f"&{body.parameters[read.detail]}[{start} + within]"
                self._call("copy_stretch", f"{line} + at - k", source, "count", inside, like=read)

    def _unflatten(self, place: str, axes: Sequence[Axis]) -> None:
        for axis, step in zip(axes, contiguous_strides(a.extent for a in axes), strict=True):
            self.body.line(f"const i64 {axis} = {place} / {step} % {axis.extent};")

    def _use_tiles(self) -> None:
        body, epilogue = self.body, self.tiling.epilogue
        lines, vectors = self._epilogue_ranges()

        def store() -> None:
            for statement in [body.store_value(store) for store in epilogue.nest.stores]:
                body.line(statement)

        axis = epilogue.nest.outer[-2]
        with body.block(f"for (i64 {axis} = {lines[0]}; {axis} < {lines[1]}; {axis}++)", axis):
            self.loops.vectors(*vectors, store)

    def _corner(self, read: Expr, run: Sequence[Axis], start: str, k: str = "k") -> str:
        """The address of a matrix's element at `start` along `run`, and at the depth `k`."""
        depth = self.tiling.depth
        index = read.index.substitute(dict.fromkeys((*run[:-1], *depth[:-1]), Index()))
        address = index.text({run[-1]: start, depth[-1]: k})
        return f"&{self.body.parameters[read.detail]}[{address}]"

    def _floats_of(self, read: Expr, run: Sequence[Axis], start: str) -> str:
        """The address and the stride of a matrix's rows, which hold float32 or pairs."""
        corner, stride = self._corner(read, run, start), read.index.stride(run[-1])
        if self.tiling.paired:
            return f"(const f32 *){corner}, {exact_quotient(stride, 2)}"
        return f"{corner}, {stride}"

    def _floats(self, purpose: str, count: int) -> str:
        return self.scratch.memory(purpose, "f32", str(count * torch.float32.itemsize))

    def _call(self, helper: str, *arguments: str, like: Expr | None = None) -> None:
        """Call a helper for float32, or for the dtype that the load `like` reads."""
        kind = f"{TYPES[like.detail.dtype]}x{self.tiling.lanes}" if like else self.kind
        self.body.line(f"{helper}_{kind}({', '.join(arguments)});")


def _tests_of(read: Expr) -> list[Index]:
    """The indices that are all at least 0 where a window is within its image."""
    return [expr.index for expr in walk(read.args) if expr.op == "nonnegative"]
