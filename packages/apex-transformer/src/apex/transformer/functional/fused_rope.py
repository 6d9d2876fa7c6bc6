"""Rotary position embedding.

The first `width` channels of each head are rotated, and the rest are copied. Channel i is paired
with i + width / 2. The arithmetic is fp32, and the result has the dtype of `t`. Tables may be
longer than needed. They get no gradient, so one that requires it is an error.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._transformer import rotary
from apex._transformer.checks import check_floating

__all__ = [
    "FusedRoPE2DFunc",
    "FusedRoPECachedFunc",
    "FusedRoPEFunc",
    "FusedRoPETHDFunc",
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_thd",
]


def _image(t: Tensor, img_h: int, img_w: int, *tables: Tensor) -> rotary.Rotation:
    check_floating("t", t, "batch", "img_h * img_w", "heads", "channels")
    # Apex raises AssertionError for these two.
    if t.shape[1] != img_h * img_w:
        raise AssertionError(f"t must have {img_h} * {img_w} tokens, got {t.shape[1]}")
    if tables[0].shape != tables[1].shape or tables[2].shape != tables[3].shape:
        shapes = [tuple(table.shape) for table in tables]
        raise AssertionError(f"each cosine table must have its sine table's shape, got {shapes}")
    return rotary.image(t.detach().unflatten(1, (img_h, img_w)), *tables)


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotate t[sequence, batch, heads, channels] by the fp32 angles freqs[sequence, 1, 1, width].

    With `transpose_output_memory`, the result's `transpose(0, 1)` is contiguous.
    """
    rotary.check_constants(freqs=freqs)
    return rotary.rotate(t, rotary.sbhd(t, freqs, transpose_output_memory))


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """The same, from the angles' cosines and sines, both in fp32 or both in the dtype of `t`."""
    rotary.check_constants(cos_=cos_, sin_=sin_)
    return rotary.rotate(t, rotary.cached(t, cos_, sin_, transpose_output_memory))


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate packed sequences t[tokens, heads, channels], which start at `cu_seqlens`.

    Tokens from `cu_seqlens[-1]` on are copied. A position past the end of `freqs` gives NaN.
    """
    rotary.check_constants(freqs=freqs)
    return rotary.rotate(t, rotary.packed(t, cu_seqlens, freqs))


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate images t[batch, img_h * img_w, heads, channels] by row, then by column.

    Each takes half of the channels, so the tables are [1, rows or columns, 1, channels / 2].
    """
    rotary.check_constants(cos_h=cos_h, sin_h=sin_h, cos_w=cos_w, sin_w=sin_w)
    return rotary.rotate(t, _image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))


class FusedRoPEFunc(torch.autograd.Function):
    """`fused_apply_rotary_pos_emb` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        return rotary.forward_for_function(ctx, t, rotary.sbhd(t, freqs, transpose_output_memory))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return rotary.differentiate(ctx, grad_output), None, None


class FusedRoPECachedFunc(torch.autograd.Function):
    """`fused_apply_rotary_pos_emb_cached` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        rotation = rotary.cached(t, cos_, sin_, transpose_output_memory)
        return rotary.forward_for_function(ctx, t, rotation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return rotary.differentiate(ctx, grad_output), None, None, None


class FusedRoPETHDFunc(torch.autograd.Function):
    """`fused_apply_rotary_pos_emb_thd` as an autograd Function."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
        return rotary.forward_for_function(ctx, t, rotary.packed(t, cu_seqlens, freqs))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return rotary.differentiate(ctx, grad_output), None, None


class FusedRoPE2DFunc(torch.autograd.Function):
    """`fused_apply_rotary_pos_emb_2d` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any,
        t: Tensor,
        img_h: int,
        img_w: int,
        cos_h: Tensor,
        sin_h: Tensor,
        cos_w: Tensor,
        sin_w: Tensor,
    ) -> Tensor:
        rotation = _image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w)
        return rotary.forward_for_function(ctx, t, rotation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return rotary.differentiate(ctx, grad_output), None, None, None, None, None, None
