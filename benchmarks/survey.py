"""What jitlab says of library models: python -m benchmarks.survey [--quiet] [--fix] [TYPE ...]

Each `transformers` architecture is built from a tiny config. It runs in training, in inference
and, if it can, in `generate()`. Every break site in torch's own log must be in the report, and a
report with a break to warn of must lead with one that has a line and a fix. With `--fix`,
it also counts the runs that `jitlab.fix` repairs.
"""

import argparse
import collections
import logging
import multiprocessing
import re
import sys
from typing import NamedTuple

import torch
import transformers

import jitlab
from jitlab.widgets.findings import findings_text

MODELS = {
    "CausalLM": "llama mistral mixtral qwen2 qwen2_moe qwen3_moe gemma2 phi3 gpt2 gpt_neox gptj "
    "opt bloom falcon olmoe granitemoe mamba rwkv xglm biogpt",
    "MaskedLM": "bert roberta distilbert albert electra deberta-v2 longformer big_bird mobilebert "
    "convbert fnet modernbert",
    "Seq2SeqLM": "t5 bart pegasus switch_transformers led",
    "ImageClassification": "vit swin convnext resnet beit dinov2",
    "CTC": "wav2vec2 hubert",
    "SpeechSeq2Seq": "whisper",
}
TINY = {
    "hidden_size d_model n_embd embedding_size attention_hidden_size dim pooler_hidden_size": 32,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff ffn_dim": 32,
    "encoder_ffn_dim decoder_ffn_dim hidden_dim word_embed_proj_dim intra_bottleneck_size": 32,
    "true_hidden_size": 32,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads num_key_value_heads": 2,
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok": 2,
    "num_experts num_local_experts attention_window": 4,
    "head_dim d_kv": 16,
    "rotary_dim patch_size num_mel_bins max_source_positions": 8,
    "vocab_size": 64,
    "image_size": 32,
    "pad_token_id decoder_start_token_id": 1,
    "bos_token_id eos_token_id": 2,
}
SPECIAL = {
    "swin": {
        "depths": [1, 1],
        "num_heads": [1, 2],
        "embed_dim": 16,
        "patch_size": 2,
        "window_size": 4,
    },
    "convnext": {"depths": [1] * 4, "hidden_sizes": [8] * 4, "patch_size": 4},
    "resnet": {"depths": [1] * 4, "hidden_sizes": [8] * 4, "embedding_size": 8},
    "wav2vec2": {"conv_dim": (8,) * 7},
    "hubert": {"conv_dim": (8,) * 7},
    "t5": {"decoder_start_token_id": 1},
    "whisper": {"begin_suppress_tokens": None},
    "switch_transformers": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "decoder_start_token_id": 1,
    },
}
NOISE = re.compile(
    r"<dictcomp>|<listcomp>|\bwrapper`|wrapped_func|Variable\(|___stack|unnamed value"
)


def build(model_type: str, task: str) -> torch.nn.Module:
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {name: size for names, size in TINY.items() for name in names.split() if name in known}
    config = transformers.AutoConfig.for_model(model_type, **sizes | SPECIAL.get(model_type, {}))
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def inputs(task: str) -> tuple[dict, torch.Tensor]:
    tokens = torch.randint(3, 30, (2, 8))
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}, torch.tensor([0, 1])
    if task == "CTC":
        return {"input_values": torch.randn(2, 8000)}, tokens
    if task == "SpeechSeq2Seq":
        return {"input_features": torch.randn(2, 8, 16)}, tokens
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, tokens


