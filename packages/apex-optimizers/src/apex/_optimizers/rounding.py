"""Stochastic rounding to bf16 in plain PyTorch, with the noise of `kernels/update.cuh`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def round_stochastically(values: Tensor, seed: int, step: Any, index: int, start: int) -> Tensor:
    """Move each of the 1-D `values` to one of its two bf16 neighbours, without bias.

    The noise depends on the seed, the step, the tensor's `index` and the element's position,
    counted from `start`, and on nothing else: not on a generator, a rank or a launch shape.
    """
    values = values.float()
    positions = torch.arange(start, start + values.numel(), device=values.device)
    key = _scramble(_scramble(_scramble(seed) + step) + index) + (positions >> 32)
    noise = _scramble((positions & _WORD) * 0x61C88647 + key) >> 16
    bits = (values.view(torch.int32) + noise.int()) & -0x10000
    return torch.where(values.isfinite(), bits.view(torch.float32), values)


def _scramble(x: Any) -> Any:
    """Works on ints and on int64 tensors, in which these products cannot overflow."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)
