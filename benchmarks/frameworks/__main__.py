"""`python -m benchmarks.frameworks`: each job's CPU time under `jitlab run`, and under `python`.

The time includes that of the processes that a job starts, such as the C++ compiler. A cold run has
an empty cache of Inductor's but for its precompiled header, and a warm one follows it.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = ("lora_trainer", "lightning_module", "diffusers_pipeline", "two_ranks")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


def cpu_seconds(job: str, recorded: bool, folder: Path, cache: Path) -> float:
    launcher = TORCHRUN if job == "two_ranks" else ()
    runner = ("-m", "jitlab", "run") if recorded else ()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, *launcher, *runner, str(Path(__file__).with_name(f"{job}.py"))],
        cwd=folder,
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"},
        check=True,
        capture_output=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Job | Cache | python | jitlab run | Cost |\n|---|---|--:|--:|--:|")
    for job in arguments.jobs:
        times = {(cache, side): [] for cache in ("cold", "warm") for side in (False, True)}
        for round_ in range(arguments.rounds):
            for recorded in (False, True)[:: 1 if round_ % 2 else -1]:
                with tempfile.TemporaryDirectory() as name:
                    folder = Path(name)
                    for cache in "cold", "warm":
                        seconds = cpu_seconds(job, recorded, folder, folder / "cache")
                        times[cache, recorded].append(seconds)
        for cache in "cold", "warm":
            plain, own = (statistics.median(times[cache, side]) for side in (False, True))
            row = job, cache, f"{plain:.1f} s", f"{own:.1f} s", f"{own / plain - 1:+.1%}"
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
