"""Time and peak memory to load a real TORCH_TRACE log and one ten times its size, beside tlparse.

    pip install tlparse
    python benchmarks/loading.py [--keep FOLDER]

Both logs come from one real job, which trains ever more small transformers with Inductor: the
small one is the log as it stood after a tenth of them. Each figure is the best of three runs of a
whole process, start-up included.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
MODELS = 20
JOB = f"""
import pathlib, shutil, sys, torch
from torch import nn

folder = pathlib.Path(sys.argv[1])
for number in range(1, {MODELS} + 1):
    torch._dynamo.reset()
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)]
    model = nn.Sequential(*layers)

    @torch.compile
    def step(x):
        loss = model(x).square().mean()
        return loss if loss > 0 else -loss

    for rows in 4, 6:
        step(torch.randn(rows, 8, 32)).backward()
    if number in ({MODELS // 10}, {MODELS}):
        name = "large.log" if number == {MODELS} else "small.log"
        shutil.copy(next((folder / "trace").iterdir()), folder / name)
"""
LOAD = "import sys, jitlab; assert jitlab.load(sys.argv[1]).logs"


def make_logs(folder: Path) -> None:
    """A first run fills the disk cache, so that every model of the second logs the same amount."""
    (folder / "job.py").write_text(JOB.replace(f"{MODELS} + 1", "2"))
    subprocess.run([sys.executable, folder / "job.py", folder], check=True)
    (folder / "job.py").write_text(JOB)
    tracing = os.environ | {"TORCH_TRACE": str(folder / "trace")}
    subprocess.run([sys.executable, folder / "job.py", folder], env=tracing, check=True)
    with (folder / "small.log").open() as log:
        (folder / "empty.log").write_text(log.readline())


def measure(command: list[str | Path]) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def compare(folder: Path, tlparse: str) -> None:
    print("log      MB   jitlab s     MB   tlparse s     MB  files   time ratio")
    ours = {}
    for name in "empty", "small", "large":
        log, out = folder / f"{name}.log", folder / "tlparse"
        commands = (
            [sys.executable, "-c", LOAD, log],
            [tlparse, log, "-o", out, "--overwrite", "--no-browser"],
        )
        runs = [[measure(command) for command in commands] for _ in range(ROUNDS)]
        ours[name], peer = (min(side) for side in zip(*runs, strict=True))
        files = sum(path.is_file() for path in out.rglob("*"))
        print(
            f"{name:5} {log.stat().st_size / 1e6:5.1f} {ours[name][0]:10.2f} {ours[name][1]:6.0f} "
            f"{peer[0]:11.2f} {peer[1]:6.0f} {files:6} {ours[name][0] / peer[0]:12.2f}"
        )
    size = (folder / "large.log").stat().st_size / (folder / "small.log").stat().st_size
    seconds, memory = (
        (large - empty) / (small - empty)
        for empty, small, large in zip(*ours.values(), strict=True)
    )
    print(
        f"Beyond start-up: {size:.1f}x the log, {seconds:.1f}x the time, {memory:.1f}x the memory."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the logs")
    keep = parser.parse_args().keep
    tlparse = shutil.which(
        "tlparse", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    if tlparse is None:
        sys.exit("This benchmark needs its peer: pip install tlparse")
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        if not (folder / "empty.log").exists():
            make_logs(folder)
        compare(folder, tlparse)


if __name__ == "__main__":
    main()
