"""Chooses between cuBLASLt's epilogues and plain products with our kernels.

The choice rests on the settings, the GPU's architecture, PyTorch's CUDA, the dtype and the layer's
widths. It never rests on a timing, an address or the number of rows, so every run and every rank
makes the same one. The measurements were made on an H100 under CUDA 13; `python -m benchmarks
dense --only path` repeats them.
"""

from __future__ import annotations

import functools
import os

import torch
from torch import Tensor

from apex._core import compat
from apex._dense.settings import RELU

_CHOICES = {"": None, "auto": None, "epilogue": True, "plain": False}
# The product that applies GELU's gradient saves a pass, but is a slower one. It wins between these
# widths of the block's output: below, its epilogue dominates, and above, its slower main loop.
_NARROWEST, _WIDEST = 640, 2048


def _forced(name: str) -> bool | None:
    if compat.is_compiling():
        return False
    value = os.environ.get(name, "")
    try:
        return _CHOICES[value.strip().lower()]
    except KeyError:
        raise ValueError(f"{name} must be auto, epilogue or plain, got {value!r}") from None


def is_forced() -> bool:
    return any(_forced(f"APEX_DENSE_{way}") is not None for way in ("FORWARD", "BACKWARD"))


@functools.lru_cache(maxsize=None)
def _as_measured(device: int) -> bool:
    toolkit = int((torch.version.cuda or "0").split(".")[0])
    return toolkit >= 13 and torch.cuda.get_device_capability(device) == (9, 0)


def activation_epilogue(x: Tensor, activation: int) -> bool:
    """Whether the product that consumes `x` should apply the bias and ReLU or tanh GELU itself."""
    forced = _forced("APEX_DENSE_FORWARD")
    if forced is not None:
        return forced
    # For GELU in fp32 the library runs a separate pass, and a longer one than ours.
    return x.is_cuda and (activation == RELU or x.dtype is not torch.float32)


def gelu_gradient_epilogue(weight: Tensor) -> bool:
    """Whether the backward product with `weight` should apply tanh GELU's gradient itself."""
    forced = _forced("APEX_DENSE_BACKWARD")
    if forced is not None:
        return forced
    if not weight.is_cuda or weight.element_size() != 2:
        return False
    return _NARROWEST <= weight.shape[0] <= _WIDEST and _as_measured(weight.get_device())


def bias_gradient_epilogue() -> bool:
    """Whether products should sum bias gradients too. That was slower in every case."""
    return bool(_forced("APEX_DENSE_BACKWARD"))
