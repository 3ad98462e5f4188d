import linecache
import logging
import textwrap

import pytest
import torch

import jitlab


class Program:
    """A script that is started again and again in this process, with caches of its own.

    The scripts here use only matrix products, for which Inductor builds no kernel.
    """

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "job.py"

    def start(self, source):
        self.path.write_text(textwrap.dedent(source).lstrip())
        linecache.cache.pop(str(self.path), None)
        torch._dynamo.reset()
        self.names = {"torch": torch, "nn": torch.nn, "__name__": __name__}
        with jitlab.record() as report:
            exec(compile(self.path.read_text(), str(self.path), "exec"), self.names)
        assert not report.gaps
        return report


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.delenv("JITLAB_HISTORY")
    monkeypatch.setenv("JITLAB_CACHE_DIR", str(tmp_path / "jitlab"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    yield Program(tmp_path)
    torch._dynamo.reset()


@pytest.fixture
def logged(tmp_path):
    """`logged(run)` gives the `TORCH_TRACE` log of what `run` compiles, in a folder of logs."""
    from torch._logging import _internal, structured

    folder = tmp_path / "trace"
    folder.mkdir()

    def write(run):
        path = folder / f"run_{len(list(folder.iterdir()))}.log"
        handler = logging.FileHandler(path)
        handler.setFormatter(_internal.TorchLogsFormatter(trace=True))
        structured.INTERN_TABLE.clear()  # A new process would send each file's name again.
        _internal.trace_log.addHandler(handler)
        try:
            run()
        finally:
            _internal.trace_log.removeHandler(handler)
            handler.close()
        return path

    return write
