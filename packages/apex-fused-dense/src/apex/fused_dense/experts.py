"""The experts of a mixture model. Apex has none."""

from __future__ import annotations

from torch import Tensor

from apex._dense.activations import gate_code
from apex._dense.block.calls import under_autocast
from apex._dense.checks import CASTABLE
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
) -> Tensor:
    """For each token, the weighted sum of the gated MLPs of the experts that were chosen for it.

    Expert e computes `(activation(gate) * up) @ down_weight[e].T`, where gate and up are the two
    halves of `input @ gate_up_weight[e].T`. Under autocast, the input and both weights are cast.

    Args:
        input: [..., in]. The result has its shape and dtype.
        expert_indices: [..., choices], int64 or int32. The index just past the last expert adds
            nothing, which is how expert parallelism marks the experts of other ranks. Any other
            that names no expert is an error.
        routing_weights: [..., choices], in any floating-point dtype.
        gate_up_weight: [experts, 2 * mid, in], the gate's rows first.
        down_weight: [experts, in, mid].
        activation: "silu", "gelu" (exact) or "gelu_tanh".
    """
    x, casting = under_autocast(input)
    weights = [gate_up_weight, down_weight]
    if casting:
        weights = [weight.to(x.dtype) if weight.dtype in CASTABLE else weight for weight in weights]
    y: Tensor = experts((gate_code(activation),), x, expert_indices, routing_weights, *weights)
    return y
