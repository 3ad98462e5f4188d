"""The entry point of `torch.compile(f, backend="jitlab")`."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from jitlab.core.capture.backend_api import listening, publish
from jitlab.core.errors import UsageError, unknown
from jitlab.core.garbage import no_collections
from jitlab.core.replay import graph_spec
from jitlab.core.report.base import Phase
from jitlab.core.torch_api.autograd_cache import CachedCompile, Call
from jitlab.kernels import contests, internals, listings
from jitlab.kernels.cache import key
from jitlab.kernels.cache.entry import Entry
from jitlab.kernels.compiler import generate, load
from jitlab.kernels.emit.c import build as c_build
from jitlab.kernels.emit.signature import GeneratedKernel
from jitlab.kernels.emit.triton import build as triton_build
from jitlab.kernels.loaded_program import LoadedProgram
from jitlab.kernels.rules import DECOMPOSED

_OPTIONS = ("freezing", "triton")
_KERNELS = "generated_kernels"
"""The global in which a program keeps its kernels' sources and launchers, by name."""


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The Dynamo backend.

    The option `triton` generates Triton for CPU tensors too. With `freezing`, a graph that needs no
    gradients does once whatever depends on the weights alone.
    """
    if mode not in (None, "default"):
        raise UsageError(f"Mode {mode!r} is Inductor's. The jitlab backend has no modes.")
    for name in (options or {}).keys() - _OPTIONS:
        raise unknown("option of the jitlab backend", name, _OPTIONS)
    freezing, triton = (bool((options or {}).get(name)) for name in _OPTIONS)
    # Dynamo guards that an input is a ZeroTensor, but traces it as an ordinary one.
    guarded = not any(isinstance(x, torch.Tensor) and internals.is_lazy(x) for x in example_inputs)
    is_recorded = listening()
    chosen = {"freezing": freezing, "triton": triton, "guarded": guarded}
    cache = CachedCompile(functools.partial(key.parts, module, chosen, is_recorded), _restore)

    def compiler(phase: Phase, **settings: bool) -> internals.GraphCompiler:
        def run(graph: fx.GraphModule) -> tuple[Call, Callable[[], bytes]]:
            entry, call = _compile(graph, phase, triton=triton, **settings)
            return call, functools.partial(entry.to_bytes, is_recorded)

        return cache.compiler(run, is_backward=phase == "backward")

    forward, backward = compiler("forward", guarded=guarded), compiler("backward", guarded=False)
    inference = compiler("forward", guarded=guarded, freezing=freezing)
    # A collection would walk the graphs, which grow with the model, and find next to nothing.
    with no_collections(), cache.keyed():
        differentiated = internals.differentiate(forward, backward, DECOMPOSED, inference)
        return differentiated(module, example_inputs)


def compile_graph(module: fx.GraphModule, _example_inputs: Any, phase: Phase) -> Call:
    """A compiler for AOTAutograd, with the default options and no cache of programs."""
    return _compile(module, phase, guarded=phase == "forward")[1]


def _compile(
    module: fx.GraphModule,
    phase: Phase,
    guarded: bool,
    triton: bool = False,
    freezing: bool = False,
) -> tuple[Entry, Call]:
    weights = internals.weight_names(module) if freezing else frozenset()
    with no_collections():
        with internals.real_tensors():
            code = generate(module, triton, guarded, weights, contests.library_speed)
            program = load(code)
        entry = Entry(phase, code.without_graph(), graph_spec.example_inputs(module))
        if listening():
            entry.listings = listings.stages(code, phase), listings.kernels(code, phase)
    return entry, _handed_over(program, entry)


def _restore(saved: bytes) -> Call:
    with internals.real_tensors():
        entry = Entry.from_bytes(saved)
        return _handed_over(load(entry.code), entry)


def _handed_over(program: LoadedProgram, entry: Entry) -> Call:
    """The program as AOTAutograd calls it, once the report and the workbench can reach it."""
    namespace, code = program.namespace, entry.code
    namespace[_KERNELS] = {kernel.name: kernel for kernel in code.kernels}
    namespace["example_inputs"] = entry.example_inputs
    if entry.listings:
        stages, kernels = entry.listings
        text = code.driver.code
        publish(entry.phase, stages=stages, kernels=kernels, code=text, namespace=namespace)
    internals.takes_a_list(program.call)
    return program.call


def build_edited(namespace: dict[str, Any], name: str, source: str) -> Callable[..., None]:
    """A replacement for `namespace[name]` from an edit of its source. Nothing is cached."""
    kernels: dict[str, GeneratedKernel] = namespace[_KERNELS]
    if name not in kernels:
        raise unknown("generated kernel", name, kernels)
    if name not in source:
        raise UsageError(f"The edited source must still define {name}.")
    edited = replace(kernels[name], source=source)
    if edited.language == "triton":
        return triton_build.build([edited])[name]
    with tempfile.TemporaryDirectory() as folder:
        return c_build.build([edited], Path(folder))[name]
