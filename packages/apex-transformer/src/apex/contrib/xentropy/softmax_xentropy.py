"""Apex's cross entropy with label smoothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.functions import PublicFunction, differentiate, record
from apex._transformer.adapters import check_rows
from apex._transformer.cross_entropy.op import cross_entropy, widened

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss(PublicFunction):
    """`apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)`.

    Returns the unreduced fp32 losses of [rows, classes] logits. Rows labelled `padding_idx` have
    no loss and no gradient, so **the default ignores class 0**. Any other label out of range is
    an error. `half_to_float` has no effect, since the arithmetic is always fp32.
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
        check_rows(logits, labels)
        options = (padding_idx, float(smoothing), "none", None)
        losses: Tensor = record(ctx, cross_entropy, options, logits, widened(labels), None)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return differentiate(ctx, cross_entropy, grad_loss)[0], None, None, None, None
