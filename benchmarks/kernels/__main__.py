"""jitlab's kernel generator against Inductor and eager mode, interleaved in one run."""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.kernels import published as architectures
from benchmarks.kernels.models import DEPTHS, MODELS, Training
from benchmarks.kernels.onnx_peers import onnx_steps
from benchmarks.kernels.peak import flops, peak_flops
from benchmarks.kernels.roofline import shares
from benchmarks.kernels.shapes import HELD_OUT, TUNED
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
        error = {torch.bfloat16: 0.03, torch.float16: 0.005}.get(theirs.dtype, 1e-4)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=error * theirs.abs().max().item())


def assert_near(got, want, model):
    """In norm. A deep model magnifies roundings, and one can flip a ReLU and so its gradient."""
    is_rough = isinstance(model, Training) or want[0].dtype != torch.float32
    ours, theirs = (torch.cat([x.flatten().float() for x in each]) for each in (got, want))
    assert (ours - theirs).norm() <= (0.03 if is_rough else 1e-3) * theirs.norm()


def workloads(names, device, seconds):
    """Run time of fusion workloads, alone and with backward."""
    fusion_table(WORKLOADS, names, device, seconds)


def shapes(names, device, seconds):
    """The same on awkward shapes."""
    fusion_table(TUNED, names, device, seconds)


def held_out(names, device, seconds):
    """The same on shapes that were kept out of tuning."""
    fusion_table(HELD_OUT, names, device, seconds)


def fusion_table(cases, names, device, seconds):
    header("Workload", "Eager, µs", "Inductor, µs", "jitlab, µs", "vs Inductor", "Roofline")
    ratios = []
    for name in names or cases:
        function, make_inputs, most_trained = cases[name]
        for trained in sorted({0, most_trained}):
            torch.manual_seed(0)
            inputs = [x.to(device) for x in make_inputs()]
            steps = {key: step(make(function), inputs, trained) for key, make in COMPILERS.items()}
            assert_close(steps["jitlab"](), steps["eager"]())
            times = race(steps, seconds)
            ratios.append(times["inductor"] / times["jitlab"])
            fractions = shares(function, inputs, trained)
            row(
                name.replace("_", " ") + (", with backward" if trained else ""),
                *(f"{1e6 * time_s:.0f}" for time_s in times.values()),
                f"{ratios[-1]:.2f}x",
                ", ".join(f"{fraction:.0%}" for fraction in fractions),
            )
    summary(ratios)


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


def built(table, names):
    """Each model of `table` that is named, or else each whose library is installed."""
    for name in [name for name in table if name in names] if names else table:
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            yield name, table[name]()
        except ModuleNotFoundError as missing:
            row(name, f"needs {missing.name}")


def summary(ratios):
    if ratios:
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x."
        )


def models(names, device, seconds):
    """Run time of whole models."""
    header("Model", "Eager, ms", "Inductor, ms", "jitlab, ms", "vs Inductor")
    ratios = []
    for name, model in built(MODELS, names):
        steps = {key: model.step(make, device) for key, make in COMPILERS.items()}
        assert_close(steps["jitlab"](), steps["eager"]())
        times = race(steps, 10 * seconds)
        ratios.append(times["inductor"] / times["jitlab"])
        row(name, *(f"{1e3 * time_s:.1f}" for time_s in times.values()), f"{ratios[-1]:.2f}x")
    summary(ratios)


def frozen(names, device, seconds):
    """The same against every peer, with the weights frozen for inference."""
    peers_table(MODELS, names, device, seconds)


def published(names, device, seconds):
    """The same for published architectures at their real sizes."""
    peers_table(architectures.TUNED, names, device, seconds)


def published_held_out(names, device, seconds):
    """The same for architectures that were kept out of tuning."""
    peers_table(architectures.HELD_OUT, names, device, seconds)


