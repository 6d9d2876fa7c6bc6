"""Argument checks that every entry point of LayerNorm and RMSNorm shares.

They raise `RuntimeError`, as Apex and PyTorch do.
"""

from __future__ import annotations

import numbers
from typing import Sequence

import torch
from torch import Tensor


def as_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(normalized_shape, tuple):
        return normalized_shape
    if isinstance(normalized_shape, numbers.Integral):
        return (int(normalized_shape),)
    return tuple(normalized_shape)  # type: ignore[arg-type]


def check_like(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    """Require a floating-point tensor of `shape` on the device of the input `x`."""
    if tensor.shape != shape or tensor.device != x.device or not tensor.is_floating_point():
        raise RuntimeError(
            f"{name} must be a floating-point tensor of shape {tuple(shape)} on {x.device}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def check_eps(eps: float) -> None:
    if not eps >= 0:
        raise RuntimeError(f"eps must be zero or positive, got {eps}")


def check_arguments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
) -> None:
    if not shape:
        raise RuntimeError("normalized_shape must have at least one dimension, got none")
    if x.shape[-len(shape) :] != shape or not x.is_floating_point():
        raise RuntimeError(
            f"input must be a floating-point tensor whose shape ends in {tuple(shape)}, "
            f"got {x.dtype} of shape {tuple(x.shape)}"
        )
    check_eps(eps)
    if weight is not None:
        check_like("weight", weight, shape, x)
    if bias is not None:
        check_like("bias", bias, shape, x)
    if residual is not None:
        check_like("residual", residual, x.shape, x)


def check_statistic(name: str, tensor: Tensor | None, rows: int, x: Tensor) -> Tensor:
    """Require what forward returned for the `rows` of `x`. Returns it in fp32, or fp64."""
    dtypes = (torch.float64,) if x.dtype is torch.float64 else (torch.float32, torch.float64)
    if tensor is None or tensor.dtype not in dtypes:
        found = None if tensor is None else tensor.dtype
        raise RuntimeError(f"{name} must be the {dtypes[0]} tensor that forward gave, got {found}")
    check_like(name, tensor, (rows,), x)
    return tensor.to(dtypes[0])
