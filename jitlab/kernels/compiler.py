"""The kernel generator, as a list of passes from an ATen graph to a Python program."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from jitlab.kernels import internals
from jitlab.kernels.emit.c import build as c_build
from jitlab.kernels.emit.c import cache as c_cache
from jitlab.kernels.emit.c import emit as c_emit
from jitlab.kernels.emit.c import runs as c_runs
from jitlab.kernels.emit.python_driver import Driver, write_driver
from jitlab.kernels.emit.signature import GeneratedKernel, KernelSignature
from jitlab.kernels.emit.triton import build as triton_build
from jitlab.kernels.emit.triton import emit as triton_emit
from jitlab.kernels.ir.program import (
    Attention,
    CodegenOptions,
    Contest,
    LoopProgram,
    Nest,
    Run,
    Schedule,
    Step,
    Tiling,
)
from jitlab.kernels.ir.verify import verify
from jitlab.kernels.loaded_program import LoadedProgram
from jitlab.kernels.passes.freeze import freeze
from jitlab.kernels.passes.fuse import fuse
from jitlab.kernels.passes.inline import inline
from jitlab.kernels.passes.join_runs import join_runs
from jitlab.kernels.passes.lay_out import lay_out
from jitlab.kernels.passes.lower import lower
from jitlab.kernels.passes.pack_weights import pack_weights
from jitlab.kernels.passes.plan_buffers import plan_buffers
from jitlab.kernels.passes.schedule import order_loops, schedule
from jitlab.kernels.passes.skip_roundings import skip_roundings
from jitlab.kernels.passes.split_reductions import split_reductions
from jitlab.kernels.passes.tile_products import tile_products
from jitlab.kernels.passes.turn_operands import turn_operands

PASSES: list[tuple[str, Callable[[LoopProgram], LoopProgram]]] = [
    ("laid out", lay_out),
    ("lowered", lower),
    ("inlined", inline),
    ("split", split_reductions),
    ("fused", fuse),
    ("rounded", skip_roundings),
    ("turned", turn_operands),
    ("frozen", freeze),
    ("tiled", tile_products),
    ("packed", pack_weights),
    ("scheduled", schedule),
    ("planned", plan_buffers),
    ("joined", join_runs),
]
"""Each pass, after the name of its stage in the inspector. A pass never alters its argument.
It returns a new program, or the same one if it has nothing to do, and then it has no stage."""


@dataclass
class GeneratedCode:
    """All that the generator made of one graph. None of it has been built or run."""

    stages: dict[str, LoopProgram]
    kernels: list[GeneratedKernel]
    driver: Driver
    """The program that calls each kernel by its name."""
    runs: list[GeneratedKernel] = field(default_factory=list)
    joined: Driver | None = None
    """The program that calls the `runs` instead, if there are any."""

    def without_graph(self) -> "GeneratedCode":
        """All that `load` needs. It refers to no step, and so to no graph or fake tensor."""
        kernels = [replace(kernel, nests=[]) for kernel in self.kernels]
        driver, joined = self.driver.without_steps(), self.joined and self.joined.without_steps()
        return replace(self, stages={}, kernels=kernels, driver=driver, joined=joined)


def generate(
    module: fx.GraphModule,
    triton: bool = False,
    guarded: bool = True,
    weights: frozenset[str] = frozenset(),
    library_speed: Callable[[Contest], float] = lambda _: 0,
) -> GeneratedCode:
    """The code for a graph: Triton for CUDA tensors, and C for CPU ones unless `triton` is set.

    `weights` names the inputs that are frozen. Work at which the library is faster is left to it.
    """
    vectors = c_build.processor().vector_bytes, c_build.multiplies_pairs()
    options = CodegenOptions(triton, *vectors, torch.get_num_threads(), library_speed)
    program, stages = LoopProgram(module, options, weights), {}
    for name, run in PASSES:
        if (changed := run(program)) is not program:
            program = stages[name] = changed
            if os.environ.get("JITLAB_VERIFY_IR") == "1":
                verify(program, name)
    kernels, calls = _emit(program)
    launches: dict[Step, str] = {
        nest: f"{name}({', '.join(signature.arguments)})"
        for nest, (name, signature) in calls.items()
    }
    code = GeneratedCode(stages, kernels, write_driver(program, launches, trust_inputs=guarded))
    if program.joined:
        for step in program.joined.steps:
            if isinstance(step, Run):
                emitted, arguments = c_runs.emit(step, f"c_run_{len(code.runs)}", calls)
                code.runs.append(emitted)
                launches[step] = f"{emitted.name}({', '.join(arguments)})"
        code.joined = write_driver(program.joined, launches, trust_inputs=guarded)
    return code


def load(compilation: GeneratedCode) -> LoadedProgram:
    """The program, with its kernels built."""
    built = triton_build.build([k for k in compilation.kernels if k.language == "triton"])
    if in_c := [kernel for kernel in compilation.kernels if kernel.language == "c"]:
        built |= c_build.build(in_c + compilation.runs, c_cache.directory())
    runs = {run.name: built.pop(run.name) for run in compilation.runs}
    return LoadedProgram(compilation.driver, built, compilation.joined, runs)


def _emit(
    program: LoopProgram,
) -> tuple[list[GeneratedKernel], dict[Nest, tuple[str, KernelSignature]]]:
    """The distinct kernels, and for each nest its kernel's name and the arguments that it takes."""
    kernels: dict[Any, GeneratedKernel] = {}
    calls = {}
    schedules: dict[Nest, Schedule | Tiling] = {**(program.schedules or {}), **program.tilings}
    ordered: Nest
    for nest in program.nests:
        if isinstance(nest, Attention):
            ordered, new = nest, c_emit.emit_attention(nest, program.options)
        elif nest in schedules:
            ordered, new = schedules[nest].nest, c_emit.emit(schedules[nest])
        else:
            new = triton_emit.emit(ordered := order_loops(nest))
        key = new.source, new.launcher
        if key not in kernels:
            name = f"{new.language}_fused_{_summary(nest)}_{len(kernels)}"
            kernels[key] = GeneratedKernel(new.source.replace(new.name, name), new.launcher, name)
        kernels[key].nests.append(nest)
        calls[nest] = kernels[key].name, KernelSignature.of(ordered)
    return list(kernels.values()), calls


def _summary(nest: Nest) -> str:
    """The first few ops that the user would recognise, as they were before decomposition."""
    targets = (node.meta.get("original_aten", node.target) for node in nest.nodes)
    names = (internals.operator_name(t).split(".")[-1].strip("_") for t in targets)
    return "_".join(list(dict.fromkeys(_short(n) for n in names if n))[:3])


def _short(name: str) -> str:
    family = (word for word in ("attention", "batch_norm", "max_pool") if word in name)
    return next(family, name.removeprefix("native_"))
