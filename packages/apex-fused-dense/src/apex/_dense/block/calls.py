"""What the public functions do with their arguments before they call an operator."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import casts, modes
from apex._dense.activations import NONE, RELU, SIGMOID
from apex._dense.block import op, weights
from apex._dense.checks import CASTABLE, check_input
from apex._dense.four_bit import FourBitWeight
from apex._dense.fp8.weight import Fp8Weight
from apex._dense.steps import postponed

_FORMATS = (FourBitWeight, Fp8Weight)


def under_autocast(x: Any) -> tuple[Tensor, bool]:
    """Apply autocast to x, and say whether the parameters follow."""
    dtype = modes.autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None or x.dtype not in CASTABLE:
        return x, False
    return x if dtype is x.dtype else x.to(dtype), True


def call_block(operator: Any, options: op.Options, x: Tensor, *parameters: Any) -> Any:
    """`operator(options, x, *parameters)`, whose weights may have any format."""
    each, precast = 5 if options.scales else 2, options.casting and casts.any_open()
    if precast or [weight for weight in parameters[::each] if isinstance(weight, _FORMATS)]:
        formats: list[int] = []
        tensors: list[Any] = []
        for start in range(0, len(parameters), each):
            weight = parameters[start]
            if isinstance(weight, Fp8Weight):
                if isinstance(x, Tensor) and weight.suits(x):
                    # A compiler would not know that a call writes to the copy.
                    has_copy = weight.copy is not None and not modes.is_traced()
                    formats.append(weights.FP8_WITH_COPY if has_copy else weights.FP8)
                    tensors += [weight.copy] if has_copy else []
                weight = weight.stored
            copy = casts.copy_of(weight, x.dtype) if precast else None
            numbers, stored = weights.flatten(weight, copy)
            formats += numbers
            tensors += (*stored, *parameters[start + 1 : start + each])
        options, parameters = op.Options(*options[:-1], tuple(formats)), tuple(tensors)
    if modes.is_recomputing():
        return postponed.call(operator, options, x, *parameters)
    return operator(options, x, *parameters)


def whole_layer(layer: Sequence[Any]) -> Sequence[Any]:
    """A layer as (weight, bias, lora_a, lora_b, scale, dropout)."""
    if len(layer) == 2:
        return (*layer, None, None, 1.0, 0.0)
    if len(layer) not in (5, 6):
        raise ValueError(
            "a layer must be (weight, bias), or go on with lora_a, lora_b, scale, and perhaps "
            f"dropout; got {len(layer)} values"
        )
    if isinstance(layer[4], Tensor):
        raise TypeError("scale must be a number, got a tensor, which would get no gradient here")
    dropout = layer[5] if len(layer) == 6 else 0.0
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability between 0 and 1, got {dropout}")
    return (*layer[:4], float(layer[4]), dropout)


def adapted_layers(
    x: Tensor, layers: Sequence[Sequence[Any]]
) -> tuple[list[Any], tuple[float, ...]]:
    """An operator's parameters and scales, for whole layers. This draws their dropout's masks."""
    parameters, scales = [], []
    for weight, bias, lora_a, lora_b, scale, dropout in layers:
        mask = None
        if dropout:
            check_input("input", x)
            check_input("lora_a", lora_a)
            # PyTorch's dropout draws the same mask, whatever the values are.
            blank = x.new_empty((*x.shape[:-1], lora_a.shape[-1]))
            mask = torch.native_dropout(blank, dropout, True)[1] if blank.numel() else None
            scale = scale / (1 - dropout) if dropout < 1 else 0.0
        parameters += [weight, bias, lora_a, lora_b, mask]
        scales.append(scale)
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
