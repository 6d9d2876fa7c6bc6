"""What Apex's two group batch norms share."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._core.batch_norm import batch_norm, consecutive_ranks
from apex._core.functions import apply_across_ranks


def process_group(size: int) -> Any:
    """This rank's group of `size` consecutive ranks, or None for 1. The first call is collective.

    All layers share it, and none holds it, so they can be copied and pickled.
    """
    if size == 1:
        return None
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"a batch norm over {size} ranks must come after torch.distributed.init_process_group"
        )
    return _group_within(dist.group.WORLD, size)


@functools.lru_cache(maxsize=None)
def _group_within(world: Any, size: int) -> Any:
    return consecutive_ranks(size)


class _MeanGradients(torch.autograd.Function):
    """Passes the weight and the bias on, and averages their gradients over a group."""

    @staticmethod
    def forward(ctx: Any, group: Any, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        ctx.group = group
        return weight.view_as(weight), bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        both = torch.stack(grads) / dist.get_world_size(ctx.group)
        dist.all_reduce(both, group=ctx.group)
        return None, both[0], both[1]


def check_images(name: str, x: Tensor, channels: int, dim: int) -> None:
    if x.dim() != 4 or x.shape[dim] != channels:
        raise ValueError(
            f"{name} must have 4 dimensions, and {channels} channels in dimension {dim}, "
            f"got shape {tuple(x.shape)}"
        )


def normalize(layer: Any, x: Tensor, size: int) -> Tensor:
    """Of [N, C, H, W]. As in Apex, batches are not counted, unless `momentum=None` needs that."""
    group, weight, bias = process_group(size) if layer.training else None, layer.weight, layer.bias
    if group is not None and weight is not None:
        weight, bias = apply_across_ranks(_MeanGradients, "a group batch norm", group, weight, bias)
    return batch_norm(layer, x, weight, bias, group, counts=layer.momentum is None)
