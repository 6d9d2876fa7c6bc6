"""The passes of `apex.mlp.MLP`, without autograd or autocast.

`inputs` is the input, every weight, and then every bias if `use_bias` is 1. `activation` is 0 for
none, 1 for ReLU and 2 for sigmoid.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._dense import checks
from apex._dense.block import op
from apex._dense.block.calls import by_kind, mlp_call

__all__ = ["backward", "forward"]


@torch.no_grad()
def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the output, and a vector that only `backward` reads."""
    options, tensors = mlp_call(use_bias, activation, inputs)
    options = op.mlp.checked(options, tensors)
    needs = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
    y, *extras = op.mlp.forward(options, needs, tensors)
    hidden = [tensor.view(-1) for tensor in extras if tensor is not None] or [y.new_empty(0)]
    with torch.autocast(y.device.type, enabled=False):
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
    options, tensors = mlp_call(use_bias, activation, inputs)
    x, width = tensors[0], op.output_width(options, *tensors)
    if len(fprop_outputs) != 2:
        raise RuntimeError(
            f"fprop_outputs must be the two tensors that forward returned, got {len(fprop_outputs)}"
        )
    y, reserved = fprop_outputs
    weights, rows = inputs[1 : 1 + len(options.activations)], x.shape[:-1].numel()
    widths = [weight.shape[0] for weight in weights[:-1]]
    for name, tensor in (("grad_o", grad_o), ("fprop_outputs[0]", y)):
        checks.check_like(name, tensor, (*x.shape[:-1], width), x)
    checks.check_like("fprop_outputs[1]", reserved, (rows * sum(widths),), x)

    outputs: list[Tensor | None] = [y, None]
    for h, cols in zip(reserved.split([rows * cols for cols in widths] or [0]), widths):
        outputs += (None, h.reshape(*x.shape[:-1], cols), None)
    saved = op.mlp.saved(options, tensors, [*outputs, None, None, None])
    needs = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
    return by_kind(op.mlp.backward(options, needs, (grad_o, *saved)), use_bias)
