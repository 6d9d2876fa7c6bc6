"""Argument checks of every entry point. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apex._dense.four_bit import FourBitWeight

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
CASTABLE = FLOATS[:3]


def describe(value: object) -> str:
    if isinstance(value, FourBitWeight):
        return f"a four-bit weight of shape {tuple(value.shape)}"
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"


def check_input(name: str, x: Tensor, rank: int = 1) -> None:
    if not isinstance(x, Tensor) or x.dim() < rank or x.dtype not in FLOATS:
        dimensions = " with at least one dimension" if rank else ""
        raise RuntimeError(
            f"{name} must be a float32, float16, bfloat16 or float64 tensor{dimensions}, "
            f"got {describe(x)}"
        )


def check_like(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    """Require `shape`, and the dtype and device of `x`."""
    fits = isinstance(tensor, Tensor) and tensor.shape == tuple(shape)
    if not fits or tensor.dtype is not x.dtype or tensor.device != x.device:
        raise RuntimeError(
            f"{name} must be {x.dtype} of shape {tuple(shape)} on {x.device}, "
            f"got {describe(tensor)}"
        )
