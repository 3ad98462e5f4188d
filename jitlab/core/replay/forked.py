"""Runs a function in a copy of this process, where a crash or a hang costs nothing."""

import contextlib
import ctypes
import faulthandler
import os
import random
import resource
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, NoReturn, TypeVar

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.progress import no_progress
from jitlab.core.replay.isolated import Died, Parent, Step, listen
from jitlab.core.torch_api.settings import patched

T = TypeVar("T")

NO_BACKWARD = "Unable to handle autograd's threading in combination with fork"
"""What autograd raises in a copy, if the original has started its threads for a device."""
_OMP_PAUSE_SOFT = 1


def is_possible() -> bool:
    """Whether a copy could work. A GPU's driver does not survive a fork, and Dynamo uses it."""
    return not torch.accelerator.is_available()


def run(job: Callable[[Parent], T], limit_s: float) -> T:
    """The answer of `job`. If the copy dies, the output of `Died` is its Python stack."""
    _dismiss_openmp_threads()
    ours, theirs = Pipe(duplex=False)
    stream = random.getstate()
    with ours, theirs, tempfile.TemporaryFile() as stack:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            random.setstate(stream)  # Python seeds it anew at a fork.
            _be_the_copy(job, limit_s, theirs, stack)
        try:
            theirs.close()
            last = listen(ours, no_progress)
        finally:
            # A copy that has closed its pipe is already dying, and keeps its own status.
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGTERM)  # This lets a C++ compiler delete a half-made file.
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if isinstance(last, Step):
            stack.seek(0)
            raise Died(last, status, stack.read().decode(errors="replace"))
    if isinstance(last, JitlabError):
        raise last
    value: T = last.value
    return value


def _dismiss_openmp_threads() -> None:
    """A copy would wait for ever on threads that it lacks. OpenMP starts new ones on demand."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _be_the_copy(
    job: Callable[[Parent], object], limit_s: float, connection: Connection, stack: IO[bytes]
) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGALRM, stack, all_threads=False, chain=True)
        torch.autograd.set_multithreading_enabled(False)
        parent = Parent(connection)
        parent.tell(Step("Starting"), limit_s)
        # Inductor's pool of compiling threads has not been copied either.
        with patched({"torch._inductor.config.compile_threads": 1}):
            parent.answer(job)
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else status
    finally:
        os._exit(status)
