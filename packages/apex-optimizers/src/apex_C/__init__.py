"""Packs tensors into one buffer, and views it as those tensors again."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

__all__ = ["flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The 1-D concatenation of `tensors`."""
    return _flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat`, shaped like `tensors`."""
    return list(_unflatten_dense_tensors(flat, tensors))
