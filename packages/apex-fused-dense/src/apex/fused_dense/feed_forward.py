"""MLPs without a gate, of any activation, with or without adapters. Apex has none."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._dense.activations import NONE, gate_code
from apex._dense.block import op, wide_lora
from apex._dense.block.calls import adapted_layers, call_block, under_autocast, whole_layer
from apex._dense.steps.plain import activate

__all__ = ["fused_feed_forward"]


def fused_feed_forward(
    input: Tensor,
    layers: Sequence[Sequence[Any]],
    *,
    activation: str = "gelu",
    recompute: bool = False,
    transposed: bool = False,
) -> Tensor:
    """A layer, the activation, and the second layer if `layers` has one.

    A layer is `(weight, bias)`, or has an adapter as in `lora_gated_mlp`. `activation` is one of
    those of `gated_activation`. With `recompute`, forward keeps one hidden tensor and not two.
    With `transposed`, the layers' own weights are stored as [in, out].
    """
    if len(layers) not in (1, 2):
        raise ValueError(f"layers must be one or two layers, got {len(layers)}")
    x, casting = under_autocast(input)
    codes, transposed = (gate_code(activation), NONE)[: len(layers)], bool(transposed)
    layers = [whole_layer(layer) for layer in layers]
    if wide_lora.is_needed(x, casting, layers):
        h = activate(wide_lora.linear(x, layers[0], transposed), codes[0])
        return wide_lora.linear(h, layers[1], transposed) if layers[1:] else h
    if [layer for layer in layers if layer[2] is not None or layer[3] is not None]:
        operator, (parameters, scales) = op.lora, adapted_layers(x, layers)
    else:
        operator, scales = op.dense_gelu_dense, ()
        parameters = [tensor for layer in layers for tensor in layer[:2]]
    options = op.Options(codes, casting, False, False, bool(recompute), transposed, scales)
    y: Tensor = call_block(operator, options, x, *parameters)
    return y
