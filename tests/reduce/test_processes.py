import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from jitlab.core.replay.processes import Activity, Died, run_in_copy
from jitlab.core.replay.worker import Worker
from jitlab.experiments.reduce.trials import _warm_up


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def test_the_time_limit_names_the_step():
    def job(parent):
        parent.tell(Activity("Dawdling"), 0.1)
        time.sleep(60)

    with pytest.raises(Died, match="ran out of time at this step: Dawdling"):
        run_in_copy(job, 120)


def test_an_interrupt_leaves_no_process_and_no_file():
    def job(parent):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        parent.tell(Activity(f"at {os.getpid()} {child.pid} {os.environ['TRITON_CACHE_DIR']}"))
        child.wait()

    seen = []

    def interrupt(text, _):
        if text.startswith("at "):
            seen.extend(text.split()[1:])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Worker() as worker:
        worker.run(job, 120, interrupt)
    *processes, cache = seen
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, processes))
    assert not Path(cache).parent.exists()


def test_a_copy_of_the_process_can_use_threads_and_its_death_is_told():
    ones = torch.ones(1 << 20)
    assert ones.sum() == run_in_copy(lambda _: float(ones.sum()), 60)
    with pytest.raises(Died, match=r"(?s)SIGABRT.*last words"):
        run_in_copy(lambda _: print("last words") or os.kill(os.getpid(), signal.SIGABRT), 60)
    with pytest.raises(Died, match="exit status 7"):
        run_in_copy(lambda _: sys.exit(7), 60)


def test_a_death_is_told_though_a_child_of_the_job_keeps_its_pipe_open():
    def job(_):
        if not os.fork():
            time.sleep(60)
        os._exit(3)

    start = time.monotonic()
    with pytest.raises(Died, match="exit status 3"):
        run_in_copy(job, 120)
    assert time.monotonic() - start < 30


def test_a_worker_outlives_its_jobs_and_scripts():
    def backward(_):
        """A build for CUDA refuses one in a fork of a process that has traced a backward."""
        x = torch.ones((), requires_grad=True)
        return torch.autograd.grad(x * 3, x)[0].item()

    with Worker(lambda: _warm_up(False, False)) as worker:
        with pytest.raises(Died, match="SIGKILL"):
            worker.run(lambda _: os.kill(os.getpid(), signal.SIGKILL), 60)
        script = worker.folder / "script.py"
        script.write_text("raise SystemExit('no good')")
        assert worker.run_script(script, 60) == (1, "no good\n")
        script.write_text("while True: pass")
        assert worker.run_script(script, 0.3)[0] == -signal.SIGALRM
        assert worker.run(backward, 60) == 3