def run(model: torch.nn.Module, task: str, mode: str, given: dict, labels: torch.Tensor) -> object:
    model.train(mode == "training")
    if mode == "training":
        return model(**given, labels=labels).loss.backward()
    if mode == "generate":
        return model.generate(**given, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    more = {"decoder_input_ids": labels} if "Seq2Seq" in task else {}
    with torch.no_grad():
        return model(**given, **more).logits


class LoggedSites(logging.Handler):
    """The break sites in torch's own log, which jitlab does not read."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: set[tuple[str, int]] = set()
        torch._logging.set_logs(graph_breaks=True)
        logging.getLogger("torch._dynamo").handlers[:] = [self]

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"Graph break .*?in user code at (.+):(\d+)", record.getMessage()):
            self.sites.add((found[1], int(found[2])))


def faults(report, sites: set[tuple[str, int]]) -> list[str]:
    reported = {(frame.file, frame.line) for found in report.breaks for frame in found.stack[-1:]}
    found = [f"{file}:{line} is not in the report" for file, line in sites - reported]
    found += report.gaps
    found += NOISE.findall(findings_text(report.findings))
    if any(f.code == "graph-break" and f.severity == "warning" for f in report.findings):
        lead = report.findings[0]
        if not (lead.code == "graph-break" and lead.culprit_source and lead.fix):
            found.append("it does not lead with a break, its line and a fix")
    return found


class Counts(NamedTuple):
    sites: int
    """Those that torch logged."""
    faults: int
    repair: str = ""
    """For a run with a warning: "kept" or "offered" if that plan leaves none, and else "none"."""


def repaired(model: torch.nn.Module, task: str, mode: str, quiet: bool) -> str:
    given, labels = inputs(task)
    repair = jitlab.fix(lambda *batch: run(model, task, mode, *batch), (given, labels))
    print(repr(repair).splitlines()[0] if quiet else repair, flush=True)
    plans = [("kept", repair.after), *(("offered", each.after) for each in repair.of("offered"))]
    return next((name for name, after in plans if after and not after.problems), "none")


def survey(model_type: str, task: str, quiet: bool, fix: bool) -> list[Counts]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    results = []
    for mode in ("training", "inference", "generate"):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = build(model_type, task)
        if mode == "generate" and not model.can_generate():
            continue
        logged = LoggedSites()
        run(jitlab.jit(model, backend="eager"), task, mode, *inputs(task))
        report = jitlab.report(model)
        wrong = faults(report, logged.sites)
        results.append(Counts(len(logged.sites), len(wrong)))
        causes = [f for f in report.findings if (f.caused_by or f).severity != "info"]
        lines = [f"{model_type}, {mode}: {len(report.graphs)} graphs, {len(report.breaks)} breaks"]
        lines += [findings_text(causes)] if causes and not quiet else []
        print(*lines, *(f"FAULT: {each}" for each in wrong), sep="\n", flush=True)
        if fix and any(each.code == "graph-break" for each in causes):
            # A model may break only in its first call, in which it changes itself.
            new = jitlab.jit(build(model_type, task), backend="eager")
            results[-1] = results[-1]._replace(repair=repaired(new, task, mode, quiet))
    return results


def main() -> int:
    tasks = {name: task for task, names in MODELS.items() for name in names.split()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", default=list(tasks))
    parser.add_argument("--quiet", action="store_true", help="leave the findings out")
    parser.add_argument("--fix", action="store_true", help="try to remove the breaks")
    options = parser.parse_args()
    results = {}
    for name in options.models:
        # A process for each, so that no model inherits another's warnings or skipped frames.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results[name] = pool.apply(survey, (name, tasks[name], options.quiet, options.fix))
    runs = [each for modes in results.values() for each in modes]
    breaking = [name for name, modes in results.items() if any(each.sites for each in modes)]
    faulty = sum(bool(each.faults) for each in runs)
    print(
        f"\n{len(results)} architectures, {len(runs)} runs. {len(breaking)} architectures break, "
        f"at {sum(each.sites for each in runs)} sites over all runs. {faulty} reports have a fault."
    )
    if options.fix:
        outcomes = collections.Counter(each.repair for each in runs if each.repair)
        print(f"Repairs that leave no warning, of {outcomes.total()} runs: {dict(outcomes)}.")
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
