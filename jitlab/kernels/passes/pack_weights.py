"""The pass that puts the frozen operands of products into panels once, instead of in every call."""

import math
from dataclasses import replace

from jitlab.kernels.ir.expr import Expr, load, nonnegative, rewrite
from jitlab.kernels.ir.index import Atom, Axis, Index, flatten, volume
from jitlab.kernels.ir.program import LoopProgram, Nest, Store, Tiling
from jitlab.kernels.ir.sizes import Size, contiguous_strides, example
from jitlab.kernels.ir.values import Buffer


def pack_weights(program: LoopProgram) -> LoopProgram:
    packers: dict[tuple[Expr, Size], Nest] = {}
    tilings, steps = dict(program.tilings), list(program.steps)
    for place, nest in enumerate(steps):
        if not (isinstance(nest, Nest) and (tiling := tilings.get(nest)) and tiling.prepacked):
            continue
        moved = {}
        for read in dict.fromkeys(product.packed for product in tiling.products):
            packer, index = _packer(read, tiling, f"{read.detail.name}_panels{len(packers)}")
            (store,) = packer.stores
            packer = packers.setdefault((store.value, store.buffer.shape[-1]), packer)
            moved[read] = load(packer.writes[0], index)
        values = rewrite((store.value for store in nest.stores), replacing=moved)
        stores = (store._replace(value=v) for store, v in zip(nest.stores, values, strict=True))
        steps[place] = changed = replace(nest, stores=tuple(stores))
        products = [product._replace(packed=moved[product.packed]) for product in tiling.products]
        tilings[changed] = replace(tilings.pop(nest), nest=changed, products=products)
    if not packers:
        return program
    steps[program.folded : program.folded] = packers.values()
    return replace(program, steps=steps, folded=program.folded + len(packers), tilings=tilings)


def _packer(read: Expr, tiling: Tiling, name: str) -> tuple[Nest, Index]:
    """The nest that fills the panels, and an index whose value is right at each panel's start."""
    runs = (*tiling.columns, *tiling.depth)
    batch = [axis for axis in tiling.nest.outer if axis in read.axes and axis not in runs]
    columns, width = example(volume(tiling.columns)), tiling.registers[1] * tiling.lanes
    shape = (*(a.extent for a in batch), math.ceil(columns / width), volume(tiling.depth), width)
    *places, panel, k, lane = axes = [Axis(number, size) for number, size in enumerate(shape)]
    column = flatten([panel, lane])
    renamed: dict[Atom, Index] = dict(zip(batch, map(Index.of, places), strict=True))
    renamed |= dict.fromkeys(runs, Index())
    renamed |= {tiling.columns[-1]: column, tiling.depth[-1]: Index.of(k)}
    value = load(
        read.detail, read.index.substitute(renamed), nonnegative(column * -1 + columns - 1)
    )
    panels = Buffer(name, read.dtype, read.detail.device, shape, contiguous_strides(shape))
    note = "It puts frozen weights into the panels that a product reads."
    store = Store(panels, flatten(axes), value)
    nest = Nest(tuple(axes), (), (store,), tiling.nest.nodes[:1], note=note)
    return nest, Index(zip(batch, panels.strides, strict=False)) + flatten(runs)
