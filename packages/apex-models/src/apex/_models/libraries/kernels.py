"""Sees through the modules in which Hugging Face's `kernels` library wraps a model's functions.

Such a module calls its function until `kernelize` gives it a `forward` of its own. Each layer that
uses it may hold a copy, which is then called in its place.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn

from apex._core import compat


@functools.lru_cache(maxsize=None)
def _function_in(forward: Any) -> Any:
    if not (inspect.isfunction(forward) and forward.__module__.startswith("kernels.")):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("func")


def unwrapped(function: Any, layer: nn.Module | None = None) -> Any:
    """The plain function that `layer` runs when it calls `function`, or else `function` itself."""
    inner = _function_in(type(function).forward) if isinstance(function, nn.Module) else None
    if inner is None:
        return function
    copies = getattr(layer, "_kernel_funcs", {}).values()
    return function if any(map(compat.call_is_observed, (function, *copies))) else inner
