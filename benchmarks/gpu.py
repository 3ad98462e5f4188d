"""Runs every CUDA test and benchmark. jitlab need not be installed, nor Jupyter.

    python benchmarks/gpu.py

It needs torch, triton and pytest, and what jitlab's core imports: numpy, msgspec and cloudpickle.
A test is marked `cuda`. A benchmark is any script in this folder that has a `--device` option.
"""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "triton", "pytest", "numpy", "msgspec", "cloudpickle")


def mentioning(text: str, folder: str, pattern: str) -> list[str]:
    paths = sorted((ROOT / folder).rglob(pattern))
    own = Path(__file__).resolve()
    return [str(p.relative_to(ROOT)) for p in paths if p != own and text in p.read_text("utf-8")]


def describe_package(folder: str) -> None:
    """Write what an install would. torch finds a backend by its entry point."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    described = Path(folder, f"jitlab-{project['version']}.dist-info")
    described.mkdir()
    (described / "METADATA").write_text(f"Name: jitlab\nVersion: {project['version']}\n")
    backend = project["entry-points"]["torch_dynamo_backends"]["jitlab"]
    (described / "entry_points.txt").write_text(f"[torch_dynamo_backends]\njitlab = {backend}\n")


def run_all(folder: str) -> int:
    import torch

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
    search = os.pathsep.join(filter(None, [str(ROOT), folder, os.environ.get("PYTHONPATH")]))
    failed = []
    for command in commands:
        print(f"\n$ python {' '.join(command)}", flush=True)
        environment = {**os.environ, "PYTHONPATH": search, "HF_HUB_OFFLINE": "1"}
        if subprocess.run([sys.executable, *command], cwd=ROOT, env=environment).returncode:
            failed.append(" ".join(command))
    print(*(f"FAILED: {command}" for command in failed), sep="\n")
    return int(bool(failed))


def main() -> int | str:
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        return f"Some packages are missing. Install them with: pip install {' '.join(missing)}"
    with tempfile.TemporaryDirectory() as folder:
        if not any(importlib.metadata.distributions(name="jitlab")):
            describe_package(folder)
        return run_all(folder)


if __name__ == "__main__":
    sys.exit(main())
