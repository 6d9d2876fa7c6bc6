"""The launches of rotary embedding. They take any strides."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._core.gpu import get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name, widest_vector
from apex._transformer.rotary import plans
from apex._transformer.rows import require_indexable


def general_shape(options: Any, x: Tensor) -> tuple[int, ...]:
    """The shape of `x` as [outer, position, inner, head, channel], to which each layout comes."""
    if options.layout == "packed":
        return (1, x.shape[0], 1, *x.shape[1:])
    if options.layout == "image":
        return (x.shape[0], options.height, options.width, *x.shape[2:])
    return (1, *x.shape) if options.layout == "sequence" else tuple(x.shape)


class Forward:
    def __init__(self, options: Any, needs: Any, x: Tensor, *tables: Any) -> None:
        cos, sin, inner_cos, _, starts = tables
        outer, positions, inners, heads, channels = shape = general_shape(options, x)
        require_indexable("positions, heads or channels", max(shape))
        token, half = heads * channels, cos.shape[-1] // 2
        self.dense = self.y_strides = (positions * inners * token, inners * token, token, channels)
        self.layout = None
        if options.inner_major:
            self.y_strides = (self.dense[0], token, positions * token, channels)
            self.layout = (*self.y_strides, 1)[-x.dim() :]
        self.adjacent = x.stride(-1) == 1
        given = x.view(shape).stride() if self.adjacent else self.dense
        # The stride of a dimension of size 1 is arbitrary, and must not narrow the vectors.
        self.strides = a, b, c, d = [step * (size > 1) for size, step in zip(shape[:4], given)]
        vector = widest_vector(16 // x.element_size(), half | channels | a | b | c | d)
        variant = plans.variant(type_name(x.dtype), type_name(cos.dtype), sin is None, vector)
        self.kernel = get_gpu(x.get_device()).load(variant)

        slots = (channels - (half if inner_cos is None else 2 * half)) // vector
        threads = outer * positions * inners * ceil_div(heads, plans.HEADS) * slots
        self.blocks, self.alignment = ceil_div(threads, variant.threads), vector * x.element_size()
        sequences = 0 if starts is None else len(starts) - 1
        self.sizes = (threads, cos.shape[0], positions, inners, heads, slots, half, sequences)
        self.transpose = options.transpose

    def run(self, x: Tensor, *tables: Any) -> tuple[Tensor | None, ...]:
        strides: Any = self.strides
        if not self.adjacent or x.data_ptr() % self.alignment:
            x, strides = x.clone(memory_format=torch.contiguous_format), self.dense
        held = [None if table is None else addressable(table) for table in tables[:4]]
        starts = tables[4]
        if starts is not None and starts.dtype is not torch.int32:  # A wrapped value could pass.
            starts = starts.clamp(-(2**31), 2**31 - 1).int()
        starts = None if starts is None else starts.contiguous()
        y = x.new_empty_strided(x.shape, self.layout) if self.layout else x.new_empty(x.shape)
        self.kernel.launch(
            self.blocks, x.data_ptr(), y.data_ptr(), *map(pointer, held), pointer(starts),
            *strides, *self.y_strides, *self.sizes, self.transpose,
        )  # fmt: skip
        return (y,)


class Backward(Forward):
    """The gradient of a rotation is the transposed rotation."""

    def __init__(self, options: Any, needs: Any, dy: Tensor, *tables: Any) -> None:
        super().__init__(options._replace(transpose=not options.transpose), needs, dy, *tables)

    def run(self, x: Tensor, *tables: Any) -> tuple[Tensor | None, ...]:
        return (*super().run(x, *tables), None, None, None, None, None)
