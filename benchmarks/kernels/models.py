"""Whole models from transformers, with random weights, and training steps."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


class Inference:
    """A model, and the function of tensors that is measured."""

    dynamic = False

    def __init__(self, model, inputs, output):
        self.model, self.inputs, self.output = model.eval(), inputs, output
        self.batches = [inputs]

    def step(self, compiler, device):
        self.model.to(device)
        batches = [[x.to(device) for x in batch] for batch in self.batches]
        compiled = compiler(lambda *inputs: self.output(self.model, *inputs))
        return torch.no_grad()(lambda: tuple(compiled(*batch) for batch in batches))


class Training:
    """Forward, loss and backward. A step returns the loss and the gradients."""

    dynamic, batches = False, ()

    def __init__(self, model, inputs, loss):
        self.model, self.inputs, self.loss = model, inputs, loss

    def step(self, compiler, device):
        parameters = list(self.model.to(device).parameters())
        inputs = [x.to(device) for x in self.inputs]
        loss_of = compiler(lambda *inputs: self.loss(self.model, *inputs))

        def step():
            loss = loss_of(*inputs)
            return loss.detach(), *torch.autograd.grad(loss, parameters)

        return step


def library(name, **settings):
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))


def layers(count, width, heads, inner):
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }


def tokens(*shape):
    return [torch.randint(1000, shape)]


def hidden(model, x):
    return model(x).last_hidden_state


def uncached(model, x):
    return model(x, use_cache=False).last_hidden_state


def with_statistics(model, image):
    """Give the batch norms a real image's statistics, without which the values would vanish."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(image.repeat(2, 1, 1, 1))
    return Inference(model, [image], hidden)


def llama():
    return library("llama", **layers(4, 576, 9, 1536), num_key_value_heads=3, vocab_size=1000)


def decode():
    """One new token after 128. The cache is made anew in each call, so that it does not grow."""
    from transformers import DynamicCache

    def next_token(model, token, *past):
        cache = DynamicCache(config=model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        return model(token, past_key_values=cache).last_hidden_state

    return Inference(llama(), tokens(1, 1) + list(torch.randn(8, 1, 3, 128, 64)), next_token)


class Block(nn.Module):
    def __init__(self, width=256, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def classifying(model, x):
    labels = torch.randint(10, x.shape[:1])
    return Training(model, [x, labels], lambda model, x, labels: F.cross_entropy(model(x), labels))


def mlp():
    hidden_layers = [nn.Linear(784, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()]
    return classifying(nn.Sequential(*hidden_layers, nn.Linear(256, 10)), torch.randn(64, 784))


def convnet():
    def stage(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(after), nn.SiLU(), nn.AvgPool2d(2)

    stages = *stage(3, 32), *stage(32, 64), *stage(64, 128)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(2048, 10))
    return classifying(model, torch.randn(16, 3, 32, 32))


def regressing(model, x):
    return Training(model, [x, torch.randn_like(x)], lambda model, x, y: F.mse_loss(model(x), y))


def resnet18():
    stages = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    return with_statistics(library("resnet", **stages), torch.randn(1, 3, 224, 224))


def small_bert(depth):
    model = library("bert", **layers(depth, 128, 4, 512), vocab_size=1000)
    return Training(model, tokens(4, 32), lambda model, x: model(x).pooler_output.square().mean())


DEPTHS = {f"bert_{n}x128_training": functools.partial(small_bert, n) for n in (2, 12)}
MODELS = {
    "bert_6x384_24_tokens": lambda: Inference(
        library("bert", **layers(6, 384, 12, 1536)), tokens(1, 24), hidden
    ),
    "bert_6x384_4x128_tokens": lambda: Inference(
        library("bert", **layers(6, 384, 12, 1536)), tokens(4, 128), hidden
    ),
    "llama_4x576_8_tokens": lambda: Inference(llama(), tokens(1, 8), uncached),
    "llama_4x576_decode": decode,
    "gpt2_6x768_64_tokens": lambda: Inference(library("gpt2", n_layer=6), tokens(1, 64), uncached),
    "vit_4x192": lambda: Inference(
        library("vit", **layers(4, 192, 3, 768)), [torch.randn(1, 3, 224, 224)], hidden
    ),
    "resnet18_224_px": resnet18,
    "mobilenetv2_160_px": lambda: with_statistics(
        library("mobilenet_v2", tf_padding=False), torch.randn(1, 3, 160, 160)
    ),
    "mlp_training": mlp,
    "convnet_training": convnet,
    "transformer_block_training": lambda: regressing(Block(), torch.randn(8, 128, 256)),
}
