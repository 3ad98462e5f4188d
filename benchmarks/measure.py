"""Can jitlab's timings be trusted? Each part holds them against a peer in the same run.

python benchmarks/measure.py [step] [generate] [itself] [medians] [profile] [--device cuda]
"""

import argparse
import contextlib
import ctypes
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import jitlab
from jitlab.core.measure.timing.bench import BUDGET_S
from jitlab.core.measure.timing.rounds import VariantTimer, block_length, run_rounds
from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.trials.subject import Subject
from jitlab.core.trials.trial import Trial

Workloads = dict[str, tuple[Callable[..., Any], tuple[torch.Tensor, ...]]]


def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def soft_clip(x: torch.Tensor) -> torch.Tensor:
    return (x * 1.5 + 0.2).clamp(-1, 1) * x + x.sin() - 0.3


def mlp(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    h = F.gelu(F.layer_norm(x, x.shape[-1:]) @ w)
    return (x + h @ w).softmax(-1)


def workloads(device: str) -> Workloads:
    scale = 1 if device == "cpu" else 64
    x, w = torch.randn(1024 * scale, 256, device=device), torch.randn(256, 256, device=device) / 16
    return {
        "shift": (shift, (torch.ones(16, device=device),)),
        "soft_clip": (soft_clip, (torch.randn(4_000_000 * scale, device=device),)),
        "mlp": (mlp, (x, w)),
    }


def peer_s(work: Callable[[], object]) -> float:
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.5).median


def itself(cases: Workloads) -> bool:
    """The same function on both sides must be called "no difference" in 19 of 20 runs."""
    verdicts = []
    for fn, args in itertools.islice(itertools.cycle(cases.values()), 20):
        with contextlib.closing(Subject(fn)) as subject, Trial(subject, args, None) as trial:
            timed = TimedCall(trial, backward=False)
            timers = [VariantTimer(timed, subject.eager) for _ in range(2)]
            for timer in timers:
                timer.warm_up(block_length(BUDGET_S, 2))
            run_rounds(timers, BUDGET_S, lambda _: None)
            verdicts.append(timers[1].timing(timers[0]))
    same = sum(timing.verdict == "no-difference" for timing in verdicts)
    ratios = [timing.speedup or 0 for timing in verdicts]
    print(f"no difference in {same} of 20 runs; ratios {min(ratios):.3f} to {max(ratios):.3f}")
    return same >= 19


def medians(cases: Workloads) -> bool:
    """`bench`'s medians must be within 10% of `torch.utils.benchmark`'s."""
    passed = True
    for name, (fn, args) in cases.items():
        target = jitlab.jit(fn)
        runs = []
        for _ in range(3):
            result = jitlab.bench(target, args, budget_s=1)
            own = result.baseline.median_s, result.timings["inductor"].median_s
            peers = [peer_s(lambda f=f, args=args: f(*args)) for f in (fn, target)]
            runs.append([(mine, mine / peer) for mine, peer in zip(own, peers, strict=True)])
        for variant, pairs in zip(("eager", "compiled"), zip(*runs, strict=True), strict=True):
            time_s, ratio = map(statistics.median, zip(*pairs, strict=True))
            print(f"{name:10} {variant:9} {time_s * 1e6:9.1f} us  {ratio:.3f} of the peer's")
            passed &= abs(ratio - 1) <= 0.1
    return passed


def profile(cases: Workloads) -> bool:
    """Above 1 ms, a profile's rows must add up to within 10% of the unprofiled call."""
    passed = True
    for name, backward in (("soft_clip", False), ("mlp", False), ("mlp", True)):
        target = jitlab.jit(cases[name][0])
        args = tuple(each.detach().requires_grad_(backward) for each in cases[name][1])
        sent = torch.randn_like(args[0])

        def work(target: Any = target, args: Any = args, sent: Any = sent) -> None:
            result = target(*args)
            if result.requires_grad:
                torch.autograd.grad(result, args, sent)

        runs = []
        for _ in range(3):
            result = jitlab.profile(target, args, backward=backward)
            rows_s = sum(row.time_s for row in result.rows)
            kernels_s = sum(row.time_s for row in result.kernels)
            runs.append((rows_s, rows_s / peer_s(work), kernels_s / rows_s))
        rows_s, ratio, share = map(statistics.median, zip(*runs, strict=True))
        label = f"{name} + backward" if backward else name
        print(f"{label:15} {rows_s * 1e3:6.2f} ms  {ratio:.3f} of the peer's  {share:.0%} kernels")
        passed &= rows_s < 1e-3 or abs(ratio - 1) <= 0.1
    return passed


