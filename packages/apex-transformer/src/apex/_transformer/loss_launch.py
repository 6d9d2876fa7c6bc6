"""Launchers of cross entropy. Arguments have been validated; any strides are taken.

Logits are [rows, classes] and labels int64. Class weights, statistics and dlosses are fp32.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._transformer import plans
from apex._transformer.checks import require_indexable


def _problem(logits: Tensor, weights: Tensor | None, smoothing: float) -> plans.Loss:
    require_indexable("classes", logits.shape[1])
    return plans.Loss(type_name(logits.dtype), logits.shape[1], smoothing > 0, weights is not None)


def _adjacent(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


def _targets(
    labels: Tensor, weights: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What the kernels' `Target` reads. The caller holds these until it has launched."""
    if weights is None:
        return labels.contiguous(), None, None
    return labels.contiguous(), weights.contiguous(), weights.sum() if smoothing else None


def forward(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its share in the divisor of a mean, and its log-sum-exp as two terms."""
    rows, cols = logits.shape
    plan = plans.loss_forward(_problem(logits, weights, smoothing))
    kernel = get_gpu(logits.get_device()).load(plan.variant)
    logits, targets = _adjacent(logits), _targets(labels, weights, smoothing)
    losses = logits.new_empty(rows, dtype=torch.float32)
    shares, statistics = torch.empty_like(losses), losses.new_empty(rows, 2)
    kernel.launch(
        plan.blocks(rows), logits.data_ptr(), *map(pointer, targets),
        losses.data_ptr(), shares.data_ptr(), statistics.data_ptr(),
        rows, logits.stride(0), ignore_index, cols, smoothing,
    )  # fmt: skip
    return losses, shares, statistics


def backward(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    statistics: Tensor,
    dlosses: Tensor,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    rows, cols = logits.shape
    plan = plans.loss_backward(_problem(logits, weights, smoothing))
    kernel = get_gpu(logits.get_device()).load(plan.variant)
    logits, targets = _adjacent(logits), _targets(labels, weights, smoothing)
    statistics, dlogits = statistics.contiguous(), logits.new_empty(rows, cols)
    kernel.launch(
        plan.blocks(rows), logits.data_ptr(), *map(pointer, targets),
        statistics.data_ptr(), dlosses.data_ptr(), dlogits.data_ptr(),
        rows, logits.stride(0), dlosses.stride(0), ignore_index, cols, plan.tiles, smoothing,
    )  # fmt: skip
    return dlogits


def in_place(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    dlosses: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Return losses and shares, and overwrite the scratch rows `logits` with their gradient."""
    rows, cols = logits.shape
    gpu = get_gpu(logits.get_device())
    problem = _problem(logits, weights, smoothing)
    kernel = gpu.load(plans.loss_in_place(problem, gpu.max_shared_bytes))
    targets = _targets(labels, weights, smoothing)
    dlosses = None if dlosses is None else dlosses.contiguous()
    losses, shares = logits.new_empty(2, rows, dtype=torch.float32)
    kernel.launch(
        rows, logits.data_ptr(), *map(pointer, targets), pointer(dlosses),
        losses.data_ptr(), shares.data_ptr(), logits.stride(0), ignore_index, cols, smoothing,
    )  # fmt: skip
    return losses, shares


def scale_gradient(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * scale` in `dtype`, in the same memory if it can be. Nobody else may hold it."""
    variant = plans.scale_gradient(type_name(gradient.dtype), type_name(dtype))
    kernel = get_gpu(gradient.get_device()).load(variant)
    result = gradient if dtype is gradient.dtype else torch.empty_like(gradient, dtype=dtype)
    count = gradient.numel()
    blocks = ceil_div(count, plans.SCALE_BLOCK)
    kernel.launch(blocks, gradient.data_ptr(), result.data_ptr(), scale.data_ptr(), count)
    return result
