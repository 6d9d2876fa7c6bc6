"""The launches of GroupNorm."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from apex._core.declare import Needs, Tensors
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import addressable, ceil_div, pointer, type_name
from apex._norm.group_norm import plans
from apex._norm.group_norm.reference import is_channels_last
from apex._norm.row_norm.launch import load_summation
from apex._norm.row_norm.plans import FINISH, GATHER, GRAD_COLUMNS, WHOLE


@functools.lru_cache(maxsize=None)
def _load(gpu: Gpu, backward: bool, vec: int, x: str, y: str, weight: str) -> Kernel:
    return gpu.load(plans.variant(backward, vec, x, y, weight))


class _Launch:
    """What both directions share. `y` is the dtype of the output, or of its gradient."""

    def __init__(
        self, options: Any, x: Tensor, weight: Any, bias: Any, y: torch.dtype, backward: bool
    ) -> None:
        if not x.numel():
            raise KernelUnavailable("the input is empty", expected=True)
        samples, channels, *sides = self.shape = x.shape
        pixels, groups = math.prod(sides), options.groups
        # The kernels take both parameters in one dtype.
        given = [tensor.dtype for tensor in (weight, bias) if tensor is not None] or [x.dtype]
        self.parameter_type = torch.promote_types(given[0], given[-1])
        self.promotes = given[0] is not given[-1]
        types = type_name(x.dtype), type_name(y), type_name(self.parameter_type)
        vec = plans.vector(channels, *types[:2])
        self.kernel = _load(get_gpu(x.get_device()), backward, vec, *types)
        cut = plans.cut(samples, pixels, channels, groups, vec, self.kernel.resident_blocks)
        self.options, self.chunks = options, cut.chunks
        self.blocks = samples * cut.chunks * groups // cut.slab_groups
        self.tile = (pixels, channels, channels // groups, *cut)
        self.passes = (GATHER, FINISH) if cut.chunks > 1 else (WHOLE,)
        self.parts = 2 * samples * groups * cut.chunks if cut.chunks > 1 else 0
        inner = [channels * math.prod(sides[at + 1 :]) for at in range(len(sides))]
        self.strides, self.dense = (pixels * channels, 1, *inner), is_channels_last(x)

    def empty(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=dtype)

    def channels_last(self, tensor: Tensor, dense: bool) -> Tensor:
        """`tensor`, or a copy if it is not channels-last from a 16-byte boundary on."""
        if dense and not tensor.data_ptr() & 15:
            return tensor
        return self.empty(tensor, tensor.dtype).copy_(tensor.detach())

    def parameters(self, *given: Any) -> list[Any]:
        if self.promotes:
            given = tuple(tensor.to(self.parameter_type) for tensor in given)
        return [None if tensor is None else addressable(tensor) for tensor in given]


class Forward(_Launch):
    def __init__(self, options: Any, needs: Needs, x: Tensor, weight: Any, bias: Any) -> None:
        super().__init__(options, x, weight, bias, options.dtype, backward=False)

    def run(self, x: Tensor, weight: Any, bias: Any) -> Tensors:
        groups, eps, silu, dtype = self.options
        x, (weight, bias) = self.channels_last(x, self.dense), self.parameters(weight, bias)
        y = self.empty(x, dtype)
        statistics = x.new_empty((self.shape[0], groups, 2), dtype=torch.float32)
        parts = statistics.new_empty(self.parts) if self.parts else None
        pointers = tuple(map(pointer, (x, weight, bias, y, statistics, parts)))
        for which in self.passes:
            self.kernel.launch(self.blocks, *pointers, *self.tile, eps, silu, which)
        return y, statistics


class Backward(_Launch):
    def __init__(self, options: Any, needs: Needs, dy: Tensor, x: Tensor, *saved: Any) -> None:
        super().__init__(options, x, saved[0], saved[1], dy.dtype, backward=True)
        self.needs, self.dense_dy, self.partials = needs, is_channels_last(dy), 0
        if needs[1] or needs[2]:
            name, (samples, channels) = type_name(self.parameter_type), self.shape[:2]
            self.summation = load_summation(get_gpu(x.get_device()), name, name)
            self.partials = 2 * samples * self.chunks * (channels + -channels % 4)

    def run(self, dy: Tensor, x: Tensor, weight: Any, bias: Any, statistics: Tensor) -> Tensors:
        (samples, channels), needs = self.shape[:2], self.needs
        x, dy = self.channels_last(x, self.dense), self.channels_last(dy, self.dense_dy)
        (weight, bias), statistics = self.parameters(weight, bias), addressable(statistics)
        dx = self.empty(x, x.dtype)
        parts = statistics.new_empty(self.parts) if self.parts else None
        partials = statistics.new_empty(self.partials) if self.partials else None
        pointers = tuple(map(pointer, (dy, x, weight, bias, statistics, dx, partials, parts)))
        for which in self.passes:
            self.kernel.launch(
                self.blocks, *pointers, samples, *self.tile, self.options.silu, which
            )
        if partials is None:
            return dx, None, None
        dweight = statistics.new_empty(channels, dtype=self.parameter_type)
        dbias = torch.empty_like(dweight)
        self.summation.launch(
            ceil_div(channels, GRAD_COLUMNS), partials.data_ptr(), dweight.data_ptr(),
            dbias.data_ptr(), samples * self.chunks, channels, blocks_y=2,
        )  # fmt: skip
        return (
            dx if needs[0] else None,
            dweight.to(needs[1]) if needs[1] else None,
            dbias.to(needs[2]) if needs[2] else None,
        )
