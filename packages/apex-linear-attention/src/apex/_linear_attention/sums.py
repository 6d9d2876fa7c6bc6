"""A parameter's gradient, from the sums that the blocks of a backward kernel leave."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core import sum_plans
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name


class Sums:
    """For one parameter, or for two of one shape. Each gets a table with `rows` rows."""

    def __init__(self, rows: int, *parameters: Tensor) -> None:
        first, last = parameters[0], parameters[-1]
        variant = sum_plans.variant(type_name(first.dtype), type_name(last.dtype))
        self._kernel, self._sizes = get_gpu(first.get_device()).load(variant), (rows, first.numel())
        self._shape = len(parameters), rows, ceil_div(first.numel(), 4) * 4

    def tables(self, x: Tensor) -> Tensor:
        return x.new_empty(self._shape, dtype=torch.float32)

    def __call__(self, tables: Tensor, *parameters: Tensor) -> list[Tensor]:
        grads = [parameter.new_empty(parameter.shape) for parameter in parameters]
        self._kernel.launch(
            ceil_div(self._sizes[1], sum_plans.COLUMNS), tables.data_ptr(), grads[0].data_ptr(),
            grads[-1].data_ptr(), *self._sizes, blocks_y=len(grads),
        )  # fmt: skip
        return grads
