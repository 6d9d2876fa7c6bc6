"""Dense layers with low-rank adapters (LoRA). Apex has none."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._dense.activations import NONE, gate_code
from apex._dense.block import op, wide_lora
from apex._dense.block.calls import adapted_layers, call_block, under_autocast, whole_layer
from apex._dense.fp8.weight import AnyWeight
from apex.fused_dense.swiglu import gated_activation

__all__ = ["lora_gated_mlp", "lora_linear"]


def lora_linear(
    input: Tensor,
    weight: AnyWeight,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float,
    *,
    dropout: float = 0.0,
    transposed: bool = False,
) -> Tensor:
    """`input @ weight.T + bias + scale * dropout(input) @ lora_a.T @ lora_b.T`.

    `lora_a` is [rank, in] and `lora_b` is [out, rank]. They may be fp32 beside a 16-bit input, and
    then get their gradients in fp32. `dropout` is a probability, and applies whenever it is not 0:
    pass 0 to evaluate. With `transposed`, `weight` alone is stored as [in, out].
    """
    x, casting = under_autocast(input)
    layer = whole_layer((weight, bias, lora_a, lora_b, scale, dropout))
    if wide_lora.is_needed(x, casting, [layer]):
        return wide_lora.linear(x, layer, bool(transposed))
    parameters, scales = adapted_layers(x, [layer])
    options = op.Options((NONE,), casting, transposed=bool(transposed), scales=scales)
    y: Tensor = call_block(op.lora, options, x, *parameters)
    return y


def lora_gated_mlp(
    input: Tensor,
    layers: Sequence[Sequence[Any]],
    *,
    activation: str = "silu",
    recompute: bool = False,
) -> Tensor:
    """`gated_mlp`, with adapters.

    `layers` has the gate, up and down layers, or a packed layer and the down layer. Each is
    `(weight, bias, lora_a, lora_b, scale, dropout)` as in `lora_linear`. It may end after `scale`,
    or without an adapter after `bias`.
    """
    if len(layers) not in (2, 3):
        raise ValueError(f"layers must be gate, up and down, or packed and down; got {len(layers)}")
    x, casting = under_autocast(input)
    layers = [whole_layer(layer) for layer in layers]
    if wide_lora.is_needed(x, casting, layers):
        both = [wide_lora.linear(x, layer) for layer in layers[:-1]]
        return wide_lora.linear(gated_activation(*both, activation=activation), layers[-1])
    parameters, scales = adapted_layers(x, layers)
    options = op.Options(
        (gate_code(activation),),
        casting,
        gated=True,
        recompute=bool(recompute),
        scales=scales,
    )
    y: Tensor = call_block(op.lora, options, x, *parameters)
    return y
