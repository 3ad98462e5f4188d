"""jitlab's kernel generator against Inductor and eager mode, interleaved in one run."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.kernels.models import MODELS
from benchmarks.kernels.roofline import shares
from benchmarks.kernels.timing import race, step
from benchmarks.kernels.workloads import WORKLOADS

BACKENDS = ("inductor", "jitlab")
COMPILERS = {"eager": lambda function: function} | {
    backend: functools.partial(torch.compile, backend=backend, dynamic=False)
    for backend in BACKENDS
}
EDITED = {
    "activation": "h = F.gelu(x * {constant})\n    return h * x.sigmoid()",
    "norm, softmax": "h = F.layer_norm(F.gelu(x + {constant}), (1024,))\n    return h.softmax(-1)",
    "column statistics": "h = x - {constant} * x.mean(0)\n    return h / h.std(0)",
}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


def assert_close(got, want):
    """To within a few roundings of each tensor's largest element."""
    for ours, theirs in zip(*([x] if torch.is_tensor(x) else x for x in (got, want)), strict=True):
        error = 0.03 if theirs.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(ours, theirs, rtol=0, atol=error * theirs.abs().max().item())


def workloads(names, device, seconds):
    """Run time of fusion workloads, alone and with backward."""
    header("Workload", "Eager, µs", "Inductor, µs", "jitlab, µs", "vs Inductor", "Roofline")
    ratios = []
    for name in names or WORKLOADS:
        function, make_inputs, most_trained = WORKLOADS[name]
        for trained in sorted({0, most_trained}):
            torch.manual_seed(0)
            inputs = [x.to(device) for x in make_inputs()]
            steps = {key: step(make(function), inputs, trained) for key, make in COMPILERS.items()}
            assert_close(steps["jitlab"](), steps["eager"]())
            times = race(steps, seconds)
            ratios.append(times["inductor"] / times["jitlab"])
            fractions = shares(function, inputs, trained)
            row(
                name.replace("_", " ") + ", with backward" * bool(trained),
                *(f"{1e6 * time_s:.0f}" for time_s in times.values()),
                f"{ratios[-1]:.2f}x",
                ", ".join(f"{fraction:.0%}" for fraction in fractions),
            )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x.")


def edits(names, device, _seconds):
    """From a changed function to its first result, in a process that has compiled before."""
    header("Edited function", "Inductor, s", "jitlab, s", "Sooner")
    x = torch.randn(512, 1024, device=device)
    for name in names or EDITED:
        times = {backend: [] for backend in BACKENDS}
        for _ in range(6):
            # A constant that no cache has seen.
            body = EDITED[name].format(constant=1 + int.from_bytes(os.urandom(3)) / 2**24)
            for backend in BACKENDS:
                namespace = {"F": torch.nn.functional}
                exec(f"def f(x):\n    {body}", namespace)
                start = time.perf_counter()
                COMPILERS[backend](namespace["f"])(x).cpu()
                times[backend].append(time.perf_counter() - start)
        theirs, ours = (statistics.median(times[backend][1:]) for backend in BACKENDS)
        row(name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}x")


def models(names, device, seconds):
    """Run time of whole models."""
    header("Model", "Eager, ms", "Inductor, ms", "jitlab, ms", "vs Inductor")
    for name in names or MODELS:
        steps = {key: MODELS[name](make, device) for key, make in COMPILERS.items()}
        assert_close(steps["jitlab"](), steps["eager"]())
        times = race(steps, 20 * seconds)
        ratio = times["inductor"] / times["jitlab"]
        row(name, *(f"{1e3 * time_s:.1f}" for time_s in times.values()), f"{ratio:.2f}x")


FIRST_CALL = """
import sys, time, torch._dynamo
from benchmarks.kernels.__main__ import COMPILERS, MODELS
name, backend, device = sys.argv[1:]
step = MODELS[name](COMPILERS[backend], device)
start = time.perf_counter()
step()[0].cpu()
print(time.perf_counter() - start)
"""


def cold(names, device, _seconds):
    """The first call of whole models, each in a new process with empty caches."""
    header("Model", "Inductor, s", "jitlab, s", "Sooner")
    for name in names or MODELS:
        times = []
        for backend in BACKENDS:
            with tempfile.TemporaryDirectory() as folder:
                caches = [
                    "TMPDIR",
                    "TORCHINDUCTOR_CACHE_DIR",
                    "TRITON_CACHE_DIR",
                    "JITLAB_CACHE_DIR",
                ]
                command = [sys.executable, "-c", FIRST_CALL, name, backend, device]
                empty = os.environ | dict.fromkeys(caches, folder)
                times.append(float(subprocess.check_output(command, env=empty).split()[-1]))
        row(name, *(f"{time_s:.1f}" for time_s in times), f"{times[0] / times[1]:.1f}x")


def main():
    suites = {suite.__name__: suite for suite in (workloads, edits, models, cold)}
    parser = argparse.ArgumentParser(description=__doc__)
    described = " ".join(f"{name}: {suite.__doc__}" for name, suite in suites.items())
    parser.add_argument("suite", nargs="?", choices=suites, help=f"All, by default. {described}")
    parser.add_argument("names", nargs="*", help="only these rows of the suite")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing per workload")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    for name in [options.suite] if options.suite else suites:
        suites[name](options.names, options.device, options.seconds)


if __name__ == "__main__":
    main()
