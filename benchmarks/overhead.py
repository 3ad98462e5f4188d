"""What jitlab costs, as ratios to plain `torch.compile` in the same run.

python benchmarks/overhead.py [--device cuda] [--rounds 4] [compile] [call] [memory] [load]
"""

import argparse
import gc
import statistics
import subprocess
import sys
import time
import timeit

import torch

import jitlab

BLOCK = """
def block(x, w, v):
    h = torch.nn.functional.gelu(x @ w) * {salt}
    h = torch.nn.functional.layer_norm(h, h.shape[-1:])
    return (h @ v).softmax(-1).square().sum()
"""


def compile_seconds(with_jitlab, salt, device):
    """One training step of new code, from its first call until the report has been built."""
    scope = {"torch": torch}
    exec(BLOCK.format(salt=salt), scope)
    x = torch.ones(32, 64, device=device)
    w, v = (torch.ones(64, 64, device=device, requires_grad=True) for _ in range(2))
    torch._dynamo.reset()
    gc.collect()  # With no target left, jitlab stops listening and torch stops logging.
    start = time.perf_counter()
    block = (jitlab.jit if with_jitlab else torch.compile)(scope["block"])
    block(x, w, v).backward()
    if with_jitlab:
        jitlab.report(block)
    return time.perf_counter() - start


def compile_times(arguments):
    def run(with_jitlab, salt):
        return compile_seconds(with_jitlab, salt, arguments.device)

    run(True, 1.5)  # Inductor's one-off start-up belongs to neither side.
    salts = (1 + torch.rand(2 * arguments.rounds, generator=torch.Generator())).tolist()
    salts = [salt + time.time() % 1 for salt in salts]
    cold, warm = {False: [], True: []}, {False: [], True: []}
    for index, salt in enumerate(salts):
        with_jitlab = index % 4 in (1, 2)
        cold[with_jitlab].append(run(with_jitlab, salt))
        warm[with_jitlab].append(min(run(with_jitlab, salt) for _ in range(2)))
    plain, ours = (statistics.median(cold[side]) for side in (False, True))
    print(f"cold compile   plain {plain:.2f} s   jitlab {ours:.2f} s   {ours / plain:.2f}x")
    plain, ours = (statistics.median(warm[side]) for side in (False, True))
    print(f"warm compile   plain {plain:.3f} s   jitlab {ours:.3f} s   {ours - plain:+.3f} s")


class Shift(torch.nn.Module):
    def forward(self, x):
        return x + 1


def call_times(arguments):
    x = torch.ones(16, device=arguments.device)
    module = Shift()
    module.compile()
    pairs = {
        "function": (torch.compile(lambda x: x + 1), jitlab.jit(lambda x: x + 1)),
        "module": (module, jitlab.jit(Shift())),
    }
    for name, pair in pairs.items():
        timers = [timeit.Timer(lambda f=f: f(x)) for f in pair]
        rounds = [[timer.timeit(500) / 500 for timer in timers] for _ in range(101)][1:]
        plain, ours = (statistics.median(side) * 1e6 for side in zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"{name + ' call':<15}plain {plain:.1f} us   jitlab {ours:.1f} us   {ratio:.2f}x")


def memory(arguments):
    shift, x = jitlab.jit(lambda x: x + 1), torch.ones(16, device=arguments.device)
    for _ in range(1000):
        shift(x)
    gc.collect()
    blocks = sys.getallocatedblocks()
    for _ in range(1_000_000):
        shift(x)
    gc.collect()
    print(f"1,000,000 calls   {sys.getallocatedblocks() - blocks:+} Python memory blocks")


def load(arguments):
    script = """
import time, torch
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
start = time.perf_counter()
shell.run_line_magic("load_ext", "jitlab")
print(time.perf_counter() - start)
"""
    seconds = float(subprocess.check_output([sys.executable, "-c", script], text=True))
    print(f"%load_ext jitlab   {seconds:.3f} s")


PARTS = {"compile": compile_times, "call": call_times, "memory": memory, "load": load}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    # Loading does not depend on the device, and a GPU machine may have no IPython.
    default = [part for part in PARTS if part != "load" or arguments.device == "cpu"]
    for part in arguments.parts or default:
        PARTS[part](arguments)
