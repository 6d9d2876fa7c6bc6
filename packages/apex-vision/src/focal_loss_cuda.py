"""Apex's low-level focal loss, without autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.tensors import compute_type
from apex._vision.focal_loss.op import check_number, divisor, focal_loss

__all__ = ["backward", "forward"]


def forward(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positives_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    smoothing_factor: float,
) -> list[Tensor]:
    """[the loss, the derivative of its sum before the division by `num_positives_sum`]."""
    inputs = (cls_output.detach(), cls_targets_at_level, num_positives_sum)
    given = (int(num_real_classes), float(alpha), float(gamma), float(smoothing_factor))
    options, needs = focal_loss.checked(given, inputs), (cls_output.dtype, None, None)
    loss = focal_loss.forward(options, needs, inputs)[0]
    one = torch.ones_like(loss)
    with torch.no_grad():
        return [loss, focal_loss.backward(options, needs, (one, *inputs[:2], one))[0]]


def backward(grad_output: Tensor, partial_grad: Tensor, num_positives_sum: Tensor) -> Tensor:
    """`partial_grad`, multiplied in place by `grad_output / num_positives_sum`."""
    check_number("grad_output", grad_output, partial_grad)
    check_number("num_positives_sum", num_positives_sum, partial_grad)
    wide = compute_type(partial_grad.dtype)
    # With a dimension, the factor is not first rounded to the dtype of `partial_grad`.
    factor = grad_output.to(wide).reshape(1) / divisor(num_positives_sum, wide)
    partial_grad.detach().mul_(factor.detach())
    return partial_grad
