"""GroupNorm in plain PyTorch: the fallback, and the statement of the maths."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._norm.reference import compute_type


def is_channels_last(x: Tensor) -> bool:
    if x.dim() == 4:
        return x.is_contiguous(memory_format=torch.channels_last)
    return _channels_to_end(x).is_contiguous()


def _channels_to_end(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.dim()), 1)


def _channels_to_front(x: Tensor) -> Tensor:
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))


def empty_channels_last(like: Tensor, dtype: torch.dtype) -> Tensor:
    if like.dim() == 4:
        return torch.empty_like(like, dtype=dtype, memory_format=torch.channels_last)
    # Not a view, which autograd would not let the caller change in place.
    strides = _channels_to_front(torch.empty(_channels_to_end(like).shape, device="meta")).stride()
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def to_channels_last(tensor: Tensor) -> Tensor:
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return _channels_to_front(_channels_to_end(tensor).contiguous())


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Return y, by standard operators that autograd differentiates."""
    inner = compute_type(x)
    gain = x.new_ones(x.shape[1], dtype=inner) if weight is None else weight.to(inner)
    shift = torch.zeros_like(gain) if bias is None else bias.to(inner)
    if compat.is_compiling() and not compat.is_exporting():
        # PyTorch 2.14 traces the wrong strides for the gradient of its own operator.
        mean, rstd = _statistics(x, groups, eps)
        normalized = ((_by_group(x.to(inner), groups) - mean) * rstd).reshape(x.shape)
        by_channel = (-1, *[1] * (x.dim() - 2))
        z = normalized * gain.view(by_channel) + shift.view(by_channel)
    else:
        z = torch.group_norm(x.to(inner).contiguous(), groups, gain, shift, eps)
    return (functional.silu(z) if silu else z).to(dtype)


def unfused(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The same, but spares a GPU the fp32 copies where all dtypes agree, and so rounds z too."""
    if not x.is_cuda or any(t is None or t.dtype != dtype for t in (x, weight, bias)):
        return group_norm(x, weight, bias, groups, eps, silu, dtype)
    z = torch.group_norm(x.contiguous(), groups, weight, bias, eps)
    return (functional.silu(z) if silu else z).to(dtype)


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], groups, math.prod(tensor.shape[1:]) // groups)


def _statistics(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    grouped = _by_group(x.to(compute_type(x)), groups)
    variance, mean = torch.var_mean(grouped, -1, unbiased=False, keepdim=True)
    return mean, torch.rsqrt(variance + eps)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    y = to_channels_last(group_norm(x, weight, bias, groups, eps, silu, dtype))
    return y, torch.cat(_statistics(x, groups, eps), -1)


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    groups: int,
    eps: float,
    silu: bool,
    parameter_grads: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Differentiable, since it takes the statistics from x again."""
    inner, by_channel = compute_type(x), (*x.shape[:2], x.shape[2:].numel())
    mean, rstd = _statistics(x, groups, eps)
    normalized = (_by_group(x.to(inner), groups) - mean) * rstd
    n, dz = normalized.reshape(by_channel), dy.to(inner).reshape(by_channel)
    gain = 1.0 if weight is None else weight.to(inner)[:, None]
    if silu:
        z = n * gain if bias is None else n * gain + bias.to(inner)[:, None]
        sigmoid = z.sigmoid()
        dz = dz * sigmoid * (1 + z * (1 - sigmoid))
    g = _by_group(dz * gain, groups)
    slope = (g * normalized).mean(-1, keepdim=True)
    dx = rstd * (g - g.mean(-1, keepdim=True) - normalized * slope)
    return (
        to_channels_last(dx.reshape(x.shape).to(x.dtype)),
        (dz * n).sum((0, 2)).to(weight.dtype) if parameter_grads and weight is not None else None,
        dz.sum((0, 2)).to(bias.dtype) if parameter_grads and bias is not None else None,
    )
