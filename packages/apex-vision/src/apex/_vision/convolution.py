"""A convolution with its bias, shortcut and ReLU, which cuDNN computes in one kernel."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import modes
from apex._core.checks import check_floating, refuse
from apex._core.compat import TORCH_VERSION
from apex._core.dispatch import Operation
from apex._core.errors import KernelUnavailable
from apex._core.tensors import compute_type

_FUSED_DTYPES = (torch.float16, torch.bfloat16) if TORCH_VERSION >= (2, 1) else (torch.float16,)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def per_channel(name: str, values: Tensor, weight: Tensor) -> Tensor:
    """`values` of [K] or [1, K, 1, 1], as [K]."""
    check_floating("weight", weight, "K", "C", "R", "S")
    count = weight.shape[0]
    if values.shape not in ((count,), (1, count, 1, 1)) or values.device != weight.device:
        refuse(name, f"of shape [{count}] or [1, {count}, 1, 1] on {weight.device}", values)
    return values.reshape(count)


def result_shape(x: Tensor, weight: Tensor, padding: Any, stride: Any) -> tuple[int, ...]:
    """That of the convolution, whose arguments it checks."""
    check_floating("x", x, "N", "C", "H", "W")
    check_floating("weight", weight, "K", "C", "R", "S")
    if weight.dtype != x.dtype or weight.device != x.device or weight.shape[1] != x.shape[1]:
        refuse("weight", f"{x.dtype} of shape [K, {x.shape[1]}, R, S] on {x.device}", weight)
    for name, value, least in (("padding", padding[0], 0), ("stride", stride, 1)):
        if isinstance(value, (tuple, list)) or value < least:
            raise RuntimeError(f"{name} must be one int of at least {least}, got {value}")
    sides = zip(x.shape[2:], weight.shape[2:], padding)
    return (x.shape[0], weight.shape[0], *[(n + 2 * p - k) // stride + 1 for n, k, p in sides])


def scaled(weight: Tensor, scale: Tensor) -> Tensor:
    """The weight whose convolution is that of `weight` times `scale`, for each output channel."""
    return (weight * per_channel("scale", scale, weight).view(-1, 1, 1, 1)).to(weight.dtype)


def gradients(
    x: Tensor, weight: Tensor, dy: Tensor, stride: Any, padding: Any, needs: Sequence[bool]
) -> list[Any]:
    """Those of x, the weight and the bias that `needs` marks. The last is [K], in fp32."""
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, padding, (1, 1), False, (0, 0), 1, (*needs[:2], False)
    )
    return [dx, dweight, dy.sum((0, 2, 3), dtype=compute_type(dy.dtype)) if needs[2] else None]


def through_relu(dy: Tensor, y: Tensor) -> Tensor:
    return channels_last(torch.ops.aten.threshold_backward(dy, y, 0))


class _ConvolutionReLU(torch.autograd.Function):
    """cuDNN's fused calls, for which PyTorch has no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        z, mask, stride, padding = rest
        others = (bias.to(x.dtype).contiguous(), stride, padding, (1, 1), 1)
        if z is None:
            y = torch.cudnn_convolution_relu(x, weight, *others)
        else:
            y = torch.cudnn_convolution_add_relu(x, weight, z, 1.0, *others)
        y = y if mask is None else y.mul_(mask)
        ctx.save_for_backward(x, weight, y)
        ctx.geometry = (stride, padding)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (x, weight, y), (stride, padding) = ctx.saved_tensors, ctx.geometry
        dy, needs = through_relu(dy, y), ctx.needs_input_grad
        found = gradients(x, weight, dy, stride, padding, needs)
        return (*found, dy if needs[3] else None, None, None, None)


def _fused(x: Tensor, *rest: Any) -> Tensor:
    if x.dtype not in _FUSED_DTYPES or not x.numel() or not torch.backends.cudnn.enabled:
        raise KernelUnavailable("cuDNN fuses only 16-bit convolutions", expected=True)
    y: Tensor = _ConvolutionReLU.apply(x, *rest)
    return y


def _plain(x: Tensor, weight: Tensor, bias: Tensor, z: Any, mask: Any, *geometry: Any) -> Tensor:
    y = functional.conv2d(x, weight, bias.to(x.dtype), *geometry)
    y = (y if z is None else y + z).relu_()
    return y if mask is None else y * mask


_convolution_relu = Operation("conv_bias_relu", _fused, _plain)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    stride: int,
    *,
    relu: bool = True,
    z: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`relu(conv2d(x, weight) + bias + z) * mask` as `channels_last`.

    With `relu` there must be a bias, and without it neither `z` nor `mask`.
    """
    check_floating("x", x, "N", "C", "H", "W")
    bias = None if bias is None else per_channel("bias", bias, weight)
    dtype = modes.autocast_dtype(x)
    if dtype is not None and x.dtype is not torch.float64:
        x, weight = x.to(dtype), weight.to(dtype)
    shape = result_shape(x, weight, padding, stride)
    x, weight = channels_last(x), channels_last(weight)
    # With one channel or one pixel, the inputs do not tell PyTorch which layout the result is due.
    if not relu:
        bias = None if bias is None else bias.to(x.dtype)
        return channels_last(functional.conv2d(x, weight, bias, stride, padding))
    for name, tensor in (("the shortcut", z), ("mask", mask)):
        if tensor is not None and (tensor.shape != shape or tensor.device != x.device):
            refuse(name, f"of the result's shape {shape} on {x.device}", tensor)
    z = None if z is None else channels_last(z.to(x.dtype))
    mask = None if mask is None else mask != 0
    return channels_last(_convolution_relu(x, weight, bias, z, mask, (stride, stride), padding))
