"""The body of a C kernel for attention: it hands each head to a routine in `attention.h`."""

import math

from jitlab.kernels.emit.c.loops import ceiling, task_coordinates, times
from jitlab.kernels.emit.c.values import CFunction
from jitlab.kernels.ir.index import Index, volume
from jitlab.kernels.ir.products import register_blocks
from jitlab.kernels.ir.program import Attention, CodegenOptions
from jitlab.kernels.ir.sizes import example

_MOST_QUERIES = 192
"""How many queries share a task, and so the cost of transposing the values."""


def write_attention(nest: Attention, body: CFunction, options: CodegenOptions) -> str:
    """Write the kernel's body, and return C for the bytes of scratch memory that it needs."""
    *heads, query, key, width = nest.outer
    kind, counts = f"f32x{body.lanes}", [str(axis.extent) for axis in heads]
    rows, vectors = _registers(nest, body.lanes, options)
    if nest.is_backward:
        call = f"attend_backward{rows}x{vectors}_{kind}(&head, team->scratch);"
        room = f"0, {key.extent}"
    else:
        panel = vectors * body.lanes
        fair = example(volume([*heads, query])) // (4 * options.threads)
        most = panel * math.ceil(min(max(fair, 2 * panel), _MOST_QUERIES) / panel)
        counts.append(ceiling(query.extent, most))
        body.line(f"const i64 queries = even_part({query.extent}, {most}, {panel});")
        part = f"top, min(top + queries, {query.extent})"
        call, room = f"attend{rows}x{vectors}_{kind}(&head, {part}, team->scratch);", f"{most}, 0"
    scale = body.value(nest.stores[0].value.args[0])
    with body.block(f"for (i64 task; (task = claim(team)) < {times(*counts)};)"):
        places = task_coordinates(counts)
        body.line(f"i64 {', '.join(f'{a} = {p}' for a, p in zip(heads, places, strict=False))};")
        if not nest.is_backward:
            body.line(f"i64 top = {places[-1]} * queries;")
        body.line(f"Head_{kind} head = {{")
        for name, x in nest.operands.items():
            if x.buffer in body.parameters:
                first = x.address([*map(Index.of, heads), Index(), Index()]).text({})
                matrix = f"(f32 *)&{body.parameters[x.buffer]}[{first}], {x.strides[3]}"
                body.line(f"    .{name} = {{{matrix}}},")
        body.line(f"    .queries = {query.extent}, .keys = {key.extent}, .width = {width.extent},")
        body.line(f"    .scale = {scale}[0], .causal = {int(nest.causal)},")
        body.line("};")
        body.line(call)
    return f"room_to_attend_{kind}({width.extent}, {room})"


def _registers(nest: Attention, lanes: int, options: CodegenOptions) -> tuple[int, int]:
    """The block of registers that wastes the least on padding."""
    blocks = register_blocks(options.vector_bytes)
    if nest.is_backward:
        return next(block for block in blocks if block[1] == 2)
    queries, _, width = (example(axis.extent) for axis in nest.outer[-3:])

    def time(block: tuple[int, int]) -> float:
        rows, panel = block[0], block[1] * lanes
        padded_width = math.ceil(width / rows) * rows
        return blocks[block] * math.ceil(queries / panel) * panel * (width + padded_width)

    return min(blocks, key=time)
