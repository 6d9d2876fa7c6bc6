"""What each block and each kernel computes, in plain PyTorch."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from apex._dense.settings import GELU_ERF, GELU_TANH, NONE, RELU, SIGMOID, Settings


def block(x: Tensor, parameters: Sequence[Tensor | None], settings: Settings) -> Tensor:
    cast = [None if parameter is None else parameter.to(x.dtype) for parameter in parameters]
    layers: list[tuple[Tensor, Tensor | None]] = list(zip(cast[::2], cast[1::2]))  # type: ignore[arg-type]
    if settings.gated:
        gate, up, down = layers
        return linear(gate_forward(linear(x, *gate), linear(x, *up)), *down)
    for layer, activation in zip(layers, settings.activations):
        x = activate(linear(x, *layer), activation)
    return x


def activate(z: Tensor, activation: int) -> Tensor:
    if activation == RELU:
        return z.relu()
    if activation == SIGMOID:
        return z.sigmoid()
    if activation == NONE:
        return z
    return gelu(z, approximate="tanh" if activation == GELU_TANH else "none")


def slope(saved: Tensor, activation: int) -> Tensor:
    """The derivative: of sigmoid from its output, of GELU from its input."""
    if activation == SIGMOID:
        return saved * (1 - saved)
    z = saved.clamp(-40, 40)  # Saturated by then, and an infinite square would make a NaN.
    if activation == GELU_ERF:
        return (1 + (z / math.sqrt(2)).erf()) / 2 + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi)
    scale = 2 * math.sqrt(2 / math.pi)
    gate = (scale * z * (1 + 0.044715 * z * z)).sigmoid()
    return gate + z * gate * (1 - gate) * scale * (1 + 3 * 0.044715 * z * z)


def _wide(tensor: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = tensor if tensor.dtype is torch.float64 else tensor.float()
    return wide if bias is None else wide + bias


def activation_forward(z: Tensor, bias: Tensor | None, activation: int, overwrite: bool) -> Tensor:
    a = activate(z if bias is None else _wide(z, bias), activation)
    # Inside a Function, PyTorch 2.11 compiles a zero gradient if the last step changes nothing.
    return a if a.dtype is z.dtype else a.to(z.dtype)


def activation_backward(
    da: Tensor,
    saved: Tensor | None,
    bias: Tensor | None,
    activation: int,
    bias_type: torch.dtype | None,
    recompute: bool,
    overwrite: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return dz, the bias gradient if it has a type, and the activation again if `recompute`.

    `saved` is the output of ReLU or sigmoid. For GELU it is z, less `bias` if that is given.
    """
    dz, a = da, None
    if saved is not None and activation == RELU:
        dz = da.masked_fill(saved <= 0, 0)
    elif saved is not None:
        dz = _wide(da) * slope(_wide(saved, bias), activation)
        a = activation_forward(saved, bias, activation, False) if recompute else None
    dbias = None
    if bias_type is not None:
        dbias = dz.sum(0, dtype=torch.promote_types(dz.dtype, torch.float32)).to(bias_type)
    return dz.to(da.dtype), dbias, a


def gate_forward(gate: Tensor, up: Tensor, overwrite: bool = False) -> Tensor:
    return (silu(_wide(gate)) * up).to(gate.dtype)


def gate_backward(
    dh: Tensor, gate: Tensor, up: Tensor, recompute: bool, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return dgate, dup, and h again if `recompute`."""
    sigmoid = _wide(gate).sigmoid()
    value = sigmoid * gate
    dgate = dh * (up * (sigmoid + value * (1 - sigmoid)))
    h = gate_forward(gate, up) if recompute else None
    return dgate.to(dh.dtype), (dh * value).to(dh.dtype), h


def cast_parameters(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [parameter.to(x.dtype).contiguous() for parameter in parameters]
