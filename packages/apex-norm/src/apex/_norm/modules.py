"""The LayerNorm and RMSNorm modules. `apex.normalization.fused_layer_norm` is their public home."""

# Annotations are evaluated here, since TorchScript reads those of `forward`.

import warnings
from typing import TYPE_CHECKING, Any, Dict, Optional, Sequence, Union

import torch
import torch.fx
from torch import Tensor, nn

from apex._norm.checks import as_shape
from apex._norm.rows import normalize_with_autocast
from apex._norm.scripted import scripted_norm

torch.fx.wrap("normalize_with_autocast")

Shape = Union[int, Sequence[int]]


def add_parameters(
    module: nn.Module, shape: Shape, device: Any, dtype: Optional[torch.dtype], **exists: bool
) -> torch.Size:
    """Register each named parameter, without values or as None. Returns their shape."""
    size = torch.Size(as_shape(shape))
    for name in exists:
        value = torch.empty(size, device=device, dtype=dtype) if exists[name] else None
        module.register_parameter(name, None if value is None else nn.Parameter(value))
    return size


class FusedLayerNorm(nn.Module):
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, over the trailing dimensions.

    y is contiguous, and has the dtype of x, with two exceptions: fp32 x follows a 16-bit weight,
    and under autocast y has the autocast dtype, where `torch.nn.LayerNorm` gives fp32.

    Args:
        normalized_shape: The trailing dimensions that form one row.
        eps: Added to the variance.
        elementwise_affine: Whether there are parameters.
        memory_efficient: Keep y for backward, not x. It is then imprecise where the weight is
            near zero or far smaller than the bias, and y must not be changed in place.
        bias: Whether there is a bias.
        zero_centered_gamma: Multiply by 1 + weight, and start the weight at zero.
    """

    __constants__ = ["normalized_shape", "_mixed"]
    _mixed = False
    zero_centered_gamma = False  # For modules that Apex pickled.
    if TYPE_CHECKING:
        weight: Optional[Tensor]
        bias: Optional[Tensor]

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        zero_centered_gamma: bool = False,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        exists = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        self.normalized_shape = add_parameters(self, normalized_shape, device, dtype, **exists)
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

    def forward(self, input: Tensor, residual: Optional[Tensor] = None):  # type: ignore[no-untyped-def]
        """Return y; or, given a `residual`, the norm of `input + residual` and that sum.

        The sum has the wider dtype of the two, and y the dtype it would have without a residual.
        """
        if torch.jit.is_scripting():
            return scripted_norm(
                input, self.weight, self.bias, residual, list(self.normalized_shape), self.eps,
                centered=True, mixed=self._mixed, zero_centered=self.zero_centered_gamma,
            )  # fmt: skip
        return normalize_with_autocast(
            input, self.weight, self.bias, residual, self.normalized_shape, self.eps,
            True, self._mixed, self.zero_centered_gamma, self.memory_efficient,
        )  # fmt: skip

    def extra_repr(self) -> str:
        lacks_bias = self.elementwise_affine and self.bias is None
        return _describe(self) + (", bias=False" if lacks_bias else "")


class FusedRMSNorm(nn.Module):
    """y = x / sqrt(mean(x ** 2) + eps) * weight, over the trailing dimensions.

    Arguments and dtypes are those of `FusedLayerNorm`. There is no bias.
    """

    __constants__ = ["normalized_shape", "_mixed"]
    _mixed = False
    zero_centered_gamma = False  # For modules that Apex pickled.
    if TYPE_CHECKING:
        weight: Optional[Tensor]

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        zero_centered_gamma: bool = False,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = add_parameters(
            self, normalized_shape, device, dtype, weight=elementwise_affine
        )
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        self.zero_centered_gamma = zero_centered_gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_gamma else 1.0)

    def forward(self, input: Tensor, residual: Optional[Tensor] = None):  # type: ignore[no-untyped-def]
        """Return y; or, given a `residual`, the norm of `input + residual` and that sum."""
        if torch.jit.is_scripting():
            return scripted_norm(
                input, self.weight, None, residual, list(self.normalized_shape), self.eps,
                centered=False, mixed=self._mixed, zero_centered=self.zero_centered_gamma,
            )  # fmt: skip
        return normalize_with_autocast(
            input, self.weight, None, residual, self.normalized_shape, self.eps,
            False, self._mixed, self.zero_centered_gamma, self.memory_efficient,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return _describe(self)


class MixedFusedLayerNorm(FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's dtype. It ignores unknown keywords."""

    _mixed = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        options = _mixed_options(self, kwargs, "bias")
        super().__init__(normalized_shape, eps, True, memory_efficient, **options)


class MixedFusedRMSNorm(FusedRMSNorm):
    """A `FusedRMSNorm` whose output has the weight's dtype. It ignores unknown keywords."""

    _mixed = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        options = _mixed_options(self, kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient, **options)


def _mixed_options(module: nn.Module, kwargs: Dict[str, Any], *known: str) -> Dict[str, Any]:
    if "elementwise_affine" in kwargs:
        always = f"{type(module).__name__} always has parameters"
        warnings.warn(f"{always}, so it needs no elementwise_affine", stacklevel=3)
        if not kwargs["elementwise_affine"]:
            raise RuntimeError(f"{always}: use the plain class for elementwise_affine=False")
    names = ("device", "dtype", "zero_centered_gamma", *known)
    return {name: kwargs[name] for name in names if name in kwargs}


def _describe(module: Union[FusedLayerNorm, FusedRMSNorm]) -> str:
    text = f"{module.normalized_shape}, eps={module.eps}"
    text += f", elementwise_affine={module.elementwise_affine}"
    return text + (", zero_centered_gamma=True" if module.zero_centered_gamma else "")
