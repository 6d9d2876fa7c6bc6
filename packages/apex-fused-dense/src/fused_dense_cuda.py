"""The passes of the dense layers, without autograd or autocast.

Tensors share one dtype and device, and may have any leading dimensions and strides. Results are
new tensors, and no argument is changed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._dense import checks
from apex._dense.block.op import ONE_LAYER, TANH_PAIR, dense, dense_gelu_dense, output_width

__all__ = [
    "linear_bias_backward",
    "linear_bias_forward",
    "linear_gelu_linear_backward",
    "linear_gelu_linear_forward",
]


@torch.no_grad()
def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `input @ weight.T + bias`."""
    y: Tensor = dense(ONE_LAYER, input, weight, bias)
    return y


@torch.no_grad()
def linear_bias_backward(input: Tensor, weight: Tensor, d_output: Tensor) -> list[Any]:
    """Return the gradients of input, weight and bias."""
    width = output_width(ONE_LAYER, input, weight, None)
    checks.check_like("d_output", d_output, (*input.shape[:-1], width), input)
    saved = (input, weight, *[None] * 5)
    return list(dense.backward(ONE_LAYER, (input.dtype,) * 3, (d_output, *saved)))


@torch.no_grad()
def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> list[Tensor]:
    """Return h = GELU(z), the output, and z = `input @ weight1.T + bias1`."""
    inputs = (input, weight1, bias1, weight2, bias2)
    options = dense_gelu_dense.checked(TANH_PAIR, inputs)
    y, _, z, h, *_ = dense_gelu_dense.forward(options, (input.dtype,) * 5, inputs)
    return [h, y, z]


@torch.no_grad()
def linear_gelu_linear_backward(
    input: Tensor,
    gelu_in: Tensor,
    output1: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    d_output2: Tensor,
) -> list[Any]:
    """From z and h, return the gradients of input, weight1, bias1, weight2 and bias2."""
    width = output_width(TANH_PAIR, input, weight1, None, weight2, None)
    for name, tensor in (("gelu_in", gelu_in), ("output1", output1)):
        checks.check_like(name, tensor, (*input.shape[:-1], weight1.shape[0]), input)
    checks.check_like("d_output2", d_output2, (*input.shape[:-1], width), input)
    inputs, extras = (input, weight1, None, weight2, None), (None, gelu_in, output1, *[None] * 4)
    tensors = (d_output2, *inputs, *extras)
    return list(dense_gelu_dense.backward(TANH_PAIR, (input.dtype,) * 5, tensors))
