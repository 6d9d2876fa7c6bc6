"""The activations' codes. Needs no PyTorch."""

from __future__ import annotations

import math

# The first three are Apex's codes for MLP. activation.cuh has the same list.
NONE, RELU, SIGMOID, GELU_TANH, GELU_ERF, SILU, RELU_SQUARED, QUICK_GELU = range(8)
# Where no gate follows, the slope of these comes from their output, or from their input.
FROM_OUTPUT = (RELU, SIGMOID)
FROM_INPUT = (GELU_TANH, GELU_ERF, SILU, RELU_SQUARED, QUICK_GELU)
QUICK_GELU_SCALE = 1.702
UNSHAPED = (math.inf, 1.0, 0.0)  # A gate's limit, alpha and offset. See gate.cuh.
_NAMED = {
    "silu": SILU,
    "gelu": GELU_ERF,
    "gelu_tanh": GELU_TANH,
    "quick_gelu": QUICK_GELU,
    "relu": RELU,
    "relu2": RELU_SQUARED,
}


def gate_code(activation: str) -> int:
    if activation not in _NAMED:
        raise ValueError(f"activation must be one of {tuple(_NAMED)}, got {activation!r}")
    return _NAMED[activation]


def check_shape(limit: float | None, alpha: float) -> None:
    if limit is not None and not limit >= 0:
        raise ValueError(f"limit must be from 0 up, or None, got {limit}")
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, got {alpha}")


def gelu_code(approximate: str) -> int:
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate must be 'tanh' or 'none' (exact), got {approximate!r}")
    return GELU_TANH if approximate == "tanh" else GELU_ERF
