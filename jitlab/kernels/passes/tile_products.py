"""The pass that cuts each matrix product into tiles that fit the caches and the registers."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from jitlab.kernels.ir.expr import load, rewrite
from jitlab.kernels.ir.forms import once_per_form
from jitlab.kernels.ir.index import Atom, Axis, Index, volume
from jitlab.kernels.ir.products import Side, arrangements, depth_of, is_matrix, register_blocks
from jitlab.kernels.ir.program import CodegenOptions, LoopProgram, Nest, TiledProduct, Tiling
from jitlab.kernels.ir.sizes import Size, example, symbols
from jitlab.kernels.ir.values import Buffer, Value
from jitlab.kernels.passes.freeze import frozen_values
from jitlab.kernels.passes.schedule import cut_into_sweeps, lanes_for, vectorised

# A tile and its panels, in elements. With the rows that stream past, they fill half a megabyte.
_TILE, _PANELS = 40_960, 32_768
_WIDEST = 96
_DEEPEST = 1024
"""The most terms that are added one after another, which bounds the rounding error."""
_CONTENDED = 3000
"""The cost of a row that two threads write to, in multiplications."""
_LONG_ROW = 8192
"""In a row with so many columns, the threads' parts are too far apart to matter to each other."""


def tile_products(program: LoopProgram) -> LoopProgram:
    frozen, products = frozen_values(program), (nest for nest in program.nests if nest.dots)
    once, tiled = set(program.steps[: program.folded]), once_per_form(_tiling)
    tilings = {
        nest: tiled(nest, program.options, set() if nest in once else frozen) for nest in products
    }
    return replace(program, tilings=tilings) if tilings else program


def _tiling(nest: Nest, options: CodegenOptions, frozen: set[Value]) -> Tiling:
    choices = [
        (_arranged(nest, *sides, block, options, _can_prepack(nest, *sides, frozen)), slowness)
        for sides in arrangements(nest)
        for block, slowness in register_blocks(options.vector_bytes).items()
    ]
    return min(choices, key=lambda choice: _cycles(*choice))[0]


def _can_prepack(nest: Nest, broadcast: Side, packed: Side, frozen: set[Value]) -> bool:
    """Whether a side is frozen matrices of a known size. Panels of half precision would be wide."""
    depth = depth_of(nest, broadcast, packed)
    return all(
        read.detail in frozen
        and read.detail.dtype == torch.float32
        and is_matrix(read, packed.axes, depth)
        and not symbols([volume(read.axes), read.index.offset, *read.index.strides.values()])
        for read in packed.loads
    )


def _cycles(tiling: Tiling, slowness: float) -> float:
    """A rough time for one element of the product, padding and copying included."""
    rows, columns, depth = (example(volume(r)) for r in (tiling.rows, tiling.columns, tiling.depth))
    high, vectors = tiling.registers
    padded = _multiple(rows, high) * _multiple(columns, vectors * tiling.lanes) / (rows * columns)
    terms = 2 * tiling.lanes * (2 if tiling.paired else 1)
    cycles = padded * slowness * depth / terms + 0.4 * tiling.turned
    for read in {product.packed for product in tiling.products if not tiling.prepacked}:
        along = read.index.stride(tiling.columns[-1]) == 1
        each = 0.2 if along or tiling.lies_in_pairs(read, tiling.columns) else 0.5
        cycles += each * depth / min(rows, tiling.height) / len(tiling.products)
    broadcast = tiling.products[0].broadcast
    if broadcast.index.stride(tiling.depth[-1]) != 1:
        cycles += 0.5 * depth / min(columns, tiling.width)
    elif not tiling.reads_in_place(broadcast):
        cycles += 0.2 * depth / min(columns, tiling.width)
    return cycles