TRAINING = """
model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10))
model = jitlab.jit(model.to(device))
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
x, y = torch.randn(128, 128, device=device), torch.randint(10, (128,), device=device)

def train_step(x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()
"""
GENERATING = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
)
model = jitlab.jit(model.to(device).eval(), dynamic=True)
prompt = torch.arange(100, 116, device=device)[None]
settings = dict(max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0)
"""


def beside_timeit(set_up: str, code: str, timeit_options: str, repeats: int, device: str) -> bool:
    """Whether `%jit_bench` and `%timeit` agree on `code`, in a shell with nothing else changed.

    A shared machine's speed drifts within seconds, so the two take many short turns.
    """
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell = InteractiveShell.instance()
    header = f"%load_ext jitlab\nimport jitlab, torch\nfrom torch import nn\ndevice = {device!r}"
    shell.run_cell(f"{header}\n{set_up}\n{code};").raise_error()
    runs = []
    for _ in range(repeats):
        with capture_output():
            result = shell.run_line_magic("jit_bench", f"-o --budget 0.5 {code}")
        peers = []
        for stance in ("force_eager", "default"):
            with torch.compiler.set_stance(stance):
                peers.append(shell.run_line_magic("timeit", f"-o -q {timeit_options} {code}"))
        own = result.baseline.median_s, result.timings["inductor"].median_s
        runs.append([(mine, mine / peer.average) for mine, peer in zip(own, peers, strict=True)])
    print(result)
    passed = True
    for variant, pairs in zip(("eager", "compiled"), zip(*runs, strict=True), strict=True):
        time_s, ratio = map(statistics.median, zip(*pairs, strict=True))
        low, _, high = statistics.quantiles((ratio for _, ratio in pairs), method="inclusive")
        spread = f"quartiles {low:.2f} and {high:.2f}"
        print(f"{variant:9} {time_s * 1e3:8.2f} ms  {ratio:.3f} of %timeit's  ({spread})")
        passed &= abs(ratio - 1) <= 0.1
    return passed


def step(cases: Workloads) -> bool:
    """For a plain training step around a compiled model, bench must be within 10% of `%timeit`."""
    return beside_timeit(TRAINING, "train_step(x, y)", "-n 20", 31, _device(cases))


def generate(cases: Workloads) -> bool:
    """For SmolLM2's `generate()`, bench must be within 10% of `%timeit`."""
    # transformers would take the `kernels` folder beside this file for the package of that name.
    sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).resolve().parent]
    return beside_timeit(
        GENERATING, "model.generate(prompt, **settings)", "-n 1", 3, _device(cases)
    )


def _device(cases: Workloads) -> str:
    return str(cases["shift"][1][0].device)


def keep_freed_memory() -> None:
    """Otherwise glibc's page faults depend on what ran before, and the two tools differ in that."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main() -> int:
    parts = {part.__name__: part for part in (step, generate, itself, medians, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    cases, failed = workloads(arguments.device), False
    # A GPU machine may have neither IPython nor the model, so there those parts must be named.
    default = list(parts) if arguments.device == "cpu" else ["itself", "medians", "profile"]
    for name, part in parts.items():
        if name in (arguments.parts or default):
            print(f"{name}: {part.__doc__}")
            if part in (medians, profile) and sys.platform == "linux":
                keep_freed_memory()
            if not part(cases):
                print("MISSED")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
