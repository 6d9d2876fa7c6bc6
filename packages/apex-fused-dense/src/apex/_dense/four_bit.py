"""The records that describe a weight of four-bit codes. `apex.fused_dense` exports them."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor


class NestedScales(NamedTuple):
    """How to decode scales that are themselves stored as bytes ("double quantization").

    The scale of block b, whose byte is c, is `table[c] * scales[b // block_size] + offset`. The
    three tensors are fp32, with 256 values, one for each `block_size` blocks, and one.
    """

    table: Tensor
    scales: Tensor
    offset: Tensor
    block_size: int = 256


class FourBitWeight(NamedTuple):
    """A frozen weight in bitsandbytes' four-bit format. Its tensors are read where they lie.

    Counting row by row, element i with code c is `table[c] * scales[i // block_size]`, computed in
    fp32 and rounded to `dtype`. Byte j of `packed` holds the code of element 2j in its high half,
    and that of the next in its low half. `packed` may show those bytes as any dtype. `table` is 16
    values in fp32, such as NF4's or FP4's. `scales` is fp32, or uint8 if `nested` is given.
    """

    packed: Tensor
    shape: tuple[int, int]
    table: Tensor
    scales: Tensor
    block_size: int
    dtype: torch.dtype
    nested: NestedScales | None = None


def coded_arguments(weight: FourBitWeight) -> tuple[Sequence[Any], Sequence[int]]:
    """The arrays and the shifts with which a kernel reads a four-bit weight."""
    *inner, inner_size = weight.nested or (None, None, None, 1)
    shifts = weight.block_size.bit_length() - 1, inner_size.bit_length() - 1
    return (weight.packed, weight.table, weight.scales, *inner), shifts
