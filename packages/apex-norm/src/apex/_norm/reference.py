"""LayerNorm and RMSNorm in plain PyTorch: the fallback, and the statement of the maths."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from apex._norm.launch import Gradients, GradientTypes, Outputs
from apex._norm.settings import LEAST_GAIN, Settings


def compute_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _dims(settings: Settings) -> list[int]:
    return list(range(-len(settings.shape), 0))


def _gain(weight: Tensor, dtype: torch.dtype, settings: Settings) -> Tensor:
    return weight.to(dtype) + 1 if settings.zero_centered else weight.to(dtype)


def _statistics(h: Tensor, settings: Settings) -> tuple[Tensor | None, Tensor]:
    mean = h.mean(_dims(settings), keepdim=True) if settings.centered else None
    centred = h if mean is None else h - mean
    return mean, torch.rsqrt(centred.pow(2).mean(_dims(settings), keepdim=True) + settings.eps)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor | None]:
    """Return y and x + residual, by standard operators that autograd differentiates."""
    stream = None if residual is None else (x + residual).contiguous()
    h = x if stream is None else stream
    h = h.to(compute_type(h))
    gain = None if weight is None else _gain(weight, h.dtype, settings)
    bias = None if bias is None else bias.to(h.dtype)
    if settings.centered:
        y = functional.layer_norm(h, settings.shape, gain, bias, settings.eps)
    else:
        y = h * _statistics(h, settings)[1]
        y = y if gain is None else y * gain
        y = y if bias is None else y + bias
    return y.to(settings.dtype).contiguous(), stream


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
) -> Outputs:
    y, stream = norm(x, weight, bias, residual, settings)
    h = x if stream is None else stream
    mean, rstd = _statistics(h.to(compute_type(h)), settings)
    return y, stream, torch.stack([rstd] if mean is None else [rstd, mean]).flatten(1)


def backward(
    saved: Tensor,
    dy: Tensor,
    dstream: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor | None,
    settings: Settings,
    wanted: GradientTypes,
    dstatistics: Tensor | None = None,
) -> Gradients:
    """Differentiable. Without `statistics`, they are taken from `saved` again."""
    dims = _dims(settings)
    dtype = compute_type(saved) if statistics is None else statistics.dtype
    per_row = (*saved.shape[: -len(dims)], *[1] * len(dims))
    normalized, dy = saved.to(dtype), dy.to(dtype)
    gain = None if weight is None else _gain(weight, dtype, settings)
    if statistics is None:
        mean, rstd = _statistics(normalized, settings)
    else:
        rstd = statistics[0].reshape(per_row)
        mean = statistics[1].reshape(per_row) if len(statistics) > 1 else None
    if settings.memory_efficient:
        if bias is not None:
            normalized = normalized - bias.to(dtype)
        if gain is not None:
            size = gain.abs().clamp(min=max(settings.eps, LEAST_GAIN))
            normalized = normalized / torch.where(gain < 0, -size, size)
        if bias is not None:
            normalized = normalized.clamp(-(settings.cols**0.5), settings.cols**0.5)
    else:
        normalized = (normalized if mean is None else normalized - mean) * rstd

    g = dy if gain is None else dy * gain
    slope = (g * normalized).mean(dims, keepdim=True)
    if dstatistics is not None:
        slope = slope + dstatistics[0].reshape(per_row) * rstd / settings.cols
    if settings.centered:
        g = g - g.mean(dims, keepdim=True)
    dx = rstd * (g - normalized * slope)
    dx = (dx if dstream is None else dx + dstream).contiguous()

    dx_type, dresidual, dweight, dbias = wanted
    return (
        dx.to(dx_type),
        None if dresidual is None else dx.to(dresidual),
        None if dweight is None else _sum_rows(dy * normalized, settings).to(dweight),
        None if dbias is None else _sum_rows(dy, settings).to(dbias),
    )


def _sum_rows(values: Tensor, settings: Settings) -> Tensor:
    return values.reshape(-1, *settings.shape).sum(0)
