"""Rotary embedding in plain PyTorch, with the signature of `rotary_launch`."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def _turn(x: Tensor, cos: Tensor, sin: Tensor, transpose: bool) -> Tensor:
    """Rotate all the channels of `x`, or apply the transposed matrix."""
    half = x.shape[-1] // 2
    if transpose:
        scaled = x * sin
        return x * cos + torch.cat((scaled[..., half:], -scaled[..., :half]), -1)
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    inner_cos: Tensor | None,
    inner_sin: Tensor | None,
    starts: Tensor | None,
    transpose: bool,
    inner_major: bool,
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    cos = cos.to(wide.dtype)
    cos, sin = (cos.cos(), cos.sin()) if sin is None else (cos, sin.to(wide.dtype))
    count, width = x.shape[1], cos.shape[1]
    if starts is None:
        cos, sin = cos[:count], sin[:count]
    else:
        tokens = torch.arange(count, device=x.device, dtype=starts.dtype)
        sequence = torch.searchsorted(starts.contiguous(), tokens, right=True) - 1
        rows = (tokens - starts[sequence.clamp(min=0)]).long()
        outside = ((tokens < starts[0]) | (tokens >= starts[-1]))[:, None, None, None]
        rows = rows.masked_fill(outside.flatten(), 0)
        rows = rows.masked_fill(rows >= cos.shape[0], -1)
        unknown = cos.new_full((1, width), math.nan)
        cos, sin = torch.cat((cos, unknown))[rows], torch.cat((sin, unknown))[rows]
    parts = [_turn(wide[..., :width], cos[:, None, None], sin[:, None, None], transpose)]
    if starts is not None:
        parts[0] = torch.where(outside, wide[..., :width], parts[0])
    if inner_cos is not None and inner_sin is not None:
        cos, sin = (table[: x.shape[2], None].to(wide.dtype) for table in (inner_cos, inner_sin))
        parts.append(_turn(wide[..., width : 2 * width], cos, sin, transpose))
    y = torch.cat((*parts, wide[..., len(parts) * width :]), -1).to(x.dtype)
    return y.transpose(1, 2).contiguous().transpose(1, 2) if inner_major else y.contiguous()
