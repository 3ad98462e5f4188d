import pytest
import torch

from jitlab.kernels import contests
from jitlab.kernels.emit.c import emit

from .support import watching_the_backend


@pytest.fixture(autouse=True)
def fresh(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernel-cache"))
    # Which products are generated depends on the processor. What is tested should not.
    monkeypatch.setattr(contests, "library_speed", lambda _: 0)
    # Tests are too small to wake a second thread, which real work does.
    monkeypatch.setattr(emit, "_WORK_PER_THREAD", 0)
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def compilations():
    with watching_the_backend() as seen:
        yield seen


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
