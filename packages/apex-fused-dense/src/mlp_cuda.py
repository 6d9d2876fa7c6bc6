"""The passes of `apex.mlp.MLP`, without autograd or autocast.

`inputs` is the input, every weight, and then every bias if `use_bias` is 1. `activation` is 0 for
none, 1 for ReLU and 2 for sigmoid.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._dense import chain, checks, mlp_arguments, passes, steps

__all__ = ["backward", "forward"]


@torch.no_grad()
def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the output, and a vector that only `backward` reads."""
    settings = mlp_arguments.chain_settings(use_bias, activation, len(inputs))
    x, parameters = inputs[0], mlp_arguments.by_layer(inputs[1:], use_bias, None)
    checks.check_block(x, parameters, settings)
    y, saved = passes.forward(x, parameters, settings, (True,) * (1 + len(parameters)), False)
    hidden = [tensor.view(-1) for tensor in saved if tensor is not None] or [x.new_empty(0)]
    with steps.in_own_dtype(x):
        return [y, hidden[0] if len(hidden) == 1 else torch.cat(hidden)]


@torch.no_grad()
def backward(
    use_bias: int,
    activation: int,
    grad_o: Tensor,
    fprop_outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> list[Any]:
    """From what `forward` returned, return one gradient for each of `inputs`."""
    settings = mlp_arguments.chain_settings(use_bias, activation, len(inputs))
    x, parameters = inputs[0], mlp_arguments.by_layer(inputs[1:], use_bias, None)
    width = checks.check_block(x, parameters, settings)
    if len(fprop_outputs) != 2:
        raise RuntimeError(
            f"fprop_outputs must be the two tensors that forward returned, got {len(fprop_outputs)}"
        )
    y, reserved = fprop_outputs
    weights, rows = inputs[1 : 1 + len(settings.activations)], x.shape[:-1].numel()
    widths = [weight.shape[0] for weight in weights[:-1]]
    for name, tensor in (("grad_o", grad_o), ("fprop_outputs[0]", y)):
        checks.check_like(name, tensor, (*x.shape[:-1], width), x)
    checks.check_like("fprop_outputs[1]", reserved, (rows * sum(widths),), x)

    saved: list[Tensor | None] = [None] * (len(weights) + 3)
    start = 0
    for cols in widths:
        saved += (None, None, reserved[start : start + rows * cols].reshape(rows, cols))
        start += rows * cols
    wanted = passes.gradient_types(x, parameters, (True,) * (1 + len(parameters)))
    output = y if chain.needs_output(settings) else None
    grads = passes.backward(grad_o, x, output, weights, saved, settings, wanted)
    return mlp_arguments.by_kind(grads, use_bias)
