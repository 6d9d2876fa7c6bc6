"""The checks of the bounds of packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.checks import refuse
from apex._core.ranges import in_range


def check_bounds(bounds: Tensor, device: torch.device) -> None:
    is_list = bounds.dim() == 1 and bounds.shape[0] > 0
    if bounds.dtype != torch.int32 or not is_list or bounds.device != device:
        refuse("bounds", f"int32 of shape [sequences + 1] on {device}", bounds)


def rising(bounds: Tensor, tokens: Any) -> Tensor:
    """For a reference: `bounds` as int64, which must rise from 0 to at most `tokens`."""
    first = in_range("the first of bounds", bounds[:1], 0, 0)
    words = "each of bounds, given the one before it,"
    return (in_range(words, bounds, 0, tokens, max_step=tokens) + first).long()
