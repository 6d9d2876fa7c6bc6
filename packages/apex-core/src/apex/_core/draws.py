"""Dropout's random numbers. For one seed, they are the same here as in `include/draws.cuh`."""

from __future__ import annotations

import torch
from torch import Tensor

_WORD = 2**32 - 1


def draw_seed(dropout: float, like: Tensor) -> Tensor | None:
    """It comes from PyTorch's generator and stays on the device, so a CUDA graph draws anew."""
    return torch.randint(2**32, (2,), device=like.device) if dropout > 0 else None


def threshold(probability: float) -> int:
    """Dropout keeps an element whose 32-bit draw is greater."""
    return int(probability * _WORD)


def _times(x: Tensor, factor: int) -> Tensor:
    """The product modulo 2**32. With the factor taken as negative, int64 does not overflow."""
    return x * (factor - 2**32 if factor >= 2**31 else factor) & _WORD


def _mix(x: Tensor) -> Tensor:
    x = _times(x ^ x >> 16, 0x7FEB352D)
    x = _times(x ^ x >> 15, 0x846CA68B)
    return x ^ x >> 16


def spared(place: Tensor, count: int, seed: Tensor, probability: float) -> Tensor:
    """Which of the `count` elements at each place are kept, along a new last dimension."""
    draw = _mix(_mix(place + seed[0] & _WORD) ^ ((place >> 32) + seed[1] & _WORD))
    kept = []
    for _ in range(count):
        kept.append(draw > threshold(probability))
        draw = _times(draw, 0x915F77F5)
    return torch.stack(kept, -1)
