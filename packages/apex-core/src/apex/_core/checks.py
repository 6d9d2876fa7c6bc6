"""Argument checks that operators share. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

from typing import NoReturn, Sequence

import torch
from torch import Tensor

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def refuse(name: str, wanted: str, tensor: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name} must be {wanted}, "
        f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
    )


def check_floating(name: str, tensor: Tensor, *dims: str) -> None:
    """Require a floating-point tensor with the dimensions that `dims` names."""
    if tensor.dim() != len(dims) or not tensor.is_floating_point():
        refuse(name, f"a floating-point tensor of shape [{', '.join(dims)}]", tensor)


def check_like(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    """Require a floating-point tensor of `shape` on the device of the input `x`."""
    if tensor.shape != shape or tensor.device != x.device or not tensor.is_floating_point():
        refuse(name, f"a floating-point tensor of shape {tuple(shape)} on {x.device}", tensor)


def check_integers(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    """Require a tensor of integers of `shape` on the device of the input `x`."""
    fits = list(tensor.shape) == list(shape)  # PyTorch 2.1 traces no other comparison of the two.
    if tensor.dtype not in _INTEGERS or not fits or tensor.device != x.device:
        refuse(name, f"integers of shape {tuple(shape)} on {x.device}", tensor)
