"""LayerNorm over the last dimension, of any width, with the output in the weight's dtype."""

# Annotations are evaluated here, since TorchScript reads those of the module's `forward`.

from typing import TYPE_CHECKING, Any, Optional, Tuple

import torch
import torch.fx
from torch import Tensor, nn

from apex._core.functions import PublicFunction
from apex._norm.adapters import function_backward, function_forward, options_of
from apex._norm.modules import add_parameters
from apex._norm.rows import normalize_with_autocast
from apex._norm.scripted import scripted_norm

__all__ = ["FastLayerNorm", "FastLayerNormFN", "_fast_layer_norm"]


class FastLayerNormFN(PublicFunction):
    """LayerNorm over the shape of `gamma`. Ignores autocast."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Optional[Tensor],
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = options_of(gamma.shape, epsilon, memory_efficient, centered=True, mixed=True)
        return function_forward(ctx, options, x, gamma, beta)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tuple[Optional[Tensor], ...]:
        return function_backward(ctx, grads[0])


def _fast_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm over the shape of `weight`. Under autocast the output has the autocast dtype."""
    return normalize_with_autocast(
        x, weight, bias, None, weight.shape, epsilon,
        centered=True, mixed=True, memory_efficient=memory_efficient,
    )  # fmt: skip


torch.fx.wrap("_fast_layer_norm")


class FastLayerNorm(nn.Module):
    """A `MixedFusedLayerNorm` over the last dimension, which calls its `eps` `epsilon`."""

    if TYPE_CHECKING:
        weight: Tensor
        bias: Optional[Tensor]

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        add_parameters(self, hidden_size, device, dtype, weight=True, bias=bias)
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if torch.jit.is_scripting():
            shape = list(weight.shape)
            return scripted_norm(
                x, weight, self.bias, None, shape, self.epsilon, centered=True, mixed=True
            )
        return _fast_layer_norm(x, weight, self.bias, self.epsilon, self.memory_efficient)
