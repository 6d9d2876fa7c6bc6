"""Apex's low-level softmax of [batch, heads, queries, keys] scores, without autograd."""

from __future__ import annotations

from torch import Tensor

from apex._transformer import adapters
from apex._transformer.softmax.op import Scale, arguments, softmax

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: Scale) -> Tensor:
    return adapters.without_autograd(softmax, *arguments(input, None, scale_factor))


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: Scale) -> Tensor:
    """The gradient of the input, as a new tensor."""
    return adapters.softmax_backward(output_grads, softmax_results, scale_factor, square=False)
