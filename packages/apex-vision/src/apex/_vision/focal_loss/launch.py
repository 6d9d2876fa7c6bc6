"""The launches of the focal loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name
from apex._vision.focal_loss import plans

_MOST_COLS = 2**30  # The kernels add two columns in an int.


class _Launch:
    def __init__(self, plan: plans.Plan, options: Any, x: Tensor) -> None:
        classes, alpha, gamma, smoothing = options
        if x.shape[-1] > _MOST_COLS:
            raise KernelUnavailable(f"kernels take at most {_MOST_COLS} classes")
        self.kernel = get_gpu(x.get_device()).load(plan.variant)
        self.blocks = ceil_div(x.numel(), plan.elements)
        self.scalars = (x.numel(), x.shape[-1], classes, alpha, gamma, smoothing / 2)


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, x: Tensor, *rest: Tensor) -> None:
        super().__init__(plans.forward(type_name(x.dtype)), options, x)

    def run(self, x: Tensor, labels: Tensor, positives: Tensor) -> tuple[Tensor]:
        parts = x.new_empty(self.blocks, dtype=torch.float32)
        tensors = (addressable(x), labels.long().contiguous(), positives.float(), parts)
        self.kernel.launch(self.blocks, *map(pointer, tensors), *self.scalars)
        return (parts.sum(),)


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, dloss: Tensor, x: Tensor, *rest: Tensor) -> None:
        super().__init__(plans.backward(type_name(x.dtype)), options, x)

    def run(self, dloss: Tensor, x: Tensor, labels: Tensor, positives: Tensor) -> tuple[Any, ...]:
        dx = x.new_empty(x.shape)
        tensors = (dloss.float(), addressable(x), labels.long().contiguous(), positives.float(), dx)
        self.kernel.launch(self.blocks, *map(pointer, tensors), *self.scalars)
        return dx, None, None
