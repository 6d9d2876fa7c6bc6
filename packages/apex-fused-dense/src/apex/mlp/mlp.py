"""A multilayer perceptron whose biases and activations are fused with its products."""

from __future__ import annotations

import math
from copy import copy
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from apex._core.functions import PublicFunction, differentiate, record
from apex._dense.activations import NONE, RELU, SIGMOID
from apex._dense.block import op
from apex._dense.block.calls import by_kind, call_block, mlp_call, under_autocast
from apex._dense.fp8.weight import as_asked, checked_keyword, in_repr

__all__ = ["MLP", "MlpFunction", "mlp_function"]

_ACTIVATIONS = {"none": NONE, "relu": RELU, "sigmoid": SIGMOID}


class MlpFunction(PublicFunction):
    """`apply` takes the arguments of `mlp_function`, and ignores autocast."""

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        options, inputs = mlp_call(bias, activation, args)
        if ctx is not None:
            ctx.bias = bias
        return record(ctx, op.mlp, options, *inputs)

    @staticmethod
    def backward(ctx: Any, grad_o: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (None, None, *by_kind(differentiate(ctx, op.mlp, grad_o), ctx.bias))


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """Apply an MLP. `args` is the input, every weight, and then every bias if `bias` is 1.

    `activation` is 0 for none, 1 for ReLU and 2 for sigmoid.
    """
    x, casting = under_autocast(args[0] if args else None)
    options, inputs = mlp_call(bias, activation, args, casting)
    y: Tensor = call_block(op.mlp, options, x, *inputs[1:])
    return y


class MLP(nn.Module):
    """`a = activation(a @ weight_i.T + bias_i)` for each layer i, the last one too.

    `mlp_sizes` lists the input's width and then each layer's. `activation` is "none", "relu" or
    "sigmoid". The input is [..., mlp_sizes[0]]. With `fp8=True` or `"always"`, each weight acts as
    an `apex.fused_dense.Fp8Weight`.
    """

    fp8: bool | str = False  # For modules that were pickled whole without it.

    def __init__(
        self,
        mlp_sizes: Sequence[int],
        bias: bool = True,
        activation: str = "relu",
        *,
        fp8: bool | str = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be 'none', 'relu' or 'sigmoid', got {activation!r}")
        if len(mlp_sizes) < 2 or min(mlp_sizes) < 1:
            raise ValueError(f"mlp_sizes must hold two or more positive widths, got {mlp_sizes}")
        self.fp8 = checked_keyword(fp8)
        self.num_layers = len(mlp_sizes) - 1
        self.mlp_sizes = copy(mlp_sizes)
        self.bias = 1 if bias else 0
        self.activation = _ACTIVATIONS[activation]
        for layer, (fan_in, fan_out) in enumerate(zip(mlp_sizes, mlp_sizes[1:])):
            weight = torch.empty(fan_out, fan_in, device=device, dtype=dtype)
            self.register_parameter(f"weight_{layer}", nn.Parameter(weight))
            if bias:
                self.register_parameter(f"bias_{layer}", nn.Parameter(weight.new_empty(fan_out)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        """A new list of the weights that are registered now."""
        return [getattr(self, f"weight_{layer}") for layer in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        """The same for the biases: empty without them."""
        return [getattr(self, f"bias_{layer}") for layer in range(self.num_layers * self.bias)]

    def reset_parameters(self) -> None:
        """Draw as Apex does, and in its order, so that a seed gives the same model."""
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        weights = [as_asked(weight, self.fp8) for weight in self.weights]
        return mlp_function(self.bias, self.activation, input, *weights, *self.biases)

    def extra_repr(self) -> str:
        text = f"MLP sizes: {self.mlp_sizes}, Bias={self.bias}, activation={self.activation}"
        return text + in_repr(self.fp8)
