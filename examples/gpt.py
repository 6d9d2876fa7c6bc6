"""GPT-2 in plain PyTorch, with its layers left open."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple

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


def gelu_mlp(width: int, hidden: int, out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, out))


class Parts(NamedTuple):
    norm: Callable[[int], nn.Module] = nn.LayerNorm
    linear: Callable[[int, int], nn.Module] = nn.Linear
    mlp: Callable[[int, int, int], nn.Module] = gelu_mlp
    cross_entropy: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy


PYTORCH_PARTS = Parts()


class Attention(nn.Module):
    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = parts.linear(config.width, 3 * config.width)
        self.out = parts.linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        thirds = self.qkv(x).view(*x.shape[:2], 3 * self.heads, -1).chunk(3, dim=2)
        q, k, v = (part.transpose(1, 2) for part in thirds)
        if hasattr(F, "scaled_dot_product_attention"):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:  # PyTorch 1.x
            scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
            y = (scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)).softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__()
        self.attention_norm = parts.norm(config.width)
        self.attention = Attention(config, parts)
        self.mlp_norm = parts.norm(config.width)
        self.mlp = parts.mlp(config.width, 4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Whatever its parts, one seed gives the same weights."""

    def __init__(self, config: Config, parts: Parts = PYTORCH_PARTS) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config, parts) for _ in range(config.layers)))
        self.norm = parts.norm(config.width)
        self.cross_entropy = parts.cross_entropy
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.tokens(inputs) + self.positions.weight[: inputs.shape[1]]

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss of predicting each token of `batch` from those before it."""
        x = self.norm(self.blocks(self.embed(batch[:, :-1])))
        logits = F.linear(x, self.tokens.weight)
        return self.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
