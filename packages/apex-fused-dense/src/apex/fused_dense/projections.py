"""The three dense layers that make attention's queries, keys and values. Apex has none."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._dense.activations import NONE
from apex._dense.block import op, wide_lora
from apex._dense.block.calls import adapted_layers, call_block, under_autocast, whole_layer

__all__ = ["fused_projections"]


def fused_projections(input: Tensor, layers: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
    """The outputs of three layers on one input, whose gradient the products then add up.

    Each layer is `(weight, bias)`, or `(weight, bias, lora_a, lora_b, scale)` as in `lora_linear`,
    which may be followed by `dropout`.
    """
    if len(layers) != 3:
        raise ValueError(f"layers must be three, got {len(layers)}")
    x, casting = under_autocast(input)
    parameters = [tensor for layer in layers for tensor in layer]
    scales: tuple[float, ...] = ()
    if list(map(len, layers)) != [2, 2, 2]:
        layers = [whole_layer(layer) for layer in layers]
        if wide_lora.is_needed(x, casting, layers):
            return tuple([wide_lora.linear(x, layer) for layer in layers])
        parameters, scales = adapted_layers(x, layers)
    options = op.Options((NONE,), casting, parallel=True, scales=scales)
    results: tuple[Tensor, ...] = call_block(op.projections, options, x, *parameters)
    return results
