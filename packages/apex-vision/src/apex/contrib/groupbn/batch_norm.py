"""Apex's batch norm for tensors whose last dimension is the channels."""

from __future__ import annotations

from torch import Tensor

from apex._core.compat.training import BatchNorm
from apex._vision.group_batch_norm import check_images, normalize, process_group

__all__ = ["BatchNorm2d_NHWC"]


class BatchNorm2d_NHWC(BatchNorm):
    """`bn(x)` of [N, H, W, C], or with `fuse_relu`, `relu(bn(x))` or `relu(bn(x) + z)`.

    In training, the statistics cover `bn_group` consecutive ranks, which also average the gradients
    of weight and bias. All ranks must construct it. The last three arguments tune Apex's kernels,
    and have no effect here.
    """

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(num_features)
        self.fuse_relu, self.bn_group, self.multi_stream = fuse_relu, bn_group, multi_stream
        process_group(bn_group)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        check_images("x", x, self.num_features, 3)
        if z is not None and not self.fuse_relu:
            raise AssertionError("z is added only before a ReLU: pass fuse_relu=True")
        if z is not None and z.shape != x.shape:
            raise ValueError(f"z must have shape {tuple(x.shape)}, got {tuple(z.shape)}")
        y = normalize(self, x.permute(0, 3, 1, 2), self.bn_group).permute(0, 2, 3, 1)
        if z is not None:
            y = (y + z).to(y.dtype)
        return y.relu() if self.fuse_relu else y
