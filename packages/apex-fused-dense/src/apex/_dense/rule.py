"""Chooses between cuBLASLt's epilogues and plain products with our kernels.

The choice rests on the settings, the GPU's architecture, the dtype and the layer's widths. It never
rests on a timing, an address or the number of rows, so every run and every rank makes the same one.
"""

from __future__ import annotations

import os

from torch import Tensor

from apex._core import compat

_CHOICES = {"": None, "auto": None, "epilogue": True, "plain": False}


def _forced(name: str) -> bool | None:
    value = os.environ.get(name, "")
    try:
        return _CHOICES[value.strip().lower()]
    except KeyError:
        raise ValueError(f"{name} must be auto, epilogue or plain, got {value!r}") from None


def forward_epilogue(x: Tensor, activation: int) -> bool:
    """Whether the product that consumes `x` should apply bias and activation itself."""
    if compat.is_compiling():
        return False
    forced = _forced("APEX_DENSE_FORWARD")
    return x.is_cuda if forced is None else forced


def backward_epilogue() -> bool:
    """Whether products should apply GELU's gradient and sum the bias gradient themselves."""
    return not compat.is_compiling() and bool(_forced("APEX_DENSE_BACKWARD"))
