"""The launches of softmax. They take any strides."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, pointer, type_name
from apex._transformer.rows import RowPlan, require_indexable
from apex._transformer.softmax import plans

# From this size on, L2 has lost the start of a mask by the time that the next head wants it.
_LARGE_MASK_BYTES = 2**20


def _addressable_mask(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as a view of x's shape, in rows of adjacent bytes that are as aligned as x's."""
    keys, vector = x.shape[-1], 16 // x.element_size()
    view = mask.expand(x.shape)
    if keys == 1:
        return view
    batch, head, query, key = view.stride()
    if key == 1 and (keys % vector or (view.data_ptr() | batch | head | query) % vector == 0):
        return view
    rows = mask.expand(*mask.shape[:-1], keys)
    return rows.clone(memory_format=torch.contiguous_format).expand(x.shape)


class _Launch:
    def __init__(self, choose: Callable[..., RowPlan], options: Any, x: Tensor, masked: bool):
        self.queries, self.keys = x.shape[-2:]
        require_indexable("keys", self.keys)
        plan = choose(plans.Problem(type_name(x.dtype), self.keys, options.causal, masked))
        self.kernel = get_gpu(x.get_device()).load(plan.variant)
        self.rows = x.numel() // max(1, self.keys)
        self.blocks, self.scale = plan.blocks(self.rows), options.scale


class Forward(_Launch):
    def __init__(self, options: Any, needs: Any, x: Tensor, mask: Any, scale: Any) -> None:
        super().__init__(plans.forward, options, x, mask is not None)

    def run(self, x: Tensor, mask: Tensor | None, scale: Tensor | None) -> tuple[Tensor]:
        x, y = addressable(x), x.new_empty(x.shape)
        heads, heads_first, strides = 1, False, [0, 0, 0]
        if mask is not None:
            mask = _addressable_mask(mask, x)
            heads, strides = x.shape[1], list(mask.stride()[:3])
            heads_first = strides[1] == 0 and self.queries * strides[2] >= _LARGE_MASK_BYTES
        self.kernel.launch(
            self.blocks, x.data_ptr(), pointer(mask), y.data_ptr(), self.rows, heads, self.queries,
            *strides, self.keys, heads_first, self.scale if scale is None else float(scale),
        )  # fmt: skip
        return (y,)


class Backward(_Launch):
    def __init__(self, options: Any, needs: Any, dy: Tensor, y: Tensor, scale: Any) -> None:
        super().__init__(plans.backward, options, y, False)

    def run(self, dy: Tensor, y: Tensor, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        dy, y, dx = addressable(dy), addressable(y), y.new_empty(y.shape)
        self.kernel.launch(
            self.blocks, dy.data_ptr(), y.data_ptr(), dx.data_ptr(), self.rows, self.queries,
            self.keys, self.scale if scale is None else float(scale),
        )  # fmt: skip
        return dx, None, None
