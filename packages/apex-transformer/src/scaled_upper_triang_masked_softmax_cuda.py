"""Apex's low-level causal softmax of [batch, length, length] scores, without autograd."""

from __future__ import annotations

from torch import Tensor

from apex._transformer import softmax
from apex._transformer.softmax import Scale

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: Scale) -> Tensor:
    softmax.check_square("input", input)
    return softmax.forward(input, None, scale_factor, True)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: Scale) -> Tensor:
    """The gradient of the input, as a new tensor."""
    return softmax.backward(output_grads, softmax_results, scale_factor, True)
