"""LayerNorm and RMSNorm as modules, functions and autograd functions."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from apex._norm.checks import as_shape
from apex._norm.rows import autocast_output_dtype, normalize


def _configure(
    module: nn.Module,
    normalized_shape: int | Sequence[int],
    parameters: dict[str, bool],
    factory: dict[str, Any],
) -> torch.Size:
    shape = torch.Size(as_shape(normalized_shape))
    for name, exists in parameters.items():
        value = nn.Parameter(torch.empty(shape, **factory)) if exists else None
        module.register_parameter(name, value)
    return shape


class FusedLayerNorm(nn.Module):
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, over the trailing dimensions."""

    _mixed = False
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        zero_centered_gamma: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        parameters = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        self.normalized_shape = _configure(
            self, normalized_shape, parameters, {"device": device, "dtype": dtype}
        )
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        self.zero_centered_gamma = zero_centered_gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_gamma else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        weight = self.weight
        dtype = autocast_output_dtype(input, weight, self._mixed)
        return normalize(
            input,
            weight,
            self.bias,
            residual,
            self.normalized_shape,
            self.eps,
            True,
            dtype,
            self.zero_centered_gamma,
            self.memory_efficient,
        )


class FusedRMSNorm(nn.Module):
    """y = x / sqrt(mean(x ** 2) + eps) * weight, over the trailing dimensions."""

    _mixed = False
    weight: Tensor | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        zero_centered_gamma: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = _configure(
            self,
            normalized_shape,
            {"weight": elementwise_affine},
            {"device": device, "dtype": dtype},
        )
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        self.zero_centered_gamma = zero_centered_gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_gamma else 1.0)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        weight = self.weight
        dtype = autocast_output_dtype(input, weight, self._mixed)
        return normalize(
            input,
            weight,
            None,
            residual,
            self.normalized_shape,
            self.eps,
            False,
            dtype,
            self.zero_centered_gamma,
            self.memory_efficient,
        )


class MixedFusedLayerNorm(FusedLayerNorm):
    _mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _mixed = True
