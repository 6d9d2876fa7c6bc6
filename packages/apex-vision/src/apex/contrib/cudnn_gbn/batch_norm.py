"""Apex's batch norm over a group of ranks."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import modes
from apex._core.compat.training import BatchNorm
from apex._vision.group_batch_norm import check_images, normalize, process_group

__all__ = ["GroupBatchNorm2d"]


class GroupBatchNorm2d(BatchNorm):
    """Batch norm of [N, C, H, W], which is first cast to the dtype of autocast.

    In training, the statistics cover `group_size` consecutive ranks, which also average the
    gradients of weight and bias. All ranks must construct it.
    """

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.group_size = group_size
        process_group(group_size)

    def forward(self, input: Tensor) -> Tensor:
        check_images("input", input, self.num_features, 1)
        dtype = modes.autocast_dtype(input)
        if dtype is not None and input.dtype is not torch.float64:
            input = input.to(dtype)
        return normalize(self, input, self.group_size)
