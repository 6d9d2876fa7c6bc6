"""The convolution's two launches."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.errors import KernelUnavailable
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._linear_attention.conv import plans
from apex._linear_attention.rows import Rows
from apex._linear_attention.sums import Sums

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
        described = _described(options, x, weight)
        plan, later = plans.forward(*described), plans.backward(*described, any(needs[1:]))
        get_gpu(x.get_device()).load_all([plan.variant, *[later.variant] * any(needs)])
        super().__init__(plan, x, bounds)

    def run(self, x: Tensor, *others: Tensor | None) -> tuple[Tensor]:
        (x, stride), held, y = self.x(x), _dense(*others), x.new_empty(x.shape)
        self.kernel.launch(self.blocks, *map(pointer, (x, *held, y)), stride, *self.sizes)
        return (y,)


class Backward(_Launch):
    def __init__(
        self, options: Any, needs: Any, dy: Tensor, x: Tensor, weight: Any, bias: Any, bounds: Any
    ) -> None:
        plan = plans.backward(*_described(options, x, weight), any(needs[1:]))
        super().__init__(plan, x, bounds)
        self.dy, self.needs_dx = Rows(dy, plan.vec), bool(needs[0])
        pairs = zip((weight, bias), needs[1:])
        self.sums = [Sums(self.down, parameter) if need else None for parameter, need in pairs]

    def run(self, dy: Tensor, x: Tensor, *others: Any) -> tuple[Any, ...]:
        (dy, dy_stride), (x, stride), held = self.dy(dy), self.x(x), _dense(*others)
        dx = x.new_empty(x.shape) if self.needs_dx else None
        tables: Any = [sums and sums.tables(x) for sums in self.sums]
        pointers = map(pointer, (dy, x, *held, dx, *tables))
        self.kernel.launch(self.blocks, *pointers, dy_stride, stride, *self.sizes)
        grads = [sums and sums(*given)[0] for sums, *given in zip(self.sums, tables, others)]
        return dx, *grads, None
