"""Apex's low-level cross entropy, without autograd.

It is not told which label marks padding, since callers zero those rows' losses and `grad_loss`. So
a label out of range has the loss NaN, and is an error in `backward` unless its `grad_loss` is 0.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apex._core.checks import check_like
from apex._core.ranges import in_range
from apex._core.tensors import compute_type
from apex._transformer.adapters import check_rows
from apex._transformer.cross_entropy.op import Options, cross_entropy

__all__ = ["backward", "forward"]
# Apex puts its build date here. This is the date of the Apex whose interface is provided.
__version__ = "26.07.01"

_IGNORED = -(2**62)
_NO_NEEDS = (None, None, None)


def _checked(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Options, Tensor]:
    """The options, and the nearest class to each label."""
    check_rows(logits, labels)
    options = cross_entropy.checked((_IGNORED, float(smoothing)), (logits, labels, None))
    return options, labels.long().clamp(0, logits.shape[1] - 1)


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """Each row's fp32 loss and its log-sum-exp: fp32 if `half_to_float`, else like `logits`."""
    options, classes = _checked(logits, labels, smoothing)
    losses, statistics, _ = cross_entropy.forward(options, _NO_NEEDS, (logits, classes, None))
    losses, log_sum_exp = losses.masked_fill_(classes != labels, math.nan), statistics.sum(1)
    return [losses, log_sum_exp if half_to_float else log_sum_exp.to(logits.dtype)]


def backward(
    grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    """The gradient of `logits`. A 16-bit log-sum-exp is too coarse, and is computed again."""
    options, classes = _checked(logits, labels, smoothing)
    check_like("grad_loss", grad_loss, labels.shape, logits)
    check_like("max_log_sum_exp", max_log_sum_exp, labels.shape, logits)
    labels = labels.long().masked_fill((classes != labels) & (grad_loss == 0), _IGNORED)
    last = logits.shape[1] - 1
    labels = in_range("a label that is not ignored", labels, 0, last, exempt=_IGNORED)
    wide, inputs = compute_type(logits.dtype), (logits.detach(), labels, None)
    if max_log_sum_exp.dtype in (torch.float16, torch.bfloat16):
        statistics = cross_entropy.forward(options, _NO_NEEDS, inputs)[1]
    else:
        log_sum_exp = max_log_sum_exp.detach().to(wide)
        statistics = torch.stack((log_sum_exp, torch.zeros_like(log_sum_exp)), 1)
    tensors = (grad_loss.detach().to(wide), *inputs, statistics, None)
    dlogits: Tensor = cross_entropy.backward(options, (logits.dtype, None, None), tensors)[0]
    return dlogits
