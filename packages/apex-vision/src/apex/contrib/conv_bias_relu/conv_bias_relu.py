"""Apex's fused convolutions, over cuDNN.

x is [N, C, H, W] in any layout, and the weight is [K, C, R, S]. A bias or scale is [K] or
[1, K, 1, 1]. The result is `channels_last`, in the dtype of x or of autocast.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex._vision.convolution import channels_last, convolve, per_channel

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """`conv2d(x, weight) + bias`."""
    return convolve(x, weight, bias, (padding, padding), stride, relu=False)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """`relu(conv2d(x, weight) + bias)`."""
    return convolve(x, weight, bias, (padding, padding), stride)


def ConvBiasMaskReLU(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int
) -> Tensor:
    """`relu((conv2d(x, weight) + bias) * mask)`, with zeros and ones in the result's shape."""
    return convolve(x, weight, bias, (padding, padding), stride, mask=mask)


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    """`relu(conv2d(x, weight) * scale + bias)`. Neither `scale` nor `bias` gets a gradient."""
    scale, bias = per_channel("scale", scale, weight), per_channel("bias", bias, weight)
    # A scale in the weights would round them again, which shows where a long sum comes to little.
    y = convolve(x, weight, None, (padding, padding), stride, relu=False)
    scale, bias = [values.detach().to(y.dtype).view(-1, 1, 1) for values in (scale, bias)]
    return channels_last(torch.addcmul(bias, y, scale).relu_())
