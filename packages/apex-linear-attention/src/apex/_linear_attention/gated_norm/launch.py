"""The gated norm's two launches."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name
from apex._linear_attention.gated_norm import plans
from apex._linear_attention.rows import Rows
from apex._linear_attention.sums import Sums


class _Launch:
    def __init__(self, directions: Any, options: Any, x: Tensor, gate: Tensor, weight: Any) -> None:
        """It launches the first of `directions`, and compiles the others meanwhile."""
        types = tuple(map(type_name, (x.dtype, gate.dtype, weight.dtype, options.dtype)))
        tokens, size = x.shape[:-1].numel(), x.shape[-1] // options.groups
        form = types, size, options.groups, options.silu, options.gate_first
        plan, *_ = due = [plans.plan(direction, *form) for direction in directions]
        self.kernel = get_gpu(x.get_device()).load_all([each.variant for each in due])[0]
        self.vec = plan.vec
        self.x, self.gate = Rows(x, plan.vec), Rows(gate, plan.vec)
        self.blocks, self.groups = ceil_div(tokens, plan.rows), options.groups
        self.sizes, self.dtype = (tokens, size, options.eps), options.dtype


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, *inputs: Tensor) -> None:
        super().__init__(["forward", *["backward"] * any(needs)], options, *inputs)

    def run(self, x: Tensor, gate: Tensor, weight: Tensor) -> tuple[Tensor]:
        (x, x_stride), (gate, gate_stride), weight = self.x(x), self.gate(gate), addressable(weight)
        y = x.new_empty(x.shape, dtype=self.dtype)
        self.kernel.launch(
            self.blocks, *map(pointer, (x, gate, weight, y)), x_stride, gate_stride, *self.sizes,
            blocks_y=self.groups,
        )  # fmt: skip
        return (y,)


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, dy: Tensor, *inputs: Tensor) -> None:
        super().__init__(["backward"], options, *inputs)
        self.needs, self.dy = needs, Rows(dy, self.vec)
        self.blocks = min(self.blocks, max(1, self.kernel.resident_blocks // self.groups))
        self.sums = Sums(self.blocks, inputs[2]) if needs[2] else None

    def run(self, dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor) -> tuple[Any, ...]:
        rows: Any = self.dy(dy), self.x(x), self.gate(gate)
        (dy, x, gate), strides = zip(*rows)
        needs, weight = self.needs, addressable(weight)
        dx = x.new_empty(x.shape) if needs[0] else None
        of_gate = gate.new_empty(x.shape) if needs[1] else None
        table: Any = self.sums and self.sums.tables(x)
        pointers = map(pointer, (dy, x, gate, weight, dx, of_gate, table))
        self.kernel.launch(self.blocks, *pointers, *strides, *self.sizes, blocks_y=self.groups)
        return dx, of_gate, self.sums and self.sums(table, weight)[0]
