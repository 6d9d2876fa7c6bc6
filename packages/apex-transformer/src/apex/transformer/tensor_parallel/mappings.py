"""Differentiable collectives over the tensor-parallel group. None changes its input."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from apex._core import lacking
from apex._core.functions import apply_across_ranks
from apex.transformer import parallel_state
from apex.transformer.utils import divide

__all__ = [
    "copy_to_tensor_model_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]
__getattr__ = lacking.explained(__name__)

_Move = Callable[[Tensor, int], Tensor]


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """The input itself. Its gradient is summed over the ranks."""
    return _apply(input_, _same, _sum, -1)


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """The sum over the ranks. The gradient passes through."""
    return _apply(input_, _sum, _same, -1)


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """This rank's slice of the last dimension."""
    return _apply(input_, _own_slice, _gather, -1)


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    """The inputs of all ranks, joined in the last dimension."""
    return _apply(input_, _gather, _own_slice, -1)


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    """This rank's slice of the first dimension."""
    return _apply(input_, _own_slice, _gather, 0)


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Move, back: _Move, dim: int) -> Tensor:
        ctx.reverse = (back, there, dim)
        return there(x, dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _Mapping.apply(grads[0], *ctx.reverse), None, None, None


def _apply(x: Tensor, there: _Move, back: _Move, dim: int) -> Tensor:
    alone = parallel_state.get_tensor_model_parallel_world_size() == 1
    what = "a tensor-parallel mapping"
    return x if alone else apply_across_ranks(_Mapping, what, x, there, back, dim)


def _same(x: Tensor, dim: int) -> Tensor:
    return x


def _sum(x: Tensor, dim: int) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
    return total


def _own_slice(x: Tensor, dim: int) -> Tensor:
    size = divide(x.shape[dim], parallel_state.get_tensor_model_parallel_world_size())
    own = x.narrow(dim, parallel_state.get_tensor_model_parallel_rank() * size, size)
    return own.clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, dim: int) -> Tensor:
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    slices = [x.new_empty(x.shape) for _ in range(ranks)]
    dist.all_gather(slices, x.contiguous(), parallel_state.get_tensor_model_parallel_group())
    return torch.cat(slices, dim)
