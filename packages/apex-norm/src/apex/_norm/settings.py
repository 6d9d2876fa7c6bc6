"""All that describes a call of LayerNorm or RMSNorm, besides its tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch

# `memory_efficient` divides by a gain of at least eps, or at least this.
LEAST_GAIN = 1e-12


class Settings(NamedTuple):
    shape: tuple[int, ...]
    cols: int  # The product of `shape`.
    eps: float
    centered: bool  # LayerNorm, not RMSNorm.
    dtype: torch.dtype  # Of the output.
    zero_centered: bool = False
    memory_efficient: bool = False
