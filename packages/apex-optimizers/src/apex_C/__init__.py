"""Packs tensors into one buffer, and views it as those tensors again."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._core.compat import optimizers as native

__all__ = ["flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The 1-D concatenation of `tensors`."""
    return native.flatten(tensors)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views of `flat`, shaped like `tensors`."""
    return list(native.unflatten(flat, tensors))
