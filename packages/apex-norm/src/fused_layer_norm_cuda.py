"""Apex's low-level LayerNorm and RMSNorm functions: no autograd and no autocast.

`mean` and `invvar` hold one fp32 value for each row (fp64 for fp64 input), and `invvar` is the
inverse standard deviation. `saved` is the input, or the output if `memory_efficient`.
"""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._norm.adapters import backward as _backward
from apex._norm.adapters import forward as _forward
from apex._norm.adapters import options_of as _options

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]


def _require_contiguous(**parameters: Tensor) -> None:
    for name, tensor in parameters.items():
        if tensor is not None and not tensor.is_contiguous():
            raise RuntimeError(f"{name} must be contiguous, got strides {tensor.stride()}")


def forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """Return y, mean and invvar."""
    return _forward(_options(shape, eps, centered=True), x)


def forward_affine(
    x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Return y, mean and invvar."""
    return _forward(_options(shape, eps, centered=True), x, weight, bias)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Return y, mean and invvar, with y in the weight's dtype."""
    _require_contiguous(weight=weight, bias=bias)
    return _forward(_options(shape, eps, centered=True, mixed=True), x, weight, bias)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return dx."""
    options = _options(shape, eps, memory_efficient, centered=True)
    return _backward(options, dy, mean, invvar, saved)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return dx, dweight and dbias."""
    options = _options(shape, eps, memory_efficient, centered=True)
    return _backward(options, dy, mean, invvar, saved, weight, bias)


def rms_forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """Return y and invvar."""
    return _forward(_options(shape, eps, centered=False), x)


def rms_forward_affine(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> list[Tensor]:
    """Return y and invvar."""
    return _forward(_options(shape, eps, centered=False), x, weight)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], weight: Tensor, eps: float
) -> list[Tensor]:
    """Return y and invvar, with y in the weight's dtype."""
    _require_contiguous(weight=weight)
    return _forward(_options(shape, eps, centered=False, mixed=True), x, weight)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return dx."""
    options = _options(shape, eps, memory_efficient, centered=False)
    return _backward(options, dy, None, invvar, saved)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Return dx and dweight."""
    options = _options(shape, eps, memory_efficient, centered=False)
    return _backward(options, dy, None, invvar, saved, weight)
