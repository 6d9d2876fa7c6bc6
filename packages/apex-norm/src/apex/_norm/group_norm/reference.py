"""GroupNorm in plain PyTorch, which states its maths."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.declare import Needs, Tensors
from apex._core.tensors import compute_type


def _channels_to_end(x: Tensor) -> Tensor:
    """`torch.channels_last` would be shorter, but serves only four dimensions, and not `vmap`."""
    return x.permute(0, *range(2, x.dim()), 1)


def is_channels_last(x: Tensor) -> bool:
    return x.dim() >= 2 and _channels_to_end(x).is_contiguous()


def _to_channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy and not a view, which autograd might not let the caller change in place."""
    dense = _channels_to_end(x).contiguous()
    return dense.permute(0, x.dim() - 1, *range(1, x.dim() - 1)).to(dtype, copy=True)


def _in_compute_type(options: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
    inner = compute_type(x.dtype)
    gain = x.new_ones(x.shape[1], dtype=inner) if weight is None else weight.to(inner)
    shift = torch.zeros_like(gain) if bias is None else bias.to(inner)
    # With four dimensions, PyTorch 2.14 traces the wrong strides for this operator's gradient.
    flat = x.to(inner).unsqueeze(-1).flatten(2).contiguous()
    z = torch.group_norm(flat, options.groups, gain, shift, options.eps).reshape(x.shape)
    return functional.silu(z) if options.silu else z


def forward(options: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
    return _to_channels_last(_in_compute_type(options, x, weight, bias), options.dtype)


def unfused(options: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
    """A contiguous y. Where all dtypes agree, a GPU is spared the fp32 copies, and rounds z too."""
    if not x.is_cuda or any(t is None or t.dtype != options.dtype for t in (x, weight, bias)):
        return _in_compute_type(options, x, weight, bias).to(options.dtype)
    z = torch.group_norm(x.contiguous(), options.groups, weight, bias, options.eps)
    return (functional.silu(z) if options.silu else z).to(options.dtype)


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], groups, math.prod(tensor.shape[1:]) // groups)


def _statistics(options: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    grouped = _by_group(x.to(compute_type(x.dtype)), options.groups)
    mean = grouped.mean(-1, keepdim=True)
    return mean, torch.rsqrt((grouped - mean).pow(2).mean(-1, keepdim=True) + options.eps)


def extras(options: Any, needs: Needs, x: Tensor, weight: Any, bias: Any) -> Tensors:
    return (torch.cat(_statistics(options, x), -1).contiguous(),)


def backward(options: Any, needs: Needs, dy: Tensor, x: Tensor, *saved: Any) -> Tensors:
    """Differentiable, since it takes the statistics from x again."""
    weight, bias, _ = saved
    inner, by_channel = compute_type(x.dtype), (*x.shape[:2], math.prod(x.shape[2:]))
    mean, rstd = _statistics(options, x)
    normalized = (_by_group(x.to(inner), options.groups) - mean) * rstd
    n, dz = normalized.reshape(by_channel), dy.to(inner).reshape(by_channel)
    gain = 1.0 if weight is None else weight.to(inner)[:, None]
    if options.silu:
        z = n * gain if bias is None else n * gain + bias.to(inner)[:, None]
        sigmoid = z.sigmoid()
        dz = dz * sigmoid * (1 + z * (1 - sigmoid))
    g = _by_group(dz * gain, options.groups)
    slope = (g * normalized).mean(-1, keepdim=True)
    dx = rstd * (g - g.mean(-1, keepdim=True) - normalized * slope)
    return (
        _to_channels_last(dx.reshape(x.shape), needs[0]) if needs[0] else None,
        (dz * n).sum((0, 2)).to(needs[1]) if needs[1] else None,
        dz.sum((0, 2)).to(needs[2]) if needs[2] else None,
    )
