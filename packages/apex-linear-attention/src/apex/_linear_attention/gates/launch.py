"""The gates' two launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, pointer, type_name
from apex._linear_attention.gates import plans
from apex._linear_attention.rows import Rows
from apex._linear_attention.sums import Sums


class _Launch:
    def __init__(self, plan: Any, a: Tensor, b: Any, log_rate: Tensor, shift: Tensor) -> None:
        variant = plan(*(type_name(tensor.dtype) for tensor in (a, log_rate, shift)))
        self.kernel = get_gpu(a.get_device()).load(variant)
        self.a, self.b = Rows(a, 1), (lambda b: (None, 0)) if b is None else Rows(b, 1)
        self.tokens, self.heads = a.shape[:-1].numel(), a.shape[-1]

    def inputs(self, a: Any, b: Any, log_rate: Tensor, shift: Tensor) -> tuple[Any, Any]:
        """The tensors to read, and the kernel's last parameters."""
        (a, a_stride), (b, b_stride) = self.a(a), self.b(b)
        sizes = a_stride, b_stride, self.tokens, self.heads
        return (a, b, log_rate.contiguous(), shift.contiguous()), sizes


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, *inputs: Any) -> None:
        super().__init__(plans.forward, *inputs)

    def run(self, a: Tensor, b: Any, *parameters: Tensor) -> tuple[Any, ...]:
        held, sizes = self.inputs(a, b, *parameters)
        g = a.new_empty(a.shape, dtype=torch.float32)
        beta = None if b is None else a.new_empty(a.shape)
        blocks = ceil_div(self.tokens * self.heads, plans.THREADS)
        self.kernel.launch(blocks, *map(pointer, (*held, g, beta)), *sizes)
        return g, beta


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, dg: Any, dbeta: Any, *inputs: Any) -> None:
        super().__init__(plans.backward, *inputs)
        self.needs, self.blocks = needs, ceil_div(self.tokens, plans.ROWS)
        self.sums = Sums(self.blocks, *inputs[2:]) if any(needs[2:]) else None

    def run(self, dg: Any, dbeta: Any, a: Tensor, *others: Any) -> tuple[Any, ...]:
        (held, sizes), needs = self.inputs(a, *others), self.needs
        grads = [None if grad is None else grad.contiguous() for grad in (dg, dbeta)]
        da, db = (a.new_empty(a.shape) if need else None for need in needs[:2])
        tables: Any = self.sums and self.sums.tables(a)
        self.kernel.launch(
            self.blocks, *map(pointer, (*grads, *held, da, db, tables)), *sizes,
            blocks_y=ceil_div(self.heads, plans.HEADS),
        )  # fmt: skip
        totals: Any = self.sums(tables, *held[2:]) if self.sums else (None, None)
        return da, db, *(total if need else None for total, need in zip(totals, needs[2:]))
