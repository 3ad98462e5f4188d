import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import jitlab
from jitlab.core.torch_api.trace_records import TRACE_LOGGER

QUICK = {"aot_inductor.compile_wrapper_opt_level": "O0"}


class Scorer(nn.Module):
    """It has two faults that export lets through: a branch on a size, and a bare `squeeze`."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 16)

    def forward(self, x, mask, scale=1):
        h = self.fc(x).relu()
        if x.shape[1] % 2 == 0:
            h = h * 2
        best = h.sort(-1).values[..., -1]
        return (best * mask).sum(1, keepdim=True).squeeze() * scale


@dataclass
class Build:
    model: nn.Module
    args: tuple
    kwargs: dict
    program: torch.export.ExportedProgram
    path: Path
    report: jitlab.Report
    log: Path


@contextlib.contextmanager
def writing_trace(path):
    """As `TORCH_TRACE` does, with torch's own formatter."""
    from torch._logging import _internal, structured

    handler = logging.FileHandler(path)
    handler.setFormatter(_internal.TorchLogsFormatter(trace=True))
    # A process names each file once, and this one may have done so already.
    for name, number in structured.INTERN_TABLE.items():
        fields = {"metadata": {"str": (name, number)}, "payload": None}
        handler.emit(logging.makeLogRecord({"name": TRACE_LOGGER, "levelname": "DEBUG", **fields}))
    logging.getLogger(TRACE_LOGGER).addHandler(handler)
    try:
        yield path
    finally:
        logging.getLogger(TRACE_LOGGER).removeHandler(handler)
        handler.close()


@pytest.fixture(autouse=True)
def no_hook_left_on_buffers():
    """A failed export leaves one in torch 2.11, which would break other tests' graphs."""
    yield
    torch.nn.modules.module._global_buffer_registration_hooks.clear()


@pytest.fixture
def trace(tmp_path):
    return writing_trace(tmp_path / "trace.log")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    torch.manual_seed(0)
    scorer, args = Scorer().eval(), (torch.randn(3, 6, 8), torch.ones(3, 6))
    sizes = {0: Dim("batch", max=16), 1: Dim.AUTO}
    shapes = {"x": sizes, "mask": sizes, "scale": None}
    with writing_trace(folder / "trace.log") as log, jitlab.record() as report:
        program = export(scorer, args, {"scale": 3}, dynamic_shapes=shapes)
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / "scorer.pt2"), inductor_configs=dict(QUICK)
        )
    return Build(scorer, args, {"scale": 3}, program, Path(path), report, log)
