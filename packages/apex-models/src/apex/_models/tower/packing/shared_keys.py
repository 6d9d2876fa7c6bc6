"""Gives each sequence its own copy of the keys and values of the tokens that it shares."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.dispatch import Operation
from apex._core.gpu import get_gpu
from apex._core.tensors import type_name
from apex._models.family import sum_uses


def _sums(rows: Tensor, uses: Tensor, first_uses: Tensor) -> Tensor:
    rows, (count, width) = rows.contiguous(), rows.shape
    is_aligned = width % 8 == 0 and rows.data_ptr() % 16 == 0
    kernel = get_gpu(rows.get_device()).load(sum_uses(type_name(rows.dtype), is_aligned))
    sums = rows.new_empty(len(first_uses), width)
    addresses = (each.data_ptr() for each in (rows, uses, first_uses, sums))
    kernel.launch(len(sums), *addresses, count, width)
    return sums


def _sums_reference(rows: Tensor, uses: Tensor, first_uses: Tensor) -> Tensor:
    return functional.embedding_bag(uses, rows, first_uses, mode="sum")


SUMS = Operation("sum_uses", _sums, _sums_reference)


class Gathered(torch.autograd.Function):
    """`x[keys]`. Backward adds up each token's uses in fp32, and always in the same order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, uses: Tensor, first_uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses, first_uses)
        return x.index_select(0, keys)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        add_up = _sums_reference if torch.is_grad_enabled() else SUMS
        return (
            add_up(dy.flatten(1), *ctx.saved_tensors).unflatten(1, dy.shape[1:]),
            None,
            None,
            None,
        )
