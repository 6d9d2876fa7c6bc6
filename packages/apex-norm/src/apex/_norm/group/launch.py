"""Launchers of channels-last GroupNorm. Arguments have been validated, and x is not empty."""

from __future__ import annotations

import functools
from typing import Optional, Tuple

import torch
from torch import Tensor

from apex._core.gpu import Kernel, get_gpu
from apex._core.tensors import addressable, pointer, type_name
from apex._norm.group import plans
from apex._norm.group.reference import empty_channels_last, is_channels_last
from apex._norm.plans import FINISH, GATHER, GRAD_COLUMNS, WHOLE, parameter_grads_variant
from apex._norm.repeats import require_kernels

# dx, dweight, dbias
Gradients = Tuple[Tensor, Optional[Tensor], Optional[Tensor]]


@functools.lru_cache(maxsize=1024)
def _load(
    device: int,
    backward: bool,
    shape: torch.Size,
    groups: int,
    x: torch.dtype,
    y: torch.dtype,
    weight: torch.dtype,
) -> tuple[Kernel, int, tuple[int, ...]]:
    """The kernel, its blocks, and the arguments that make a `Tile`. The last is the chunks."""
    samples, channels, pixels = shape[0], shape[1], shape[2:].numel()
    types = type_name(x), type_name(y)
    vec = plans.vector(channels, *types)
    kernel = get_gpu(device).load(plans.variant(backward, vec, *types, type_name(weight)))
    cut = plans.cut(samples, pixels, channels, groups, vec, kernel.resident_blocks)
    blocks = samples * cut.chunks * groups // cut.slab_groups
    return kernel, blocks, (pixels, channels, channels // groups, *cut)


@functools.lru_cache(maxsize=None)
def _load_summation(device: int, dtype: torch.dtype) -> Kernel:
    return get_gpu(device).load(parameter_grads_variant(type_name(dtype), type_name(dtype)))


def _channels_last(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is not channels-last from a 16-byte boundary on."""
    if is_channels_last(tensor) and not tensor.data_ptr() & 15:
        return tensor
    return empty_channels_last(tensor, tensor.dtype).copy_(tensor.detach())


def _parameters(
    x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None, torch.dtype]:
    """The weight and the bias as kernels take them: in one dtype, which comes third."""
    if weight is None:
        return (None, None, x.dtype) if bias is None else (None, addressable(bias), bias.dtype)
    if bias is not None and bias.dtype is not weight.dtype:
        dtype = torch.promote_types(weight.dtype, bias.dtype)
        weight, bias = weight.to(dtype), bias.to(dtype)
    return addressable(weight), None if bias is None else addressable(bias), weight.dtype


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return y, and the mean and rstd of each group as [samples, groups, 2]."""
    shape = x.shape
    weight, bias, parameter_type = _parameters(x, weight, bias)
    kernel, blocks, tile = _load(
        x.get_device(), False, shape, groups, x.dtype, dtype, parameter_type
    )
    x = _channels_last(x)
    y = empty_channels_last(x, dtype)
    statistics = x.new_empty((shape[0], groups, 2), dtype=torch.float32)
    chunks = tile[-1]
    parts = statistics.new_empty(2 * shape[0] * groups * chunks) if chunks > 1 else None
    pointers = tuple(map(pointer, (x, weight, bias, y, statistics, parts)))
    for which in (GATHER, FINISH) if chunks > 1 else (WHOLE,):
        kernel.launch(blocks, *pointers, *tile, eps, silu, which)
    return y, statistics


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    groups: int,
    eps: float,
    silu: bool,
    parameter_grads: bool,
) -> Gradients:
    require_kernels(dy)
    shape, device = x.shape, x.get_device()
    gain, shift, parameter_type = _parameters(x, weight, bias)
    kernel, blocks, tile = _load(device, True, shape, groups, x.dtype, dy.dtype, parameter_type)
    summation = _load_summation(device, parameter_type) if parameter_grads else None
    x, dy = _channels_last(x), _channels_last(dy)
    dx = empty_channels_last(x, x.dtype)
    samples, channels, chunks = shape[0], shape[1], tile[-1]
    parts = statistics.new_empty(2 * samples * groups * chunks) if chunks > 1 else None
    partials = None
    if parameter_grads:
        partials = statistics.new_empty(2 * samples * chunks * (channels + -channels % 4))
    pointers = tuple(map(pointer, (dy, x, gain, shift, statistics, dx, partials, parts)))
    for which in (GATHER, FINISH) if chunks > 1 else (WHOLE,):
        kernel.launch(blocks, *pointers, samples, *tile, silu, which)
    if summation is None:
        return dx, None, None
    dweight = statistics.new_empty(channels, dtype=parameter_type)
    dbias = torch.empty_like(dweight)
    summation.launch(
        -(-channels // GRAD_COLUMNS), pointer(partials), dweight.data_ptr(), dbias.data_ptr(),
        samples * chunks, channels, blocks_y=2,
    )  # fmt: skip
    return (
        dx,
        None if weight is None else dweight.to(weight.dtype),
        None if bias is None else dbias.to(bias.dtype),
    )
