"""Apex's low-level LayerNorm and RMSNorm functions: no autograd and no autocast.

`mean` and `invvar` hold one fp32 value for each row (fp64 for fp64 input), and `invvar` is the
inverse standard deviation. `saved` is the input, or the output if `memory_efficient`.
"""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._norm import direct as _direct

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
    return _direct.forward(x, None, None, shape, eps, True)


def forward_affine(
    x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Return y, mean and invvar."""
    return _direct.forward(x, weight, bias, shape, eps, True)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Return y, mean and invvar, with y in the weight's dtype."""
    _require_contiguous(weight=weight, bias=bias)
    return _direct.forward(x, weight, bias, shape, eps, True, mixed=True)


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
    return _direct.backward(
        dy, mean, invvar, saved, None, None, shape, eps, True, memory_efficient
    )[0]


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
    return _direct.backward(
        dy, mean, invvar, saved, weight, bias, shape, eps, True, memory_efficient
    )


def rms_forward(x: Tensor, shape: Sequence[int], eps: float) -> list[Tensor]:
    """Return y and invvar."""
    return _direct.forward(x, None, None, shape, eps, False)


def rms_forward_affine(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> list[Tensor]:
    """Return y and invvar."""
    return _direct.forward(x, weight, None, shape, eps, False)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Sequence[int], weight: Tensor, eps: float
) -> list[Tensor]:
    """Return y and invvar, with y in the weight's dtype."""
    _require_contiguous(weight=weight)
    return _direct.forward(x, weight, None, shape, eps, False, mixed=True)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Return dx."""
    return _direct.backward(
        dy, None, invvar, saved, None, None, shape, eps, False, memory_efficient
    )[0]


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
    return _direct.backward(
        dy, None, invvar, saved, weight, None, shape, eps, False, memory_efficient
    )
