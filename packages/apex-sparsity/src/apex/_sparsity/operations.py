"""The operations that an order of channels is known to pass through."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _named(names: str) -> set[Any]:
    """The classes, functions and method names, as they stand in a traced graph."""
    words = names.split()
    homes = (nn, functional, torch, operator)
    return {
        *words,
        *(getattr(home, word) for home in homes for word in words if hasattr(home, word)),
    }


def _by_axis(names: str) -> dict[Any, int]:
    """With the axis of the channels, counted from the end."""
    return {
        found: -1 - rank for rank in (1, 2, 3) for found in _named(names.replace("#", str(rank)))
    }


ELEMENTWISE = _named(
    "Identity ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh Hardtanh Hardswish "
    "Hardsigmoid Softplus Dropout relu relu_ relu6 leaky_relu elu selu celu gelu silu mish sigmoid "
    "tanh hardtanh hardswish hardsigmoid softplus dropout add add_ iadd sub sub_ mul mul_ imul div "
    "truediv neg abs exp square clamp maximum minimum contiguous clone detach float half bfloat16"
)
CONVOLUTIONS = _by_axis("Conv#d")
TRANSPOSED_CONVOLUTIONS = _by_axis("ConvTranspose#d")
INSTANCE_NORMS = _by_axis("InstanceNorm#d")
POOLS = _by_axis(
    "MaxPool#d AvgPool#d AdaptiveMaxPool#d AdaptiveAvgPool#d Dropout#d "
    "max_pool#d avg_pool#d adaptive_max_pool#d adaptive_avg_pool#d"
)
RESIZES = _named("Upsample UpsamplingNearest2d UpsamplingBilinear2d interpolate")
# These have a value of each parameter for each index of dimension 1, or of the last dimension.
ALONG_SECOND = _named("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm PReLU")
ALONG_LAST = _named("LayerNorm RMSNorm")
CONCATENATIONS = {torch.cat, torch.concat}
FLATTENS = _named("flatten")
MEANS = _named("mean")
