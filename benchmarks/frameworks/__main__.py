"""`python -m benchmarks.frameworks`: each job's CPU time under `jitlab run`, and under `python`.

The time includes that of the processes that a job starts, such as the C++ compiler. A cold run has
an empty cache of Inductor's but for its precompiled header, and the warm ones follow it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = ("lora_trainer", "lightning_module", "diffusers_pipeline", "two_ranks")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


def start(job: str, runner: tuple[str, ...], folder: Path) -> subprocess.Popen[bytes]:
    launcher = TORCHRUN if job == "two_ranks" else ()
    folder.mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, *launcher, *runner, str(Path(__file__).with_name(f"{job}.py"))],
        cwd=folder,
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_utime + usage.ru_stime


def side_by_side(job: str, folder: Path) -> list[float]:
    """The two run at once, since whatever else the machine does changes even their CPU time."""
    both = start(job, (), folder / "plain"), start(job, ("-m", "jitlab", "run"), folder / "own")
    return [*map(cpu_seconds, both)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--warm-runs", type=int, default=3)
    arguments = parser.parse_args()
    print("| Job | Cache | python | jitlab run | Cost |\n|---|---|--:|--:|--:|")
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (side_by_side(job, Path(folder)) for _ in range(1 + arguments.warm_runs))
        median = sorted(warm, key=lambda pair: pair[1] / pair[0])[len(warm) // 2]
        for cache, (plain, own) in ("cold", cold), ("warm", median):
            row = job, cache, f"{plain:.1f} s", f"{own:.1f} s", f"{own / plain - 1:+.1%}"
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
