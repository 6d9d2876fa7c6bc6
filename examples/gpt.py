"""GPT-2 in plain PyTorch, with its LayerNorm left open."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int


SIZES = {
    "tiny": Config(layers=2, heads=4, width=128, context=64, vocabulary=2048, batch=8),
    "small": Config(layers=6, heads=6, width=384, context=256, vocabulary=8192, batch=16),
    "124m": Config(layers=12, heads=12, width=768, context=1024, vocabulary=50304, batch=16),
}


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if hasattr(F, "scaled_dot_product_attention"):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:  # PyTorch 1.x
            scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
            y = (scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)).softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        width = config.width
        self.attention_norm = norm(width)
        self.attention = Attention(config)
        self.mlp_norm = norm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, config: Config, norm: Callable[[int], nn.Module] = nn.LayerNorm) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config, norm) for _ in range(config.layers)))
        self.norm = norm(config.width)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss of predicting each token of `batch` from those before it."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        x = self.tokens(inputs) + self.positions.weight[: inputs.shape[1]]
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
