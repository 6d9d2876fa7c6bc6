"""Argument checks. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from apex._core.errors import KernelUnavailable
from apex._transformer.plans import MAX_COLS

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def refuse(name: str, wanted: str, tensor: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name} must be {wanted}, "
        f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
    )


def check_floating(name: str, tensor: Tensor, *dims: str) -> None:
    """Require a floating-point tensor with the dimensions that `dims` names."""
    if tensor.dim() != len(dims) or not tensor.is_floating_point():
        refuse(name, f"a floating-point tensor of shape [{', '.join(dims)}]", tensor)


def check_constant(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that expects a gradient which would never come."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient, but gets none here; pass {name}.detach()")


def require_indexable(what: str, size: int) -> None:
    """Send a dimension that the kernels cannot count to the fallback."""
    if size > MAX_COLS:
        raise KernelUnavailable(f"kernels take at most {MAX_COLS} {what}", "Split the tensor.")
