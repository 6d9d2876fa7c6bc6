"""Apex's focal loss, for detectors that score every anchor against every class."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.functions import PublicFunction, differentiate, record
from apex._vision.focal_loss import op

__all__ = ["FocalLoss", "focal_loss"]


class FocalLoss(PublicFunction):
    """`apply` takes the arguments of `focal_loss`."""

    @staticmethod
    def forward(
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positives_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        options = (int(num_real_classes), float(alpha), float(gamma), float(label_smoothing))
        inputs = (cls_output, cls_targets_at_level, num_positives_sum)
        loss: Tensor = record(ctx, op.focal_loss, options, *inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (differentiate(ctx, op.focal_loss, grad_loss)[0], *(None,) * 6)


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The sum of the focal losses of [..., C] logits, divided by `num_positive_sum`, in fp32.

    With q = sigmoid(x) and s = `label_smoothing`, a row's target class adds
    `alpha * (1 - q)**gamma * BCE(x, 1 - s / 2)`, and each other class adds
    `(1 - alpha) * q**gamma * BCE(x, s / 2)`. A target of -2 ignores its row, and any other
    negative one means background. Columns from `num_real_classes` on are padding, and a target
    among them is an error. Unlike in Apex, a `num_positive_sum` of 0 counts as 1.
    """
    options = (int(num_real_classes), float(alpha), float(gamma), float(label_smoothing))
    loss: Tensor = op.focal_loss(options, cls_output, cls_targets_at_level, num_positive_sum)
    return loss