def _arranged(
    nest: Nest,
    broadcast: Side,
    packed: Side,
    registers: tuple[int, int],
    options: CodegenOptions,
    prepacked: bool,
) -> Tiling:
    lanes = lanes_for(volume(packed.axes), options.vector_bytes // 4)
    depth = depth_of(nest, broadcast, packed)
    windows = not broadcast.has_only_matrices(depth)
    row, column = (Axis(side.axes[-1].number, volume(side.axes)) for side in (broadcast, packed))
    joined: dict[Atom, Index] = dict.fromkeys((*broadcast.axes, *packed.axes), Index())
    joined |= {broadcast.axes[-1]: Index.of(row), packed.axes[-1]: Index.of(column)}
    batch = tuple(axis for axis in nest.outer if axis not in joined)
    tiles = [Buffer(f"tile{n}", torch.float32, nest.device, (), ()) for n in range(len(nest.dots))]

    def epilogue(place: Index) -> Nest:
        loads = {dot: load(tile, place) for dot, tile in zip(nest.dots, tiles, strict=True)}
        values = rewrite((store.value for store in nest.stores), joined, replacing=loads)
        stores = (
            store._replace(index=store.index.substitute(joined), value=value)
            for store, value in zip(nest.stores, values, strict=True)
        )
        return Nest((*batch, row, column), (), tuple(stores), nest.nodes)

    plan = vectorised(epilogue(Index([(row, 1), (column, 1)])), (row, column), options.vector_bytes)
    turned = plan.vector == row
    # Only the last tile may end within one of the epilogue's vectors, or within a block.
    high = math.lcm(registers[0], lanes, plan.lanes) if turned else registers[0]
    units = high, registers[1] * lanes
    lengths = _Lengths(volume(batch), row.extent, column.extent, volume(depth))
    height, width = _tile_shape(lengths, units, len(tiles), options.threads)
    place = Index([(row, 1), (column, height)] if turned else [(row, width), (column, 1)])
    plan.nest = replace(epilogue(place), outer=plan.nest.outer)
    plan.sweeps = cut_into_sweeps(plan.nest)

    most = min(_PANELS // width, _DEEPEST)
    dtypes = {read.detail.dtype for read in (*broadcast.loads, *packed.loads)}
    are_matrices = is_matrix(packed.loads[0], packed.axes, depth)
    paired = options.multiplies_pairs and are_matrices and dtypes == {torch.bfloat16}
    if are_matrices:
        step = _even_part(volume(depth), most, 8)
    else:
        depth = _channels_first(depth, packed, nest)
        taps = example(volume(depth[1:]))
        step = taps * _even_part(depth[0].extent, max(most // taps, 1), 1)
    products = list(map(TiledProduct, tiles, broadcast.loads, packed.loads))
    runs = broadcast.axes, packed.axes, depth
    shape = height, width, step
    forms = prepacked, paired, windows
    return Tiling(nest, products, *runs, lanes, registers, *shape, plan, high, *forms)


def _channels_first(depth: tuple[Axis, ...], packed: Side, nest: Nest) -> tuple[Axis, ...]:
    """The depth of a window. Its first axis is one that no mask depends on, if only of length 1."""
    if any(depth[0] in mask.axes for mask in packed.loads[0].args):
        return Axis(max(axis.number for axis in nest.axes) + 1, 1), *depth
    return depth


class _Lengths(NamedTuple):
    batch: Size
    rows: Size
    columns: Size
    depth: Size


def _tile_shape(
    lengths: _Lengths, units: tuple[int, int], tiles: int, threads: int
) -> tuple[int, int]:
    """The largest tile that fits the cache, made smaller until the threads have equal shares."""
    batch, rows, columns, depth = map(example, lengths)
    width = _even_part(lengths.columns, _WIDEST, units[1])
    height = _even_part(lengths.rows, _TILE // tiles // width, units[0])

    def longest_share(shape: tuple[int, int]) -> float:
        """The work of the busiest thread. A small tile repays less of its packing and reading."""
        high, wide = shape
        bands = batch * math.ceil(rows / high)
        # Threads that write to the same rows take cache lines from each other.
        contended = high * _CONTENDED if bands < threads and columns < _LONG_ROW else 0
        task = (high + 8) * (wide + 4) * depth + contended
        return math.ceil(bands * math.ceil(columns / wide) / threads) * task

    def smaller(size: int, extent: Size, unit: int) -> list[int]:
        if not isinstance(extent, int):
            return [size]
        parts = math.ceil(extent / size)
        return [_multiple(extent / n, unit) for n in range(parts, parts + 2 * threads)]

    heights = smaller(height, lengths.rows, units[0])
    widths = smaller(width, lengths.columns, units[1])
    return min(itertools.product(heights, widths), key=longest_share)


def _even_part(extent: Size, most: int, unit: int) -> int:
    """A multiple of `unit`, not far over `most`, that cuts `extent` into nearly equal parts."""
    if not isinstance(extent, int):
        return _multiple(min(most, max(example(extent), _WIDEST)), unit)
    return _multiple(extent / math.ceil(extent / most), unit)


def _multiple(size: float, unit: int) -> int:
    return unit * math.ceil(size / unit)
