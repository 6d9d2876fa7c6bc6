"""OpenFold's LayerNorm."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._attention.norm import layer_norm


class LayerNormSmallShapeOptImpl:
    @staticmethod
    def apply(
        inputs: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor,
        bias: Tensor,
        eps: float = 1e-5,
    ) -> Tensor:
        """The result is contiguous and has the dtype of `inputs`, under autocast too."""
        return layer_norm(inputs, normalized_shape, weight, bias, eps)
