"""A layer's weight, in each format that it may be stored in.

An operator takes only tensors and numbers. `flatten` turns a weight into those, and `read_weight`
turns them into the class that knows the format's products.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core.tensors import ceil_div
from apex._dense.checks import CASTABLE, describe
from apex._dense.four_bit import FourBitWeight, NestedScales

PLAIN, FOUR_BIT, PRECAST = range(3)
# These stand before the numbers of another format, none of which is negative. The second also has a
# tensor, its copy, before that format's.
FP8, FP8_WITH_COPY = -1, -2


class Operand:
    """A tensor of a call or None, the dtype of the gradient that is due to it, and that."""

    def __init__(self, value: Any, due: Any) -> None:
        self.value, self.due = value, due
        self.gradient: Any = None


def with_term(steps: Any, term: Any, bias: Any, onto: Any) -> tuple[Any, Any]:
    """The bias and the `onto` that remain for a product once its term has been written."""
    return (bias, onto) if term is None else (None, steps.linear(*term, bias, onto=onto))


class Weight:
    """A matrix of ordinary numbers. Another format replaces the methods in which it differs."""

    needs_cast = True  # Whether `stored` must be given the dtype of the products.
    is_fp8 = False

    def __init__(self, stored: Operand, transposed: bool) -> None:
        self.stored, self.transposed = stored, transposed

    def check(self, require: Callable[..., Any], shape: Sequence[Any], dtypes: Any) -> None:
        """Raise unless it is stored in this shape. See `op.output_width`."""
        require("weight", self.stored.value, shape, dtypes)

    def shape(self) -> Any:
        return self.stored.value.shape

    def source(self, steps: Any) -> Any:
        """What a step reads to get the values."""
        return self.stored.value

    def values(self, steps: Any, dtype: torch.dtype) -> Any:
        return self.source(steps)

    def rows(self) -> Any:
        return self.shape()[int(self.transposed)]

    def matrix(self, steps: Any, dtype: torch.dtype) -> Any:
        """The values as [out, in], which a product with an epilogue takes."""
        values = self.values(steps, dtype)
        return values.t() if self.transposed else values

    def prepare(self, steps: Any, x: Any) -> None:
        """Comes before `forward`, and makes whatever backward gets from that."""

    def forward(self, steps: Any, x: Any, bias: Any = None, term: Any = None) -> Any:
        """`term` is None, or an adapter's pair (low, b), whose narrow low @ b.T is added."""
        bias, onto = with_term(steps, term, bias, None)
        return steps.linear(x, self.matrix(steps, x.dtype), bias, onto=onto)

    def input_gradient(self, steps: Any, dz: Any, onto: Any = None, term: Any = None) -> Any:
        onto = with_term(steps, term, None, onto)[1]
        return steps.linear(dz, self.matrix(steps, dz.dtype).t(), onto=onto)

    def suits_epilogues(self, steps: Any, given: Any, backward: bool) -> bool:
        """Whether its product with x, or with dz, should take its `matrix` and the next step."""
        return True

    def gradient(self, steps: Any, dz: Any, x: Any) -> Any:
        return steps.outer(*((x, dz) if self.transposed else (dz, x)), self.stored.due)


class Precast(Weight):
    """An fp32 weight, which gets the gradient, and the copy that `casts` has of it."""

    needs_cast = False

    def __init__(self, stored: Operand, transposed: bool, copy: Any) -> None:
        super().__init__(stored, transposed)
        self.copy = copy

    def source(self, steps: Any) -> Any:
        return steps.precast(self.stored.value, self.copy)


