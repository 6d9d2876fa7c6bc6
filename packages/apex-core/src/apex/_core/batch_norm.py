"""Batch norm over a group of ranks: PyTorch's on CUDA, and its plain statement elsewhere."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from apex._core.compat.training import SyncBatchNormFunction


def consecutive_ranks(size: int) -> Any:
    """A new process group of `size` consecutive ranks, with this one. All ranks must call."""
    world_size = dist.get_world_size()
    if size < 1 or world_size % size:
        raise AssertionError(f"group_size must divide {world_size}, the ranks, got {size}")
    starts = range(0, world_size, size)
    groups = [dist.new_group(list(range(start, start + size))) for start in starts]
    return groups[dist.get_rank() // size]


def batch_norm(
    layer: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, group: Any, counts: bool
) -> Tensor:
    """What the batch norm `layer` makes of `x`, with the statistics of `group` if there is one.

    In training it updates the running statistics, and if it `counts`, `num_batches_tracked` too.
    """
    updating = layer.training and layer.track_running_stats
    momentum = layer.momentum or 0.0
    if updating and layer.momentum is None and layer.num_batches_tracked is not None:
        momentum = 1 / (float(layer.num_batches_tracked) + 1)
    running: list[Any] = [layer.running_mean, layer.running_var]
    if layer.training and not updating:
        running = [None, None]
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, var, weight, bias = (
        None if tensor is None else tensor.to(dtype) for tensor in (*running, weight, bias)
    )
    if group is not None:
        y = _across_ranks(x, mean, var, weight, bias, momentum, layer.eps, group)
    else:
        training = layer.training or mean is None
        y = functional.batch_norm(x, mean, var, weight, bias, training, momentum, layer.eps)
    for buffer, updated in zip(running, (mean, var)):
        if updating and updated is not buffer:
            buffer.copy_(updated)
    if updating and counts and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
    return y


def _across_ranks(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Any,
) -> Tensor:
    """Normalize over all but dimension 1. The other tensors are fp32, or fp64 if `x` is."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if running_mean is None or running_var is None:
        # Without them, PyTorch would count the elements in the dtype of `x`.
        running_mean, running_var = x.new_zeros((2, x.shape[1]), dtype=dtype)
    if not x.is_cuda:
        y = _statement(x.to(dtype), running_mean, running_var, weight, bias, momentum, eps, group)
        return y.to(x.dtype)
    # For an empty batch, PyTorch would send statistics in the dtype of `x`.
    source = x if x.numel() else x.to(dtype)
    size = dist.get_world_size(group)
    y = SyncBatchNormFunction.apply(
        source, weight, bias, running_mean, running_var, eps, momentum, group, size
    )
    if not x.numel():  # This rank too must have gradients to reduce: zeros.
        y = y + sum(param.sum() for param in (weight, bias) if param is not None)
    return y.to(x.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def _statement(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Any,
) -> Tensor:
    dims = [0, *range(2, x.dim())]
    shape = [-1] + [1] * (x.dim() - 2)
    count = x.new_full((1,), math.prod(x.shape[dim] for dim in dims))
    sums = _SumOverRanks.apply(torch.cat([x.sum(dims), count]), group)
    count = sums[-1].detach()
    if count <= 1:
        raise ValueError(f"training needs more than 1 value per channel, got {int(count)} in all")
    mean = sums[:-1] / count
    centered = x - mean.view(shape)
    variance = _SumOverRanks.apply(centered.square().sum(dims), group) / count
    with torch.no_grad():
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    y = centered * (variance + eps).rsqrt().view(shape)
    y = y if weight is None else y * weight.view(shape)
    return y if bias is None else y + bias.view(shape)
