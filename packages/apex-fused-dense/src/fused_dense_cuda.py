"""The passes of the dense layers, without autograd or autocast.

Tensors share one dtype and device, and may have any leading dimensions and strides. Results are
new tensors, and no argument is changed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex._dense import checks, passes, steps
from apex._dense.settings import ONE_LAYER, TANH_PAIR

__all__ = [
    "linear_bias_backward",
    "linear_bias_forward",
    "linear_gelu_linear_backward",
    "linear_gelu_linear_forward",
]


@torch.no_grad()
def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `input @ weight.T + bias`."""
    checks.check_block(input, (weight, bias), ONE_LAYER)
    return passes.forward(input, (weight, bias), ONE_LAYER, (False,) * 3, True)[0]


@torch.no_grad()
def linear_bias_backward(input: Tensor, weight: Tensor, d_output: Tensor) -> list[Any]:
    """Return the gradients of input, weight and bias."""
    width = checks.check_block(input, (weight, None), ONE_LAYER)
    checks.check_like("d_output", d_output, (*input.shape[:-1], width), input)
    return passes.backward(
        d_output, input, None, (weight,), (None,) * 4, ONE_LAYER, (input.dtype,) * 3
    )


@torch.no_grad()
def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> list[Tensor]:
    """Return h = GELU(z), the output, and z = `input @ weight1.T + bias1`."""
    parameters = (weight1, bias1, weight2, bias2)
    checks.check_block(input, parameters, TANH_PAIR)
    y, saved = passes.forward(input, parameters, TANH_PAIR, (True,) * 5, True)
    z, h = (steps.shaped_like(tensor, input) for tensor in saved if tensor is not None)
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
    width = checks.check_block(input, (weight1, None, weight2, None), TANH_PAIR)
    for name, tensor in (("gelu_in", gelu_in), ("output1", output1)):
        checks.check_like(name, tensor, (*input.shape[:-1], weight1.shape[0]), input)
    checks.check_like("d_output2", d_output2, (*input.shape[:-1], width), input)
    first, second = (steps.as_matrix(gelu_in), None, None), (None, None, steps.as_matrix(output1))
    saved, wanted = (None, None, *first, *second), (input.dtype,) * 5
    return passes.backward(d_output2, input, None, (weight1, weight2), saved, TANH_PAIR, wanted)
