"""The experts of a mixture model. Apex has none."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core.checks import check_floating
from apex._dense.activations import gate_code
from apex._dense.block.calls import under_autocast
from apex._dense.checks import CASTABLE, check_like
from apex._dense.experts.op import experts

__all__ = ["fused_experts"]


def fused_experts(
    input: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: Sequence[Any] | None = None,
    down_lora: Sequence[Any] | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    gated: bool = True,
) -> Tensor:
    """For each token, the weighted sum of the gated MLPs of the experts that were chosen for it.

    Expert e computes `(activation(gate) * up) @ down_weight[e].T + down_bias[e]`, where gate and up
    are the two halves of `input @ gate_up_weight[e].T + gate_up_bias[e]`. Under autocast, the
    input, the weights and the biases are cast.

    Args:
        input: [..., in]. The result has its shape and dtype.
        expert_indices: [..., choices], int64 or int32. The index just past the last expert adds
            nothing, which is how expert parallelism marks the experts of other ranks. Any other
            that names no expert is an error.
        routing_weights: [..., choices], in any floating-point dtype.
        gate_up_weight: [experts, 2 * mid, in], the gate's rows first.
        down_weight: [experts, in, mid].
        activation: One of those of `gated_activation`.
        gate_up_bias, down_bias: [experts, 2 * mid] and [experts, in].
        gate_up_lora, down_lora: `(a, b, scale)`, which acts as if `scale * b @ a` were added to
            that layer's weight. `a` is [experts, rank, the layer's inputs] and `b` is [experts,
            its outputs, rank], in any floating-point dtype.
        transposed: The two weights alone are stored with their last two axes exchanged.
        interleaved: The gate has the even outputs of the first layer, and up has the odd ones.
        limit: Gate and up are first cut off above it, and up also below its negative.
        alpha: The activation becomes `activation(alpha * gate) / alpha`.
        up_offset: It is added to up, after the limit.
        gated: If False, the first layer has only `mid` outputs, and there is no up.
    """
    x, casting = under_autocast(input)
    given: list[Any] = [gate_up_weight, down_weight, gate_up_bias, down_bias]
    if casting:
        given = [t.to(x.dtype) if t is not None and t.dtype in CASTABLE else t for t in given]
    *weights, down_bias = given
    adapters = *_factors("gate_up_lora", gate_up_lora, x), *_factors("down_lora", down_lora, x)
    options = gate_code(activation), transposed, interleaved, limit, alpha, up_offset, gated
    y: Tensor = experts(options, x, expert_indices, routing_weights, *weights, *adapters)
    if down_bias is None:
        return y
    count = down_weight.shape[0]
    check_like("down_bias", down_bias, (count, x.shape[-1]), x)
    # A product with each token's weights for all experts moves less than a bias on every pair.
    shares = y.new_zeros(*y.shape[:-1], count + 1)
    shares = shares.scatter_add(-1, expert_indices.long(), routing_weights.to(y.dtype))
    return torch.add(y, shares[..., :count].contiguous() @ down_bias)


def _factors(name: str, lora: Sequence[Any] | None, x: Tensor) -> tuple[Any, Any]:
    """With the scale in `b`, and with a rank that the grouped product takes."""
    if lora is None:
        return None, None
    if not isinstance(lora, (tuple, list)) or len(lora) != 3:
        raise TypeError(f"{name} must be (a, b, scale) or None, got a {type(lora).__name__}")
    a, b, scale = lora
    check_floating(f"a of {name}", a, "experts", "rank", "inputs")
    check_floating(f"b of {name}", b, "experts", "outputs", "rank")
    a, b, spare = a.to(x.dtype), (b * scale).to(x.dtype).contiguous(), -a.shape[1] % 8
    if spare and a.shape[1] == b.shape[2]:
        return functional.pad(a, (0, 0, 0, spare)), functional.pad(b, (0, spare))
    return a, b
