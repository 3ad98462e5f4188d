"""Runs a job in a copy of this process, where a crash or a hang costs nothing.

Every job that jitlab runs elsewhere goes through `run_in_copy`, so its time limit, its death and
Stop are handled here alone. A `Worker` is a new process of which such copies are made.
"""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

import torch

from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.progress import OnProgress, no_progress
from jitlab.core.torch_api.settings import patched

T = TypeVar("T")

NO_BACKWARD = "Unable to handle autograd's threading in combination with fork"
"""What autograd raises in a copy, if the original has started its threads for a device."""
_OUTPUT_BYTES = 4000
_LONGEST_S = 1e6
_POLL_S = 0.2
_OMP_PAUSE_SOFT = 1


class Activity(NamedTuple):
    """What a job is doing."""

    text: str
    fraction: float | None = None
    on_trial: bool = False
    """It is running code that is not trusted to return."""


class Died(JitlabError):
    """The job's process ended with no answer."""

    def __init__(self, activity: Activity, status: int, output: str, stack: str) -> None:
        self.activity, self.status, self.output, self.stack = activity, status, output, stack
        self.timed_out, self.cause = status == -signal.SIGALRM, f"exit status {status}"
        if status < 0:
            self.cause = f"{signal.Signals(-status).name} ({signal.strsignal(-status)})"
        ending = "ran out of time" if self.timed_out else f"ended with {self.cause}"
        advice = " Give a longer `timeout`." if self.timed_out else f"\n{output}".rstrip()
        super().__init__(f"The subprocess {ending} at this step: {activity.text}.{advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Died, (self.activity, self.status, self.output, self.stack)


class Parent:
    """A job's line to the process that started it."""

    def __init__(self, connection: Connection, output: IO[bytes]) -> None:
        self._connection, self._output = connection, output

    def tell(self, activity: Activity, limit_s: float | None = None) -> None:
        """Say what the job does next. `limit_s` replaces the time that is left."""
        self._connection.send(activity)
        if limit_s is not None:
            # The signal's default action ends even a loop in C, and even an orphan.
            signal.setitimer(signal.ITIMER_REAL, min(limit_s, _LONGEST_S))

    def printed(self) -> str:
        """The start of what the job has printed."""
        return _start_of(self._output)


Job = Callable[[Parent], T]


def require_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"`timeout` is a number of seconds above zero, not {timeout!r}.")


def can_copy() -> bool:
    """Whether a copy could work. A GPU's driver does not survive a fork, and Dynamo uses it."""
    return not torch.accelerator.is_available()


def run_in_copy(job: Job[T], limit_s: float) -> T:
    """The value of `job`. It raises `Died` if the copy crashes, exits or runs out of time."""
    value: T = pickle.loads(pickled_answer(job, limit_s, no_progress))
    return value


def pickled_answer(job: Job[Any], limit_s: float, progress: OnProgress) -> bytes:
    """As `run_in_copy`. An exception, such as Stop, ends the copy and all that it started."""
    _dismiss_openmp_threads()
    ours, theirs = Pipe(duplex=False)
    stream = random.getstate()
    with ours, theirs, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as stack:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            random.setstate(stream)  # Python seeds it anew at a fork.
            _be_the_copy(job, limit_s, theirs, output, stack)
        copy = _Copy(pid)
        try:
            theirs.close()
            last = listen(ours, progress, copy.has_ended)
            if isinstance(last, Activity):
                copy.wait()
        finally:
            copy.end()
        if isinstance(last, Activity):
            assert copy.status is not None
            raise Died(last, copy.status, _start_of(output), _start_of(stack, 1 << 20))
    return last


def listen(
    connection: Connection, progress: OnProgress, has_ended: Callable[[], bool]
) -> bytes | Activity:
    """The pickled answer, or else the last activity. An error that is sent is raised."""
    message: bytes | Activity | JitlabError = Activity("Starting a subprocess")
    with contextlib.suppress(EOFError, ConnectionError):
        while isinstance(message, Activity):
            progress(message.text, message.fraction)
            # The pipe stays open after a death if the job has forked.
            while not connection.poll(_POLL_S):
                if has_ended() and not connection.poll():
                    return message
            message = connection.recv()
    if isinstance(message, JitlabError):
        raise message
    return message


class _Copy:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.status: int | None = None

    def wait(self, flags: int = 0) -> None:
        if self.status is None:
            pid, status = os.waitpid(self._pid, flags)
            self.status = os.waitstatus_to_exitcode(status) if pid else None

    def has_ended(self) -> bool:
        self.wait(os.WNOHANG)
        return self.status is not None

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # They have all ended.
            if self.status is None:
                os.kill(self._pid, signal.SIGKILL)
            os.killpg(self._pid, signal.SIGTERM)  # This lets a C++ compiler delete half a file.
        self.wait()


def _start_of(file: IO[bytes], nbytes: int = _OUTPUT_BYTES) -> str:
    return os.pread(file.fileno(), nbytes, 0).decode(errors="replace")


def _dismiss_openmp_threads() -> None:
    """A copy would wait for ever on threads that it lacks. OpenMP starts new ones on demand."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _be_the_copy(
    job: Job[Any], limit_s: float, connection: Connection, output: IO[bytes], stack: IO[bytes]
) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "replace", closefd=False)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGALRM, stack, all_threads=False, chain=True)
        torch.autograd.set_multithreading_enabled(False)
        parent = Parent(connection, output)
        parent.tell(Activity("Loading the code"), limit_s)
        answer: bytes | JitlabError
        try:
            # Inductor's pool of compiling threads has not been copied either.
            with patched({"torch._inductor.config.compile_threads": 1}):
                answer = pickle.dumps(job(parent))
        except JitlabError as error:
            answer = JitlabError(str(error))
        except Exception:
            answer = JitlabError(f"The subprocess failed.\n{traceback.format_exc()}")
        connection.send(answer)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else status
    finally:
        os._exit(status)
