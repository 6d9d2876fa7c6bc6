"""Apex's low-level fused convolutions, without autograd. Each takes (tensors, padding, stride)."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apex._core.checks import check_like
from apex._vision.convolution import (
    channels_last,
    gradients,
    per_channel,
    result_shape,
    through_relu,
)
from apex.contrib import conv_bias_relu

__all__ = [
    "backward",
    "backward_cscale_cbias_relu",
    "backward_no_relu",
    "forward",
    "forward_cscale_cbias_relu",
    "forward_mask",
    "forward_no_relu",
]


@torch.no_grad()
def forward(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, bias] gives [y]."""
    x, weight, bias = inputs
    return [conv_bias_relu.ConvBiasReLU(x, weight, bias, padding, stride)]


@torch.no_grad()
def forward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, bias] gives [y]."""
    x, weight, bias = inputs
    return [conv_bias_relu.ConvBias(x, weight, bias, padding, stride)]


@torch.no_grad()
def forward_mask(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, bias, mask] gives [y]."""
    x, weight, bias, mask = inputs
    return [conv_bias_relu.ConvBiasMaskReLU(x, weight, bias, mask, padding, stride)]


@torch.no_grad()
def forward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> Tensor:
    """[x, weight, scale, bias] gives y, and not a list."""
    x, weight, scale, bias = inputs
    return conv_bias_relu.ConvFrozenScaleBiasReLU(x, weight, scale, bias, padding, stride)


@torch.no_grad()
def backward(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, y, dy] gives [dx, dweight, dbias]. The last is fp32, of [1, K, 1, 1]."""
    x, weight, y, dy = inputs
    return _gradients(x, weight, y, dy, padding, stride)


@torch.no_grad()
def backward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, dy] gives the same."""
    x, weight, dy = inputs
    return _gradients(x, weight, None, dy, padding, stride)


@torch.no_grad()
def backward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int) -> list[Tensor]:
    """[x, weight, scale, y, dy] gives [dx, dweight]."""
    x, weight, scale, y, dy = inputs
    scale = per_channel("scale", scale, weight)
    return _gradients(x, weight, y, dy, padding, stride, scale)


def _gradients(
    x: Tensor,
    weight: Tensor,
    y: Tensor | None,
    dy: Tensor,
    padding: int,
    stride: int,
    scale: Tensor | None = None,
) -> list[Tensor]:
    """`y` is the result of the ReLU, if there is one. With a frozen `scale`, there is no dbias."""
    biased = scale is None
    x, weight = x.to(dy.dtype), weight.to(dy.dtype)
    shape = result_shape(x, weight, (padding, padding), stride)
    check_like("dy", dy, shape, x)
    if y is not None:
        check_like("y", y, shape, x)
        dy = through_relu(dy, y).to(dy.dtype)
    dy = dy if scale is None else dy * scale.to(dy.dtype).view(-1, 1, 1)
    x, weight, dy = [channels_last(tensor) for tensor in (x, weight, dy)]
    dx, dweight, dbias = gradients(
        x, weight, dy, (stride,) * 2, (padding,) * 2, (True, True, biased)
    )
    return [dx, dweight, dbias.view(1, -1, 1, 1)] if biased else [dx, dweight]
