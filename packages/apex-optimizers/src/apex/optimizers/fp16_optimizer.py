"""The `FP16_Optimizer` of the BERT scripts of 2019."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._optimizers.layout import state_dtype
from apex._optimizers.legacy.wrapper import LossScalingWrapper

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(LossScalingWrapper):
    """Like `apex.contrib.optimizers.FP16_Optimizer`, with one flat master for each group.

    The masters are in `fp32_groups_flat`, and the parameters become views of `fp16_groups_flat`,
    where they have its dtype. An absent gradient counts as zeros.
    """

    _MASTERS = "fp32_groups_flat"

    def _make_masters(self) -> list[list[Tensor]]:
        self.fp16_groups_flat = list(map(_flattened, self.fp16_groups))
        for params, flat in zip(self.fp16_groups, self.fp16_groups_flat):
            for param, view in zip(params, _views(flat, params)):
                if param.dtype is flat.dtype and param.requires_grad:
                    param.data = view
        self.fp32_groups_flat = [
            flat.to(state_dtype(flat), copy=True).requires_grad_() for flat in self.fp16_groups_flat
        ]
        return [[master] for master in self.fp32_groups_flat]

    def _step_lists(self) -> tuple[list[list[Any]], list[list[Tensor]]]:
        grads = [
            [_flattened([torch.zeros_like(p) if p.grad is None else p.grad for p in params])]
            for params in self.fp16_groups
        ]
        return grads, [[flat] for flat in self.fp16_groups_flat]

    def _after_step(self) -> None:
        """Serve the parameters that are no views: those of another dtype, or moved since."""
        for params, flat in zip(self.fp16_groups, self.fp16_groups_flat):
            start, trained = 0, [param for param in params if param.requires_grad]
            for param in params:
                address = flat.data_ptr() + start * flat.element_size()
                if param.requires_grad and param.data_ptr() != address:
                    param.copy_(flat[start : start + param.numel()].view(param.shape))
                start += param.numel()
            compat.mark_written(trained)


def _flattened(tensors: Sequence[Tensor]) -> Tensor:
    """In a dtype that holds them all."""
    if not tensors:
        return torch.empty(0, dtype=torch.float32, device="cpu")
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    return torch.cat([tensor.detach().reshape(-1).to(dtype) for tensor in tensors])


def _views(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like]) if like else ()
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like)]
