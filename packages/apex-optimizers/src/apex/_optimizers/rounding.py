"""The noise of stochastic rounding in plain PyTorch, which is that of `kernels/update.cuh`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._optimizers.narrow import round_to_bf16

_WORD = 0xFFFFFFFF
_GOLDEN = 0x61C88647


def round_stochastically(values: Tensor, seed: int, step: Any, index: int, start: int) -> Tensor:
    """Move each of the 1-D `values` to one of its two bf16 neighbours, without bias."""
    noise = weight_noise(values, seed, step, index, start)
    return round_to_bf16(values.float(), (noise >> 16).int())


def weight_noise(
    like: Tensor, seed: int, step: Any, index: int, start: int, every: int = 1
) -> Tensor:
    """32 bits, as int64, for the elements of the 1-D `like`.

    They depend on the seed, the step, the tensor's `index` and the element's position, counted
    from `start`, and on nothing else: not on a generator, a rank or a launch shape.
    """
    positions = torch.arange(start, start + like.numel(), every, device=like.device)
    key = _scramble(_scramble(_scramble(seed) + step) + index) + (positions >> 32)
    return _scramble((positions & _WORD) * _GOLDEN + key)


def state_noise(like: Tensor, seed: int, step: Any, index: int, start: int) -> Tensor:
    """The same for state. Four neighbours share one draw, each at its own offset, to save work."""
    draws = weight_noise(like, ~seed, step, index, start, every=4)
    offsets = torch.arange(4, device=like.device) * _GOLDEN
    return (draws.unsqueeze(1) + offsets).view(-1)[: like.numel()] & _WORD


def _scramble(x: Any) -> Any:
    """Works on ints and on int64 tensors, in which these products cannot overflow."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)
