"""The two ways into LayerNorm and RMSNorm: with an explicit dtype, or by Apex's rule.

Both pass their options as a plain tuple, which is quicker to make than an `Options`.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._norm.checks import as_shape
from apex._norm.row_norm.op import layer_norm, rms_norm
from apex._norm.sharded import normalize_sharded


def normalize(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    centered: bool = True,
    zero_centered_gamma: bool = False,
    dtype: torch.dtype | None = None,
    shape: int | Sequence[int] | None = None,
    memory_efficient: bool = False,
) -> Any:
    """LayerNorm, or RMSNorm if not `centered`, whatever autocast says.

    Returns y. Given a `residual`, it returns the norm of `input + residual`, and that sum in the
    wider dtype of the two. The tensors may have any mix of floating-point dtypes.

    Args:
        zero_centered_gamma: Multiply by 1 + weight, added in fp32.
        dtype: That of y. By default, that of `input`.
        shape: The trailing dimensions that form one row. By default, the last one.
        memory_efficient: Keep y for backward, as `FusedLayerNorm` describes.
    """
    dtype, shape = dtype or input.dtype, None if shape is None else as_shape(shape)
    options = (shape, eps, centered, zero_centered_gamma, memory_efficient, dtype)
    return call(options, input, weight, bias, residual)


def normalize_and_pass(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    centered: bool = True,
    zero_centered_gamma: bool = False,
    dtype: torch.dtype | None = None,
    shape: int | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """`normalize`, and `input` again, for the residual stream that goes around the norm.

    Backward adds the two gradients in its kernel. The second result must not be changed in place.
    """
    dtype, shape = dtype or input.dtype, None if shape is None else as_shape(shape)
    options = (shape, eps, centered, zero_centered_gamma, False, dtype)
    if modes.is_traced() or not (modes.is_plain_eager([input]) and input.is_contiguous()):
        return call(options, input, weight, bias, None), input
    operator = layer_norm if centered else rms_norm
    return operator((*options, False, None, True), input, weight, bias, None)[:2]  # type: ignore[no-any-return]


def normalize_with_autocast(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    centered: bool,
    mixed: bool = False,
    zero_centered: bool = False,
    memory_efficient: bool = False,
) -> Any:
    """`normalize` into the dtype that Apex gives. Pickled `torch.fx` graphs name this function."""
    autocast = modes.autocast_dtype(x)
    options = (shape, eps, centered, zero_centered, memory_efficient, None, mixed, autocast)
    return call(options, x, weight, bias, residual)


def call(options: tuple[Any, ...], x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
    operator = layer_norm if options[2] else rms_norm
    if type(x) is not Tensor and compat.is_dtensor(x):
        results = normalize_sharded(operator, options, x, weight, bias, residual)
    else:
        results = operator(options, x, weight, bias, residual)
    return results[0] if residual is None else results[:2]