class FourBit(Weight):
    """Frozen codes. Each pass decodes them, in its products or into memory that it gives up."""

    needs_cast = False

    def __init__(self, stored: Operand, transposed: bool, record: FourBitWeight) -> None:
        super().__init__(stored, transposed)
        self.record = record

    def check(self, require: Callable[..., Any], shape: Sequence[Any], dtypes: Any) -> None:
        record, nested, floats = self.record, self.record.nested, (torch.float32,)
        size = record.shape[0] * record.shape[1]
        blocks = ceil_div(size, record.block_size)
        require("weight", record, shape, CASTABLE)
        parts = [
            ("table", record.table, (16,), floats),
            ("scales", record.scales, (blocks,), floats if nested is None else (torch.uint8,)),
            ("packed", record.packed, (ceil_div(size, 2), 1), (torch.uint8,)),
        ]
        if nested is not None:
            parts += [
                ("nested.table", nested.table, (256,), floats),
                ("nested.scales", nested.scales, (ceil_div(blocks, nested.block_size),), floats),
                ("nested.offset", nested.offset, (), floats),
            ]
        for name, tensor, *wanted in parts:
            require(f"weight.{name}", tensor, *wanted)
            if tensor.requires_grad:
                raise RuntimeError(
                    f"a four-bit weight is frozen, but its {name} requires a gradient"
                )

    def shape(self) -> Any:
        return self.record.shape

    def source(self, steps: Any) -> Any:
        return self.record

    def values(self, steps: Any, dtype: torch.dtype) -> Any:
        return steps.decode(self.record, dtype)

    def forward(self, steps: Any, x: Any, bias: Any = None, term: Any = None) -> Any:
        return steps.coded_linear(x, self.record, self.transposed, bias, term, None)

    def input_gradient(self, steps: Any, dz: Any, onto: Any = None, term: Any = None) -> Any:
        return steps.coded_linear(dz, self.record, not self.transposed, None, term, onto)

    def suits_epilogues(self, steps: Any, given: Any, backward: bool) -> bool:
        return not steps.decodes_in_product(given, self.record, backward != self.transposed)


def _block_size(name: str, size: Any) -> int:
    if not isinstance(size, int) or size < 8 or size & (size - 1):
        raise ValueError(f"a four-bit weight's {name} must be a power of two from 8, got {size!r}")
    return size


def flatten(weight: Any, copy: Tensor | None) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The format and its numbers, and the tensors."""
    if not isinstance(weight, FourBitWeight):
        return ((PLAIN,), (weight,)) if copy is None else ((PRECAST,), (weight, copy))
    packed, shape, table, scales, block_size, dtype, nested = weight
    if not isinstance(packed, Tensor) or len(shape) != 2 or dtype not in CASTABLE:
        raise ValueError(
            "a four-bit weight needs a packed tensor, a shape of two sizes, and float32, float16 "
            f"or bfloat16 as its dtype; got {describe(packed)}, {shape} and {dtype}"
        )
    if type(packed) is not Tensor or packed.dtype is not torch.uint8 or packed.dim() != 2:
        packed = packed.detach().reshape(-1).view(torch.uint8).unsqueeze(1)
    numbers = (FOUR_BIT, *shape, CASTABLE.index(dtype), _block_size("block_size", block_size))
    if nested is None:
        return (*numbers, 0), (packed, table, scales)
    inner = _block_size("nested.block_size", nested.block_size)
    return (*numbers, inner), (packed, table, scales, nested.table, nested.scales, nested.offset)


def read_weight(numbers: list[int], operands: list[Operand], transposed: bool) -> Weight:
    """Take one weight from the front of both lists. Without numbers, it is plain."""
    stored, kind = operands.pop(0), numbers.pop(0) if numbers else PLAIN
    if kind == PLAIN:
        return Weight(stored, transposed)
    if kind == PRECAST:
        return Precast(stored, transposed, operands.pop(0).value)
    rows, cols, dtype, block_size, inner = [numbers.pop(0) for _ in range(5)]
    table, scales, *more = [operands.pop(0).value for _ in range(5 if inner else 2)]
    nested = NestedScales(more[0], more[1], more[2], inner) if inner else None
    record = FourBitWeight(
        stored.value, (rows, cols), table, scales, block_size, CASTABLE[dtype], nested
    )
    return FourBit(stored, transposed, record)
