"""LayerNorm and RMSNorm in plain PyTorch, which states their maths."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import modes
from apex._core.declare import Needs, Tensors
from apex._core.tensors import compute_type

# `memory_efficient` divides by a gain of at least eps, or at least this.
LEAST_GAIN = 1e-12


def _dims(options: Any) -> list[int]:
    return list(range(-len(options.shape), 0))


def _gain(options: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + 1.0 if options.zero_centered else weight.to(dtype)


def _statistics(options: Any, h: Tensor) -> list[Tensor]:
    """Each row's rstd, and for LayerNorm its mean, in a shape that broadcasts."""
    h, dims = h.to(compute_type(h.dtype)), _dims(options)
    means = [h.mean(dims, keepdim=True)] if options.centered else []
    centred = h - means[0] if means else h
    return [torch.rsqrt(centred.pow(2).mean(dims, keepdim=True) + options.eps), *means]


def _stacked(options: Any, h: Tensor) -> Tensor:
    return torch.stack(_statistics(options, h)).flatten(1)


def _unstacked(options: Any, statistics: Tensor, h: Tensor) -> list[Tensor]:
    count = len(options.shape)
    return [row.reshape(*h.shape[:-count], *[1] * count) for row in statistics.unbind()]


def forward(options: Any, x: Tensor, weight: Any, bias: Any, residual: Any) -> Tensors:
    total = None if residual is None else (x + residual).contiguous()
    h = x if total is None else total
    h = h.to(compute_type(h.dtype))
    gain = None if weight is None else _gain(options, weight, h.dtype)
    bias = None if bias is None else bias.to(h.dtype)
    if options.centered:
        y = functional.layer_norm(h, options.shape, gain, bias, options.eps)
    else:
        y = h * _statistics(options, h)[0]
        y = y if gain is None else y * gain
        y = y if bias is None else y + bias
    statistics = _stacked(options, h) if options.memory_efficient else None
    return y.to(options.dtype).contiguous(), x if options.passes else total, statistics


def extras(options: Any, needs: Needs, x: Tensor, weight: Any, bias: Any, residual: Any) -> Tensors:
    if options.memory_efficient or not any(needs):
        return (None,)
    return (_stacked(options, x if residual is None else x + residual),)


def _recovered(options: Any, y: Tensor, weight: Any, bias: Any, dtype: torch.dtype) -> Tensor:
    """The normalized value, from y."""
    normalized = y.to(dtype) if bias is None else y.to(dtype) - bias.to(dtype)
    if weight is not None:
        gain = _gain(options, weight, dtype)
        size = gain.abs().clamp(min=max(options.eps, LEAST_GAIN))
        normalized = normalized / torch.where(gain < 0, -size, size)
    largest = math.prod(options.shape) ** 0.5
    return normalized if bias is None else normalized.clamp(-largest, largest)


def completed(options: Any, dy: Any, dtotal: Any, dstatistics: Any, *saved: Any) -> Tensors:
    """dy, with zeros for None, and all the rest of the gradient of what was normalized."""
    h, weight, bias, statistics = saved
    if dstatistics is not None:
        rstd = _unstacked(options, statistics, h)[0]
        drstd, *dmean = _unstacked(options, dstatistics, h)
        normalized = _recovered(options, h, weight, bias, rstd.dtype)
        share = (sum(dmean) - drstd * rstd * rstd * normalized) / math.prod(options.shape)
        dtotal = share if dtotal is None else share + dtotal
    return torch.zeros_like(h, dtype=options.dtype) if dy is None else dy, dtotal


def backward(options: Any, needs: Needs, *tensors: Any) -> Tensors:
    saved, weight, bias, statistics = tensors[3:]
    dy, dtotal = completed(options, *tensors)
    dims, dtype = _dims(options), statistics.dtype
    rstd, *mean = _unstacked(options, statistics, saved)
    if options.memory_efficient:
        normalized = _recovered(options, saved, weight, bias, dtype)
    else:
        if modes.is_differentiated([saved]):  # The statistics must then be functions of it.
            rstd, *mean = _statistics(options, saved)
        normalized = (saved.to(dtype) - mean[0] if mean else saved.to(dtype)) * rstd

    dy = dy.to(dtype)
    g = dy if weight is None else dy * _gain(options, weight, dtype)
    slope = (g * normalized).mean(dims, keepdim=True)
    if options.centered:
        g = g - g.mean(dims, keepdim=True)
    dx = rstd * (g - normalized * slope)
    dx = (dx if dtotal is None else dx + dtotal).contiguous()
    leading = list(range(dy.dim() + 1 - len(dims)))
    dweight, dbias = (values.unsqueeze(0).sum(leading) for values in (dy * normalized, dy))
    gradients = zip((dx, dweight, dbias, dx), needs)
    return [gradient.to(need).contiguous() if need else None for gradient, need in gradients]
