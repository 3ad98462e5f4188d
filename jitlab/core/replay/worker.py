"""A new process that has none of the user's state, and runs each job in a copy of itself.

So no job pays for importing torch, and none sees what an earlier one has patched or broken.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.replay.processes import Activity, Died, Job, Parent, listen, pickled_answer
from jitlab.core.torch_api import pickling

T = TypeVar("T")

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JITLAB_CACHE_DIR")
_LOGGING = ("TORCH_TRACE", "TORCH_LOGS", "TORCH_LOGS_OUT", "TORCH_COMPILE_DEBUG")
_VARIABLES = {
    "TRITON_INTERPRET": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
    # A kernel forces colour, and tracebacks are read as text.
    "PYTHON_COLORS": "0",
    # Without this, asking whether there is a GPU starts its driver, which does not survive a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_OUTPUT_BYTES = 4000


class Worker:
    """It starts at once, and warms up while its owner does other things. It has its own caches."""

    def __init__(
        self,
        warm_up: Callable[[], object] | None = None,
        gpu: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="jitlab-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self._environment = {k: v for k, v in os.environ.items() if k not in _LOGGING} | _VARIABLES
        self._environment |= {cache: str(self.folder / cache) for cache in CACHES}
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        self._environment |= ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | dict(variables or {})
        self._connection, theirs = Pipe()
        with theirs, (self.folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                _command(theirs.fileno(), "warm"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection.send_bytes(pickling.dumps(warm_up))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job[T], limit_s: float, progress: OnProgress = no_progress) -> T:
        """As `run_in_copy`. After Stop, the worker can only be closed."""
        with contextlib.suppress(ConnectionError):  # It has ended, which is reported below.
            self._connection.send((pickling.dumps(job), limit_s))
        answer = listen(self._connection, progress, lambda: self._process.poll() is not None)
        if isinstance(answer, Activity):
            output = (self.folder / "output").read_text(errors="replace")[-_OUTPUT_BYTES:]
            raise JitlabError(f"The process that starts the others has ended.\n{output}")
        value: T = pickle.loads(answer)
        return value

    def run_script(self, path: Path, limit_s: float) -> tuple[int, str]:
        """The exit status of a script in a new Python, and its errors.

        It cannot import from the folders that this process has added to its path.
        """
        variables = self._environment | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        errors = self.folder / "errors"
        try:
            self.run(functools.partial(_become_script, path, variables, errors), limit_s)
        except Died as ending:
            return ending.status, errors.read_text(errors="replace")
        raise AssertionError("A script cannot answer.")

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.wait()
        self._temporary.cleanup()


def _command(descriptor: int, start: str) -> list[str]:
    return [
        sys.executable,
        "-uPc",
        f"from {__name__} import serve; serve()",
        str(descriptor),
        start,
    ]


def _become_script(path: Path, variables: dict[str, str], errors: Path, _: Parent) -> NoReturn:
    """The time limit outlasts `exec`."""
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.chdir(path.parent)
    os.execve(sys.executable, [sys.executable, str(path)], variables)


def _unpickled(job: bytes, parent: Parent) -> Any:
    """A job is loaded in the copy, since loading it may define an operator or start a GPU."""
    return pickle.loads(job)(parent)


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    if sys.argv[2] == "warm" and (warm_up := pickle.loads(connection.recv_bytes())):
        warm_up()
        if torch.cuda.is_initialized():  # No copy could use the GPU now, so it starts again.
            os.execv(sys.executable, _command(connection.fileno(), "cold"))
    os.set_inheritable(connection.fileno(), False)
    # As an exception, the signal lets `pickled_answer` end the copy that is running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def relay(text: str, fraction: float | None) -> None:
        connection.send(Activity(text, fraction))

    try:
        while True:
            job, limit_s = connection.recv()
            try:
                connection.send(pickled_answer(functools.partial(_unpickled, job), limit_s, relay))
            except JitlabError as error:
                connection.send(error)
    except (EOFError, ConnectionError, SystemExit):
        os._exit(0)  # torch takes a second to unload.
