"""Lets a layer's swap take over the work of a norm inside it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from apex._core import compat
from apex._core.swap import Norm, is_plain, swap_of


def is_swapped_norm(module: Any) -> bool:
    swap = swap_of(module)
    return swap is not None and swap.norm is not None


def norm_of(module: nn.Module, x: Tensor) -> Norm | None:
    """What calling `module` would do to `x`, if that is a norm and nothing else."""
    swap = swap_of(module)
    if swap is None or swap.norm is None or not is_plain(x) or compat.call_is_observed(module):
        return None
    return swap.norm(module, x)
