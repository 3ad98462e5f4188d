"""What a passing `jitlab.check` costs, in eager steps and in multiples of the parameters' bytes.

    python -m benchmarks.checking [MODEL ...] [--calls backward adamw dropout steps]

Each row is measured in a process of its own, on one thread, in that process's CPU time and with
the time in the compiler taken off. Memory is the peak resident size during the check, less the
peak during an eager and a compiled step. It needs Linux, and `transformers`.
"""

import argparse
import contextlib
import ctypes
import gc
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from torch._dynamo.callback import callback_handler

import jitlab

TOKENS, IMAGES, STEPS = 64, 4, 40
TEXT, IMAGE = transformers.AutoModelForCausalLM, transformers.AutoModelForImageClassification
PRETRAINED = {
    "distilgpt2": (TEXT, "distilbert/distilgpt2"),
    "smollm2": (TEXT, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "resnet50": (IMAGE, "microsoft/resnet-50"),
}
TENTHS = {
    "distilgpt2": {"n_embd": 192, "n_head": 3, "vocab_size": 28000},
    "smollm2": {
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 16000,
        "pad_token_id": None,
    },
    "resnet50": {"embedding_size": 20, "hidden_sizes": [76, 152, 304, 608]},
}
"""The changes to each config that leave a tenth of the parameters. These have random weights."""
MODELS = [f"{name}{part}" for part in ("-tenth", "") for name in PRETRAINED]
CALLS = ("backward", "adamw", "dropout", "steps")


def build(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    kind, source = PRETRAINED[family := name.removesuffix("-tenth")]
    if family == name:
        model = kind.from_pretrained(source, dtype=torch.float32)
    else:
        config = transformers.AutoConfig.from_pretrained(source, **TENTHS[family])
        model = kind.from_config(config, dtype=torch.float32)
    if kind is IMAGE:
        pixels = torch.randn(IMAGES, 3, 224, 224)
        return model.train(), {"pixel_values": pixels, "labels": torch.randint(1000, (IMAGES,))}
    model.config.use_cache = False
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return model.eval(), {"input_ids": tokens, "labels": tokens}


def peak_nbytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forget_the_peak() -> None:
    """The compiler's freed memory goes back first, or the check would get it for nothing."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


@contextlib.contextmanager
def cpu_time():
    """Yields a list whose sum, after the block, is the time outside the compiler."""
    spent = [-time.process_time()]
    start = callback_handler.register_start_callback(lambda _: spent.append(time.process_time()))
    end = callback_handler.register_end_callback(lambda _: spent.append(-time.process_time()))
    yield spent
    spent.append(time.process_time())
    callback_handler.remove_start_callback(start)
    callback_handler.remove_end_callback(end)


def measure(name: str, call: str, backend: str, dtype: str) -> str:
    torch.set_num_threads(1)
    model, batch = build(name)
    model.train(model.training or call == "dropout").to(getattr(torch, dtype))
    batch = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    loss_of = torch.compile(lambda batch: model(**batch).loss, backend=backend)

    def train(batch):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        return loss

    def differentiate(batch):
        torch.autograd.grad(loss_of(batch), [*model.parameters()])

    trains = call in ("adamw", "steps")
    step, checked = (train, train) if trains else (differentiate, loss_of)
    step(batch)
    forget_the_peak()
    step(batch)

    def eager_times() -> list[float]:
        times = []
        with torch.compiler.set_stance("force_eager"):
            for _ in range(3):
                with cpu_time() as spent:
                    step(batch)
                times.append(sum(spent))
        return times

    times, before = eager_times(), peak_nbytes()
    more = {"steps": STEPS} if call == "steps" else {}
    with cpu_time() as spent:
        result = jitlab.check(checked, (batch,), **more)
    added, eager_s = peak_nbytes() - before, statistics.median(times + eager_times())
    size = sum(each.nbytes for each in model.parameters())
    ratio = sum(spent) / eager_s / more.get("steps", 1)
    why = [*(each.text for each in result.differences), *result.caveats][:1]
    return (
        f"| {name} | {size / 1e6:.0f} MB | {call} | {eager_s:.2f} s | {ratio:.1f} "
        f"| {added / size:.1f} | {' '.join([result.outcome, *why])} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--calls", nargs="+", default=CALLS[:2], choices=CALLS)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--here", action="store_true", help="measure one row in this process")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.here:
        print(measure(options.models[0], options.calls[0], options.backend, options.dtype))
        return
    print("| Model | Parameters | Call | Eager step | Time, in steps | Memory added | Outcome |")
    for name in options.models:
        for call in options.calls:
            flags = ["--calls", call, "--backend", options.backend, "--dtype", options.dtype]
            sys.stdout.flush()
            subprocess.run(
                [sys.executable, "-m", __spec__.name, name, *flags, "--here"], check=True
            )


if __name__ == "__main__":
    main()
