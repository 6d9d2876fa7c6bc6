"""The convolution's two launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._linear_attention.conv import plans
from apex._linear_attention.rows import Rows, summed

_MOST_TOKENS = 2**31 - 2**16


def _described(options: Any, x: Tensor, weight: Tensor) -> tuple[str, str, int, int, bool]:
    channels, width = weight.shape
    if width > plans.WIDEST or x.shape[:2].numel() > _MOST_TOKENS:
        raise KernelUnavailable(
            f"the kernels take at most {plans.WIDEST} taps and {_MOST_TOKENS:,} tokens"
        )
    return type_name(x.dtype), type_name(weight.dtype), channels, width, options.silu


class _Launch:
    def __init__(self, plan: plans.Plan, x: Tensor, bounds: Tensor | None) -> None:
        batch, length, channels = x.shape
        self.kernel, self.x = get_gpu(x.get_device()).load(plan.variant), Rows(x, plan.vec)
        self.down = ceil_div(batch * length, plan.rows)
        self.blocks = self.down * ceil_div(channels, 32 * plan.vec)
        self.sizes = 0 if bounds is None else len(bounds) - 1, batch * length, length, channels


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


class Forward(_Launch):
    def __init__(
        self, options: Any, needs: Any, x: Tensor, weight: Tensor, bias: Any, bounds: Any
    ) -> None:
        super().__init__(plans.forward(*_described(options, x, weight)), x, bounds)

    def run(self, x: Tensor, *others: Tensor | None) -> tuple[Tensor]:
        (x, stride), held, y = self.x(x), _dense(*others), x.new_empty(x.shape)
        self.kernel.launch(self.blocks, *map(pointer, (x, *held, y)), stride, *self.sizes)
        return (y,)


class Backward(_Launch):
    def __init__(
        self, options: Any, needs: Any, dy: Tensor, x: Tensor, weight: Any, bias: Any, bounds: Any
    ) -> None:
        self.needs, self.trains = needs, bool(needs[1] or needs[2])
        plan = plans.backward(*_described(options, x, weight), self.trains)
        super().__init__(plan, x, bounds)
        self.dy = Rows(dy, plan.vec)

    def run(self, dy: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Any, ...]:
        (dy, dy_stride), (x, stride), held = self.dy(dy), self.x(x), _dense(weight, *others)
        needs, shape, wide = self.needs, (self.down, *weight.shape), torch.float32
        dx = x.new_empty(x.shape) if needs[0] else None
        of_weight = x.new_empty(shape, dtype=wide) if self.trains else None
        of_bias = x.new_empty(shape[:2], dtype=wide) if needs[2] else None
        pointers = map(pointer, (dy, x, *held, dx, of_weight, of_bias))
        self.kernel.launch(self.blocks, *pointers, dy_stride, stride, *self.sizes)
        return dx, summed(of_weight, needs[1]), summed(of_bias, needs[2]), None
