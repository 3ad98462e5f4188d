"""Runs a function in a process of its own, which may patch torch, crash or hang."""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.progress import OnProgress
from jitlab.core.torch_api import pickling

T = TypeVar("T")

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JITLAB_CACHE_DIR")
_OUTPUT_BYTES = 4000
_LONGEST_S = 1e6


class Step(NamedTuple):
    """What the subprocess is doing."""

    text: str
    fraction: float | None = None
    on_trial: bool = False
    """It is running code that is not trusted to return."""


class Died(JitlabError):
    """The subprocess ended with no answer."""

    def __init__(self, step: Step, status: int, output: str) -> None:
        self.step, self.output, self.timed_out = step, output, status == -signal.SIGALRM
        self.status, self.cause = status, f"exit status {status}"
        if status < 0:
            self.cause = f"{signal.Signals(-status).name} ({signal.strsignal(-status)})"
        ending = "ran out of time" if self.timed_out else f"ended with {self.cause}"
        advice = " Give a longer `timeout`." if self.timed_out else f"\n{output}".rstrip()
        super().__init__(f"The subprocess {ending} at this step: {step.text}.{advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Died, (self.step, self.status, self.output)


class Answer(NamedTuple, Generic[T]):
    value: T
    output: str
    """The start of what the subprocess printed."""


class Parent:
    """The subprocess's line to the process that started it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def tell(self, step: Step, limit_s: float | None = None) -> None:
        # `limit_s` replaces the time that is left.
        self._connection.send(step)
        if limit_s is not None:
            # The signal's default action ends even a loop in C, and even an orphan.
            signal.setitimer(signal.ITIMER_REAL, min(limit_s, _LONGEST_S))

    def answer(self, job: "Callable[[Parent], object]") -> None:
        """Send the value of `job`, or its error."""
        try:
            self._connection.send(Answer(job(self), ""))
        except JitlabError as error:
            self._connection.send(JitlabError(str(error)))
        except Exception:
            self._connection.send(JitlabError(f"The subprocess failed.\n{traceback.format_exc()}"))


def require_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"`timeout` is a number of seconds above zero, not {timeout!r}.")


def environment(folder: Path, gpu: bool) -> dict[str, str]:
    """The variables for a subprocess that keeps its compiler caches in `folder`, with no logs."""
    variables = os.environ | {cache: str(folder / cache) for cache in _CACHES}
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TRITON_INTERPRET": "0"}
    variables |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    variables["PYTHON_COLORS"] = "0"  # A kernel forces colour, and tracebacks are read as text.
    variables |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    for logging in ("TORCH_TRACE", "TORCH_LOGS", "TORCH_LOGS_OUT", "TORCH_COMPILE_DEBUG"):
        variables.pop(logging, None)
    return variables


def run(
    job: Callable[[Parent], T], limit_s: float, progress: OnProgress, gpu: bool = False
) -> Answer[T]:
    """The answer of `job`, run with compiler caches of its own. An interrupt ends it at once."""
    with tempfile.TemporaryDirectory(prefix="jitlab-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickling.dumps(job))
        ours, theirs = Pipe(duplex=False)
        entry = f"from {__name__} import serve; serve()"
        command = [sys.executable, "-uPc", entry, name, str(theirs.fileno()), str(limit_s)]
        with ours, theirs, (folder / "output").open("w+b") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment(folder, gpu),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            try:
                theirs.close()
                last = listen(ours, progress)
                if isinstance(last, Step):
                    process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its compilers too.
                process.wait()
            output.seek(0)
            printed = output.read(_OUTPUT_BYTES).decode(errors="replace")
    if isinstance(last, Step):
        raise Died(last, process.returncode, printed)
    if isinstance(last, JitlabError):
        raise last
    return Answer(last.value, printed)


def listen(connection: Connection, progress: OnProgress) -> Any:
    """The answer or the error; or else the last step."""
    message = Step("Starting a subprocess")
    with contextlib.suppress(EOFError):
        while isinstance(message, Step):
            progress(message.text, message.fraction)
            message = connection.recv()
    return message


def serve() -> None:
    folder, descriptor, limit_s = sys.argv[1:]
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Parent(Connection(int(descriptor), readable=False))
    parent.tell(Step("Loading the code"), float(limit_s))
    parent.answer(lambda _: pickle.loads(Path(folder, "job").read_bytes())(parent))
