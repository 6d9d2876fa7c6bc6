"""The launches of the loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, pointer, type_name
from apex._transducer.cells import as_int64
from apex._transducer.loss import plans


class _Launch:
    def __init__(self, options: Any, x: Tensor, label: Tensor) -> None:
        batch, steps = label.shape[0], label.shape[1] + 1
        self.options, self.shape = options, (batch, options.frames, steps)
        self.sizes = (x.shape[0], *self.shape)
        self.blocks, self.blocks_y = batch * options.frames, plans.blocks_of_a_frame(steps)

    def _for_each_cell(self, kernel: Any, classes: int, *tensors: Tensor | None) -> None:
        arguments = (*map(pointer, tensors), *self.sizes, classes, self.options.blank)
        kernel.launch(self.blocks, *arguments, blocks_y=self.blocks_y)


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, x: Tensor, label: Tensor, *rest: Any) -> None:
        super().__init__(options, x, label)
        gpu = get_gpu(x.get_device())
        self.scores = gpu.load(plans.scores(type_name(x.dtype)))
        self.lattice = gpu.load(plans.LATTICE)

    def run(self, x: Tensor, *integers: Any) -> tuple[Tensor | None, ...]:
        x, (label, *lengths) = addressable(x), as_int64(*integers)
        alpha = x.new_empty(self.shape, dtype=torch.float32)
        beta, scores = torch.empty_like(alpha), alpha.new_empty(*self.shape, 2)
        log_sums = torch.empty_like(alpha) if self.options.logits else None
        losses = alpha.new_empty(self.shape[0])
        self._for_each_cell(self.scores, x.shape[-1], x, label, *lengths, scores, log_sums)
        pointers = map(pointer, (scores, label, *lengths, alpha, beta, losses))
        self.lattice.launch(self.shape[0], *pointers, *self.sizes, x.shape[-1], blocks_y=2)
        return losses.to(self.options.dtype), alpha, beta, log_sums


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, dloss: Tensor, x: Tensor, *rest: Any) -> None:
        super().__init__(options, x, rest[0])
        self.kernel = get_gpu(x.get_device()).load(plans.backward(type_name(x.dtype)))

    def run(self, dloss: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        dloss, x, integers = dloss.float().contiguous(), addressable(x), as_int64(*rest[:4])
        extras = [None if extra is None else extra.contiguous() for extra in rest[4:]]
        dx = x.new_empty(x.shape)
        self._for_each_cell(self.kernel, x.shape[-1], dloss, x, *integers, *extras, dx)
        return dx, None, None, None, None
