"""LayerNorm and RMSNorm: the one entry point behind every public name."""

from __future__ import annotations

import math
from typing import Any, Tuple

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._norm import autograd, launch, operators, reference
from apex._norm.checks import check_arguments
from apex._norm.repeats import Repeats, require_kernels
from apex._norm.settings import Settings
from apex._norm.sharded import normalize_sharded

# A call's arguments as they came, in a plain tuple, which is quick to make and to look up: shape,
# eps, centered, dtype, zero_centered, memory_efficient; then mixed and the autocast dtype, which
# decide the dtype where that is None.
Options = Tuple[Any, ...]

_repeats: Repeats[launch.Forward] = Repeats()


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
    autocast = compat.autocast_dtype("cuda" if x.is_cuda else x.device.type)
    options = (shape, eps, centered, None, zero_centered, memory_efficient, mixed, autocast)
    return _normalize(x, weight, bias, residual, options)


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
    options = (shape, eps, centered, dtype, zero_centered, memory_efficient, False, None)
    return _normalize(x, weight, bias, residual, options)


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Any:
    operation = _NORM[options[2]]
    prepared = (
        None if compat.is_compiling() else _repeats.find(options, x, weight, bias, residual, None)
    )
    if prepared is not None:
        operation.kernel_calls += 1
        return _run(prepared, x, weight, bias, residual)
    if type(x) is not Tensor and compat.is_dtensor(x):
        return normalize_sharded(_normalize, x, weight, bias, residual, options)
    return operation(x, weight, bias, residual, options)


def _checked(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Settings:
    shape, eps, centered, dtype, zero_centered, memory_efficient, mixed, autocast = options
    if not torch.jit.is_tracing():  # Where sizes are tensors.
        check_arguments(x, weight, bias, residual, shape, eps)
    if dtype is None:
        dtype = output_dtype(x, weight, mixed)
        dtype = dtype if autocast is None or dtype is torch.float64 else autocast
    zero_centered = zero_centered and weight is not None
    return Settings(shape, math.prod(shape), eps, centered, dtype, zero_centered, memory_efficient)


def _by_pytorch(*args: Any) -> Any:
    x, weight, bias, residual, _ = args
    y, stream = reference.norm(x, weight, bias, residual, _checked(*args))
    return y if stream is None else (y, stream)


def _by_operator(*args: Any) -> Any:
    (x, weight, bias, residual, _), settings = args, _checked(*args)
    if not settings.cols:
        return _by_pytorch(*args)
    y, stream, _ = operators.forward(x, weight, bias, residual, settings)
    return y if stream is None else (y, stream)


def _by_kernels(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, options: Options
) -> Any:
    settings = _checked(x, weight, bias, residual, options)
    if not settings.cols:
        return _by_pytorch(x, weight, bias, residual, options)
    require_kernels(x)
    prepared = launch.Forward(x, weight, bias, residual, settings)
    _repeats.add(prepared, options, x, weight, bias, residual, None)
    return _run(prepared, x, weight, bias, residual)


def _run(
    prepared: launch.Forward,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Any:
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        outputs = autograd.apply(x, weight, bias, residual, prepared)
        if type(outputs) is not tuple:
            return outputs
    else:
        outputs = prepared.run(x, weight, bias, residual, False)
    return outputs[0] if residual is None else outputs[:2]


_NORM = {
    centered: Operation(name, _by_kernels, _by_pytorch, _by_operator)
    for centered, name in autograd.NAMES.items()
}
