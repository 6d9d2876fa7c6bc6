"""Attention softmax: y = softmax(scale * x) over the visible keys, and exactly 0 at hidden ones.

A mask is bool or uint8, broadcasts to x, and hides where it is 1. A row with nothing visible is
all zeros. The arithmetic is fp32. The functions cast to the autocast dtype; the Functions do not.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from apex._autocast_utils import _cast_if_autocast_enabled
from apex._core.checks import check_floating
from apex._core.functions import PublicFunction, differentiate, record
from apex._transformer import adapters
from apex._transformer.softmax import op
from apex._transformer.softmax.op import Scale
from apex.transformer.enums import AttnMaskType

__all__ = [
    "FusedScaleMaskSoftmax",
    "GenericFusedScaleMaskSoftmax",
    "GenericScaledMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "generic_scaled_masked_softmax",
    "scaled_masked_softmax",
    "scaled_upper_triang_masked_softmax",
]


def _softmax(ctx: Any, x: Tensor, mask: Tensor | None, scale: Scale, **kind: bool) -> Tensor:
    y: Tensor = record(ctx, op.softmax, *op.arguments(x, mask, scale, **kind))
    return y


class ScaledUpperTriangMaskedSoftmax(PublicFunction):
    """`apply(inputs, scale)`: causal softmax of [batch, length, length] scores."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        return _softmax(ctx, inputs, None, scale, causal=True, square=True)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, op.softmax, output_grads)[0], None


class ScaledMaskedSoftmax(PublicFunction):
    """`apply(inputs, mask, scale)`: masked softmax of [batch, heads, queries, keys] scores."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: Scale) -> Tensor:
        return _softmax(ctx, inputs, mask, scale)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, op.softmax, output_grads)[0], None, None


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    """The same as `ScaledMaskedSoftmax`, which takes every shape here."""


class ScaledSoftmax(PublicFunction):
    """`apply(inputs, scale)`: softmax of [batch, heads, queries, keys] scores."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        return _softmax(ctx, inputs, None, scale)

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, op.softmax, output_grads)[0], None


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: Scale) -> Tensor:
    """Causal softmax of [batch, heads, length, length] scores. The second argument is unused."""
    check_floating("inputs", inputs, "batch", "heads", "length", "length")
    if inputs.shape[2] != inputs.shape[3]:  # Apex raises AssertionError.
        raise AssertionError(f"inputs must have as many queries as keys, got {tuple(inputs.shape)}")
    return _softmax(None, _cast_if_autocast_enabled(inputs)[0], None, scale, causal=True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """Softmax of [batch, heads, queries, keys] scores, with or without a mask."""
    return _softmax(None, _cast_if_autocast_enabled(inputs)[0], mask, scale)


def generic_scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """The same as `scaled_masked_softmax`, which takes every shape here."""
    return scaled_masked_softmax(inputs, mask, scale)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Scale, mask and softmax of [batch, heads, queries, keys] scores.

    With `scaled_masked_softmax_fusion`, every shape is fused, and `mask_func` serves only masks
    that are not bool or uint8. The causal type hides the future as well as what `mask` hides; the
    last query sees every key.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set; set at most one")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"scale is {scale}, which needs softmax_in_fp32=True")
        if scaled_masked_softmax_fusion and not isinstance(attn_mask_type, AttnMaskType):
            raise ValueError(
                "attn_mask_type must be padding or causal of apex.transformer.AttnMaskType, "
                f"got {attn_mask_type!r}"
            )
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:  # Apex raises AssertionError.
            shape = tuple(input.shape)
            raise AssertionError(f"input must be [batch, heads, queries, keys], got {shape}")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        fits = mask is None or op.mask_fits(mask, (b, np, sq, sk))
        return bool(self.scaled_masked_softmax_fusion) and fits and sk > 0

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if self.input_in_float16:
            input = _cast_if_autocast_enabled(input)[0]
        scale = 1.0 if self.scale is None else self.scale
        causal = self.attn_mask_type is AttnMaskType.causal
        return self._narrowed(_softmax(None, input, mask, scale, causal=causal))

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scores = input.float() if self.input_in_float16 and self.softmax_in_fp32 else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        hidden = mask == 1 if mask is not None and mask.dtype in op.MASK_TYPES else None
        if self.attn_mask_type is AttnMaskType.causal:
            future = op.future(scores)
            scores = scores.masked_fill(future, -math.inf)
            hidden = None if hidden is None else hidden | future
        if hidden is not None:
            scores = scores.masked_fill(hidden.all(-1, keepdim=True), -math.inf)
        return self._narrowed(op.softmax_or_zeros(scores))

    def _narrowed(self, probabilities: Tensor) -> Tensor:
        if self.input_in_float16 and self.softmax_in_fp32:
            return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16)
        return probabilities

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        return adapters.batch_per_block(sk)


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """`FusedScaleMaskSoftmax` for padding masks."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            AttnMaskType.padding,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )
