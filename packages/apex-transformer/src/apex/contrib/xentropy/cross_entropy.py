"""Cross entropy with the interface of `torch.nn.CrossEntropyLoss`."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import modes
from apex._core.checks import refuse
from apex._transformer.cross_entropy.op import check_labels, check_options, cross_entropy, widened

__all__ = ["FusedCrossEntropyLoss", "fused_cross_entropy"]


def fused_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices, without an fp32 copy of the logits.

    `input` is [classes], [batch, classes] or [batch, classes, ...], and `target` has its shape
    without the classes. The arithmetic is fp32. The result has `dtype`, by default PyTorch's
    choice: that of `input`, or fp32 under autocast. A label out of range is an error.
    """
    if dtype is None and modes.autocast_dtype(input) is None:
        dtype = input.dtype
    options = (ignore_index, float(label_smoothing), reduction, dtype)
    loss: Tensor
    if input.dim() == 2:
        loss = cross_entropy(options, input, widened(target), weight)
        return loss
    axis = 0 if input.dim() == 1 else 1
    if input.dim() == 0 or input.shape[axis] == 0:
        refuse("input", "floating-point logits of shape [batch, classes, ...] or [classes]", input)
    check_labels("target", target, input.shape[:axis] + input.shape[axis + 1 :], input)
    logits = input.movedim(axis, -1).reshape(-1, input.shape[axis])
    loss = cross_entropy(options, logits, widened(target).reshape(-1), weight)
    return loss.view(target.shape) if reduction == "none" else loss


class FusedCrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` for class indices. See `fused_cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        check_options(self.label_smoothing, self.reduction)
        self.dtype = dtype

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return fused_cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dtype=self.dtype,
        )
