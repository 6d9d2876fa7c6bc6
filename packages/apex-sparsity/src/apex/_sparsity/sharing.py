"""Finds the tensors of a model that lie in the same memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Container

from torch import Tensor, nn

from apex._core import compat


def unshared(tensors: list[Tensor]) -> set[Tensor]:
    """Those that are listed once, and whose memory no other one overlaps."""
    dense = list(filter(_has_memory, tensors))
    spans = [(tensor.data_ptr(), _last_address(tensor)) for tensor in dense]
    firsts, lasts = sorted(span[0] for span in spans), sorted(span[1] for span in spans)
    counts = [bisect_right(firsts, last) - bisect_left(lasts, first) for first, last in spans]
    return {tensor for tensor, count in zip(dense, counts) if count == 1}


def tied(model: nn.Module, chosen: Container[tuple[nn.Module, str]]) -> set[Tensor]:
    """The parameters that also serve, in whole or in part, in a place that is not `chosen`."""
    places = [
        (param, (module, name) in chosen)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if not isinstance(param, nn.UninitializedParameter)
    ]
    inside = {param for param, is_chosen in places if is_chosen}
    outside = {param for param, is_chosen in places if not is_chosen}
    alone = unshared(list(inside | outside))
    return {p for p in inside if p in outside or (_has_memory(p) and p not in alone)}


def _has_memory(tensor: Tensor) -> bool:
    return compat.has_storage(tensor) and bool(tensor.numel() and tensor.data_ptr())


def _last_address(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + reach * tensor.element_size()
