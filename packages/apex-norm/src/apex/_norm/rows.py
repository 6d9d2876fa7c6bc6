"""LayerNorm and RMSNorm: the one entry point behind every public name."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._norm import autograd, operators, reference
from apex._norm.checks import check_arguments
from apex._norm.settings import Settings
from apex._norm.sharded import normalize_sharded

_NORM = tuple(
    Operation(name, autograd.norm, reference.norm, operators.norm) for name in autograd.NAMES
)


def output_dtype(x: Tensor, weight: Tensor | None, mixed: bool = False) -> torch.dtype:
    """The dtype of y outside autocast: that of x, or of the weight if `mixed`.

    An fp32 input also follows a 16-bit weight, which T5 needs.
    """
    dtype = x.dtype
    if weight is not None and (
        mixed or (dtype is torch.float32 and weight.dtype is not torch.float64)
    ):
        return weight.dtype
    return dtype


def normalize_with_autocast(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    centered: bool,
    mixed: bool,
    zero_centered: bool,
    memory_efficient: bool,
) -> Any:
    """`normalize` into the autocast dtype, or else `output_dtype`. Autocast leaves fp64 alone."""
    dtype = output_dtype(x, weight, mixed)
    if dtype is not torch.float64:
        dtype = compat.autocast_dtype("cuda" if x.is_cuda else x.device.type) or dtype
    return normalize(
        x, weight, bias, residual, shape, eps, centered, dtype, zero_centered, memory_efficient
    )


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    zero_centered: bool = False,
    memory_efficient: bool = False,
) -> Any:
    """LayerNorm if `centered`, else RMSNorm, over the trailing `shape`. Ignores autocast.

    Returns y in `dtype`; with a `residual`, y of x + residual, and that sum.
    """
    if type(x) is not Tensor and compat.is_dtensor(x):
        options = (eps, centered, dtype, zero_centered, memory_efficient)
        return normalize_sharded(normalize, x, weight, bias, residual, shape, *options)
    if torch.jit.is_tracing():  # Where sizes are tensors.
        cols = 0
    else:
        check_arguments(x, weight, bias, residual, shape, eps)
        cols = math.prod(shape)
    zero_centered = zero_centered and weight is not None
    settings = Settings(shape, cols, eps, centered, dtype, zero_centered, memory_efficient)
    result = (_NORM[centered] if cols else reference.norm)(x, weight, bias, residual, settings)
    return result[0] if residual is None else result