def peers_table(table, names, device, seconds):
    peers = ["eager", "inductor", "onnxruntime", "openvino"]
    titles = ["Eager, ms", "Inductor", "ONNX Runtime", "OpenVINO", "jitlab", "vs the first three"]
    header("Model", *titles, "vs all four", "Of the peak")
    ratios = {3: [], 4: []}
    for name, model in built(table, names):
        steps = contestants(model, device)
        for key, run in steps.items():
            if key != "eager":
                assert_near([x.to(device) for x in run()], steps["eager"](), model)
        times = race(steps, 10 * seconds, settle_s=0.03)  # Some peers have threads of their own.
        for count, each in ratios.items():
            each.append(min(times[key] for key in peers[:count] if key in times) / times["jitlab"])
        spent = (f"{1e3 * times[key]:.1f}" if key in times else "" for key in (*peers, "jitlab"))
        share = device == "cpu" and flops(steps["eager"]) / times["jitlab"] / peak_flops()
        leads = (f"{each[-1]:.2f}x" for each in ratios.values())
        row(name, *spent, *leads, f"{share:.0%}" if share else "")
    for each in ratios.values():
        summary(each)
    if device == "cpu":
        print(f"The peak is {peak_flops() / 1e9:.0f} GFLOP/s.")


def contestants(model, device):
    freezing = not isinstance(model, Training)
    compiler = functools.partial(torch.compile, dynamic=model.dynamic)
    steps = {"eager": model.step(COMPILERS["eager"], device)}
    # Dynamo reads Inductor's global setting, and without it hides the weights from freezing.
    with torch._inductor.config.patch(freezing=freezing):
        steps["inductor"] = model.step(compiler, device)
        steps["inductor"]()
    ours = functools.partial(compiler, backend="jitlab", options={"freezing": freezing})
    steps["jitlab"] = model.step(ours, device)
    return steps | (onnx_steps(model) if device == "cpu" else {})


def memory(names, device, _seconds):
    """The most memory that a call of a whole model takes from torch's allocator at once."""
    header("Model", "Inductor, MB", "jitlab, MB", "Of Inductor's")
    for name, model in built(MODELS, names):
        theirs, ours = (peak_nbytes(model.step(COMPILERS[key], device)) for key in BACKENDS)
        row(name, f"{theirs / 1e6:.2f}", f"{ours / 1e6:.2f}", f"{ours / theirs:.2f}x")


def peak_nbytes(run):
    run()
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


FIRST_CALL = """
import sys, time, torch._dynamo
from benchmarks.kernels.models import DEPTHS, MODELS
name, backend, device = sys.argv[1:]
model = (MODELS | DEPTHS)[name]()
step = model.step(lambda f: torch.compile(f, backend=backend, dynamic=False), device)
start = time.perf_counter()
step()[0].cpu()
print(time.perf_counter() - start)
"""


def first_calls(name, backend, device, count):
    """The seconds of a first call in each of `count` new processes. The caches start empty."""
    caches = ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JITLAB_CACHE_DIR"]
    command = [sys.executable, "-c", FIRST_CALL, name, backend, device]
    with tempfile.TemporaryDirectory() as folder:
        own = os.environ | dict.fromkeys(caches, folder)
        return [float(subprocess.check_output(command, env=own).split()[-1]) for _ in range(count)]


def cold(names, device, _seconds):
    """The first call of whole models, each in a new process with empty caches."""
    header("Model", "Inductor, s", "jitlab, s", "Tracing alone, s", "Sooner")
    for name, _ in built(MODELS, names):
        times = [first_calls(name, backend, device, 1)[0] for backend in (*BACKENDS, "aot_eager")]
        row(name, *(f"{time_s:.1f}" for time_s in times), f"{times[0] / times[1]:.1f}x")


def starts(names, device, _seconds):
    """A training step's cold start, and the better of two later ones, at each depth."""
    header("Model", "Start", "Inductor, s", "jitlab, s", "Dynamo alone, s", "Sooner")
    for name, _ in built(DEPTHS, names):
        calls = [first_calls(name, backend, device, 3) for backend in BACKENDS]
        (least,) = first_calls(name, "eager", device, 1)
        for start, pick in ("cold", slice(1)), ("second", slice(1, None)):
            theirs, ours = (min(each[pick]) for each in calls)
            row(name, start, *(f"{s:.2f}" for s in (theirs, ours, least)), f"{theirs / ours:.1f}x")


def main():
    each = workloads, shapes, held_out, edits, models, frozen, memory, cold, starts
    each += published, published_held_out
    suites = {suite.__name__: suite for suite in each}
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
