"""Published architectures at their real widths and lengths, with random weights.

Deep ones have fewer layers than were published, which shortens the compile and changes no kernel.
"""

import torch
import torch.nn.functional as F

from benchmarks.kernels.models import (
    Inference,
    Training,
    hidden,
    layers,
    library,
    tokens,
    uncached,
    with_statistics,
)

SMOLLM2 = {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}


class Ragged(Inference):
    """Padded batches of several shapes, which one graph with symbolic sizes serves."""

    def __init__(self, model, shapes):
        ragged = [
            [*tokens(*shape), (torch.arange(shape[1]) < _lengths(*shape)).long()]
            for shape in shapes
        ]
        super().__init__(model, ragged[0], lambda model, x, mask: model(x, mask).last_hidden_state)
        self.batches, self.dynamic = ragged, True


class Generation:
    """Greedy `generate()` with a growing cache. A step returns the scores of the first token."""

    dynamic, batches = True, ()

    def __init__(self, model, prompt, new):
        self.model, self.prompt, self.new = model.eval(), tokens(1, prompt)[0], new

    def step(self, compiler, device):
        model = self.model.to(device)
        forward = compiler(type(model).forward.__get__(model))
        settings = {"max_new_tokens": self.new, "min_new_tokens": self.new, "do_sample": False}
        settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

        def step():
            model.forward = forward
            return (model.generate(self.prompt.to(device), **settings).logits[0].to(model.dtype),)

        return step


def _lengths(batch, longest):
    return torch.linspace(longest, longest // 3, batch).long()[:, None]


def causal(name, dtype=torch.float32, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def smollm2(count, dtype=torch.float32):
    return causal("llama", dtype, **layers(count, 576, 9, 1536), **SMOLLM2)


def qwen2():
    sizes = layers(4, 896, 14, 4864) | {"num_key_value_heads": 2, "vocab_size": 1000}
    return Inference(causal("qwen2", torch.float16, **sizes).model, tokens(1, 128), uncached)


def t5_small():
    def decoded(model, x, y):
        return model(x, decoder_input_ids=y, use_cache=False).last_hidden_state

    # The ONNX exporter fails on T5's call of `scaled_dot_product_attention`.
    model = library("t5", num_layers=3, attn_implementation="eager")
    return Inference(model, tokens(1, 256) + tokens(1, 64), decoded)


def whisper():
    encoder = library("whisper", decoder_layers=1, vocab_size=51865).encoder
    return Inference(encoder, [torch.randn(1, 80, 3000)], hidden)


def image(batch=1):
    return torch.randn(batch, 3, 224, 224)


def regnet():
    stages = {"depths": [2, 3, 4, 2], "hidden_sizes": [128, 192, 512, 1088], "groups_width": 64}
    return with_statistics(library("regnet", **stages), image())


def classifying_images(model, batch):
    def loss(model, x, labels):
        return F.cross_entropy(model(x).pooler_output.flatten(1), labels)

    return Training(model.train(), [image(batch), torch.arange(batch)], loss)


def predicting_tokens(model, length):
    def loss(model, x):
        return model(x, labels=x, use_cache=False).loss

    return Training(model.train(), tokens(1, length), loss)


def swin():
    # The ONNX exporter fails on its call of `scaled_dot_product_attention`, as on T5's.
    model = library("swin", depths=[2] * 4, attn_implementation="eager")
    return Inference(model, [image()], hidden)


def efficientnet():
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return with_statistics(library("efficientnet", **sizes, initializer_range=0.2), image(4))


def deberta():
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    relative |= {"share_att_key": True, "position_biased_input": False, "vocab_size": 1000}
    model = library("deberta-v2", **layers(3, 768, 12, 3072), **relative)
    return Inference(model.requires_grad_(False), tokens(1, 256), hidden)


def pythia():
    return causal("gpt_neox", torch.bfloat16, **layers(4, 768, 12, 3072), vocab_size=1000)


def distilbert():
    def loss(model, x):
        return hidden(model, x)[:, 0].logsumexp(-1).mean()

    model = library("distilbert", n_layers=3, dropout=0.0, attention_dropout=0.0)
    return Training(model.train(), tokens(4, 128), loss)


def resnet18():
    return library("resnet", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")


TUNED = {
    "minilm_ragged": lambda: Ragged(
        library("bert", **layers(6, 384, 12, 1536)), [(8, 61), (5, 128), (16, 23)]
    ),
    "vit_base": lambda: Inference(library("vit", num_hidden_layers=4), [image()], hidden),
    "whisper_tiny_encoder": whisper,
    "resnet50": lambda: with_statistics(library("resnet"), image()),
    "convnext_tiny": lambda: Inference(library("convnext"), [image()], hidden),
    "smollm2_bfloat16_12_tokens": lambda: Inference(
        smollm2(8, torch.bfloat16).model, tokens(1, 12), uncached
    ),
    "smollm2_generate": lambda: Generation(smollm2(8), 24, 8),
    "smollm2_bfloat16_generate": lambda: Generation(smollm2(8, torch.bfloat16), 24, 8),
    "smollm2_training": lambda: predicting_tokens(smollm2(4), 384),
    "resnet18_training": lambda: classifying_images(resnet18(), 2),
    "t5_small": t5_small,
    "wav2vec2_base": lambda: Inference(
        library("wav2vec2", num_hidden_layers=4), [torch.randn(1, 48_000)], hidden
    ),
    "regnet_y": regnet,
    "qwen2_float16_128_tokens": qwen2,
    "vit_small_training": lambda: classifying_images(library("vit", **layers(4, 384, 6, 1536)), 4),
}
HELD_OUT = {
    "swin_tiny": swin,
    "efficientnet_b0": efficientnet,
    "segformer_b0": lambda: Inference(library("segformer"), [torch.randn(1, 3, 512, 512)], hidden),
    "deberta_v3_small": deberta,
    "pythia_bfloat16_128_tokens": lambda: Inference(pythia().gpt_neox, tokens(1, 128), uncached),
    "gpt2_generate": lambda: Generation(causal("gpt2", n_layer=6), 24, 8),
    "distilbert_training": distilbert,
}
"""Of these, only EfficientNet has led to changes, after its first try."""
