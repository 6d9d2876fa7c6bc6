"""What the public functions share: the autocast rule, and when a module's call may be skipped."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from apex._core import compat, modes
from apex._dense.checks import CASTABLE


def under_autocast(x: Any) -> tuple[Tensor, bool]:
    """Apply autocast to x, and say whether the parameters follow."""
    dtype = modes.autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None or x.dtype not in CASTABLE:
        return x, False
    return x if dtype is x.dtype else x.to(dtype), True


def is_bare_linear(layer: nn.Module) -> bool:
    """Whether calling `layer` does nothing but apply its weight and bias."""
    return type(layer) is nn.Linear and not compat.call_is_observed(layer)
