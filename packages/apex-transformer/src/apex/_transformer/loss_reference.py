"""Cross entropy in plain PyTorch, with the signatures of `loss_launch`."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _targets(
    x: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's class, whether it is ignored, its weight (NaN for a bad label), and its share."""
    classes = labels.clamp(0, x.shape[1] - 1)
    ignored, bad = labels == ignore_index, labels != classes
    weight = x.new_ones(labels.shape) if weights is None else weights.to(x.dtype)[classes]
    share = weight.masked_fill(bad, 1).masked_fill(ignored, 0)
    return classes[:, None], ignored, weight.masked_fill(bad & ~ignored, math.nan), share


def forward(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    x = logits.to(compute_type(logits.dtype)).contiguous()
    classes, ignored, weight, shares = _targets(x, labels, weights, ignore_index)
    x = x.masked_fill(ignored[:, None], 0)
    maximum = x.detach().amax(1, keepdim=True)
    x = x - maximum
    log_sum = x.exp().sum(1, keepdim=True).log()
    losses = (1 - smoothing) * weight * (log_sum - x.gather(1, classes))[:, 0]
    if smoothing:
        spread = log_sum - x if weights is None else (log_sum - x) * weights
        losses = losses + smoothing * spread.mean(1)
    statistics = torch.cat((maximum, log_sum), 1).detach()
    return losses.masked_fill(ignored, 0), shares, statistics


def backward(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    statistics: Tensor | None,
    dlosses: Tensor,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    """Without `statistics`, the result can be differentiated again."""
    x = logits.to(compute_type(logits.dtype)).contiguous()
    classes, ignored, weight, _ = _targets(x, labels, weights, ignore_index)
    if statistics is None:
        softmax = x.masked_fill(ignored[:, None], 0).softmax(1)
    else:
        softmax = (x - statistics[:, :1] - statistics[:, 1:]).exp()
    hit = (1 - smoothing) * weight[:, None]
    spread = smoothing / x.shape[1] * (x.new_ones(x.shape[1]) if weights is None else weights)
    dx = ((hit + spread.sum()) * softmax - spread).scatter_add(1, classes, -hit)
    return (dx * dlosses[:, None]).masked_fill(ignored[:, None], 0).to(logits.dtype)


def in_place(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    dlosses: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    losses, shares, statistics = forward(logits, labels, weights, ignore_index, smoothing)
    dlosses = torch.ones_like(losses) if dlosses is None else dlosses
    logits.copy_(backward(logits, labels, weights, statistics, dlosses, ignore_index, smoothing))
    return losses, shares


def scale_gradient(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (gradient.to(scale.dtype) * scale).to(dtype)
