"""Prints, as JSON, the kernels that a report finds in programs that Inductor makes for an H100.

It patches torch, so it is a process of its own. No program is run.
"""

import contextlib
import json

import torch
import triton
import triton.language as tl

from jitlab.core.capture.assemble.kernels import inductor_kernels
from jitlab.core.capture.compile_log import LoggedProgram
from jitlab.core.capture.parse.graphs import PrintedGraph
from jitlab.core.report import Node, Stage
from jitlab.kernels.preview import fake_gpu
from jitlab.kernels.preview.gpus import GPUS
from jitlab.kernels.preview.inductor_program import InductorProgram


@triton.jit
def add(a, b, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


def users(x, w):
    out = torch.empty_like(x)
    add[(x.numel() // 128,)](x.sin(), w, out, BLOCK=128)
    return (out @ w).relu()


@torch.library.custom_op("gpu_programs::apart", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def apart(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


apart.register_fake(lambda x: torch.empty_like(x))
TEMPLATES = {
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "TRITON",
    "test_configs.max_mm_configs": 1,
    "benchmark_epilogue_fusion": False,
}
CASES = {
    "users": (users, {}),
    "partitions": (
        lambda x, w: (apart((x @ w).sin()) @ w).cos(),
        {"triton.cudagraphs": True, "graph_partition": True},
    ),
    "multi": (lambda x, w: (x.softmax(-1) @ w).relu(), {"triton.multi_kernel": 1}),
    "template": (lambda x, w: (x @ w).relu(), TEMPLATES),
}


class Generated(BaseException):
    pass


def generate(function, settings):
    def load(lowered):
        raise Generated(lowered)

    def backend(graph, inputs):
        return fake_gpu.compile_for_gpu(graph, inputs, {}, load)

    usual = dict(fake_gpu._SETTINGS)
    fake_gpu._SETTINGS.update(settings)
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, fake_gpu, "_SETTINGS", usual)
        try:
            torch.compile(function, backend=backend)(torch.ones(512, 512), torch.ones(512, 512))
        except Generated as generated:
            return generated.args[0]


def kernels_of(lowered, steps):
    nodes = [
        Node(node.name, node.op, str(node.target), [each.name for each in node.all_input_nodes])
        for node in lowered.module.graph.nodes
    ]
    logged = LoggedProgram("forward", lowered.code, steps=steps)
    return inductor_kernels(logged, PrintedGraph(Stage("", nodes)), "", {})


if __name__ == "__main__":
    fake_gpu.pretend(GPUS["sm_90"])
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    found = {}
    for name, case in CASES.items():
        lowered = generate(*case)
        kernels = kernels_of(lowered, lowered.steps)
        found[name] = [[k.name, k.nodes, k.nbytes, k.flops] for k in kernels]
        found[f"{name} from a log"] = [[k.name, k.nodes] for k in kernels_of(lowered, None)]
        if name == "users":
            edit = kernels[1].code.replace(") + tl.load", ") * tl.load")
            binary = InductorProgram(code=lowered.code, arch="sm_90").lower(kernels[1].name, edit)
            found["edited"] = binary.artifacts["ptx"]
    print(json.dumps(found))
