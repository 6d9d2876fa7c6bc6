"""Softmax in plain PyTorch, with the signatures of `softmax_launch`."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def future(x: Tensor) -> Tensor:
    """What causality hides. The last query sees every key, and each earlier one a key less."""
    queries, keys = x.shape[-2:]
    last_seen = torch.arange(queries, device=x.device) + (keys - queries)
    return torch.arange(keys, device=x.device) > last_seen[:, None]


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Softmax, but zeros for a row that is all -inf."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def forward(
    x: Tensor, mask: Tensor | None, scale: float, scale_tensor: Tensor | None, causal: bool
) -> Tensor:
    scores = x.to(torch.promote_types(x.dtype, torch.float32))
    scores = scores * (scale if scale_tensor is None else scale_tensor)
    if mask is not None:
        scores = scores.masked_fill(mask if mask.dtype is torch.bool else mask == 1, -math.inf)
    if causal:
        y = softmax_or_zeros(scores.masked_fill(future(x), -math.inf)).masked_fill(future(x), 0)
    else:
        y = softmax_or_zeros(scores)
    # Inside a Function, PyTorch 2.11 compiles a zero gradient if the last step changes nothing.
    return y.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


def backward(
    dy: Tensor, y: Tensor, scale: float, scale_tensor: Tensor | None, causal: bool
) -> Tensor:
    dtype = y.dtype
    wide = torch.promote_types(dtype, torch.float32)
    dy, y = dy.to(wide), y.to(wide)
    if causal:
        dy, y = dy.masked_fill(future(y), 0), y.masked_fill(future(y), 0)
    dx = y * (dy - (dy * y).sum(-1, keepdim=True))
    dx = dx * (scale if scale_tensor is None else scale_tensor)
    return (dx.masked_fill(future(y), 0) if causal else dx).to(dtype).contiguous()
