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
from jitlab.core.replay import graph_spec
from jitlab.core.report.base import Phase
from jitlab.kernels import contests, internals, listings
from jitlab.kernels.compiler import generate, load
from jitlab.kernels.emit.c import build as c_build
from jitlab.kernels.emit.signature import GeneratedKernel
from jitlab.kernels.emit.triton import build as triton_build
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
    forward = functools.partial(compile_graph, phase="forward", triton=triton, guarded=guarded)
    backward = functools.partial(compile_graph, phase="backward", triton=triton)
    inference = functools.partial(forward, freezing=freezing)
    return internals.differentiate(forward, backward, DECOMPOSED, inference)(module, example_inputs)


def compile_graph(
    module: fx.GraphModule,
    _example_inputs: Any,
    phase: Phase,
    triton: bool = False,
    guarded: bool = True,
    freezing: bool = False,
) -> Callable[[list[Any]], Any]:
    """A compiler for AOTAutograd."""
    weights = internals.weight_names(module) if freezing else frozenset()
    with internals.real_tensors():
        is_guarded = guarded and phase == "forward"
        compilation = generate(module, triton, is_guarded, weights, contests.library_speed)
        program = load(compilation)
    namespace = program.namespace
    # Without their nests, which would keep the graph and its fake tensors alive.
    namespace[_KERNELS] = {k.name: replace(k, nests=[]) for k in compilation.kernels}
    namespace["example_inputs"] = graph_spec.example_inputs(module)
    if listening():
        publish(
            phase,
            stages=listings.stages(compilation, phase),
            kernels=listings.kernels(compilation, phase),
            code=compilation.driver.code,
            namespace=namespace,
        )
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
