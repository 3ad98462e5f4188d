"""A model in ONNX Runtime and in OpenVINO, each fully optimised, on as many threads as torch."""

import importlib.util
import sys

import torch
from torch import nn


class _Measured(nn.Module):
    def __init__(self, inference):
        super().__init__()
        self.model, self.output = inference.model, inference.output

    def forward(self, *inputs):
        return self.output(self.model, *inputs)


def onnx_steps(inference):
    """A step for each peer that is installed. NumPy, which feeds them, has no bfloat16."""
    peers = {"onnxruntime": _onnxruntime, "openvino": _openvino}
    installed = {name: load for name, load in peers.items() if importlib.util.find_spec(name)}
    if not (installed and inference.batches) or inference.model.dtype == torch.bfloat16:
        return {}
    free = [dict.fromkeys(range(x.dim()), torch.export.Dim.DYNAMIC) for x in inference.inputs]
    exported = torch.onnx.export(
        _Measured(inference).eval(),
        tuple(inference.inputs),
        dynamic_shapes=(tuple(free),) if inference.dynamic else None,
        verbose=False,
    )
    model = exported.model_proto.SerializeToString()
    batches = [[x.numpy() for x in batch] for batch in inference.batches]

    def step(run):
        return lambda: tuple(torch.from_numpy(run(batch)) for batch in batches)

    return {name: step(load(model)) for name, load in installed.items()}


def _onnxruntime(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a call, but would otherwise go on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    names = [each.name for each in session.get_inputs()]
    return lambda batch: session.run(None, dict(zip(names, batch, strict=True)))[0]


def _openvino(model):
    sys.modules["openvino_telemetry"] = None  # OpenVINO would otherwise report that it was used.
    import openvino

    # Unasked, it would compute in bfloat16 on the processors that have it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda batch: request.infer(batch, share_inputs=True)[0]
