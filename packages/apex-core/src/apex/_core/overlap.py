"""Finds tensors that share memory, which one launch must not both write."""

from __future__ import annotations

from operator import add, lt
from typing import Sequence

from torch import Tensor


def overlapping(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those that share memory with another. All are dense, and on one device."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    return overlapping_spans(list(map(Tensor.data_ptr, tensors)), sizes)


def overlapping_spans(starts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The same, given each tensor's address and bytes."""
    if not any(map(lt, sorted(starts)[1:], sorted(map(add, starts, sizes)))):
        return []
    found: set[int] = set()
    end = furthest = 0
    for start, size, at in sorted(zip(starts, sizes, range(len(sizes)))):
        if size and 0 < start < end:  # On the meta device every address is 0.
            found.update((at, furthest))
        if start + size > end:
            end, furthest = start + size, at
    return sorted(found)
