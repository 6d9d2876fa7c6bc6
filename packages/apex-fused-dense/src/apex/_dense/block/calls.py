"""What the public functions do with their arguments before they call an operator."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, nn

from apex._core import compat, modes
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


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but apply its weight and bias."""
    return type(layer) is nn.Linear and not compat.call_is_observed(layer)
