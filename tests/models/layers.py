"""Layers written the way models write them, and near misses. They need a file, for their source."""

from __future__ import annotations

import functools

import torch
from torch import nn

WIDTH, HEADS = 64, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH)

    def forward(self, x, flag=False):
        h = x + self.inner(x)
        residual = h
        return residual * self.norm(h)


class PostNormBlock(Block):
    def forward(self, x, flag=False):
        return self.norm(self.inner(x) + x)


class BroadcastingBlock(Block):
    def forward(self, x, flag=False):
        h = self.inner(x) + (x[0] if flag else x)
        return self.norm(h)


class OverwritingBlock(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        if flag:
            h.clamp_(min=0)
        return self.norm(h)


class Clamping(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        if flag:
            nn.functional.relu(h, inplace=True)
        return self.norm(h)


class RebindingBlock(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        if flag:
            h = h.sin()
        return self.norm(h)


class CapitalBlock(Block):
    def forward(self, x, flag=False):
        Y = x + self.inner(x)
        return self.norm(Y + Y.sin())


class TokenBlock(Block):
    def forward(self, x, flag=False):
        first = x[0]
        h = x + self.inner(x)
        h[1] = first
        return self.norm(h)


class AnnotatedBlock(Block):
    def forward(self, x, flag=False):
        def branch(h: OnlyForTypeCheckers):  # noqa: F821
            return h.sin()

        return self.norm(branch(self.inner(x)) + x)


class ReturningBlock(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        y = h + self.norm(h).sin()
        return (y, h) if flag == [] else y


class StoringBlock(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        kept = h
        y = h + self.norm(h).sin()
        if flag == []:
            self.sums += [kept]
        return y


class HandingBlock(Block):
    def forward(self, x, flag=False):
        h = x + self.inner(x)
        y = self.norm(h).sin()
        if flag == []:
            flag.append(h)
        return h + y


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


class DecoratedBlock(Block):
    @doubled
    @doubled
    def forward(self, x, *, flag=False):
        return self.norm(self.inner(x) + x)


def half_turn(x):
    middle = x.shape[-1] // 2
    return torch.cat([-x[..., middle:], x[..., :middle]], dim=-1)


def rotate(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return half_turn(q) * sin + cos * q, half_turn(k) * sin + cos * k


def rotate_back(q, k, cos, sin):
    return rotate(q, k, cos, -sin)


def apply_rope_and_swap(q, k, cos, sin):
    return rotate(k, q, cos, sin)


class HeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.zeros(WIDTH // HEADS)), 1e-3

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * (self.gain + 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = HeadNorm(), HeadNorm()

    def forward(self, x, cos, sin):
        heads = x.unflatten(-1, (HEADS, -1))
        q = self.q_norm(heads).transpose(1, 2)
        k = heads.cos().transpose(1, 2)
        k = self.k_norm(k)
        q, k = rotate(q, k, cos, sin)
        return q @ k.transpose(2, 3)


class PeekingAttention(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(x.unflatten(-1, (HEADS, -1))).transpose(1, 2)
        k = self.k_norm(q)
        q, k = rotate(q, k, cos, sin)
        return q @ k.transpose(2, 3)


class CapitalAttention(Attention):
    def forward(self, x, cos, sin):
        Q = K = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        V = self.k_norm(K)
        Q, K = rotate(Q, K, cos, sin)
        return Q @ K.transpose(2, 3) @ V


class HubAttention(Attention):
    def forward(self, x, cos, sin):
        q = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        k = q.cos()
        q, k = hub_rotate(q, k, cos, sin)  # noqa: F821  (Its test sets it.)
        return q @ k.transpose(2, 3)


class SwappingAttention(Attention):
    def forward(self, x, cos, sin):
        q = k = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        q, k = apply_rope_and_swap(q, k, cos, sin)
        return q @ k.transpose(2, 3)
