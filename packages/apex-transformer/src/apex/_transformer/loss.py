"""Cross entropy of given logits: the one implementation behind every public name."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._transformer import loss_launch, loss_reference
from apex._transformer.checks import INTEGERS, check_constant, check_floating, refuse
from apex._transformer.loss_reference import compute_type
from apex._transformer.operators import needs_function, operation


def _fake_forward(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=compute_type(logits.dtype))
    return losses, torch.empty_like(losses), losses.new_empty(logits.shape[0], 2)


FORWARD = operation(
    "cross_entropy",
    "(Tensor logits, Tensor labels, Tensor? weights, int ignore_index, float smoothing)"
    " -> (Tensor, Tensor, Tensor)",
    loss_launch.forward,
    loss_reference.forward,
    _fake_forward,
)
BACKWARD = operation(
    "cross_entropy_backward",
    "(Tensor logits, Tensor labels, Tensor? weights, Tensor statistics, Tensor dlosses,"
    " int ignore_index, float smoothing) -> Tensor",
    loss_launch.backward,
    loss_reference.backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def check_options(smoothing: float, reduction: str = "none") -> None:
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label smoothing must be between 0 and 1, got {smoothing}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def checked_labels(name: str, labels: Tensor, shape: Sequence[int], x: Tensor) -> Tensor:
    if labels.dtype not in INTEGERS or labels.shape != shape or labels.device != x.device:
        refuse(name, f"integer class indices of shape {tuple(shape)} on {x.device}", labels)
    return labels.long()


def checked_weights(name: str, weights: Tensor | None, classes: int, x: Tensor) -> Tensor | None:
    if weights is None:
        return None
    if weights.shape != (classes,) or weights.device != x.device or not weights.is_floating_point():
        refuse(name, f"a floating-point tensor of shape ({classes},) on {x.device}", weights)
    check_constant(name, weights)
    return weights.to(compute_type(x.dtype))


def checked_rows(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Validate the arguments of Apex's functions, and return the labels as int64."""
    check_floating("logits", logits, "rows", "classes")
    if logits.shape[1] == 0:
        refuse("logits", "of shape [rows, classes] with at least one class", logits)
    check_options(smoothing)
    return checked_labels("labels", labels, logits.shape[:1], logits)


def forward_and_save(
    ctx: Any,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    losses, shares, statistics = FORWARD(logits, labels, weights, ignore_index, smoothing)
    ctx.save_for_backward(logits, labels, weights, statistics)
    ctx.options = (ignore_index, smoothing)
    return losses, shares


def differentiate(ctx: Any, dlosses: Tensor) -> Tensor:
    logits, labels, weights, statistics = ctx.saved_tensors
    if torch.is_grad_enabled():  # For a second derivative.
        return loss_reference.backward(logits, labels, weights, None, dlosses, *ctx.options)
    dlogits: Tensor = BACKWARD(logits, labels, weights, statistics, dlosses, *ctx.options)
    return dlogits


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor | None,
        ignore_index: int,
        smoothing: float,
    ) -> tuple[Tensor, Tensor]:
        losses, shares = forward_and_save(ctx, logits, labels, weights, ignore_index, smoothing)
        ctx.mark_non_differentiable(shares)
        ctx.set_materialize_grads(False)
        return losses, shares

    @staticmethod
    def backward(ctx: Any, dlosses: Any, _: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None if dlosses is None else differentiate(ctx, dlosses), None, None, None, None


def reduced_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """The differentiable loss, in fp32 or wider, of [rows, classes] logits that are valid."""
    run = _CrossEntropy.apply if needs_function(logits) else FORWARD
    losses, shares = run(logits, labels, weights, ignore_index, smoothing)[:2]
    return reduce(losses, shares, reduction)


def reduce(losses: Tensor, shares: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()
