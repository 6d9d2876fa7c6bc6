"""Dense layers with low-rank adapters (LoRA). Apex has none."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.nn import functional

from apex._dense.activations import NONE, gate_code
from apex._dense.block import op
from apex._dense.block.calls import adapted_layers, as_number, under_autocast
from apex._dense.steps import postponed

__all__ = ["lora_gated_mlp", "lora_linear"]


def lora_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float,
    *,
    dropout: float = 0.0,
    transposed: bool = False,
) -> Tensor:
    """`input @ weight.T + bias + scale * dropout(input) @ lora_a.T @ lora_b.T`.

    `lora_a` is [rank, in] and `lora_b` is [out, rank]. They may be fp32 beside a 16-bit input. As
    under autocast, products then run in 16 bits, and the adapter's gradients leave them in fp32.
    `dropout` is a probability, and applies whenever it is not 0: pass 0 to evaluate. With
    `transposed`, `weight` alone is stored as [in, out].
    """
    x, casting = under_autocast(input)
    dropped = functional.dropout(x, dropout) if dropout else None
    options = op.Options((NONE,), casting, transposed=bool(transposed), scales=(as_number(scale),))
    return postponed.call(op.lora, options, x, weight, bias, lora_a, lora_b, dropped)


def lora_gated_mlp(
    input: Tensor,
    layers: Sequence[Sequence[Any]],
    *,
    activation: str = "silu",
    recompute: bool = False,
) -> Tensor:
    """`gated_mlp`, with an adapter on each layer and no dropout.

    `layers` has `(weight, bias, lora_a, lora_b, scale)` for the gate, up and down layers, or for a
    packed layer and the down layer.
    """
    if len(layers) not in (2, 3):
        raise ValueError(f"layers must be gate, up and down, or packed and down; got {len(layers)}")
    x, casting = under_autocast(input)
    parameters, scales = adapted_layers(layers)
    options = op.Options(
        (gate_code(activation),),
        casting,
        gated=True,
        recompute=bool(recompute),
        scales=scales,
    )
    return postponed.call(op.lora, options, x, *parameters)
