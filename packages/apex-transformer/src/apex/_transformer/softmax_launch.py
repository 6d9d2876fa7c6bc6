"""Launchers of softmax. Arguments have been validated; any strides are taken.

The scale is `scale_tensor` if there is one, which a compiled graph cannot turn into a float.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, pointer, type_name
from apex._transformer import plans
from apex._transformer.checks import require_indexable

# From this size on, L2 has lost the start of a mask by the time that the next head wants it.
_LARGE_MASK_BYTES = 2**20


def _addressable_mask(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as a view of x's shape, in rows of adjacent bytes that are as aligned as x's."""
    cols, vector = x.shape[-1], 16 // x.element_size()
    view = mask.expand(x.shape)
    if cols == 1:
        return view
    batch, head, query, key = view.stride()
    if key == 1 and (cols % vector or (view.data_ptr() | batch | head | query) % vector == 0):
        return view
    rows = mask.expand(*mask.shape[:-1], cols)
    return rows.clone(memory_format=torch.contiguous_format).expand(x.shape)


def forward(
    x: Tensor, mask: Tensor | None, scale: float, scale_tensor: Tensor | None, causal: bool
) -> Tensor:
    """x is [..., queries, keys], and has four dimensions if there is a mask."""
    queries, cols = x.shape[-2:]
    require_indexable("keys", cols)
    plan = plans.softmax_forward(plans.Softmax(type_name(x.dtype), cols, causal, mask is not None))
    kernel = get_gpu(x.get_device()).load(plan.variant)
    y = x.new_empty(x.shape)
    if x.numel() == 0:
        return y
    x, rows = addressable(x), x.numel() // cols
    heads, heads_first, strides = 1, False, [0, 0, 0]
    if mask is not None:
        mask = _addressable_mask(mask, x)
        heads, strides = x.shape[1], list(mask.stride()[:3])
        heads_first = strides[1] == 0 and queries * strides[2] >= _LARGE_MASK_BYTES
    kernel.launch(
        plan.blocks(rows), x.data_ptr(), pointer(mask), y.data_ptr(), rows, heads, queries,
        *strides, cols, heads_first, scale if scale_tensor is None else float(scale_tensor),
    )  # fmt: skip
    return y


def backward(
    dy: Tensor, y: Tensor, scale: float, scale_tensor: Tensor | None, causal: bool
) -> Tensor:
    queries, cols = y.shape[-2:]
    require_indexable("keys", cols)
    plan = plans.softmax_backward(plans.Softmax(type_name(y.dtype), cols, causal))
    kernel = get_gpu(y.get_device()).load(plan.variant)
    dx = y.new_empty(y.shape)
    if y.numel() == 0:
        return dx
    dy, y, rows = addressable(dy), addressable(y), y.numel() // cols
    kernel.launch(
        plan.blocks(rows), dy.data_ptr(), y.data_ptr(), dx.data_ptr(), rows, queries, cols,
        scale if scale_tensor is None else float(scale_tensor),
    )  # fmt: skip
    return dx
