"""Cold and second starts in new processes, by hand and as `jitlab.tune` gives them.

python benchmarks/startup.py [--backward] [--cpu-time] [--no-tune] [transformer] [cnn]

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


def by_hand(name, backward):
    """For each choice, the two clocks of the cold start and of the second."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:

        def run(choice, is_cold):
            cache = str(Path(folder, f"cache-{CHOICES.index(choice)}"))
            caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JITLAB_CACHE_DIR")
            code = f"import startup; startup.start{name, choice, is_cold, backward}"
            paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
            variables = dict.fromkeys(caches, cache) | {"PYTHONPATH": os.pathsep.join(paths)}
            printed = subprocess.check_output(
                [sys.executable, "-c", code], cwd=folder, env=os.environ | variables
            )
            return [float(each) for each in printed.split()[-2:]]

        for choice in CHOICES:
            cold = found["default"][0] if choice == "cache artifacts" else run(choice, True)
            found[choice] = cold, run(choice, False)
    return found


def by_tune(name, backward):
    import jitlab

    model, x = MODELS[name]()
    with torch.set_grad_enabled(backward):
        tuning = jitlab.tune(model.train(backward), (x,), None, backward, "compile", 3600)
    print(tuning, file=sys.stderr)
    return {row.name: [(each.time_s, each.cpu_s) for each in row.starts] for row in tuning.rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--no-tune", action="store_true")
    options = parser.parse_args()
    clock = int(options.cpu_time)
    print("| Model | Choice | Cold | tune's, as a ratio | Second | tune's, as a ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for name in options.models:
        # This comes first, as it also builds the header that Inductor keeps for the whole machine.
        tuned = {} if options.no_tune else by_tune(name, options.backward)
        for choice, starts in by_hand(name, options.backward).items():
            cells = []
            for own, theirs in zip(starts, tuned.get(choice) or (None, None), strict=True):
                ratio = f"{theirs[clock] / own[clock]:.2f}" if theirs else ""
                cells += [f"{own[clock]:.1f} s", ratio]
            print(f"| {' | '.join([name, choice, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
