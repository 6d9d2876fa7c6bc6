"""Layers that look as if they treated their tokens one by one, and do not."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models.packed import Pair, needs_packing

pytestmark = needs_packing
WIDTH, SEEN = 16, []


class Mixing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy - dy.mean(1, keepdim=True)


def attention(h, mask):
    return functional.scaled_dot_product_attention(*[h[:, None]] * 3, mask)[:, 0]


def running_mean(layer, h):
    layer.mean.data.lerp_(h.detach().mean((0, 1)), 0.5)
    return h + layer.mean


def noting(layer, h):
    SEEN.append(h.shape)
    return h


def counting(layer, h):
    layer.calls += 1
    return h * layer.calls


def in_chunks(layer, h):
    return layer.gate * torch.cat([attention(part, None) for part in h.split(64, 1)], 1)


# The gate is 0, as in adaLN-Zero, so most of these pass any comparison of the results.
TRAPS = {
    "unmasked attention": lambda layer, h: layer.gate * attention(h, None),
    "attention in chunks": in_chunks,
    "mean": lambda layer, h: layer.gate * h.mean(1, keepdim=True),
    "running sum": lambda layer, h: layer.gate * h.cumsum(1),
    "shift": lambda layer, h: layer.gate * h.roll(1, 1),
    "first token": lambda layer, h: layer.gate * h[:, :1],
    "interleaving": lambda layer, h: layer.gate * h.reshape(len(h), WIDTH, -1).transpose(1, 2),
    "length as a number": lambda layer, h: layer.gate * h * h.shape[1],
    "positions of its own": lambda layer, h: layer.gate * torch.arange(h.shape[1]).to(h)[:, None],
    "branch on the length": lambda layer, h: h.mean(1, keepdim=True) if h.shape[1] > 4096 else h,
    "branch on its number": lambda layer, h: layer.gate * h.cumsum(1) if layer.layer_idx else h,
    "batch size as a number": lambda layer, h: h * len(h),
    "a draw for each row": lambda layer, h: h + 0 * torch.rand(len(h), 1, 1, device=h.device),
    "a draw on the host": lambda layer, h: h + 0 * random.random(),
    "own backward": lambda layer, h: Mixing.apply(h),
    "running mean": running_mean,
    "a record": noting,
    "a counter": counting,
}
SOUND = {
    "plain": lambda layer, h: h,
    "a norm with sqrt": lambda layer, h: h / h.square().sum(-1, keepdim=True).sqrt(),
    "pairs": lambda layer, h: torch.stack((h[..., 1::2], -h[..., ::2]), -1).flatten(-2),
}


class Layer(nn.Module):
    def __init__(self, place, step):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.layer_idx, self.step, self.calls = (
            nn.Parameter(torch.zeros(())),
            place,
            step,
            0,
        )
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x, attention_mask):
        h = self.linear(self.norm(x))
        return x + attention(h, attention_mask) + self.step(self, h)


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        self.layers = nn.ModuleList(Layer(place, step) for place in range(2))

    def forward(self, input_ids, attention_mask, labels):
        x, real = self.embedding(input_ids), attention_mask.bool()
        mask = real[:, None, None].expand(-1, 1, real.shape[1], -1)
        for layer in self.layers:
            x = layer(x, mask)
        return x[real].sin().sum()


def trained(model, batch):
    model.zero_grad()
    SEEN.clear()
    loss = model(**batch)
    loss.backward()
    assert all(shape == (3, 9, WIDTH) for shape in SEEN) and len(SEEN) in (0, 2)
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


@pytest.mark.parametrize("name", [*TRAPS, *SOUND])
def test_only_a_proven_layer_is_packed(kernel_device, name):
    pair = Pair(Model({**TRAPS, **SOUND}[name]).to(kernel_device), kernel_device)
    assert [pair.step(run=trained) for _ in range(3)] == ([0, 2, 2] if name in SOUND else [0] * 3)


def test_a_layer_that_changes_is_proven_again(kernel_device):
    pair = Pair(Model(SOUND["plain"]).to(kernel_device), kernel_device)
    assert [pair.step(run=trained) for _ in range(2)] == [0, 2]
    pair.each(lambda model: setattr(model.layers[1], "step", TRAPS["mean"]))
    assert [pair.step(run=trained) for _ in range(2)] == [1, 0] and pair.declined("mixes")
