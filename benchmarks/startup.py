"""Cold and second starts in new processes, by hand and as `jitlab.tune` gives them.

python benchmarks/startup.py [--backward] [--cpu-time] [--only=CHOICE] [transformer] [cnn]

A start is the time from `torch.compile` to the first result. A cold one has empty disk caches. The
second start with cache artifacts has them too, and loads the artifacts.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

WIDTH, HEADS, LAYERS = 64, 4, 12
CHOICES = (
    "default",
    "model.blocks",
    "--dynamic",
    "precompiled",
    "cache artifacts",
    "--backend jitlab",
)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(16) for _ in range(2))

    def forward(self, x):
        inner = self.norms[0](self.convs[0](x)).relu()
        return (x + self.norms[1](self.convs[1](inner))).relu()


class Stack(nn.Module):
    def __init__(self, first, blocks, last):
        super().__init__()
        self.first, self.blocks, self.last = first, nn.ModuleList(blocks), last

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def transformer():
    blocks = [Attention() for _ in range(LAYERS)]
    model = Stack(nn.Embedding(256, WIDTH), blocks, nn.Linear(WIDTH, 256))
    return model, torch.randint(256, (4, 32))


def cnn():
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    model = Stack(nn.Conv2d(3, 16, 3, padding=1), [Residual() for _ in range(8)], head)
    return model, torch.randn(4, 3, 32, 32)


MODELS = {each.__name__: each for each in (transformer, cnn)}


def clocks():
    return time.perf_counter(), sum(os.times()[:4])


def start(name, choice, is_cold, backward):
    """What a user's script would do. It prints the wall time and the CPU time."""
    model, x = MODELS[name]()
    model.train(backward)
    torch.set_grad_enabled(backward)
    before = clocks()
    if choice == "model.blocks":
        for block in model.blocks:
            block.compile()
    elif choice == "precompiled":
        if is_cold:
            compiler = torch.compile(Stack.forward, fullgraph=True)
            compiler.aot_compile(((model, x), {})).save_compiled_function("model")
        with Path("model").open("rb") as file:
            model.forward = functools.partial(torch.compiler.load_compiled_function(file), model)
    else:
        if choice == "cache artifacts":
            torch.compiler.load_cache_artifacts(Path("artifacts").read_bytes())
        options = {"--dynamic": {"dynamic": True}, "--backend jitlab": {"backend": "jitlab"}}
        model.compile(**options.get(choice, {}))
    output = model(x)
    if backward:
        output.sum().backward()
    print(*(end - since for since, end in zip(before, clocks(), strict=True)))
    if choice == "default" and is_cold:
        Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])


def by_hand(folder, name, choice, is_cold, backward):
    """The wall time and the CPU time of one start."""
    cache = str(Path(folder, f"cache-{CHOICES.index(choice)}"))
    caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JITLAB_CACHE_DIR")
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    variables = dict.fromkeys(caches, cache) | {"PYTHONPATH": os.pathsep.join(paths)}
    code = f"import startup; startup.start{name, choice, is_cold, backward}"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | variables
    )
    return [float(each) for each in printed.split()[-2:]]


def compare(folder, name, options):
    """Each choice is timed by hand right after tune has timed it, as the machine's speed drifts."""
    # The processes that are timed by hand import this file, and must not get these from it.
    from unittest import mock

    import jitlab
    from jitlab.experiments.tune import search

    measure, candidates_for, colds = search.Starts.measure, search.candidates_for, {}

    def measure_twice(starts, row, *rest):
        measure(starts, row, *rest)
        run = functools.partial(by_hand, folder, name, row.name, backward=options.backward)
        colds[row.name] = colds["default"] if row.name == "cache artifacts" else run(True)
        cells = []
        for (wall_s, cpu_s), tunes in zip((colds[row.name], run(False)), row.starts, strict=True):
            own, theirs = (cpu_s, tunes.cpu_s) if options.cpu_time else (wall_s, tunes.time_s)
            cells += [f"{own:.1f} s", f"{theirs / own:.2f}"]
        print(f"| {' | '.join([name, row.name, *cells])} |", file=sys.__stdout__, flush=True)

    def chosen(facts):
        return [c for c in candidates_for(facts) if c.name("model") in (options.only or CHOICES)]

    model, x = MODELS[name]()
    with (
        torch.set_grad_enabled(options.backward),
        mock.patch.object(search.Starts, "measure", measure_twice),
        mock.patch.object(search, "candidates_for", chosen),
        mock.patch.object(search._Search, "_joined", lambda _: []),
    ):
        model.train(options.backward)
        tuning = jitlab.tune(
            model, (x,), None, options.backward, "compile", 3600, allow_effects=True
        )
    print(tuning, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--only", action="append", choices=CHOICES, help="beside the default")
    options = parser.parse_args()
    print("| Model | Choice | Cold | tune's, as a ratio | Second | tune's, as a ratio |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(folder, name, options)


if __name__ == "__main__":
    main()
