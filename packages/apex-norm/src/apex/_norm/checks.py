"""Argument checks that the norms share. They raise `RuntimeError`, as Apex and PyTorch do."""

from __future__ import annotations

import numbers
from typing import Sequence

from torch import Tensor

from apex._core.checks import check_like


def as_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(normalized_shape, tuple):
        return normalized_shape
    if isinstance(normalized_shape, numbers.Integral):
        return (int(normalized_shape),)
    return tuple(normalized_shape)  # type: ignore[arg-type]


def check_parameters(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...], eps: float
) -> None:
    if not eps >= 0:
        raise RuntimeError(f"eps must be zero or positive, got {eps}")
    if weight is not None:
        check_like("weight", weight, shape, x)
    if bias is not None:
        check_like("bias", bias, shape, x)
