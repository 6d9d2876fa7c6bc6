"""All that describes a call of a block of layers, besides its tensors. Needs no PyTorch."""

from __future__ import annotations

from typing import NamedTuple

# The first three are Apex's codes for MLP. activation.cuh has the same list.
NONE, RELU, SIGMOID, GELU_TANH, GELU_ERF = range(5)
GELUS = (GELU_TANH, GELU_ERF)


class Settings(NamedTuple):
    """A block's parameters are one flat sequence: each layer's weight, then its bias or None."""

    activations: tuple[int, ...]  # One for each layer.
    gated: bool = False  # Not a chain, but SwiGLU's gate, up and down layers.
    recompute: bool = False


ONE_LAYER = Settings((NONE,))
TANH_PAIR = Settings((GELU_TANH, NONE))
