"""Layer norms with `sequence_parallel_enabled`, on the module and on its parameters.

They send nothing. The mark tells a trainer which gradients to sum over the tensor-parallel ranks.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from apex import normalization
from apex.contrib import layer_norm

__all__ = ["FastLayerNorm", "FusedLayerNorm", "MixedFusedLayerNorm"]


class FusedLayerNorm(normalization.FusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        sequence_parallel_enabled: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        _mark(self, sequence_parallel_enabled)


class FastLayerNorm(layer_norm.FastLayerNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False
    ) -> None:
        super().__init__(hidden_size, eps)
        _mark(self, sequence_parallel_enabled)


class MixedFusedLayerNorm(normalization.MixedFusedLayerNorm):
    """Its parameters are marked only if the flag is true."""

    def __init__(self, normalized_shape: Any, eps: float = 1e-5, **kwargs: Any) -> None:
        enabled = kwargs.pop("sequence_parallel_enabled", False)
        super().__init__(normalized_shape, eps, **kwargs)
        self.sequence_parallel_enabled = enabled
        if enabled:
            _mark(self, enabled)


def _mark(module: nn.Module, enabled: bool) -> None:
    holders: list[Any] = [module, *module.parameters()]
    for holder in holders:
        holder.sequence_parallel_enabled = enabled
