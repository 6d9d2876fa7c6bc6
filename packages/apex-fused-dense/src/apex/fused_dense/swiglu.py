"""SwiGLU, the feed-forward block of Llama-style models. Apex has none."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from apex._dense import blocks

__all__ = ["FusedSwiGLU", "fused_swiglu_function", "silu_gate"]


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` in one pass each way, computed in fp32 and rounded once.

    Both have one shape, dtype and device. They may be the halves of one tensor's last dimension,
    which are read where they lie. Neither is changed, and autocast has no effect.
    """
    return blocks.silu_gate(gate, up)


def fused_swiglu_function(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    recompute: bool = False,
) -> Tensor:
    """`down(silu(gate(input)) * up(input))`, each layer being `x @ weight.T + bias`.

    The input is [..., in]. The gate and up weights are [mid, in], and the down weight [out, mid].
    With `recompute`, forward keeps two [..., mid] tensors for backward and not three.
    """
    parameters = (gate_weight, gate_bias, up_weight, up_bias, down_weight, down_bias)
    return blocks.swiglu(input, parameters, recompute)


class FusedSwiGLU(nn.Module):
    """`down_proj(silu(gate_proj(input)) * up_proj(input))`, with the state dict of a Llama MLP.

    The three are `nn.Linear`. If one is replaced or given a hook, as adapters and quantizers do,
    all three are called as modules and only the gate is fused; `recompute` then has no effect.
    """

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int | None = None,
        bias: bool = False,
        *,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.intermediate_features = in_features, intermediate_features
        self.out_features = in_features if out_features is None else out_features
        self.recompute = recompute
        self.gate_proj = nn.Linear(in_features, intermediate_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, intermediate_features, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_features, self.out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return blocks.gated_layers(
            input, self.gate_proj, self.up_proj, self.down_proj, self.recompute
        )

    def extra_repr(self) -> str:
        return f"recompute={self.recompute}"
