"""The launches of cross entropy. They take any strides, and labels and weights of any dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.compat.tensors import allocator
from apex._core.gpu import get_gpu
from apex._core.tensors import pointer, type_name
from apex._transformer.cross_entropy import plans
from apex._transformer.rows import require_indexable


def problem_of(logits: Tensor, weights: Tensor | None, smoothing: float) -> plans.Problem:
    classes = logits.shape[1]
    require_indexable("classes", classes)
    return plans.Problem(type_name(logits.dtype), classes, smoothing > 0, weights is not None)


def targets(labels: Tensor, weights: Tensor | None, smoothing: float) -> tuple[Any, Any, Any]:
    """What the kernels' `Target` reads. The caller holds these until it has launched."""
    labels = labels.long().contiguous()
    if weights is None:
        return labels, None, None
    weights = weights.float().contiguous()
    return labels, weights, weights.sum() if smoothing else None


def reduce(losses: Tensor, shares: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss, and the rows' shares in the divisor of a mean, or for a mean that divisor."""
    if reduction == "mean":
        divisor = shares.sum()
        return losses.sum() / divisor, divisor
    return losses if reduction == "none" else losses.sum(), shares


class Forward:
    def __init__(self, options: Any, needs: Any, logits: Tensor, _: Any, weights: Any) -> None:
        plan = plans.forward(problem_of(logits, weights, options.smoothing))
        self.kernel = get_gpu(logits.get_device()).load(plan.variant)
        self.options, self.blocks = options, plan.blocks(logits.shape[0])

    def run(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, ...]:
        ignore_index, smoothing, reduction, dtype = self.options
        rows, classes = logits.shape
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        labels, weights, total = targets(labels, weights, smoothing)
        empty, wide = allocator(logits), torch.float32
        losses, shares = empty((rows,), (1,), wide), empty((rows,), (1,), wide)
        statistics = empty((rows, 2), (2, 1), wide)
        self.kernel.launch(
            self.blocks, logits.data_ptr(), labels.data_ptr(), pointer(weights), pointer(total),
            losses.data_ptr(), shares.data_ptr(), statistics.data_ptr(),
            rows, logits.stride(0), ignore_index, classes, smoothing,
        )  # fmt: skip
        loss, shares = reduce(losses, shares, reduction)
        return loss if dtype is torch.float32 else loss.to(dtype), statistics, shares


class Backward:
    def __init__(self, options: Any, needs: Any, dloss: Tensor, logits: Tensor, *rest: Any) -> None:
        plan = plans.backward(problem_of(logits, rest[1], options.smoothing))
        self.kernel = get_gpu(logits.get_device()).load(plan.variant)
        self.options, self.blocks, self.tiles = options, plan.blocks(logits.shape[0]), plan.tiles

    def run(self, dloss: Tensor, logits: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        ignore_index, smoothing, reduction, _ = self.options
        labels, weights, statistics, shares = rest
        rows, classes = logits.shape
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        labels, weights, total = targets(labels, weights, smoothing)
        dloss = dloss / shares if reduction == "mean" else dloss
        dloss, statistics = dloss.float(), statistics.contiguous()
        dlogits = logits.new_empty(rows, classes)
        self.kernel.launch(
            self.blocks, logits.data_ptr(), labels.data_ptr(), pointer(weights), pointer(total),
            statistics.data_ptr(), dloss.data_ptr(), dlogits.data_ptr(),
            rows, logits.stride(0), dloss.stride(0) if reduction == "none" else 0,
            ignore_index, classes, self.tiles, smoothing,
        )  # fmt: skip
        return dlogits, None, None
