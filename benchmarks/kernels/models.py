"""Whole models, where matrix products take most of the time."""

import torch
import torch.nn.functional as F
from torch import nn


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


def transformer_block(compiler, device):
    """Forward, loss and backward. Returns the loss and the gradients."""
    torch.manual_seed(0)
    block = Block().to(device)
    x, target = torch.randn(2, 8, 128, 256, device=device)
    loss_of = compiler(lambda x, target: F.mse_loss(block(x), target, reduction="sum"))

    def step():
        loss = loss_of(x, target)
        return loss.detach(), *torch.autograd.grad(loss, list(block.parameters()))

    return step


def distilgpt2(compiler, device):
    """The pretrained model's logits for 64 tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval().to(device)
    tokens = torch.randint(50257, (1, 64), generator=torch.Generator().manual_seed(0)).to(device)
    logits_of = compiler(lambda tokens: model(tokens, use_cache=False).logits)
    return torch.no_grad()(lambda: (logits_of(tokens),))


MODELS = {"transformer_block": transformer_block, "distilgpt2": distilgpt2}
