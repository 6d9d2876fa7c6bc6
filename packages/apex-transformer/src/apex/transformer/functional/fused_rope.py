"""Rotary position embedding.

The first `width` channels of each head are rotated, and the rest are copied. Channel i is paired
with i + width / 2. The arithmetic is fp32, and the result has the dtype of `t`. Tables may be
longer than needed. They get no gradient, so one that requires it is an error.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.functions import PublicFunction, differentiate, record
from apex._transformer.rotary.op import cached, image, packed, rotary, sequence
from apex._transformer.rotary_qk.op import rotary_qk

__all__ = [
    "FusedRoPE2DFunc",
    "FusedRoPECachedFunc",
    "FusedRoPEFunc",
    "FusedRoPETHDFunc",
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_qk",
    "fused_apply_rotary_pos_emb_thd",
]


def _rotate(ctx: Any, call: tuple[Any, ...]) -> Tensor:
    y: Tensor = record(ctx, rotary, *call)
    return y


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotate t[sequence, batch, heads, channels] by the fp32 angles freqs[sequence, 1, 1, width].

    With `transpose_output_memory`, the result's `transpose(0, 1)` is contiguous.
    """
    return _rotate(None, sequence(t, freqs, transpose_output_memory))


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """The same, from the angles' cosines and sines, both in fp32 or both in the dtype of `t`."""
    return _rotate(None, cached(t, cos_, sin_, transpose_output_memory))


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate packed sequences t[tokens, heads, channels], which start at `cu_seqlens`.

    Tokens from `cu_seqlens[-1]` on are copied. `cu_seqlens` that falls, or that exceeds the
    tokens or the positions of `freqs`, is an error.
    """
    return _rotate(None, packed(t, cu_seqlens, freqs))


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate images t[batch, img_h * img_w, heads, channels] by row, then by column.

    Each takes half of the channels, so the tables are [1, rows or columns, 1, channels / 2].
    """
    return _rotate(None, image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))


def fused_apply_rotary_pos_emb_qk(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    pairs: str = "halves",
    sections: int = 1,
    per_pair: bool = False,
    last: bool = False,
    heads_dim: int = 1,
) -> tuple[Tensor, Any]:
    """Rotate queries and keys, both [batch, their heads, positions, channels], in one launch.

    With `heads_dim=2`, the positions come before the heads. `k` may be None, and so is its result.
    `cos` and `sin` are [batch or 1, positions, width] or [positions, width], in fp32 or the dtype
    of `q`. They have an entry for each rotated channel of the result, or with `per_pair` for each
    pair. The first channels are rotated, or with `last` the last ones.

    `pairs` is "halves" (channel i with i + half), "adjacent" (2i with 2i + 1), or
    "adjacent_to_halves", which reads adjacent pairs and writes halves. `sections` cuts the rotated
    channels into equal parts that each have their own halves.

    With weights, each head first becomes `x * rsqrt(mean(x^2) + eps) * weight`, where
    `zero_centered` adds 1 to the weight. The results are contiguous as [batch, positions, heads,
    channels], and on a GPU the gradients are.
    """
    options = float(eps), bool(zero_centered), pairs, sections, per_pair, last, heads_dim
    both: tuple[Tensor, Any] = rotary_qk(options, q, k, cos, sin, q_weight, k_weight)
    return both


class FusedRoPEFunc(PublicFunction):
    """`fused_apply_rotary_pos_emb` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        return _rotate(ctx, sequence(t, freqs, transpose_output_memory))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, rotary, grad_output)[0], None, None


class FusedRoPECachedFunc(PublicFunction):
    """`fused_apply_rotary_pos_emb_cached` as an autograd Function."""

    @staticmethod
    def forward(
        ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        return _rotate(ctx, cached(t, cos_, sin_, transpose_output_memory))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, rotary, grad_output)[0], None, None, None


class FusedRoPETHDFunc(PublicFunction):
    """`fused_apply_rotary_pos_emb_thd` as an autograd Function."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
        return _rotate(ctx, packed(t, cu_seqlens, freqs))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, rotary, grad_output)[0], None, None


class FusedRoPE2DFunc(PublicFunction):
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
        return _rotate(ctx, image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, rotary, grad_output)[0], None, None, None, None, None, None
