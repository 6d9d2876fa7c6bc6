"""Apex's cross entropy with label smoothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._transformer import loss

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """`apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)`.

    Returns the unreduced fp32 losses of [rows, classes] logits. Rows labelled `padding_idx` have
    no loss and no gradient, so **the default ignores class 0**. Any other label out of range gives
    NaN. `half_to_float` has no effect, since the arithmetic is always fp32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        labels = loss.checked_rows(logits, labels, smoothing)
        return loss.forward_and_save(ctx, logits, labels, None, padding_idx, float(smoothing))[0]

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return loss.differentiate(ctx, grad_loss), None, None, None, None
