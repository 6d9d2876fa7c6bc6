"""Apex's low-level cross entropy, without autograd. No label is ignored; a bad one gives NaN."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._transformer import loss
from apex._transformer.checks import refuse
from apex._transformer.loss_reference import compute_type

__all__ = ["backward", "forward"]
# Apex puts its build date here. This is the date of the Apex whose interface is provided.
__version__ = "26.07.01"

_NO_LABEL = -2  # Labels are clamped to -1 and up, so ignoring this one ignores none.


def _forward(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    losses, _, statistics = loss.FORWARD(logits.detach(), labels, None, _NO_LABEL, smoothing)
    return losses, statistics


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """Each row's fp32 loss and its log-sum-exp: fp32 if `half_to_float`, else like `logits`."""
    labels = loss.checked_rows(logits, labels, smoothing).clamp(min=-1)
    losses, statistics = _forward(logits, labels, float(smoothing))
    log_sum_exp = statistics.sum(1)
    return [losses, log_sum_exp if half_to_float else log_sum_exp.to(logits.dtype)]


def backward(
    grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """The gradient of `logits`. A 16-bit log-sum-exp is too coarse, and is computed again."""
    labels = loss.checked_rows(logits, labels, smoothing).clamp(min=-1)
    for name, tensor in (("grad_loss", grad_loss), ("max_log_sum_exp", max_log_sum_exp)):
        alike = tensor.shape == labels.shape and tensor.device == labels.device
        if not alike or not tensor.is_floating_point():
            wanted = f"a floating-point tensor of shape {tuple(labels.shape)} on {labels.device}"
            refuse(name, wanted, tensor)
    wide = compute_type(logits.dtype)
    if max_log_sum_exp.dtype in (torch.float16, torch.bfloat16):
        statistics = _forward(logits, labels, 0.0)[1]
    else:
        log_sum_exp = max_log_sum_exp.detach().to(wide)
        statistics = torch.stack((log_sum_exp, torch.zeros_like(log_sum_exp)), 1)
    dlosses = grad_loss.detach().to(wide)
    dlogits: Tensor = loss.BACKWARD(
        logits.detach(), labels, None, statistics, dlosses, _NO_LABEL, float(smoothing)
    )
    return dlogits
