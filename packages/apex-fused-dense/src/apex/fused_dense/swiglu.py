"""Gated MLPs such as SwiGLU, the feed-forward block of Llama-style models. Apex has none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._dense.activations import SILU, gate_code
from apex._dense.block import op
from apex._dense.block.calls import call_block, under_autocast
from apex._dense.checks import check_like
from apex._dense.fp8.weight import AnyWeight, as_asked, checked_keyword, in_repr
from apex._dense.gate import op as gate_op

__all__ = ["FusedSwiGLU", "fused_swiglu_function", "gated_activation", "gated_mlp", "silu_gate"]


def gated_activation(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`activation(gate) * up` in one pass each way, computed in fp32 and rounded once.

    `activation` is "silu", "gelu" (exact), "gelu_tanh", "quick_gelu" (`x * sigmoid(1.702 * x)`),
    "relu" or "relu2" (its square). Both tensors have one shape, dtype and device, and rows that lie
    apart are read where they lie. Without `up`, the two are the first and second half of `gate`'s
    last dimension. Neither is changed, and autocast has no effect.

    `limit`, `alpha` and `up_offset` shape the gate as they do in `fused_experts`.
    """
    h: Tensor = gate_op.gate((gate_code(activation), limit, alpha, up_offset), gate, up)
    return h


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. See `gated_activation`."""
    if up is None:
        check_like("up", up, gate.shape, gate)
    h: Tensor = gate_op.gate((SILU,), gate, up)
    return h


def gated_mlp(
    input: Tensor,
    gate_weight: AnyWeight,
    up_weight: AnyWeight | None,
    down_weight: AnyWeight,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    recompute: bool = False,
) -> Tensor:
    """`down(activation(gate(input)) * up(input))`, each layer being `x @ weight.T + bias`.

    The input is [..., in]. The gate and up weights are [mid, in], and the down weight [out, mid].
    If `up_weight` is None, `gate_weight` and `gate_bias` hold both layers, the gate's rows first.
    With `recompute`, forward keeps two [..., mid] tensors for backward and not three.
    """
    x, casting = under_autocast(input)
    options = op.Options((gate_code(activation),), casting, gated=True, recompute=bool(recompute))
    up = () if up_weight is None and up_bias is None else (up_weight, up_bias)
    y: Tensor = call_block(
        op.swiglu, options, x, gate_weight, gate_bias, *up, down_weight, down_bias
    )
    return y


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
    """`gated_mlp` with SiLU."""
    weights = (gate_weight, up_weight, down_weight)
    return gated_mlp(input, *weights, gate_bias, up_bias, down_bias, recompute=recompute)


def _is_bare(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not compat.call_is_observed(layer)


class FusedSwiGLU(nn.Module):
    """`down_proj(silu(gate_proj(input)) * up_proj(input))`, with the state dict of a Llama MLP.

    The three are `nn.Linear`. If one is replaced or given a hook, as adapters and quantizers do,
    all three are called as modules and only the gate is fused; `recompute` and `fp8` then have no
    effect. With `fp8=True` or `"always"`, each weight acts as an `Fp8Weight`.
    """

    fp8: bool | str = False  # For modules that were pickled whole without it.

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int | None = None,
        bias: bool = False,
        *,
        recompute: bool = False,
        fp8: bool | str = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.intermediate_features = in_features, intermediate_features
        self.out_features = in_features if out_features is None else out_features
        self.recompute, self.fp8 = recompute, checked_keyword(fp8)
        self.gate_proj = nn.Linear(in_features, intermediate_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, intermediate_features, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_features, self.out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if _is_bare(gate) and _is_bare(up) and _is_bare(down):
            weights: Any = gate.weight, up.weight, down.weight
            weights = [as_asked(weight, self.fp8) for weight in weights] if self.fp8 else weights
            parameters = *weights, gate.bias, up.bias, down.bias
            return gated_mlp(input, *parameters, recompute=self.recompute)
        y: Tensor = down(silu_gate(gate(input), up(input)))
        return y

    def extra_repr(self) -> str:
        return f"recompute={self.recompute}{in_repr(self.fp8)}"
