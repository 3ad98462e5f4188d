"""A scheduled nest as a C function, which every thread of the team runs."""

from jitlab.kernels.emit.c.attention import write_attention
from jitlab.kernels.emit.c.loops import Scratch
from jitlab.kernels.emit.c.products import ProductWriter
from jitlab.kernels.emit.c.sweeps import SweepWriter
from jitlab.kernels.emit.c.values import TYPES, CFunction
from jitlab.kernels.emit.signature import UNNAMED, CLauncher, GeneratedKernel, KernelSignature
from jitlab.kernels.ir.expr import cost
from jitlab.kernels.ir.index import volume
from jitlab.kernels.ir.program import Attention, CodegenOptions, Nest, Schedule, Tiling
from jitlab.kernels.ir.sizes import symbols
from jitlab.kernels.ir.values import Buffer

_WORK_PER_THREAD = 100_000
"""The least work that repays waking a thread, in elements times instructions."""


def emit(plan: Schedule | Tiling) -> GeneratedKernel:
    parameters = KernelSignature.of(nest := plan.nest)
    schedule = plan.epilogue if isinstance(plan, Tiling) else plan
    body = CFunction(dict(parameters.values), schedule.vector, schedule.lanes)
    scratch = Scratch(schedule)
    if isinstance(plan, Tiling):
        ProductWriter(plan, body, scratch).write()
        grain = _WORK_PER_THREAD // len(plan.products)
    else:
        SweepWriter(plan, body, scratch).write()
        grain = _WORK_PER_THREAD * plan.batch // (cost(nest.exprs) + 2 * len(nest.accesses))
    return _kernel(nest, parameters, scratch.declarations + body.blocks[0], scratch.sizes, grain)


def emit_attention(nest: Attention, options: CodegenOptions) -> GeneratedKernel:
    parameters = KernelSignature.of(nest)
    lanes = options.vector_bytes // 4
    body = CFunction(dict(parameters.values), None, lanes)
    scratch = write_attention(nest, body, options)
    return _kernel(nest, parameters, body.blocks[0], [scratch], _WORK_PER_THREAD // 4)


def _kernel(
    nest: Nest, parameters: KernelSignature, body: list[str], scratch: list[str], grain: int
) -> GeneratedKernel:
    """The function around `body`. `scratch` has the bytes of each array that a thread needs."""
    declared = ["const Team *team"]
    for value, name in parameters.values.items():
        constness = "" if value in nest.writes else "const "
        pointer = "*restrict " if isinstance(value, Buffer) else ""
        declared.append(f"{constness}{TYPES[value.dtype]} {pointer}{name}")
    declared += [f"const i64 {name}" for name in parameters.sizes]
    lines = [
        f"static void {UNNAMED}(",
        ",\n".join(f"    {parameter}" for parameter in declared) + ")",
        "{",
        *(f"    {line}" for line in body),
        "}\n",
    ]
    return GeneratedKernel("\n".join(lines), _launcher(nest, parameters, scratch, grain))


def _launcher(nest: Nest, parameters: KernelSignature, scratch: list[str], grain: int) -> CLauncher:
    """The kernel's entry point. It wakes a thread for each `grain` iterations."""
    values = list(parameters.values)
    kinds = ["pointer" if isinstance(value, Buffer) else TYPES[value.dtype] for value in values]
    kinds += ["i64"] * len(parameters.sizes)
    args = [f"args[{place}].as_{kind}" for place, kind in enumerate(kinds)]
    sizes = zip(parameters.sizes, args[len(values) :], strict=True)
    filled = {
        args[values.index(store.buffer)]: store.buffer.numel * store.buffer.dtype.itemsize
        for store in nest.stores
        if not store.in_place and store.index.offset == 0
        # A kernel that fills one piece of a buffer may not be told the size of the whole.
        if all(symbol.name in parameters.sizes for symbol in symbols([store.buffer.numel]))
    }
    lines = [
        f"static void {UNNAMED}_thread(const Team *team, const Argument *args) {{",
        f"    {UNNAMED}(team, {', '.join(args)});",
        "}",
        f"int {UNNAMED}_launch(const Argument *args, int threads) {{",
        *(f"    i64 {name} = {arg};" for name, arg in sizes),
        *(f"    prefer_huge_pages({arg}, {nbytes});" for arg, nbytes in filled.items()),
        f"    threads = clamp({volume(nest.axes)} / {max(grain, 1)}, 1, threads);",
        f"    return launch({UNNAMED}_thread, args, threads, {' + '.join(scratch) or 0});",
        "}\n",
    ]
    numbers = "".join({"i64": "q", "f64": "d", "pointer": ""}[kind] for kind in kinds)
    return CLauncher("\n".join(lines), kinds.count("pointer"), numbers)
