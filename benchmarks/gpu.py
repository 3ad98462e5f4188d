"""Runs every CUDA test and benchmark. It needs pytest, and neither Jupyter nor a network.

    python benchmarks/gpu.py

A test is marked `cuda`. A benchmark is any script in this folder that has a `--device` option.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def mentioning(text: str, folder: str, pattern: str) -> list[str]:
    paths = sorted((ROOT / folder).rglob(pattern))
    own = Path(__file__).resolve()
    return [str(p.relative_to(ROOT)) for p in paths if p != own and text in p.read_text("utf-8")]


def main() -> int:
    # Naming the files keeps pytest from importing the tests that need Jupyter.
    commands = [
        ["-m", "pytest", "-q", "-m", "cuda", *mentioning("mark.cuda", "tests", "test_*.py")]
    ]
    if torch.cuda.is_available():
        print(
            f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, torch {torch.__version__}"
        )
        commands += [
            [path, "--device", "cuda"] for path in mentioning('"--device"', "benchmarks", "*.py")
        ]
    else:
        print("There is no GPU: the tests will skip, and no benchmark will run.")
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    failed = []
    for command in commands:
        print(f"\n$ python {' '.join(command)}", flush=True)
        environment = {**os.environ, "PYTHONPATH": search, "HF_HUB_OFFLINE": "1"}
        if subprocess.run([sys.executable, *command], cwd=ROOT, env=environment).returncode:
            failed.append(" ".join(command))
    print(*(f"FAILED: {command}" for command in failed), sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
