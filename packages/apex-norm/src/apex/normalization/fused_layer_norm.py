"""LayerNorm and RMSNorm as modules, functions and autograd functions.

The functions compute what the modules do, with the same dtypes, but their default `eps` is 1e-6.
A weight or bias may be None. The autograd functions ignore autocast.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.functions import PublicFunction
from apex._norm.adapters import NAMED_OPERATORS, function_backward, function_forward, options_of
from apex._norm.checks import as_shape
from apex._norm.modules import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex._norm.rows import normalize, normalize_with_autocast

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "supports_custom_op",
]

# Pickles name a class by its module, and must keep loading.
for _kind in (FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm):
    _kind.__module__ = __name__
globals().update(NAMED_OPERATORS)


def supports_custom_op() -> bool:
    """Whether this PyTorch has custom operators, and so the `_fwd` and `_bwd` ones exist."""
    return compat.HAS_CUSTOM_OP


def manual_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float
) -> Tensor:
    """RMSNorm in the dtype of a 16-bit `weight`, and otherwise in at least fp32."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    if weight is not None:
        narrow = weight.element_size() < 4
        dtype = weight.dtype if narrow else torch.promote_types(dtype, weight.dtype)
    return normalize(input, weight, eps=eps, centered=False, dtype=dtype, shape=normalized_shape)


def _call(
    x: Tensor, weight: Any, bias: Any, shape: Any, eps: float, efficient: bool, **kind: bool
) -> Any:
    return normalize_with_autocast(
        x, weight, bias, None, as_shape(shape), eps, memory_efficient=efficient, **kind
    )


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm with a weight and a bias."""
    return _call(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)


def fused_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm without parameters."""
    return _call(input, None, None, normalized_shape, eps, memory_efficient, centered=True)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm whose output has the weight's dtype."""
    return _call(
        input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True
    )


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm with a weight."""
    return _call(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)


def fused_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm without parameters."""
    return _call(input, None, None, normalized_shape, eps, memory_efficient, centered=False)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm whose output has the weight's dtype."""
    return _call(
        input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True
    )


class FusedLayerNormAffineFunction(PublicFunction):
    """LayerNorm with a weight and a bias."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=True)
        return function_forward(ctx, options, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return function_backward(ctx, grads[0])


class FusedLayerNormFunction(PublicFunction):
    """LayerNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=True)
        return function_forward(ctx, options, input)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return function_backward(ctx, grads[0])


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    """LayerNorm whose output has the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=True, mixed=True)
        return function_forward(ctx, options, input, weight, bias)


class FusedRMSNormAffineFunction(PublicFunction):
    """RMSNorm with a weight."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=False)
        return function_forward(ctx, options, input, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return function_backward(ctx, grads[0])


class FusedRMSNormFunction(PublicFunction):
    """RMSNorm without parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=False)
        return function_forward(ctx, options, input)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return function_backward(ctx, grads[0])


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    """RMSNorm whose output has the weight's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(normalized_shape, eps, memory_efficient, centered=False, mixed=True)
        return function_forward(ctx, options, input, weight)
