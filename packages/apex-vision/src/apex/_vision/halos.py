"""Halos: the rows or columns that a rank's band of an image needs from its two neighbours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._core.functions import apply_across_ranks


def split_dimension(explicit_nhwc: bool, H_split: bool) -> int:
    return (2 if H_split else 3) - bool(explicit_nhwc)


def edges(y: Tensor, dim: int, width: int, margin: int = 0) -> tuple[Tensor, Tensor]:
    """Views of the first and the last `width` rows inside a `margin`."""
    if y.dim() != 4 or y.shape[dim] < width + 2 * margin:
        raise ValueError(
            f"a halo of {width} needs 4 dimensions, and at least {width + 2 * margin} entries in "
            f"dimension {dim}, got shape {tuple(y.shape)}"
        )
    return y.narrow(dim, margin, width), y.narrow(dim, y.shape[dim] - margin - width, width)


def attach_halos(y: Tensor, exchanger: Any, dim: int, width: int) -> Tensor:
    """y between its neighbours' edges."""
    padded: Tensor = apply_across_ranks(AttachHalos, "halos", y, exchanger, dim, width)
    return padded


class AttachHalos(torch.autograd.Function):
    """Backward sends the gradient of each halo back to the rank that owns those rows."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, exchanger: Any, dim: int, width: int) -> Tensor:
        ctx.call = (exchanger, dim, width)
        halos = exchanger.left_right_halo_exchange(*edges(y, dim, width))
        # `cat` keeps the `channels_last` of y only if every part has it.
        left, right = [torch.empty_like(y.narrow(dim, 0, width)).copy_(halo) for halo in halos]
        return torch.cat((left, y, right), dim)

    @staticmethod
    @once_differentiable  # Autograd does not see the messages.
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        exchanger, dim, width = ctx.call
        returned = exchanger.left_right_halo_exchange(*edges(grad, dim, width))
        dy = grad.narrow(dim, width, grad.shape[dim] - 2 * width).clone()
        for edge, part in zip(edges(dy, dim, width), returned):
            edge.add_(part)
        return dy, None, None, None
