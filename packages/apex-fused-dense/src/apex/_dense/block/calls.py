"""What the public functions do with their arguments before they call an operator."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._core import modes
from apex._dense.activations import NONE, RELU, SIGMOID
from apex._dense.block import op
from apex._dense.checks import CASTABLE


def under_autocast(x: Any) -> tuple[Tensor, bool]:
    """Apply autocast to x, and say whether the parameters follow."""
    dtype = modes.autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None or x.dtype not in CASTABLE:
        return x, False
    return x if dtype is x.dtype else x.to(dtype), True


def as_number(scale: float) -> float:
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number, got a tensor, which would get no gradient here")
    return float(scale)


def adapted_layers(layers: Sequence[Sequence[Any]]) -> tuple[list[Any], tuple[float, ...]]:
    """An operator's parameters and scales, for layers with adapters and without dropout."""
    parameters, scales = [], []
    for weight, bias, lora_a, lora_b, scale in layers:
        parameters += [weight, bias, lora_a, lora_b, None]
        scales.append(as_number(scale))
    return parameters, tuple(scales)


def mlp_call(
    bias: int, activation: int, tensors: Sequence[Any], casting: bool = False
) -> tuple[op.Options, list[Any]]:
    """The options and inputs for an MLP's input, its weights, and its biases if there are any."""
    if bias not in (0, 1):
        raise RuntimeError(f"bias must be 0 or 1, got {bias!r}")
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(
            f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), got {activation!r}"
        )
    each = 2 if bias else 1
    if len(tensors) < 2 or (len(tensors) - 1) % each:
        also = ", then as many biases" if bias else ""
        raise RuntimeError(
            f"an MLP takes its input, then one or more weights{also}; got {len(tensors)} tensors"
        )
    layers = (len(tensors) - 1) // each
    inputs = [tensors[0]]
    for place in range(1, 1 + layers):
        inputs += [tensors[place], tensors[place + layers] if bias else None]
    return op.Options((int(activation),) * layers, casting), inputs


def by_kind(grads: Sequence[Any], bias: int) -> list[Any]:
    """The gradients of an MLP's inputs, in Apex's order."""
    return [grads[0], *grads[1::2], *(grads[2::2] if bias else ())]
